"""The `cuda` device: TensorRT engines and our kernels on one stream, each static program in one graph."""

import logging
from collections.abc import Iterable
from contextlib import AbstractContextManager, suppress
from typing import Any

import numpy as np

from oar_plugins.dtypes import DTYPES

from ...artifact import Artifact, aligned
from ...artifact.program import ALIGNMENT, MAX_LANES, Copy, Dims, LaunchKernel, RunEngine, Step, View
from ...errors import DeviceError
from ..base import Device, PendingRead
from . import buckets, suitability
from .driver import LESS_FOR_DETECTOR, Allocation, CudaError, Gpu, Graph, OutOfMemoryError, find_gpu
from .float32 import check_float32
from .kernel_choice import choose_kernels
from .ranges import named_range
from .tensorrt import Context, Plans

log = logging.getLogger("oar")

MIN_PDL_ARCHITECTURE = 90  # the first architecture with programmatic dependent launch


class CudaDevice(Device):
    """Runs programs on a GPU. Buffers are allocated and graphs captured at load, so a request allocates nothing."""

    queue_depth = 8

    def __init__(
        self,
        artifact: Artifact,
        ordinal: int = 0,
        *,
        graph: bool = True,
        lanes: int | None = 1,
        kernels: str = "auto",
    ) -> None:
        super().__init__(artifact)
        self.name = f"cuda:{ordinal}"
        self._advice = None if "max_context" in artifact.manifest.limits else LESS_FOR_DETECTOR
        info = find_gpu(ordinal)
        suitability.check_gpu(artifact, info)
        self._plans = Plans(artifact, info)
        self._places: dict[str, tuple[Allocation, int]] = {}  # by buffer or weight, with the byte offset
        self._architecture = suitability.best_cubin(artifact.manifest.kernel_targets, info)
        self._can_overlap = (self._architecture or 0) >= MIN_PDL_ARCHITECTURE
        self._steps: dict[str, tuple[Step, ...]] = {}  # the list that each program runs
        self._functions: dict[str, Any] = {}
        self._contexts: dict[tuple[str, int, bool], Context] = {}  # by program, step, and whether for buckets
        self._buckets: dict[str, list[Dims]] = {}  # by program
        self._graphs: dict[str, Graph] = {}
        self._ranges = {name: named_range(name) for name in self.programs}
        self._graph = graph
        self.gpu = Gpu(info)
        try:
            with self.active():
                self._load(lanes, kernels)
        except BaseException:
            self.close()
            raise

    def active(self) -> AbstractContextManager[None]:
        return self.gpu.active()

    def padded_rows(self, rows: int) -> int:
        if self.capabilities.unmask:  # its prefill's mask is written for the real rows alone
            return rows
        sizes = [dims["rows"] for dims in self._buckets.get("prefill", ()) if not dims["past"]]
        return min((size for size in sizes if size >= rows), default=rows)

    def write(self, buffer: str, rows: np.ndarray, at: int = 0) -> None:
        spec = self.buffers[buffer]
        if rows.shape[1:] != spec.shape[1:]:
            raise ValueError(f"{buffer} is {spec}, and cannot take {rows.shape}")
        self.gpu.upload(self._address(View(buffer, at, len(rows)), {}), np.asarray(rows, DTYPES[spec.dtype]))

    def read(self, buffer: str, rows: int | None = None, at: int = 0) -> np.ndarray:
        spec = self.buffers[buffer]
        rows = spec.shape[0] if rows is None else rows
        data = self.gpu.download(self._address(View(buffer, at, rows), {}), rows * spec.row_bytes)
        return data.view(DTYPES[spec.dtype]).reshape(rows, *spec.shape[1:])

    def read_later(self, buffer: str, rows: int) -> PendingRead:
        spec = self.buffers[buffer]
        pending = self.gpu.download_later(self._address(View(buffer, 0, rows), {}), rows * spec.row_bytes)

        def finish() -> tuple[np.ndarray, float]:
            data, seconds = pending()
            return data.view(DTYPES[spec.dtype]).reshape(rows, *spec.shape[1:]), seconds

        return finish

    def copy(self, source: View, target: View) -> None:
        self._enqueue_step(Copy(source, target), {}, ("", 0, False), overlap=False)

    def run(self, program: str, **dims: int) -> None:
        with self._ranges[program]:
            if graph := self._graphs.get(program):
                self.gpu.replay(graph)
                return
            self._enqueue(program, dims)

    def run_steps(self, program: str, index: int, steps: Iterable[Step]) -> None:
        """Runs a static program's step `index`, or the fused steps in its place, with no graph and no overlap."""
        for step in steps:
            self._enqueue_step(step, {}, (program, index, False), overlap=False)

    def wait(self) -> None:
        self.gpu.wait()

    def clear(self, buffer: str) -> None:
        self.gpu.zero(self._places[buffer][0])

    def use_steps(self, *, fused: bool) -> None:
        """Prepares and captures every program, with its fused steps if they are wanted and it has any."""
        for buffer in self.buffers:
            self.clear(buffer)  # zeroed buffers hold an idle sequence, so that the first run is harmless
        for name, program in self.programs.items():
            steps = program.fused if fused and program.fused else program.steps
            if self._steps.get(name) is not steps:
                self._prepare(name, steps)

    def close(self) -> None:
        with suppress(CudaError), self.active():
            with suppress(CudaError):
                self.wait()
                self._plans.save_cache()
            for graph in self._graphs.values():
                with suppress(CudaError):  # before the engines that it captured
                    graph.drop()
            self._plans.close()
        self.gpu.close()

    def _load(self, lanes: int | None, kernels: str) -> None:
        artifact, gpu = self.artifact, self.gpu
        suitability.check_memory(artifact, gpu.info, gpu.free_memory())
        self._fit_lanes(lanes)
        self._specs = artifact.specs | self.buffers
        self._scratch = gpu.allocate(aligned(max(self._plans.load(), 1)))
        # An input with no rows would otherwise lie at an output's address, which TensorRT forbids.
        self._empty = gpu.allocate(ALIGNMENT)
        for buffer in self.buffers:
            self._places[buffer] = gpu.allocate(self.buffers[buffer].nbytes), 0
        weights, offset = gpu.allocate(artifact.device_memory.weights), 0
        for name, tensor in artifact.weights.items():
            self._places[name] = weights, offset
            gpu.upload(weights.address + offset, tensor.map())
            offset += aligned(tensor.spec.nbytes)

        # Without graphs the host's launches decide the times, so such a choice must not bind later loads.
        choice_file = self._plans.cache_file.with_suffix(".json")
        self.kernels = choose_kernels(self, kernels, choice_file, remember=self._graph)
        check_float32(self)
        for buffer in self.buffers:
            self.clear(buffer)
        self.wait()
        self._plans.save_cache()

    def _prepare(self, name: str, steps: tuple[Step, ...]) -> None:
        self._steps.pop(name, None)
        if graph := self._graphs.pop(name, None):
            self.wait()
            graph.drop()
        for index, step in enumerate(steps):
            if isinstance(step, RunEngine) and (name, index, False) not in self._contexts:
                self._contexts[name, index, False] = self._plans.context(step.engine)
            elif isinstance(step, LaunchKernel) and step.kernel not in self._functions:
                self._functions[step.kernel] = self._load_kernel(step)
        self._steps[name] = steps
        if not self.programs[name].static:
            return self._warm_up(name)
        self.run(name)  # TensorRT needs a warm-up before a capture
        if self._graph:
            self._capture(name)

    def _load_kernel(self, step: LaunchKernel) -> Any:
        steps = (each for program in self.programs.values() for each in program.steps + program.fused)
        launches = [each for each in steps if isinstance(each, LaunchKernel)]
        shared_bytes = max(each.shared_bytes for each in launches if each.kernel == step.kernel)
        # Kernels that split shared memory and L1 differently cannot share a multiprocessor. Those of an older
        # artifact, which are not persistent, need their L1.
        prefer_shared = self._can_overlap and step.overlaps and any(each.blocks_per_sm for each in launches)
        image = self.artifact.kernel(step.kernel, self._architecture)
        return self.gpu.load(image, step.plugin.name, shared_bytes, prefer_shared=prefer_shared)

    def _warm_up(self, name: str) -> None:
        """Runs a program of varying size on its generic kernels, and then at each bucket's size."""
        program = self.programs[name]
        profile = buckets.profiles(self.artifact, program)
        smallest = buckets.smallest(program, profile)
        sizes = buckets.buckets(program, profile) if self._plans.takes_buckets else []
        self.run(name, **smallest)
        for index, step in enumerate(program.steps if sizes else ()):
            if isinstance(step, RunEngine):
                self._contexts[name, index, True] = self._plans.context(step.engine, for_buckets=True)
        self._buckets[name] = sizes
        for dims in sizes:
            self.run(name, **{**smallest, **dims, "end": dims.get("past", 0)})

    def _fit_lanes(self, wanted: int | None) -> None:
        """Plans the lanes. Left to choose, it takes at most half of the memory that one lane would leave free."""
        alone = sum(spec.nbytes for spec in self.buffers.values())
        spare = self.gpu.free_memory() - self.artifact.device_memory.total
        for lanes in [wanted] if wanted else range(MAX_LANES, 0, -1):
            self.plan_lanes(lanes)
            extra = sum(spec.nbytes for spec in self.buffers.values()) - alone
            if extra <= (spare if wanted else spare // 2):
                return
        raise DeviceError(
            f"{wanted} lanes need {extra / 1e9:.2f} GB more than one, and {self.gpu.info} has "
            f"{spare / 1e9:.2f} GB to spare. Lower --lanes."
        )

    def _address(self, view: View, dims: Dims) -> int:
        spec, span = self._specs[view.buffer], view.span(dims)
        if not 0 <= span.start <= span.stop <= spec.shape[0]:
            raise ValueError(f"rows {span.start} to {span.stop} lie outside {view.buffer}, which is {spec}")
        allocation, offset = self._places[view.buffer]
        return allocation.address + offset + span.start * spec.row_bytes

    def _enqueue(self, program: str, dims: Dims) -> None:
        in_bucket = any(bucket.items() <= dims.items() for bucket in self._buckets.get(program, ()))
        previous_overlaps = False
        for index, step in enumerate(self._steps[program]):
            overlaps = self._can_overlap and isinstance(step, LaunchKernel) and step.overlaps
            self._enqueue_step(step, dims, (program, index, in_bucket), overlaps and previous_overlaps)
            previous_overlaps = overlaps

    def _enqueue_step(self, step: Step, dims: Dims, context: tuple[str, int, bool], overlap: bool) -> None:
        match step:
            case RunEngine():
                self._enqueue_engine(self._contexts[context], step, dims)
            case LaunchKernel():
                addresses = [self._address(view, dims) for view in step.args]
                self.gpu.launch(self._functions[step.kernel], step, addresses, overlap=overlap)
            case Copy():
                span = step.source.span(dims)
                size = (span.stop - span.start) * self._specs[step.source.buffer].row_bytes
                self.gpu.copy(self._address(step.target, dims), self._address(step.source, dims), size)

    def _enqueue_engine(self, context: Context, step: RunEngine, dims: Dims) -> None:
        for i, view in enumerate(step.inputs):
            row_shape = self._specs[view.buffer].shape[1:]
            shape = (dims[view.rows], *row_shape) if isinstance(view.rows, str) else None
            address = self._empty.address if shape and not shape[0] else self._address(view, dims)
            context.bind(f"in{i}", address, shape)
        for i, view in enumerate(step.outputs):
            context.bind(f"out{i}", self._address(view, dims))
        context.enqueue(self._scratch.address, self._scratch.size, int(self.gpu.stream))

    def _capture(self, program: str) -> None:
        steps = self._steps[program]
        contexts = [
            self._contexts[program, i, False] for i, step in enumerate(steps) if isinstance(step, RunEngine)
        ]
        self.wait()  # a failure of the warm-up is a real one, and must not pass for a refused capture
        try:
            if not all(context.capturable(int(self.gpu.stream)) for context in contexts):
                raise DeviceError("TensorRT says that one of its engines cannot be captured.")
            self._graphs[program] = self.gpu.capture(lambda: self._enqueue(program, {}))
        except DeviceError as error:
            reason = error.summary if isinstance(error, CudaError) else str(error)
            if isinstance(error, OutOfMemoryError):
                reason += f". {self._advice or error.advice}"
            log.warning(
                "%s runs without a CUDA graph, more slowly and with the same tokens: %s", program, reason
            )
