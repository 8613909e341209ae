"""Drafters that run a small model of their own on the device."""

from abc import ABC, abstractmethod

import numpy as np

from ..lane import Lane
from .drafter import Drafter


class ModelDrafter(Drafter, ABC):
    """A draft model with a KV cache of its own, whose row i comes from the target's hidden states at i.

    Those wait in the ring buffer `features`. In a round, the `draft` program first adds the rows that the last
    pass committed. `draft_fill` covers the prompt and longer gaps.
    """

    on_device, batchable = True, False
    DEFAULT_TOKENS: int

    def __init__(self, lane: Lane, tokens: int, conservative: bool = False) -> None:
        super().__init__(lane, tokens, conservative)
        self.rows = lane.device.capabilities.draft_rows
        self._ring = lane.device.buffers["features"].shape[0]

    @abstractmethod
    def propose(self, max_drafts: int) -> int:
        """Queues the draft passes, and returns how many drafts they leave."""

    def prefilled(self, length: int) -> None:
        self._fill(min(length, len(self.lane.prompt.ids) - 1))  # the last row may need the first new token

    def follow(self) -> None:
        if self._lag > self._ring // 4:  # idle for a while: use the features before they are overwritten
            self._fill(len(self.lane.tokens) - 2)

    def draft(self) -> int:
        if (max_drafts := min(self.tokens, self.lane.room - 1)) < 1:
            return 0
        if self._lag > self.rows:
            self._fill(len(self.lane.tokens) - 2)
        return self.propose(max_drafts)

    def stage_fill(self, slots: np.ndarray) -> None:
        self.lane.device.write("draft.slots", slots)
        self.lane.device.write("draft.sources", slots % self._ring)

    @property
    def _lag(self) -> int:
        return len(self.lane.tokens) - 1 - int(self.lane.state["draft_length"])

    def _fill(self, length: int) -> None:
        lane, chunk = self.lane, self.lane.device.buffers["draft.slots"].shape[0]
        for first in range(lane.state["draft_length"], length, chunk):
            self.stage_fill(slots := np.arange(first, min(length, first + chunk)))
            lane.device.run("draft_fill", rows=len(slots), end=int(lane.state["start"]) + first)
        lane.set("draft_length", length)


class MtpDrafter(ModelDrafter):
    """A multi-token-prediction layer: `draft` proposes one token, and each `draft_next` another."""

    name = "mtp"
    DEFAULT_TOKENS = 3

    def propose(self, max_drafts: int) -> int:
        self.lane.device.run("draft")
        for _ in range(max_drafts - 1):
            self.lane.device.run("draft_next")
        return max_drafts

    def stage_fill(self, slots: np.ndarray) -> None:
        """Its row i also takes token i + 1, and the target's own positions."""
        super().stage_fill(slots)
        self.lane.device.write("prefill.positions", self.lane.positions(slots))
        self.lane.device.write("prefill.tokens", np.array(self.lane.tokens[slots[0] + 1 : slots[-1] + 2]))


class DFlashDrafter(ModelDrafter):
    """A DFlash draft model, which proposes a whole block in one pass."""

    name = "dflash"
    DEFAULT_TOKENS = 15

    def propose(self, max_drafts: int) -> int:
        self.lane.device.run("draft")
        proposed = min(self.rows, self.lane.room) - 1
        if max_drafts < proposed:  # the model was trained on whole blocks, so the cut comes afterwards
            self.lane.set("drafts", max_drafts)
        return min(max_drafts, proposed)


class HeadDrafter(Drafter):
    """A draft head with no KV cache. Each pass of the target leaves it all that it needs, in any lane."""

    name = "mtp"
    on_device = True
    DEFAULT_TOKENS = 6

    @property
    def expects_draft(self) -> bool:
        return bool(self.lane.state["passes"] <= 0)

    @property
    def head_drafts(self) -> int:
        """Each draft costs a pass of the output head, so a conservative one stays near what is accepted."""
        passes, accepted = int(self.lane.state["passes"]), int(self.lane.state["accepted"])
        paying = 1 + 2 * accepted // passes if self.conservative and passes >= 4 else self.tokens
        return min(self.tokens, paying, self.lane.room - 1) if passes > 0 else 0

    def draft(self) -> int:
        self.lane.want_head_drafts(count := self.head_drafts)
        for _ in range(count):
            self.lane.device.run("draft")
        return count
