"""Fork decoding: a token of the parent starts a branch, which reads the parent's KV cache where it lies."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from ..result import FinishReason
from .sequence import Round, Sequence

_ENDINGS: dict[FinishReason | None, str] = {
    "length": "reached the token limit",
    "repetition": "began to repeat itself",
}


class ForkingSequence(Sequence):
    """A parent sequence, in whose result each fork token is replaced by that branch's tokens."""

    may_fork = True

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        assert self._processor.fork_tokens
        self._fork, self.child_token = self._processor.fork_tokens
        self._emit, self._on_token = self._on_token, None
        self._branches: dict[int, Branch] = {}  # by the index of their fork token in the output
        self._reason: FinishReason | None = None
        self._spliced: list[tuple[int, float]] = []
        self._splicing = self._splice()
        self._round: Round | None = None
        self._in_round: list[tuple[Sequence, int]] = []
        self._rounds = self._peak = 0

    @property
    def decoding(self) -> bool:
        return self._reason is None

    def interrupted(self) -> bool:
        """Streams what the branches have added too, and ends once they all have ended."""
        if not super().interrupted():
            outcomes = [branch.outcome for branch in self._branches.values()]
            errors = [error for error in outcomes if isinstance(error, Exception)]
            self.outcome = errors[0] if errors else None
            if self.outcome is None and self._advance():
                reasons = [self._reason, *(branch.reason for branch in self._branches.values())]
                self._conclude(next((reason for reason in reasons if reason and reason != "stop"), "stop"))
        return self.outcome is not None

    def append_tokens(self, round: Round) -> None:
        seen = len(self._ids)
        self.count(self, round)
        super().append_tokens(Round(0))
        for index in range(seen, len(self._ids)):
            if self._ids[index] == self._fork:
                self._branches[index] = branch = Branch(self, len(self.request.prompt.ids) + index)
                self.new_branches.append(branch)

    def count(self, member: Sequence, round: Round) -> None:
        """Adds a round to the statistics, once however many of its branches shared it."""
        if round is not self._round:
            self._round, self._in_round = round, []
            self._seconds.decode += round.seconds
        passes = member.new_passes()
        self._rounds += max(0, passes - max((other for _, other in self._in_round), default=0))
        self._in_round.append((member, passes))
        self._peak = max(self._peak, sum(seq is not self for seq, passes in self._in_round if passes))

    def _finish(self, reason: FinishReason) -> None:
        self._reason = reason
        if reason in ("cancelled", "timeout"):
            for branch in self._branches.values():
                branch.reason = branch.reason or reason
            self._advance()
            self._conclude(reason)

    def _advance(self) -> bool:
        """Splices as far as the order is settled, and says whether that is the end."""
        for pair in self._splicing:
            if pair is None:
                return False
            self._spliced.append(pair)
            if self._emit and pair[0] not in self._processor.stop_tokens:
                self._emit(*pair)
        return True

    def _splice(self) -> Iterator[tuple[int, float] | None]:
        """Tokens with their log-probabilities, and None whenever the next is still to come."""
        index = 0
        while index < len(self._ids) or self.decoding:
            if index == len(self._ids):
                yield None
                continue
            branch = self._branches.get(index)
            yield self.child_token if branch else self._ids[index], self.lane.logprobs[index]
            yield from branch.follow() if branch else ()
            index += 1

    def _conclude(self, reason: FinishReason) -> None:
        stats, branches = self._stats(), self._branches.values()
        for other in (branch._stats() for branch in branches):
            stats.target_passes += other.target_passes
            stats.drafted += other.drafted
            stats.accepted += other.accepted
            stats.seconds.vision += other.seconds.vision
            stats.seconds.prefill += other.seconds.prefill
        stats.rounds, stats.branches, stats.peak_branches = self._rounds, len(branches), self._peak
        stats.shared_tokens = sum(int(branch.lane.state["shared"]) for branch in branches)
        ids, logprobs = ([pair[part] for pair in self._spliced] for part in (0, 1))
        filled = any(seq.filled_context() for seq in (self, *branches))
        self.outcome = result = self._result(reason, list(map(int, ids)), logprobs, stats, filled)
        for number, branch in enumerate(branches, 1):  # the text goes on after these, which hides the gap
            if ending := _ENDINGS.get(branch.reason):
                result.warnings.append(f"Branch {number} of {len(branches)} is cut short: it {ending}.")


class Branch(Sequence):
    """A child sequence, whose prompt is the parent's text before the fork token and then the child token."""

    def __init__(self, parent: ForkingSequence, prefix: int) -> None:
        lane, prompt = parent.lane, parent.request.prompt
        prompt = replace(
            prompt,
            ids=np.array([*lane.tokens[:prefix], parent.child_token], np.int32),
            positions=lane.positions(np.arange(prefix + 1)),
            image_rows=np.pad(prompt.image_rows, (0, prefix + 1 - len(prompt.ids)), constant_values=-1),
        )
        options = replace(parent.request.options, timeout=None)
        request = replace(parent.request, prompt=prompt, task=None, options=options)
        super().__init__(lane.device, parent._processor, request, [])
        self._parent, self.parent, self.shared_prefix = parent, parent, prefix
        self.reason: FinishReason | None = None
        if not self.lane.room:
            self._finish("length")

    def interrupted(self) -> bool:
        if self._parent.outcome is not None:
            self.abandon()
        return super().interrupted()

    def to_prefill(self) -> int:
        return self._parent.to_prefill() if self.lane.device.batch_invariant else super().to_prefill()

    def append_tokens(self, round: Round) -> None:
        self._parent.count(self, round)
        super().append_tokens(round)

    def follow(self) -> Iterator[tuple[int, float] | None]:
        index = 0
        while index < len(self._ids) or self.reason is None:
            if index == len(self._ids):
                yield None
                continue
            if self._ids[index] not in self._processor.stop_tokens:
                yield self._ids[index], self.lane.logprobs[index]
            index += 1

    def _finish(self, reason: FinishReason) -> None:
        self.reason = reason
        super()._finish(reason)
