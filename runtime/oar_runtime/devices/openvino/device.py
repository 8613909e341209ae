"""The `openvino` device: networks run in OpenVINO, fused steps through LLVM, and small kernels as their twins."""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AbstractContextManager, suppress
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from oar_plugins.dtypes import DTYPES

from ...artifact import Artifact
from ...artifact.program import POOLS, SELF_TEST, Copy, Dims, LaunchKernel, Step, View
from ...errors import DeviceError
from ..cores import default_threads
from ..cpu import threads as blas
from ..cpu.device import CpuDevice
from . import experts, library, model_cache, weights
from .kernel_choice import choose_kernels
from .lowering import Lowering, computed_in, has_attention, upcasts_weights
from .paged_cache import PagedPool
from .runner import ModelRunner
from .subgraphs import Partitioner, Subgraph, arrange

if TYPE_CHECKING:
    from .fused.steps import FusedSteps


class OpenVinoDevice(CpuDevice):
    """Compiles each model when a program first needs it. It computes in bf16 where the artifact and processor do."""

    name = "openvino"

    def __init__(
        self, artifact: Artifact, *, lanes: int | None = 1, threads: int | None = None, kernels: str = "auto"
    ) -> None:
        library.core()  # before a second thread could start it too
        self._bf16 = artifact.manifest.dtype == "bf16" and library.has_bf16()
        super().__init__(artifact, lanes=lanes, threads=threads or default_threads())
        self.dtype, self.min_batch_size = "bf16" if self._bf16 else "fp32", 2
        self.kernels = choose_kernels(artifact, kernels)
        self._config = {
            # With `dynamic`, each value keeps the type that it has on a GPU.
            "INFERENCE_PRECISION_HINT": "dynamic" if self._bf16 else "f32",
            "DYNAMIC_QUANTIZATION_GROUP_SIZE": 0,  # 8-bit weights do not make the activations 8-bit
            "KV_CACHE_PRECISION": "bf16" if self._bf16 else "f32",
            "INFERENCE_NUM_THREADS": self.threads,
            "ENABLE_HYPER_THREADING": threads is not None,  # by default, at most one thread a physical core
            "ENABLE_CPU_PINNING": False,  # other processes may share these cores
            "CPU_RUNTIME_CACHE_CAPACITY": 64,  # by default it keeps megabytes of code for every image size
        }
        self._pools = {
            name: PagedPool(shape, self._arrays.pop(name).dtype, self.lanes)
            for name, (_, shape) in self.buffers.items()
            if name.endswith(POOLS)
        }
        self._fused = self._fused_steps() if self.kernels.name == "fused" else None
        lowered = [
            name
            for name, each in self.programs.items()
            if name != SELF_TEST and not (self._fused and each.fused)
        ]
        self._partitioner = Partitioner(artifact, self.dtype, lowered)
        self._parts, self._groups = arrange(self._partitioner)
        subgraphs = [part for parts in self._parts.values() for part in parts if isinstance(part, Subgraph)]
        self._group_of = {
            each: i for i, model in enumerate(self._groups) for branch in model for each in branch
        }
        self._models: dict[int, ModelRunner] = {}
        self._compiler = ThreadPoolExecutor(1, "oar-compile")
        self._compiling: dict[int, Future[Any]] = {}
        self._experts = experts.ChunkRunner(self._config)
        # The programs that leave a second copy of packed weights in memory: at their first run, and at every run.
        packed = {name for each in subgraphs for name in each.packed}
        self._packing = self._programs_with(lambda each: bool(each.packed))
        self._rereading = self._programs_with(lambda each: any(view.buffer in packed for view in each.inputs))

    def active(self) -> AbstractContextManager[None]:
        """BLAS's threads would spin after a twin's matmul, on the cores that OpenVINO needs."""
        return blas.limited(1)

    def write(self, buffer: str, rows: np.ndarray, at: int = 0) -> None:
        if buffer not in self._pools:
            return super().write(buffer, rows, at)
        self._pools[buffer][at : at + len(rows)] = rows

    def read(self, buffer: str, rows: int | None = None, at: int = 0) -> np.ndarray:
        if buffer not in self._pools:
            return super().read(buffer, rows, at)
        return self._pools[buffer][at : None if rows is None else at + rows]

    def run(self, program: str, **dims: int) -> None:
        if program.startswith("vision"):
            self._compile_ahead()
        if program in self._rereading:  # so that the tower's pages are not resident beside these
            weights.release_pages(self.artifact)
        try:
            super().run(program, **dims)
        except RuntimeError as error:  # OpenVINO raises no other kind
            cause = str(error).strip().rpartition("\n")[2]
            raise DeviceError(
                f"OpenVINO failed in the {program} program: {cause}. Check free memory, or use --device cpu."
            ) from error
        if program in self._packing or program in self._rereading:
            self._packing.discard(program)
            weights.release_pages(self.artifact)

    def close(self) -> None:
        self._compiler.shutdown(cancel_futures=True)
        self._compiling.clear()
        super().close()
        self._models.clear()
        self._pools.clear()
        self._experts.close()
        if self._fused:
            self._fused.close()

    def _fused_steps(self) -> "FusedSteps":
        from .fused.steps import FusedSteps

        def array_of(view: View) -> np.ndarray:
            return self._pools[view.buffer].blocks if view.buffer in self._pools else self._view(view, {})

        return FusedSteps(self.buffers, array_of, library.threads_used(self._config))

    def _programs_with(self, holds: Callable[[Subgraph], bool]) -> set[str]:
        return {
            name
            for name, parts in self._parts.items()
            if any(isinstance(part, Subgraph) and holds(part) for part in parts)
        }

    def _buffer_type(self, dtype: str) -> np.dtype:
        return DTYPES[computed_in(dtype, self._bf16)]

    def _actions(self, program: str, dims: Dims) -> list[Callable[[], None]]:
        if self._fused and self.programs[program].fused:
            return list(self._fused.actions(self.programs[program].fused))
        return [
            self._runner(self._group_of[part]).bind(part, dims, partial(self._view, dims=dims), self._pools)
            if isinstance(part, Subgraph)
            else self._bind(part, dims)
            for part in self._parts[program]
        ]

    def _bind(self, step: Step, dims: Dims) -> Callable[[], None]:
        if isinstance(step, LaunchKernel) and isinstance(step.plugin, experts.Grouped):
            return partial(self._experts.run, step.plugin, *(self._view(view, dims) for view in step.args))
        if isinstance(step, Copy) and step.target.buffer in self._pools:
            source, pool = self._view(step.source, dims), self._pools[step.target.buffer]
            return partial(pool.__setitem__, step.target.span(dims), source)
        return super()._bind(step, dims)

    def _view(self, view: View, dims: Dims, lookup: bool = True) -> np.ndarray:
        """No weight is widened."""
        return super()._view(view, dims, True)

    def _compile_ahead(self) -> None:
        """Compiles an unfused decode step beside the tower's work. It is not cached, and takes only one core."""
        parts = self._parts.get(self.capabilities.plain_step, [])
        for number in (self._group_of[part] for part in parts if isinstance(part, Subgraph)):
            if number not in self._models and number not in self._compiling:
                with suppress(RuntimeError):  # a pool takes no work once the main thread has ended
                    self._compiling[number] = self._compiler.submit(self._compile, number)

    def _compile(self, number: int) -> Any:
        branches = self._groups[number]

        def lower() -> Any:
            constants = weights.constants(self.artifact)
            return Lowering(self.artifact, self._partitioner.network, constants, self._bf16).model(branches)

        # OpenVINO cannot import its own export of PagedAttention, and would import upcast weights as float32.
        if has_attention(branches) or upcasts_weights(self.artifact, branches, self._bf16):
            return library.core().compile_model(lower(), "CPU", self._config)
        return model_cache.compiled(self.artifact, self._partitioner.programs, number, lower, self._config)

    def _runner(self, number: int) -> ModelRunner:
        if number not in self._models:
            branches, ahead = self._groups[number], self._compiling.pop(number, None)
            model = ahead.result() if ahead else self._compile(number)
            inputs = enumerate(branches[0][0].inputs)
            own = {i: self._view(view, {}) for i, view in inputs if self.artifact.is_whole_weight(view)}
            self._models[number] = ModelRunner(model, branches, own)
            if any(branch[0].packed for branch in branches):
                weights.release_pages(self.artifact)
        return self._models[number]
