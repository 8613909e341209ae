"""Runs requests on one device: one alone on the batch-1 programs, or several sharing each step."""

import threading
import time
from collections import deque
from collections.abc import Generator, Iterator
from contextlib import contextmanager

import numpy as np

from oar_plugins.state import STATE, Status, words

from ..devices.base import Device
from ..errors import OarError
from ..result import Result
from .kv_pool import Pool
from .loop import MAX_ROWS_A_ROUND, queue_shared
from .sequence import Job, Round
from .speculation.controller import Pacer
from .speculation.lookup import HintDrafter


class Scheduler:
    """It has no thread. One of the callers who are waiting drives the device, for all of them."""

    def __init__(self, device: Device) -> None:
        self.device = device
        self.pacer = Pacer()
        self.steps = 0  # decode steps run
        self._waiting: list[Job] = []
        self._active: list[Job] = []
        self._parked: list[Job] = []  # done with their lanes, but lending their caches
        self._evicted: set[Job] = set()  # of those, the ones whose caches had to go
        self._alone: Job | None = None  # whose state the batch-1 buffers hold
        self._seated: set[int] = set()  # seats whose state on the device may say that it is running
        self._changed = threading.Condition()
        self._driven = self._closed = False

    def run(self, jobs: Iterator[Job | Exception]) -> Generator[Result | Exception, None, None]:
        """Yields the outcomes in order. It takes a job from `jobs` only when a lane is about to be free."""
        pending: deque[Job | Exception] = deque()

        def unfinished() -> list[Job]:
            return [job for job in pending if isinstance(job, Job) and job.outcome is None]

        try:
            while True:
                while len(unfinished()) < self.device.lanes and (job := next(jobs, None)):
                    pending.append(job)
                    self._submit(job)
                if not pending:
                    return
                if outcome := pending[0].outcome if isinstance(pending[0], Job) else pending[0]:
                    pending.popleft()
                    yield outcome
                else:
                    self._drive_until_one_ends(unfinished())
        finally:
            for job in unfinished():
                job.abandon()

    def close(self) -> None:
        """The jobs must have been cancelled. Waits until the device is no longer in use."""
        with self._changed:
            self._closed = True
            self._changed.wait_for(lambda: not self._driven)
            for job in self._jobs:
                job.abandon()
                job.interrupted()
            self._changed.notify_all()

    @property
    def _jobs(self) -> list[Job]:
        return [*self._active, *self._waiting, *self._parked]

    @property
    def _pool(self) -> Pool:
        lending = (job for job in self._parked if job not in self._evicted)
        return Pool(self.device.pool_rows, [*self._active, *lending])

    def _submit(self, job: Job | Exception) -> None:
        with self._changed:
            if self._closed:
                raise OarError("This engine is closed. Load it again with Engine.load.")
            if isinstance(job, Job):
                self._waiting.append(job)

    def _drive_until_one_ends(self, jobs: list[Job]) -> None:
        def ended() -> bool:
            return not jobs or any(job.outcome is not None for job in jobs)

        with self._changed:
            self._changed.wait_for(lambda: ended() or not (self._driven or self._closed))
            if ended():
                return
            self._driven = True
        try:
            with self.device.active():
                while not ended():
                    self._advance()
        except (
            BaseException
        ):  # such as Ctrl-C. Other callers' jobs start again from the tokens that they have.
            while self._active:
                self._requeue(self._active[-1])
            raise
        finally:
            with self._changed:
                self._driven = False
                self._changed.notify_all()

    def _advance(self) -> None:
        """Admits one job if there is room, and otherwise decodes one round."""
        with self._changed:
            jobs = self._jobs
        for job in jobs:
            with self._failing(job):
                job.interrupted()
        if not self._retire() and not self._admit():
            for job in self._active[::-1]:
                self._make_room(job)
            if len(self._active) >= self.device.min_batch_size:
                self._round_shared()
            elif self._active:
                self._round_alone(self._active[0])
        self._retire()

    def _make_room(self, job: Job) -> None:
        """For a round. A borrower in the way moves, since it has only its own few tokens to cache again."""
        wanted = min(job.limit, len(job.lane.tokens) + MAX_ROWS_A_ROUND)
        while job in self._active and self._pool.span(job) < wanted:
            neighbour = self._pool.after(job)
            if neighbour and neighbour.lane.state["shared"] and not job.lane.state["shared"]:
                self._requeue(neighbour)
            else:
                job.reserve_all = not job.lane.state["shared"]  # so that it is prefilled again once at most
                self._requeue(job)

    def _admit(self) -> bool:
        if not self._waiting or len(self._active) >= self.device.lanes:
            return False
        if len(self._active) + len(self._waiting) < self.device.min_batch_size and self._active:
            return False  # too few to gain from sharing, so they take turns
        pool = self._pool  # its holders' borrowers go first, since a lent cache is freed only after them
        first = next((job for job in self._waiting if job.lender in pool.holders), self._waiting[0])
        if first.may_spawn and self._active and not pool.fits_with_branches(first, self.device.lanes):
            return False
        if (base := pool.base_for(first)) is None:
            if not self._active:  # only lent caches are in the way, and their borrowers can do without
                self._evicted.add(min(pool.holders, key=lambda job: job is first.lender))
            return False
        seat = min(set(range(self.device.lanes)) - {job.lane.seat for job in self._active})
        with self._changed:
            job = self._alone = first
            self._waiting.remove(job)
            self._active.append(job)
            company = len(self._active) + len(self._waiting)
        if job.request.hint:
            self.pacer.expect_gain(HintDrafter.name)
        with self._failing(job):
            job.begin(
                seat,
                base,
                pool.shared(job),
                alone=min(company, self.device.lanes) < self.device.min_batch_size,
            )
        return True

    def _round_alone(self, job: Job) -> None:
        pacer = self.pacer if job.request.options.speculation == "auto" else Pacer(enabled=False)
        started, steps = time.perf_counter(), job.lane.steps
        with self._failing(job):
            if self._alone is not job:
                job.lane.sit(alone=True)
                self._leave_draft_model(job)
                self._alone = job
            job.round(pacer)
            job.take(Round(time.perf_counter() - started))
        self.steps += job.lane.steps - steps

    def _round_shared(self) -> None:
        jobs, started, self._alone = list(self._active), time.perf_counter(), None
        with self._failing(*jobs):
            for job in (job for job in jobs if not job.lane.seated):
                self._seated.add(job.lane.seat)
                job.lane.sit(alone=False)
                self._leave_draft_model(job)
            seats = {job.lane.seat: job for job in jobs}
            for seat in self._seated - set(seats):  # so that the step passes by those who have left
                self.device.write("lanes.state", np.array([Status.IDLE]), seat * words(STATE))
            self._seated = set(seats)
            self.steps += queue_shared({job.lane: job.drafters for job in jobs})
            states = self.device.read("lanes.state", (max(seats) + 1) * words(STATE)).view(STATE)
            round = Round(time.perf_counter() - started)
            for seat, job in seats.items():
                with self._failing(job):
                    job.lane.absorb(states[seat])
                    job.take(round)

    def _leave_draft_model(self, job: Job) -> None:
        if not all(drafter.shares_steps for drafter in job.drafters):
            job.choose_drafters(alone=False)

    def _requeue(self, job: Job) -> None:
        for borrower in [other for other in self._active[::-1] if other.lender is job]:
            self._requeue(borrower)
        with self._changed:
            self._active.remove(job)
            self._waiting.insert(0, job)
        job.lane.seated = False

    def _retire(self) -> bool:
        """Frees the lanes of jobs that have ended, wakes their callers, and says whether there were any."""
        with self._changed:
            for job in list(self._active):
                if job.spawned:  # after its earlier ones, so that the output's start is settled first
                    at = max(
                        (i + 1 for i, other in enumerate(self._waiting) if other.lender is job), default=0
                    )
                    self._waiting[at:at], job.spawned = job.spawned, []
                if not job.decoding:
                    self._active.remove(job)
                    self._parked.append(job)
            ended = [job for job in self._jobs if job.outcome is not None]
            for job in ended:
                next(jobs for jobs in (self._active, self._waiting, self._parked) if job in jobs).remove(job)
                self._evicted.discard(job)
                self._alone = None if self._alone is job else self._alone
            if ended:
                self._changed.notify_all()
        return bool(ended)

    @contextmanager
    def _failing(self, *jobs: Job) -> Iterator[None]:
        """An error in here is these jobs' outcome, and nobody else's."""
        try:
            yield
        except Exception as error:
            for job in jobs:
                job.outcome = job.outcome or error
