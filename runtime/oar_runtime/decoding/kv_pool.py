"""Where each sequence lies in the cache pool."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from .sequence import Job

ALIGNMENT = 16  # rows; that keeps every address that prefill binds a multiple of 256 bytes
HEADROOM = 384  # tokens that a sequence must have room to add, to be admitted or to be given a neighbour


@dataclass(frozen=True)
class Pool:
    rows: int
    holders: Sequence[Job]

    def shared(self, job: Job) -> int:
        """The tokens that it can read from its lender's span."""
        return job.borrowable if job.lender in self.holders else 0

    def base_for(self, job: Job) -> int | None:
        return place(self.rows, self._taken(), _needs(job, prefills=not self.shared(job)) - self.shared(job))

    def fits_with_branches(self, job: Job, lanes: int) -> bool:
        """Whether it would leave the room that branches need to run together."""
        for_branches = lanes * min(HEADROOM, job.request.options.max_new_tokens)
        return sum(self._taken().values()) + _needs(job, prefills=True) + for_branches <= self.rows

    def after(self, job: Job) -> Job | None:
        later = (other for other in self.holders if other.lane.base > job.lane.base)
        return min(later, key=lambda other: other.lane.base, default=None)

    def span(self, job: Job) -> int:
        """The tokens that a holder has room for."""
        neighbour = self.after(job)
        return (neighbour.lane.base if neighbour else self.rows) - int(job.lane.state["start"])

    def _taken(self) -> dict[int, int]:
        return {
            job.lane.base: min(self.span(job), _needs(job, prefills=False)) - int(job.lane.state["shared"])
            for job in self.holders
        }


def _needs(job: Job, *, prefills: bool) -> int:
    """The slots that it must have room for. One that `prefills` needs them for its padding too."""
    length = len(job.lane.tokens)
    if not job.decoding:
        return length
    doubled = length - job.borrowable if job.lender else 0  # so that a long branch seldom has to move
    wanted = job.limit if job.reserve_all else min(job.limit, length + max(HEADROOM, doubled))
    return max(wanted, job.lane.first_chunk_rows(length)) if prefills else wanted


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
