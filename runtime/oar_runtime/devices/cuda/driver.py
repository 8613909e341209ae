"""The CUDA driver, with every status checked and everything that we create owned by one object."""

import ctypes
import math
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
from cuda.bindings import driver as cu

from oar_plugins.launch import allow_shared_bytes, launch, prefer_shared_memory
from oar_plugins.plugin import Plugin, persistent_grid

from ...artifact.program import LaunchKernel
from ...errors import DeviceError

MIN_DRIVER = 13000
LESS_MEMORY = "Free GPU memory, lower --lanes, or build with a smaller --max-context or --max-image-tokens."
LESS_FOR_DETECTOR = (
    "A layout detector has no size to lower. Free GPU memory, leave it room by lowering the model's --lanes "
    "or --max-context, or do without it: --layout none."
)
RESTART = "Load the engine again in a new process; if it recurs, run `oar-run doctor`."


class NoGpuError(DeviceError):
    """There is no driver or no GPU, so `auto` may fall back to the CPU."""

    def __init__(self, reason: str, device: str = "cpu") -> None:
        super().__init__(f"Cannot use CUDA: {reason}. Run `oar-run doctor`, or run with --device {device}.")
        self.reason = reason


class CudaError(DeviceError):
    """A driver call failed."""

    def __init__(self, summary: str, advice: str = RESTART) -> None:
        super().__init__(summary, advice)
        self.summary, self.advice = summary, advice

    def __str__(self) -> str:
        return f"{self.summary}. {self.advice}"


class OutOfMemoryError(CudaError):
    """The driver or TensorRT ran out of memory. The context is unharmed, so a later attempt may succeed."""

    def __init__(self, summary: str, advice: str = LESS_MEMORY) -> None:
        super().__init__(summary, advice)


def check(function: str, status: Any) -> None:
    if not status:
        return
    summary = f"{function} failed with {status.name}"
    if status != cu.CUresult.CUDA_ERROR_OUT_OF_MEMORY:
        raise CudaError(summary)
    host = " This call takes page-locked host memory, so check free RAM too."
    raise OutOfMemoryError(summary, LESS_MEMORY + (host if function == "cuMemAllocHost" else ""))


def call(function: str, *arguments: Any) -> Any:
    """Calls the named driver function, checks its status, and returns its results."""
    status, *values = getattr(cu, function)(*arguments)
    check(function, status)
    return values[0] if len(values) == 1 else values


def cuda_version(number: int) -> str:
    return f"{number // 1000}.{number % 1000 // 10}"


@dataclass(frozen=True)
class GpuInfo:
    """What the driver reports of one GPU."""

    ordinal: int
    name: str
    architecture: int  # 89 is compute capability 8.9
    driver: int  # 13000 is CUDA 13.0

    def __str__(self) -> str:
        return f"{self.name} (sm{self.architecture})"


