"""Block diffusion. The device denoises, commits and stops by itself, so the host only queues passes."""

from collections.abc import Iterator

import numpy as np

from oar_plugins.diffusion import Unmask

from ..devices.base import Device
from ..errors import InputError
from ..options import DIFFUSION_OPTIONS, MASKING_OPTIONS, Options
from .lane import Lane
from .sequence import Sequence
from .speculation.controller import SpeculationController

# A pass queued after the stop still reads every weight, and a crop may need only a few in all.
PASSES_AHEAD = 2


def unmask_kernel(device: Device) -> Unmask:
    assert device.capabilities.unmask
    return device.capabilities.unmask


class DiffusionLane(Lane):
    """A lane whose history ends in a block of mask tokens."""

    def upload(self, *, batched: bool) -> None:
        """Starts a block, and so forgets any work on an unfinished one."""
        kernel = unmask_kernel(self.device)
        self.state["block_passes"], self.state["passes"] = 0, max(0, self.state["passes"])
        super().upload(batched=batched)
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


class DiffusionSequence(Sequence):
    """A sequence that is written a block at a time."""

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

    def round(self, controller: SpeculationController) -> None:
        lane = self.lane
        for _ in range(min(lane.device.queue_depth, PASSES_AHEAD)):
            lane.device.run("denoise")
            lane.steps += 1
        lane.collect()
