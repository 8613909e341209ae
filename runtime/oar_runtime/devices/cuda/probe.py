"""Fixed inputs on which the fused steps are compared with TensorRT's, and timed."""

from functools import partial
from typing import TYPE_CHECKING

import numpy as np

from oar_plugins.dtypes import DTYPES, FLOATS
from oar_plugins.plugin import OverLanes
from oar_plugins.state import OPTIONS, STATE, Status

from ...program import POOLS, STATES, TEMPORARY, LaunchKernel, views

if TYPE_CHECKING:
    from .device import CudaDevice

BEHIND, AHEAD = 32, 64  # the cache rows around the sequence's end that a program may write
DRAFTS, ROWS_A_LANE = 15, 4


class Probe:
    """Runs programs on one seeded sequence. In a shared step every lane has it, and reads the first lane's cache."""

    def __init__(self, device: "CudaDevice", keys: int) -> None:
        """The sequence has `keys` tokens, or as many as the context has room for."""
        self._device = device
        self._context = device.artifact.manifest.limits["max_context"]
        self._count = max(min(keys, self._context - AHEAD), min(BEHIND, self._context // 2))
        self._window = range(max(0, self._count - BEHIND), min(self._count + AHEAD, device.pool_rows))
        self._noise = np.random.default_rng(0).standard_normal(2**20 + 7, np.float32)
        for name in device.buffers:
            if name.endswith(POOLS):
                self._seed(name, range(self._window.start))

    def results(self, program: str) -> dict[str, np.ndarray]:
        """What one run leaves in its buffers."""
        device, spans = self._device, self._buffers(program)
        for name in device.buffers:
            if name.endswith(STATES):
                device.clear(name)
        for name, rows in spans.items():
            self._seed(name, rows)
        self._begin(program)
        device.run(program)
        return {name: device.read(name, len(rows), rows.start) for name, rows in spans.items()}

    def milliseconds(self, program: str, repeats: int) -> float:
        """The fastest of several runs."""
        times = []
        for _ in range(repeats):
            self._begin(program)
            times.append(self._device.gpu.milliseconds(partial(self._device.run, program)))
        return min(times)

    def _buffers(self, program: str) -> dict[str, range]:
        """The rows of numbers that a program takes from other programs or leaves for them."""
        device, steps = self._device, self._device.programs[program].steps
        launches = (step for step in steps if isinstance(step, LaunchKernel))
        params = (pair for step in launches for pair in zip(step.plugin.params, step.args, strict=True))
        private = {view.buffer for param, view in params if param.role == "workspace"}
        return {
            name: self._window if name.endswith(POOLS) else range(rows)
            for name, _, rows in (view for step in steps for view in views(step))
            if name in device.buffers and name not in private and device.buffers[name].dtype in FLOATS
            if not name.startswith(TEMPORARY) and not name.endswith(STATES) and isinstance(rows, int)
        }

    def _seed(self, buffer: str, rows: range) -> None:
        dtype, (_, *shape) = self._device.buffers[buffer]
        self._device.write(
            buffer, np.resize(self._noise.astype(DTYPES[dtype]), (len(rows), *shape)), rows.start
        )

    def _begin(self, program: str) -> None:
        device, count = self._device, self._count
        first = next(step for step in device.programs[program].steps if isinstance(step, LaunchKernel)).plugin
        shared = isinstance(first, OverLanes) and first.lanes > 1
        prefix, lanes = ("lanes.", device.lanes) if shared else ("", 1)

        state = np.zeros(lanes, STATE)
        state["status"], state["passes"], state["head_drafts"] = Status.RUNNING, 1, DRAFTS + 1
        state["count"], state["limit"], state["draft_length"] = count, self._context, count - 1
        state["drafts"] = max(1, min(first.rows // lanes, ROWS_A_LANE)) - 1 if shared else DRAFTS
        state["seat"], state["start"], state["shared"] = (
            range(lanes),
            ROWS_A_LANE * np.arange(lanes),
            shared * (count - 1),
        )
        options = np.zeros(lanes, OPTIONS)
        options["top_p"] = options["repetition_penalty"] = options["denoising_steps"] = 1
        history = np.random.default_rng(0).integers(device.buffers["logits"].shape[1], size=self._context)

        device.write(f"{prefix}state", state.view(np.int32))
        device.write(f"{prefix}options", options.view(np.int32))
        device.write(f"{prefix}history", np.tile(history, lanes))
