"""What the decoding loop needs of a source of guesses."""

from ..lane import Lane


class Drafter:
    """Serves one request. A wrong draft costs time and never changes the output."""

    name: str
    on_device = False  # whether it drafts without the host seeing the last pass, so that rounds can be queued
    shares_steps = True  # whether it can serve a lane among others

    def __init__(self, lane: Lane, tokens: int, wary: bool = False) -> None:
        """A `wary` one drafts less where that is unlikely to pay."""
        self.lane, self.tokens, self.wary = lane, tokens, wary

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
        """The `features` buffer now holds the target's features for the prompt chunk that ends at `length`."""

    def follow(self) -> None:
        """The lane has new tokens, whoever drafted them."""

    @property
    def expectant(self) -> bool:
        """Whether a draft is likely so soon that the host should look after every token."""
        return False
