"""Continuous batching: admits sequences to lanes, runs their rounds, and preempts them when KV cache runs out."""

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
from .kv_pool import KvPool
from .loop import MAX_ROWS_A_ROUND, queue_batch
from .sequence import Round, Sequence
from .speculation.controller import SpeculationController
from .speculation.lookup import HintDrafter


class Scheduler:
    """Schedules all the sequences of one device.

    It has no thread: one of the waiting callers drives the device, for all of them.
    """

    def __init__(self, device: Device) -> None:
        self.device = device
        self.controller = SpeculationController()
        self.steps = 0  # decode steps run
        self._waiting: list[Sequence] = []
        self._running: list[Sequence] = []
        self._idle_parents: list[Sequence] = []  # done decoding, but their branches read their KV cache
        self._evicted: set[Sequence] = set()  # of those, the ones whose KV cache had to go
        self._batch1_owner: Sequence | None = None  # whose state the batch-1 buffers hold
        self._batch_lanes: set[int] = set()  # lanes whose state on the device may say that it is running
        self._changed = threading.Condition()
        self._driven = self._closed = False

    def run(self, seqs: Iterator[Sequence | Exception]) -> Generator[Result | Exception, None, None]:
        """Runs sequences and yields their outcomes in order. It takes the next only when a lane is about to be free."""
        pending: deque[Sequence | Exception] = deque()

        def unfinished() -> list[Sequence]:
            return [seq for seq in pending if isinstance(seq, Sequence) and seq.outcome is None]

        try:
            while True:
                while len(unfinished()) < self.device.lanes and (seq := next(seqs, None)):
                    pending.append(seq)
                    self._submit(seq)
                if not pending:
                    return
                if outcome := pending[0].outcome if isinstance(pending[0], Sequence) else pending[0]:
                    pending.popleft()
                    yield outcome
                else:
                    self._drive_until_one_ends(unfinished())
        finally:
            for seq in unfinished():
                seq.abandon()

    def close(self) -> None:
        """Waits until the device is no longer in use. The sequences must have been cancelled."""
        with self._changed:
            self._closed = True
            self._changed.wait_for(lambda: not self._driven)
            for seq in self._seqs:
                seq.abandon()
                seq.interrupted()
            self._changed.notify_all()

    @property
    def _seqs(self) -> list[Sequence]:
        return [*self._running, *self._waiting, *self._idle_parents]

    @property
    def _pool(self) -> KvPool:
        parents = (seq for seq in self._idle_parents if seq not in self._evicted)
        return KvPool(self.device.pool_rows, [*self._running, *parents])

    def _submit(self, seq: Sequence | Exception) -> None:
        with self._changed:
            if self._closed:
                raise OarError("This engine is closed. Load it again with Engine.load.")
            if isinstance(seq, Sequence):
                self._waiting.append(seq)

    def _drive_until_one_ends(self, seqs: list[Sequence]) -> None:
        def ended() -> bool:
            return not seqs or any(seq.outcome is not None for seq in seqs)

        with self._changed:
            self._changed.wait_for(lambda: ended() or not (self._driven or self._closed))
            if ended():
                return
            self._driven = True
        try:
            with self.device.active():
                while not ended():
                    self._advance()
        except BaseException:  # such as Ctrl-C; other callers' sequences resume from their tokens
            while self._running:
                self._preempt(self._running[-1])
            raise
        finally:
            with self._changed:
                self._driven = False
                self._changed.notify_all()

    def _advance(self) -> None:
        """Admits one sequence if there is room, and otherwise decodes one round."""
        with self._changed:
            seqs = self._seqs
        for seq in seqs:
            with self._failing(seq):
                seq.interrupted()
        if not self._retire() and not self._admit():
            for seq in self._running[::-1]:
                self._make_room(seq)
            if len(self._running) >= self.device.min_batch_size:
                self._round_batched()
            elif self._running:
                self._round_alone(self._running[0])
        self._retire()

    def _make_room(self, seq: Sequence) -> None:
        """Finds KV cache for a round, by preempting. A branch in the way goes, since it has least to redo."""
        wanted = min(seq.limit, len(seq.lane.tokens) + MAX_ROWS_A_ROUND)
        while seq in self._running and self._pool.span(seq) < wanted:
            neighbour = self._pool.after(seq)
            if neighbour and neighbour.lane.state["shared"] and not seq.lane.state["shared"]:
                self._preempt(neighbour)
            else:
                seq.reserve_all = not seq.lane.state["shared"]  # so that it is prefilled again once at most
                self._preempt(seq)

    def _admit(self) -> bool:
        """Gives the next waiting sequence a lane and a span of KV cache, if both are free, and prefills it."""
        if not self._waiting or len(self._running) >= self.device.lanes:
            return False
        if len(self._running) + len(self._waiting) < self.device.min_batch_size and self._running:
            return False  # too few to gain from sharing, so they take turns
        pool = self._pool  # branches go first, since a parent's KV cache is freed only after them
        first = next((seq for seq in self._waiting if seq.parent in pool.sequences), self._waiting[0])
        if first.may_fork and self._running and not pool.fits_with_branches(first, self.device.lanes):
            return False
        if (base := pool.base_for(first)) is None:
            if not self._running:  # only idle parents are in the way, and their branches can do without
                self._evicted.add(min(pool.sequences, key=lambda seq: seq is first.parent))
            return False
        index = min(set(range(self.device.lanes)) - {seq.lane.index for seq in self._running})
        with self._changed:
            seq = self._batch1_owner = first
            self._waiting.remove(seq)
            self._running.append(seq)
            batch_size = min(len(self._running) + len(self._waiting), self.device.lanes)
        if seq.request.hint:
            self.controller.expect_gain(HintDrafter.name)
        with self._failing(seq):
            seq.prefill(
                index,
                base,
                pool.shared(seq),
                alone=batch_size < self.device.min_batch_size,
            )
        return True

    def _round_alone(self, seq: Sequence) -> None:
        controller = (
            self.controller
            if seq.request.options.speculation == "auto"
            else SpeculationController(enabled=False)
        )
        started, steps = time.perf_counter(), seq.lane.steps
        with self._failing(seq):
            if self._batch1_owner is not seq:
                seq.lane.upload(batched=False)
                self._drop_unbatchable_drafters(seq)
                self._batch1_owner = seq
            seq.round(controller)
            seq.append_tokens(Round(time.perf_counter() - started))
        self.steps += seq.lane.steps - steps

    def _round_batched(self) -> None:
        seqs, started, self._batch1_owner = list(self._running), time.perf_counter(), None
        with self._failing(*seqs):
            for seq in (seq for seq in seqs if not seq.lane.batched):
                self._batch_lanes.add(seq.lane.index)
                seq.lane.upload(batched=True)
                self._drop_unbatchable_drafters(seq)
            batch = {seq.lane.index: seq for seq in seqs}
            for index in self._batch_lanes - set(batch):  # so that the step passes by those who have left
                self.device.write("lanes.state", np.array([Status.IDLE]), index * words(STATE))
            self._batch_lanes = set(batch)
            self.steps += queue_batch({seq.lane: seq.drafters for seq in seqs})
            states = self.device.read("lanes.state", (max(batch) + 1) * words(STATE)).view(STATE)
            round = Round(time.perf_counter() - started)
            for index, seq in batch.items():
                with self._failing(seq):
                    seq.lane.commit_tokens(states[index])
                    seq.append_tokens(round)

    def _drop_unbatchable_drafters(self, seq: Sequence) -> None:
        if not all(drafter.batchable for drafter in seq.drafters):
            seq.choose_drafters(alone=False)

    def _preempt(self, seq: Sequence) -> None:
        """Frees its lane and KV cache, and its branches'. It is prefilled again when it is next admitted."""
        for branch in [other for other in self._running[::-1] if other.parent is seq]:
            self._preempt(branch)
        with self._changed:
            self._running.remove(seq)
            self._waiting.insert(0, seq)
        seq.lane.batched = False

    def _retire(self) -> bool:
        """Frees the lanes of sequences that have ended, wakes their callers, and says whether there were any."""
        with self._changed:
            for seq in list(self._running):
                if seq.new_branches:  # after its earlier ones, so that the output's start is settled first
                    at = max(
                        (i + 1 for i, other in enumerate(self._waiting) if other.parent is seq), default=0
                    )
                    self._waiting[at:at], seq.new_branches = seq.new_branches, []
                if not seq.decoding:
                    self._running.remove(seq)
                    self._idle_parents.append(seq)
            ended = [seq for seq in self._seqs if seq.outcome is not None]
            for seq in ended:
                next(
                    seqs for seqs in (self._running, self._waiting, self._idle_parents) if seq in seqs
                ).remove(seq)
                self._evicted.discard(seq)
                self._batch1_owner = None if self._batch1_owner is seq else self._batch1_owner
            if ended:
                self._changed.notify_all()
        return bool(ended)

    @contextmanager
    def _failing(self, *seqs: Sequence) -> Iterator[None]:
        """Makes an error the outcome of these sequences, and of no others."""
        try:
            yield
        except Exception as error:
            for seq in seqs:
                seq.outcome = seq.outcome or error