def find_gpu(ordinal: int) -> GpuInfo:
    """Initialises the driver and describes the GPU with this number. Raises NoGpuError if there is none."""
    try:
        call("cuInit", 0)
        count = call("cuDeviceGetCount")
    except OutOfMemoryError:  # there is a GPU, so `auto` must not settle for the CPU
        raise
    except CudaError as error:
        raise NoGpuError(f"the driver found no usable GPU ({error.summary})") from error
    except (RuntimeError, OSError) as error:
        raise NoGpuError("no NVIDIA driver was found") from error
    if ordinal >= count:
        raise NoGpuError(f"there is no cuda:{ordinal} among the {count} visible GPUs")
    device = call("cuDeviceGet", ordinal)
    major, minor = (
        call("cuDeviceGetAttribute", getattr(cu.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}"), device)
        for name in ("COMPUTE_CAPABILITY_MAJOR", "COMPUTE_CAPABILITY_MINOR")
    )
    name = call("cuDeviceGetName", 256, device).split(b"\0")[0].decode()
    return GpuInfo(ordinal, name, 10 * major + minor, call("cuDriverGetVersion"))


class Allocation:
    """A block of device memory."""

    def __init__(self, size: int) -> None:
        self.size = size
        self.address = int(call("cuMemAlloc", max(size, 1)))

    def free(self) -> None:
        if self.address:
            address, self.address = self.address, 0
            call("cuMemFree", address)


class Graph:
    """An instantiated CUDA graph."""

    def __init__(self, executable: Any) -> None:
        self.executable = executable

    def drop(self) -> None:
        if self.executable:
            executable, self.executable = self.executable, None
            call("cuGraphExecDestroy", executable)


@dataclass
class _Slot:
    """Page-locked memory for the uploads before one queued read-back, and for that read-back."""

    uploads: np.ndarray
    read_back: np.ndarray
    event: Any
    in_use: bool = False


class Gpu:
    """One GPU's primary context, and one stream on which all of our work runs in order."""

    STAGING_BYTES = 2**20
    READ_BACK_BYTES = 2**16
    SLOTS = 3  # two pending read-backs, and the one before them, whose event their times start from

    def __init__(self, info: GpuInfo) -> None:
        self.info = info
        self._device = call("cuDeviceGet", info.ordinal)
        count = cu.CUdevice_attribute.CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT
        self._multiprocessors = call("cuDeviceGetAttribute", count, self._device)
        self._context = call("cuDevicePrimaryCtxRetain", self._device)
        self._owned = ExitStack()
        self._staged, self._has_read = 0, False
        try:
            with self.active():
                self.stream = call("cuStreamCreate", cu.CUstream_flags.CU_STREAM_NON_BLOCKING)
                self._owned.callback(call, "cuStreamDestroy", self.stream)
                self._slots = deque(self._new_slot() for _ in range(self.SLOTS))
        except BaseException:
            self.close()
            raise

    def _new_slot(self) -> _Slot:
        size = self.STAGING_BYTES + self.READ_BACK_BYTES
        pinned = int(call("cuMemAllocHost", size))
        self._owned.callback(call, "cuMemFreeHost", pinned)
        event = call("cuEventCreate", 0)
        self._owned.callback(call, "cuEventDestroy", event)
        memory = np.ctypeslib.as_array((ctypes.c_uint8 * size).from_address(pinned))
        return _Slot(memory[: self.STAGING_BYTES], memory[self.STAGING_BYTES :], event)

    @contextmanager
    def active(self) -> Iterator[None]:
        """Makes our context current on this thread, and then puts back the caller's."""
        call("cuCtxPushCurrent", self._context)
        try:
            yield
        finally:
            call("cuCtxPopCurrent")

    def close(self) -> None:
        """Frees everything. After a fatal error each call fails, but is still made: the release resets the GPU."""
        with suppress(CudaError), self.active():
            self._owned.close()
        with suppress(CudaError):
            call("cuDevicePrimaryCtxRelease", self._device)

    def free_memory(self) -> int:
        return int(call("cuMemGetInfo")[0])

    def allocate(self, size: int) -> Allocation:
        allocation = Allocation(size)
        self._owned.callback(allocation.free)
        return allocation

    def load(self, image: bytes, name: str, shared_bytes: int = 0, *, prefer_shared: bool = False) -> Any:
        """Loads a kernel, which may then be launched with up to `shared_bytes` of dynamic shared memory."""
        module = call("cuModuleLoadData", np.frombuffer(image, np.uint8).ctypes.data)
        self._owned.callback(call, "cuModuleUnload", module)
        function = call("cuModuleGetFunction", module, name.encode())
        if shared_bytes:
            check("cuFuncSetAttribute", allow_shared_bytes(function, shared_bytes))
        if prefer_shared:
            check("cuFuncSetAttribute", prefer_shared_memory(function))
        return function

    def launch(
        self, function: Any, shape: Plugin | LaunchKernel, addresses: Sequence[int], *, overlap: bool = False
    ) -> None:
        grid = shape.grid
        if shape.blocks_per_sm:
            grid = persistent_grid(grid[0], shape.blocks_per_sm, self._multiprocessors)
        check("cuLaunchKernel", launch(function, shape, addresses, self.stream, overlap=overlap, grid=grid))

    def zero(self, allocation: Allocation) -> None:
        call("cuMemsetD8Async", allocation.address, 0, allocation.size, self.stream)

    def copy(self, target: int, source: int, size: int) -> None:
        call("cuMemcpyDtoDAsync", target, source, size, self.stream)

    def upload(self, address: int, array: np.ndarray) -> None:
        """Copies an array to the GPU. Small ones go through page-locked memory, so that the host does not wait.

        It waits for the others: where a GPU can read any host memory, the driver need not copy them first.
        """
        data = np.ascontiguousarray(array).reshape(-1).view(np.uint8)
        if fits := self._staged + len(data) <= self.STAGING_BYTES:
            staged = self._slots[0].uploads[self._staged : self._staged + len(data)]
            staged[:] = data
            self._staged += len(data)
            data = staged
        if len(data):
            call("cuMemcpyHtoDAsync", address, data.ctypes.data, len(data), self.stream)
        if not fits:
            self.wait()

    def download(self, address: int, size: int) -> np.ndarray:
        """Copies bytes to the host through page-locked memory. Uploads staged there are earlier in the stream."""
        data = np.empty(size, np.uint8)
        for at in range(0, size, self.STAGING_BYTES):
            part = self._slots[0].uploads[: size - at]
            call("cuMemcpyDtoHAsync", part.ctypes.data, address + at, len(part), self.stream)
            self.wait()
            data[at : at + len(part)] = part
        return data

    def download_later(self, address: int, size: int) -> Callable[[], tuple[np.ndarray, float]]:
        """Queues a copy to the host, and returns a function that waits for that copy and for no later work.

        The function gives the bytes, and the GPU's seconds since the copy before: infinity for the first.
        """
        if size > self.READ_BACK_BYTES:
            raise ValueError(f"a queued read-back takes at most {self.READ_BACK_BYTES} bytes, not {size}")
        slot, before = self._slots[0], self._slots[-1] if self._has_read else None
        call("cuMemcpyDtoHAsync", slot.read_back.ctypes.data, address, size, self.stream)
        call("cuEventRecord", slot.event, self.stream)
        slot.in_use = self._has_read = True
        if self._slots[
            1
        ].in_use:  # nobody waited for it, as after Ctrl-C, so its uploads may still be pending
            call("cuEventSynchronize", self._slots[1].event)
        self._slots.rotate(-1)
        self._staged = 0

        def finish() -> tuple[np.ndarray, float]:
            call("cuEventSynchronize", slot.event)
            slot.in_use = False
            seconds = call("cuEventElapsedTime", before.event, slot.event) / 1000 if before else math.inf
            return slot.read_back[:size].copy(), seconds

        return finish

    def wait(self) -> None:
        call("cuStreamSynchronize", self.stream)
        self._staged = 0

    def milliseconds(self, enqueue: Callable[[], None]) -> float:
        """How long the GPU takes over what `enqueue` puts on the stream."""
        with ExitStack() as stack:
            events = []
            for _ in range(2):
                events.append(call("cuEventCreate", 0))
                stack.callback(call, "cuEventDestroy", events[-1])
            call("cuEventRecord", events[0], self.stream)
            enqueue()
            call("cuEventRecord", events[1], self.stream)
            self.wait()
            return float(call("cuEventElapsedTime", *events))

    def capture(self, enqueue: Callable[[], None]) -> Graph:
        """Records what `enqueue` puts on the stream, without running it."""
        call("cuStreamBeginCapture", self.stream, cu.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_THREAD_LOCAL)
        try:
            enqueue()
        except BaseException:
            with suppress(CudaError):  # ending a broken capture fails, but it does release the stream
                call("cuGraphDestroy", call("cuStreamEndCapture", self.stream))
            raise
        recording = call("cuStreamEndCapture", self.stream)
        try:
            graph = Graph(call("cuGraphInstantiate", recording, 0))
            self._owned.callback(graph.drop)  # on closing, before the memory that it uses is freed
            return graph
        finally:
            call("cuGraphDestroy", recording)

    def replay(self, graph: Graph) -> None:
        call("cuGraphLaunch", graph.executable, self.stream)
