"""A libcuda.so.1 that the real cuda.bindings load. Work waits for a sync, and capture follows CUDA's rules."""

import ctypes
import inspect
import itertools
import threading
import traceback
import weakref
from collections import Counter, defaultdict
from dataclasses import dataclass

import numpy as np
from cuda.bindings.driver import CUfunction_attribute, CUlaunchAttributeID, CUresult

from oar_plugins import nvrtc
from oar_runtime.artifact import Artifact
from oar_runtime.artifact.program import LaunchKernel

from . import host
from .memory import Fault, Memory

# cuda.bindings asks for every function through this one.
LOADER = """
extern "C" {
void* (*resolve)(const char*);
int cuGetProcAddress_v2(const char* name, void** function, int, unsigned long long, int* status) {
  *function = resolve(name);
  if (status) *status = 0;
  return 0;
}
}
"""
NEED_NO_CONTEXT = ("cuInit", "cuDriver", "cuDevice", "cuCtxPush", "cuCtxPop")
FORBIDDEN_IN_CAPTURE = ("cuMemAlloc", "cuMemAllocHost", "cuMemFree", "cuMemFreeHost", "cuStreamSynchronize")
# Calls that may need memory. Launches are among them, because CUDA loads code and grows stacks lazily.
ALLOCATING = (
    *("cuInit", "cuDevicePrimaryCtxRetain", "cuStreamCreate", "cuMemAlloc", "cuMemAllocHost"),
    *("cuModuleLoadData", "cuModuleGetFunction", "cuLaunchKernel", "cuLaunchKernelEx", "cuEventCreate"),
    *("cuStreamBeginCapture", "cuStreamEndCapture", "cuGraphInstantiate", "cuGraphLaunch"),
)
READ_BACK = ("cuMemcpyDtoHAsync", "cuEventRecord", "cuEventSynchronize", "cuEventElapsedTime")  # a round's
CONTEXT = 0xC0DE
MAX_SHARED_BYTES = 99 * 1024  # of a block, on sm_86, sm_89 and sm_120


class Status(Exception):
    def __init__(self, name):
        self.code = int(getattr(CUresult, f"CUDA_ERROR_{name}"))


@dataclass
class SimulatedGpu:
    name: str = "Simulated GPU"
    architecture: int = 89
    driver: int = 13050
    multiprocessors: int = 6  # few, since each block of a persistent kernel takes time
    memory: int = 8 * 10**9


@dataclass
class Function:
    name: str
    library: ctypes.CDLL
    architecture: int | None  # of its cubin
    max_shared: int = 24 * 1024  # of dynamic shared memory; it shares the default 48 kB with the static


class LaunchConfig(ctypes.Structure):
    _fields_ = (
        ("sizes", ctypes.c_uint * 7),
        ("stream", ctypes.c_uint64),
        ("attributes", ctypes.c_uint64),
        ("count", ctypes.c_uint),
    )


def put(pointer, value, kind=ctypes.c_uint64):
    kind.from_address(pointer).value = value


def int32(register):
    return register & 0xFFFFFFFF


