"""The KV cache allocator: each sequence has one contiguous span of the pool's rows."""

from collections.abc import Mapping
from dataclasses import dataclass

from .sequence import Sequence

ALIGNMENT = 16  # rows; that keeps every address that prefill binds a multiple of 256 bytes
HEADROOM = 384  # tokens that a sequence must have room to add, to be admitted or to be given a neighbour


@dataclass(frozen=True)
class KvPool:
    """The pool's rows, and the sequences that hold spans of them."""

    rows: int
    sequences: list[Sequence]

    def shared(self, seq: Sequence) -> int:
        """The tokens that it can read from its parent's span."""
        return seq.shared_prefix if seq.parent in self.sequences else 0

    def base_for(self, seq: Sequence) -> int | None:
        """The row at which a new sequence's span can start, or None if it does not fit."""
        return place(self.rows, self._taken(), _needs(seq, prefills=not self.shared(seq)) - self.shared(seq))

    def fits_with_branches(self, seq: Sequence, lanes: int) -> bool:
        """Whether it would leave the room that branches need to run together."""
        for_branches = lanes * min(HEADROOM, seq.request.options.max_new_tokens)
        return sum(self._taken().values()) + _needs(seq, prefills=True) + for_branches <= self.rows

    def after(self, seq: Sequence) -> Sequence | None:
        later = (other for other in self.sequences if other.lane.base > seq.lane.base)
        return min(later, key=lambda other: other.lane.base, default=None)

    def span(self, seq: Sequence) -> int:
        """The tokens that a sequence's span has room for."""
        neighbour = self.after(seq)
        return (neighbour.lane.base if neighbour else self.rows) - int(seq.lane.state["start"])

    def _taken(self) -> dict[int, int]:
        return {
            seq.lane.base: min(self.span(seq), _needs(seq, prefills=False)) - int(seq.lane.state["shared"])
            for seq in self.sequences
        }


def _needs(seq: Sequence, *, prefills: bool) -> int:
    """The slots that it must have room for. One that `prefills` needs them for its padding too."""
    length = len(seq.lane.tokens)
    if not seq.decoding:
        return length
    doubled = length - seq.shared_prefix if seq.parent else 0  # so that a long branch seldom has to move
    wanted = seq.limit if seq.reserve_all else min(seq.limit, length + max(HEADROOM, doubled))
    return max(wanted, seq.lane.first_chunk_rows(length)) if prefills else wanted


def place(pool: int, taken: Mapping[int, int], rows: int) -> int | None:
    """A start for a span of at least `rows`, or None. `taken` maps each span's start to the rows it needs.

    A span runs up to the next one's start, and nobody knows how long an answer will be. So a newcomer
    goes where there is most to spare, and splits that evenly with the span before it.
    """
    starts = sorted(taken)
    if (starts[0] if starts else pool) >= rows:
        return 0
    best, max_spare = None, -1
    for start, end in zip(starts, [*starts[1:], pool], strict=False):
        earliest = -(-(start + taken[start]) // ALIGNMENT) * ALIGNMENT
        if (spare := end - earliest - rows) > max_spare:
            best, max_spare = earliest + spare // 2 // ALIGNMENT * ALIGNMENT, spare
    return best
