"""The interface between the decode loop and a source of draft tokens."""

from ..lane import Lane


class Drafter:
    """Proposes tokens for one sequence. A wrong draft costs time and never changes the output."""

    name: str
    on_device = False  # whether it drafts without the host seeing the last pass, so that rounds can be queued
    batchable = True  # whether it can serve a lane in a batch

    def __init__(self, lane: Lane, tokens: int, conservative: bool = False) -> None:
        """A `conservative` one drafts less where that is unlikely to pay."""
        self.lane, self.tokens, self.conservative = lane, tokens, conservative

    def guess(self) -> list[int]:
        """The tokens that may come next, for a drafter that works on the host."""
        return []

    def offer(self) -> list[int]:
        """As much of its guess as it may draft, and the lane has room for."""
        return self.guess()[: min(self.tokens, self.lane.room - 1)]

    @property
    def head_drafts(self) -> int:
        """How many it wants from the device's draft head, in a shared step."""
        return 0

    def draft(self) -> int:
        """Puts up to `tokens` drafts after the lane's history, and returns how many."""
        drafts = self.offer()
        if drafts:
            self.lane.propose(drafts)
        return len(drafts)

    def prefilled(self, length: int) -> None:
        """Called when `features` holds the target's hidden states for the chunk that ends at `length`."""

    def follow(self) -> None:
        """Called when the lane has new tokens, whoever drafted them."""

    @property
    def expects_draft(self) -> bool:
        """Whether a draft is likely so soon that the host should look after every token."""
        return False