class Driver:
    """Methods named cu... are the driver's. Every argument arrives as a 64-bit integer."""

    def __init__(self):
        self.images = {}  # a cubin or PTX to its source and architecture
        self.reset(None)
        self._callbacks = {}
        self._library = host.compile_library(LOADER, "-Wl,-soname,libcuda.so.1")
        self._resolver = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_char_p)(self._resolve)
        put(ctypes.addressof(ctypes.c_void_p.in_dll(self._library, "resolve")), _address(self._resolver))

        # Cubins are opaque, so note what each was made from as it is compiled, or read from an artifact.
        compile_kernel, read_kernel = nvrtc.compile_kernel, Artifact.kernel

        def compile_and_remember(source, architecture):
            compiled = compile_kernel(source, architecture)
            self.images |= {compiled.cubin: (source, architecture), compiled.ptx: (source, None)}
            return compiled

        def read_and_remember(artifact, name, architecture):
            programs = artifact.manifest.programs.values()
            steps = (step for program in programs for step in program.steps + program.fused)
            plugin = next(
                step.plugin for step in steps if isinstance(step, LaunchKernel) and step.kernel == name
            )
            data = read_kernel(artifact, name, architecture)
            self.images[data] = (plugin.source(), architecture)
            return data

        nvrtc.compile_kernel, Artifact.kernel = compile_and_remember, read_and_remember

    def reset(self, gpu):
        self.gpu, self.backwards = gpu, False
        self.grids, self.carveouts = {}, {}  # by kernel: its last launch's, and the percentage it prefers
        self.calls, self.launched = (
            Counter(),
            Counter(),
        )  # by the driver's function, and by our kernel or "engine"
        self.clock, self.microseconds = 0, {"engine": 10}  # what a kernel takes, by name, if it is not 1
        self.tamper = lambda source: source  # changes kernels as they are loaded
        self.left_queued, self._recorded = [], {}
        self.read_back_bytes = self.copied_bytes = 0
        self.failures = {}  # a function's name to (calls to let pass, the error's name)
        self.requests = []  # each call that may need memory, TensorRT's too, by name
        self.starved = ()  # the indices in that list of those that get none
        self.tensorrt = weakref.WeakSet()  # its live objects
        self.faults = []  # mistakes of ours, which a test must not leave behind
        self.memory, self.pinned = Memory(), Memory()
        self.retained, self.broken = 0, False
        self.streams, self.captures, self.objects = {}, {}, {}
        self._current = defaultdict(list)
        self._handles = itertools.count(0x1000)

    def leaks(self):
        held = {
            "allocations": len(self.memory.blocks) + len(self.pinned.blocks),
            "streams": len(self.streams),
            "TensorRT objects": len(self.tensorrt),
            "contexts": self.retained + sum(map(len, self._current.values())),
            **Counter(kind for kind, _ in self.objects.values()),
        }
        return {kind: count for kind, count in held.items() if count}

    @property
    def has_context(self):
        return bool(self._current[threading.get_ident()])

    def enqueue(self, stream, work):
        if stream in self.captures:
            if self.captures[stream] is None:
                raise Status("STREAM_CAPTURE_INVALIDATED")
            self.captures[stream].append(work)
        elif stream in self.streams:
            self.streams[stream].append(work)
        else:
            raise Fault("work was put on the default stream, or on one that is gone")

    def spend(self, name):
        self.launched[name] += 1
        self.clock += self.microseconds.get(name, 1)

    def runs_out(self, name):
        self.requests.append(name)
        if out := len(self.requests) - 1 in self.starved:
            self.invalidate_captures()
        return out

    def invalidate_captures(self):
        self.captures = dict.fromkeys(self.captures)

    def _resolve(self, name):
        name = {"cuGraphInstantiateWithFlags": "cuGraphInstantiate"}.get(name.decode(), name.decode())
        if not (method := getattr(self, name, None)):
            return None
        if name not in self._callbacks:
            kind = ctypes.CFUNCTYPE(
                ctypes.c_int, *[ctypes.c_uint64] * len(inspect.signature(method).parameters)
            )
            self._callbacks[name] = kind(lambda *arguments: self._call(name, arguments))
        return _address(self._callbacks[name])

    def _call(self, name, arguments):
        self.calls[name] += 1
        try:
            if name in ALLOCATING and self.runs_out(name):
                if name == "cuStreamEndCapture":  # it ends the capture even when it fails
                    self.captures.pop(arguments[0])
                raise Status("OUT_OF_MEMORY")
            if name in self.failures:
                passes, error = self.failures[name]
                self.failures[name] = (passes - 1, error)
                if passes == 0:
                    self.invalidate_captures()
                    self.broken = error == "ILLEGAL_ADDRESS"
                    raise Status(error)
            if not name.startswith(NEED_NO_CONTEXT):
                if not self.has_context:
                    raise Fault(f"{name} was called with no current context")
                if self.broken:
                    raise Status("ILLEGAL_ADDRESS")
            if self.captures and name in FORBIDDEN_IN_CAPTURE:
                self.invalidate_captures()
                raise Status("STREAM_CAPTURE_UNSUPPORTED")
            getattr(self, name)(*arguments)
        except Status as status:
            return status.code
        except Exception:
            self.faults.append(traceback.format_exc())
            self.broken = True
            return int(CUresult.CUDA_ERROR_ILLEGAL_ADDRESS)
        return 0

    def _create(self, pointer, kind, value):
        handle = next(self._handles)
        self.objects[handle] = (kind, value)
        put(pointer, handle)

    def _get(self, handle, kind):
        if self.objects.get(handle, (None,))[0] != kind:
            raise Fault(f"{handle:#x} is not a live {kind}")
        return self.objects[handle][1]

    def _destroy(self, handle, kind):
        self._get(handle, kind)
        del self.objects[handle]

    # Devices and contexts

    def cuInit(self, flags):
        if self.gpu is None:
            raise Status("NO_DEVICE")

    def cuDriverGetVersion(self, out):
        put(out, self.gpu.driver if self.gpu else 13050, ctypes.c_int)

    def cuDeviceGetCount(self, out):
        put(out, 1, ctypes.c_int)

    def cuDeviceGet(self, out, ordinal):
        if int32(ordinal):
            raise Status("INVALID_DEVICE")
        put(out, 0, ctypes.c_int)

    def cuDeviceGetName(self, out, size, device):
        ctypes.memmove(out, self.gpu.name.encode() + b"\0", len(self.gpu.name) + 1)

    def cuDeviceGetAttribute(self, out, attribute, device):
        major, minor = divmod(self.gpu.architecture, 10)
        put(out, {16: self.gpu.multiprocessors, 75: major, 76: minor}[int32(attribute)], ctypes.c_int)

    def cuDevicePrimaryCtxRetain(self, out, device):
        self.retained += 1
        put(out, CONTEXT)

    def cuDevicePrimaryCtxRelease(self, device):
        if self.retained == 0:
            raise Fault("the context was released more often than retained")
        self.retained -= 1
        if self.broken and self.retained == 0:  # the last release destroys the context and all it held
            self.memory, self.pinned, self.streams, self.objects, self.broken = (
                Memory(),
                Memory(),
                {},
                {},
                False,
            )

    def cuCtxPushCurrent(self, context):
        if context != CONTEXT or not self.retained:
            raise Status("INVALID_CONTEXT")
        self._current[threading.get_ident()].append(context)

    def cuCtxGetId(self, context, out):
        put(out, CONTEXT)

    def cuCtxGetDevice(self, out):
        put(out, 0, ctypes.c_int)

    def cuCtxPopCurrent(self, out):
        put(out, self._current[threading.get_ident()].pop())

    # Memory

    def cuMemGetInfo(self, free, total):
        put(free, self.gpu.memory - self.memory.used)
        put(total, self.gpu.memory)

    def cuMemAlloc(self, out, size):
        if size == 0 or size > self.gpu.memory - self.memory.used:
            raise Status("OUT_OF_MEMORY" if size else "INVALID_VALUE")
        put(out, self.memory.allocate(size))

    def cuMemFree(self, address):
        self.memory.free(address)

    def cuMemAllocHost(self, out, size):
        put(out, self.pinned.allocate(size))

    def cuMemFreeHost(self, address):
        self.pinned.free(address)

    def cuMemsetD8Async(self, address, value, size, stream):
        self.enqueue(stream, lambda: self.memory.bytes(address, size).fill(value & 0xFF))

    def cuMemcpyDtoDAsync(self, target, source, size, stream):
        def copy():
            self.copied_bytes += size
            np.copyto(self.memory.bytes(target, size), self.memory.bytes(source, size))

        self.enqueue(stream, copy)

    def cuMemcpyHtoDAsync(self, target, source, size, stream):
        """Memory is read when the copy runs. For pageable memory that is the latest that CUDA allows."""
        if self.pinned.find(source):
            self.enqueue(
                stream, lambda: np.copyto(self.memory.bytes(target, size), self.pinned.bytes(source, size))
            )
        else:
            data = np.frombuffer((ctypes.c_uint8 * size).from_address(source), np.uint8)
            self.enqueue(stream, lambda: np.copyto(self.memory.bytes(target, size), data))

    def cuMemcpyDtoHAsync(self, target, source, size, stream):
        if not self.pinned.find(target):
            raise Fault("a read-back went to memory that is not page-locked")
        self.read_back_bytes += size
        self.enqueue(
            stream, lambda: np.copyto(self.pinned.bytes(target, size), self.memory.bytes(source, size))
        )

    # Kernels

    def cuModuleLoadData(self, out, image):
        known = sorted(self.images, key=len)  # shortest first, so that no comparison reads past the image
        found = next((self.images[data] for data in known if _starts_with(image, data)), None)
        if found is None:
            raise Status("INVALID_IMAGE")
        source, built_for = found
        sm = self.gpu.architecture
        if built_for is None and self.gpu.driver < nvrtc.version():
            raise Status("UNSUPPORTED_PTX_VERSION")
        if built_for is not None and (built_for // 10 != sm // 10 or built_for > sm):
            raise Status("NO_BINARY_FOR_GPU")
        self._create(out, "module", (source, built_for, []))

    def cuModuleGetFunction(self, out, module, name):
        (source, built_for, functions), name = self._get(module, "module"), ctypes.string_at(name).decode()
        self._create(out, "function", Function(name, host.host_kernel(self.tamper(source), name), built_for))
        functions.append(ctypes.c_uint64.from_address(out).value)

    def cuModuleUnload(self, module):
        for function in self._get(module, "module")[2]:
            self._destroy(function, "function")
        self._destroy(module, "module")

    def cuFuncSetAttribute(self, function, attribute, value):
        if int32(attribute) == CUfunction_attribute.CU_FUNC_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT:
            self.carveouts[self._get(function, "function").name] = int32(value)
            return
        if int32(attribute) != CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES:
            raise Fault(f"function attribute {attribute} is not simulated")
        if int32(value) > MAX_SHARED_BYTES:
            raise Status("INVALID_VALUE")
        self._get(function, "function").max_shared = int32(value)

    def cuLaunchKernel(self, function, x, y, z, threads, ty, tz, shared, stream, parameters, extra):
        self._launch(
            function, [int32(n) for n in (x, y, z, threads, ty, tz, shared)], stream, parameters, False
        )

    def cuLaunchKernelEx(self, config, function, parameters, extra):
        config = LaunchConfig.from_address(config)
        attribute = (ctypes.c_int * 3).from_address(config.attributes)  # its id, padding, and its value
        overlap = CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
        if (config.count, attribute[0], attribute[2]) != (1, overlap, 1):
            raise Fault("only programmatic dependent launch is simulated")
        if (self._get(function, "function").architecture or 0) < 90:
            raise Fault("an overlapping launch ran code that was compiled without the wait")
        self._launch(function, list(config.sizes), config.stream, parameters, True)

    def _launch(self, function, sizes, stream, parameters, overlapping):
        (*grid, threads, ty, tz, shared), kernel = sizes, self._get(function, "function")
        fits = 1 <= threads <= 1024 and min(grid) >= 1 and max(grid[1:]) < 2**16 and ty == tz == 1
        if not fits or shared > kernel.max_shared:
            raise Status("INVALID_VALUE")
        self.grids[kernel.name] = tuple(grid)
        pointers = (ctypes.c_uint64 * kernel.library.host_arity()).from_address(parameters)
        arguments = [ctypes.c_uint64.from_address(pointer).value for pointer in pointers]

        def run():
            for address in arguments[: kernel.library.host_pointers()]:
                self.memory.bytes(address, 1)
            self._get(function, "function")
            self.spend(kernel.name)
            host.launch(kernel.library, arguments, grid, threads, self.backwards, shared, overlapping)

        self.enqueue(stream, run)

    # Events. The clock counts work, so that a test decides what is faster.

    def cuEventCreate(self, out, flags):
        self._create(out, "event", [])

    def cuEventDestroy(self, event):
        self._destroy(event, "event")

    def cuEventRecord(self, event, stream):
        times = self._get(event, "event")
        times.clear()
        self.enqueue(stream, lambda: times.append(self.clock))
        self._recorded[event] = stream, self.streams[stream][-1]

    def cuEventSynchronize(self, event):
        """Runs the stream as far as the event, and notes how much is left for the GPU while the host works."""
        self._get(event, "event")
        stream, record = self._recorded[event]
        queue = self.streams[stream]
        if record in queue:
            done = queue[: queue.index(record) + 1]
            del queue[: len(done)]
            for work in done:
                work()
        self.left_queued.append(len(queue))

    def cuEventElapsedTime(self, out, start, end):
        times = self._get(start, "event") + self._get(end, "event")
        if len(times) != 2:
            raise Status("NOT_READY")
        put(out, (times[1] - times[0]) / 1000, ctypes.c_float)

    # Streams and graphs

    def cuStreamCreate(self, out, flags):
        put(out, handle := next(self._handles))
        self.streams[handle] = []

    def cuStreamDestroy(self, stream):
        if self.streams.pop(stream):
            raise Fault("a stream was destroyed, and its memory freed, with work pending")

    def cuStreamSynchronize(self, stream):
        queue, self.streams[stream] = self.streams[stream], []
        for work in queue:
            work()
        self.left_queued.append(0)

    def cuStreamBeginCapture(self, stream, mode):
        if stream not in self.streams or stream in self.captures:
            raise Status("ILLEGAL_STATE")
        self.captures[stream] = []

    def cuStreamEndCapture(self, stream, out):
        if (recorded := self.captures.pop(stream)) is None:
            raise Status("STREAM_CAPTURE_INVALIDATED")
        self._create(out, "graph", recorded)

    def cuGraphInstantiate(self, out, graph, flags):
        self._create(out, "executable", list(self._get(graph, "graph")))

    def cuGraphDestroy(self, graph):
        self._destroy(graph, "graph")

    def cuGraphExecDestroy(self, executable):
        self._destroy(executable, "executable")

    def cuGraphLaunch(self, executable, stream):
        for work in self._get(executable, "executable"):
            self.enqueue(stream, work)


def _address(callback):
    return ctypes.cast(callback, ctypes.c_void_p).value


def _starts_with(address, data):
    pieces = range(0, len(data), 64)
    return all(ctypes.string_at(address + at, len(data[at : at + 64])) == data[at : at + 64] for at in pieces)
