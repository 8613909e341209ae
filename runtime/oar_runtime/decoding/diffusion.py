"""Block diffusion. The device denoises, commits and stops by itself, so the host only queues passes."""

from collections.abc import Iterator

import numpy as np

from oar_plugins.diffusion import Unmask

from ..artifact.program import LaunchKernel
from ..devices.base import Device
from ..errors import InputError
from ..options import DIFFUSION_OPTIONS, MASKING_OPTIONS, Options
from .lane import Lane
from .sequence import Job
from .speculation.controller import Pacer

# A pass queued after the stop still reads every weight, and a crop may need only a few in all.
PASSES_AHEAD = 2


def unmask_kernel(device: Device) -> Unmask:
    step = device.programs["denoise"].steps[-1]
    assert isinstance(step, LaunchKernel) and isinstance(step.plugin, Unmask)
    return step.plugin


class DiffusionLane(Lane):
    def sit(self, *, alone: bool) -> None:
        """Starts a block, and so forgets any work on an unfinished one."""
        kernel = unmask_kernel(self.device)
        self.state["block_passes"], self.state["passes"] = 0, max(0, self.state["passes"])
        super().sit(alone=alone)
        self._write("history", np.full(kernel.rows, kernel.mask_token), len(self.tokens))

    def first_chunk_rows(self, tokens: int) -> int:
        """No padding: its mask is written for the real rows alone."""
        return tokens

    def chunks(self, length: int, size: int) -> Iterator[range]:
        """Blocks are counted back from the prompt's end, and no chunk may cut through one."""
        block = unmask_kernel(self.device).rows
        for first in range(-(-length % block), length, size):
            slots = range(max(first, 0), min(first + size, length))
            self.device.write("prefill.visible", length - (length - 1 - np.array(slots)) // block * block)
            yield slots


class DiffusionJob(Job):
    lane_type = DiffusionLane

    @classmethod
    def check(cls, device: Device, options: Options) -> None:
        unused = options.changed(*MASKING_OPTIONS, "draft_tokens")
        unused += [] if options.speculation in ("auto", "off") else ["speculation"]
        if unused:
            raise InputError(
                f"{device.artifact.manifest.recipe} writes whole blocks at once, so {unused[0]} does not apply. "
                f"Leave it out. Its speed is set by {' and '.join(DIFFUSION_OPTIONS)}."
            )

    @classmethod
    def context(cls, device: Device) -> int:
        """The last block is denoised whole, however few of its tokens are kept."""
        return super().context(device) - unmask_kernel(device).rows + 1

    def to_prefill(self) -> int:
        """Its steps cannot replay tokens."""
        return len(self.lane.tokens)

    def choose_drafters(self, alone: bool) -> None:
        """There is nothing to draft."""

    def first_token(self) -> None:
        """Prefill gives none."""

    def round(self, pacer: Pacer) -> None:
        lane = self.lane
        for _ in range(min(lane.device.queue_depth, PASSES_AHEAD)):
            lane.device.run("denoise")
            lane.steps += 1
        lane.collect()
