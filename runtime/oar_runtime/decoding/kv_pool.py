"""The KV cache allocator: each sequence has one contiguous span of the pool's rows."""

from collections.abc import Mapping
from dataclasses import dataclass

from .sequence import Lane, Sequence

ALIGNMENT = 32  # rows: a block of OpenVINO's cache. It also keeps prefill's addresses multiples of 256 bytes.
HEADROOM = 384  # tokens that a sequence must have room to add, to be admitted or to be given a neighbour
LOOKAHEAD = (
    80  # rows that two queued rounds may write: four verifications of 16, and a draft block beyond them
)


@dataclass(frozen=True)
class KvPool:
    """The pool's rows, and the sequences that hold spans of them. A span runs up to the next one's start."""

    rows: int
    lanes: Mapping[Sequence, Lane]

    def base_for(self, seq: Sequence, padded: int, spare: int = 0) -> int | None:
        """Where a new span can start and leave `spare` rows in the pool. Prefill writes at least `padded` rows."""
        taken = {lane.base: min(span, _needs(other)) - lane.shared for other, lane, span, _ in self._spans()}
        rows = _needs(seq) - seq.shared_prefix if seq.parent in self.lanes else max(_needs(seq), padded)
        return place(self.rows, taken, rows) if sum(taken.values()) + rows + spare <= self.rows else None

    def in_the_way(self) -> Sequence | None:
        """The sequence to preempt, if one could outgrow its span. A branch goes first, having least to redo."""
        for seq, lane, span, neighbour in self._spans():
            if lane.ready and span < seq.max_rows and span < len(seq.tokens) + LOOKAHEAD:
                return neighbour if neighbour and self.lanes[neighbour].shared and not lane.shared else seq
        return None

    def _spans(self) -> list[tuple[Sequence, Lane, int, Sequence | None]]:
        """Each sequence with its lane, the tokens that its span has room for, and the next sequence."""
        spans: list[tuple[Sequence, Lane, int, Sequence | None]] = []
        end, neighbour = self.rows, None
        for seq, lane in sorted(self.lanes.items(), key=lambda pair: -pair[1].base):
            spans.append((seq, lane, end - lane.base + lane.shared, neighbour))
            end, neighbour = lane.base, seq
        return spans


def _needs(seq: Sequence) -> int:
    """The slots that it must have room for."""
    length = len(seq.tokens)
    if not seq.decoding:
        return length
    doubled = length - seq.shared_prefix if seq.parent else 0  # so that a long branch seldom has to move
    return seq.max_rows if seq.reserve_all else min(seq.max_rows, length + max(HEADROOM, doubled))


def place(pool: int, taken: Mapping[int, int], rows: int) -> int | None:
    """A start for a span of at least `rows`, or None. `taken` maps each span's start to the rows it needs.

    Nobody knows how long an answer will be. So a newcomer goes where there is most to spare, and splits that
    evenly with the span before it.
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
