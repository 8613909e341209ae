"""Runs a program's fused steps. The decoder's layers are one call, and the small kernels around them are twins."""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np

from oar_plugins import Argmax, Attention
from oar_plugins.delta_net import DeltaNet
from oar_plugins.dtypes import FLOATS
from oar_plugins.fused import Matmul, NormRows
from oar_plugins.plugin import ANY
from oar_plugins.state import ALL_MASKED, ROW, word_of
from oar_plugins.stepping import Stage

from ....artifact.program import TEMPORARY, Copy, LaunchKernel, Spec, Step, View
from ....errors import ArtifactError
from ..paged_cache import BLOCK_SIZE
from . import attention, delta_net, matmul, norm
from .code import CACHE_LINE
from .launch import Launch, Workers

Generated = Matmul | NormRows | Attention | DeltaNet
RowCount = Callable[[], int | None]  # of the rows that need computing, or None for all


class FusedSteps:
    """The threads and the float32 activations that a device's fused programs share."""

    def __init__(
        self, buffers: dict[str, Spec], array_of: Callable[[View], np.ndarray], threads: int
    ) -> None:
        """`array_of` gives the device's own buffers and weights, and a pool of the KV cache as its blocks."""
        self._buffers, self._device_array, self.workers = buffers, array_of, Workers(threads)
        self._arrays: dict[tuple[str, tuple[int, ...]], np.ndarray] = {}

    def actions(self, steps: Sequence[Step]) -> Iterator[Callable[[], None]]:
        """What runs the steps, in order."""
        live = self._live_rows(steps[0])
        for generated, run in itertools.groupby(steps, _is_generated):
            if generated:
                launches = [each for step in run for each in self.launches(*self._arguments(step))]
                yield partial(_on_rows, self.workers.bind(launches), live)
            else:
                yield from (self._twin(step, live) for step in run)

    def launches(self, plugin: Generated, arrays: dict[str, np.ndarray]) -> list[Launch]:
        """One kernel's launches, on its arguments by name."""
        _check_sizes(plugin, arrays)
        if isinstance(plugin, Matmul):
            return matmul.launches(plugin, arrays, self._scratch, self.workers.threads)
        if isinstance(plugin, NormRows):
            return norm.launches(plugin, arrays)
        if isinstance(plugin, DeltaNet):
            return delta_net.launches(plugin, arrays)
        return attention.launches(plugin, arrays, self._scratch)

    def close(self) -> None:
        self.workers.close()
        self._arrays.clear()

    def _twin(self, step: Step, live: RowCount) -> Callable[[], None]:
        if isinstance(step, Copy):
            return partial(np.copyto, self._array(step.target), self._array(step.source))
        plugin, arrays = self._arguments(step)
        if isinstance(plugin, Argmax):
            return partial(_argmax, plugin, live, *arrays.values())
        return partial(plugin.twin, *arrays.values())

    def _arguments(self, step: Step) -> tuple[Any, dict[str, np.ndarray]]:
        assert isinstance(step, LaunchKernel), "fused steps run no network"
        pairs = zip(step.plugin.params, step.args, strict=True)
        return step.plugin, {
            param.name: self._array(view) for param, view in pairs if param.role != "workspace"
        }

    def _live_rows(self, first: Step) -> RowCount:
        """Counts the rows that hold a token. `Stage` puts them first, and no result of the others is used."""
        if not (isinstance(first, LaunchKernel) and type(first.plugin) is Stage):
            return lambda: None
        visible = self._arguments(first)[1]["rows"][:, word_of(ROW, "visible")]
        return lambda: int(np.count_nonzero(visible))

    def _array(self, view: View) -> np.ndarray:
        spec = self._buffers.get(view.buffer)
        if spec and view.buffer.startswith(TEMPORARY) and spec.dtype in FLOATS:
            return self._scratch(view.buffer, spec.shape)[view.span({})]
        return self._device_array(view)

    def _scratch(self, name: str, shape: tuple[int, ...]) -> np.ndarray:
        """A float32 array that starts at a cache line, since a vector across two is slower to load."""
        if (name, shape) not in self._arrays:
            memory = np.zeros(math.prod(shape) + CACHE_LINE // 4, np.float32)
            start = -memory.ctypes.data % CACHE_LINE // 4
            self._arrays[name, shape] = memory[start : start + math.prod(shape)].reshape(shape)
        return self._arrays[name, shape]


def _is_generated(step: Step) -> bool:
    return isinstance(step, LaunchKernel) and isinstance(step.plugin, Generated)


def _check_sizes(plugin: Generated, arrays: dict[str, np.ndarray]) -> None:
    """Refuses an array that is too small for its kernel, since generated code checks no bounds."""
    for param in (param for param in plugin.params if param.name in arrays):
        array, (rows, *shape) = arrays[param.name], param.shape
        if param.name in ("keys", "values"):
            shape.append(BLOCK_SIZE)
        size = (len(array) if rows == ANY else rows) * math.prod(shape)
        if not (array.flags.c_contiguous and 0 < size <= array.size):
            raise ArtifactError(
                f"The artifact gives {plugin.name} a {param.name} of shape {array.shape}, not {param.shape}. "
                "Build it again, or use --kernels tensorrt."
            )


def _on_rows(run: Callable[[int | None], None], live: RowCount) -> None:
    if (rows := live()) != 0:
        run(rows)


def _argmax(
    plugin: Argmax, live: RowCount, logits: np.ndarray, choices: np.ndarray, logprobs: np.ndarray
) -> None:
    """Runs `Argmax` on the live rows. The others' logits are stale, so they get no choice for `Sample` to redraw."""
    choices[:] = ALL_MASKED
    plugin.twin(logits[: live()], choices, logprobs)
