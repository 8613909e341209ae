"""A sequence: one request's progress from prefill, through decoding, to its result."""

import threading
import time
from collections.abc import Callable
from dataclasses import dataclass

from oar_plugins.state import Status

from ..devices.base import Device
from ..errors import InputError
from ..options import DIFFUSION_OPTIONS, Options
from ..processor import Processor
from ..result import FinishReason, Result, Seconds, Stats
from . import request as requests
from .lane import Lane
from .loop import round_alone
from .loop_guard import LoopGuard
from .request import Request
from .speculation.controller import SpeculationController
from .speculation.drafter import Drafter

OnToken = Callable[[int, float], None]  # a token and its log-probability


@dataclass(frozen=True, eq=False)
class Round:
    """The steps between two read-backs. The sequences of a batch get the same object."""

    seconds: float


class Sequence:
    """An autoregressive sequence. Other ways of decoding are subclasses, which the scheduler treats alike."""

    lane_type = Lane
    may_fork = False

    def __init__(
        self,
        device: Device,
        processor: Processor,
        request: Request,
        cancel: list[threading.Event],
        on_token: OnToken | None = None,
    ) -> None:
        self.request, self._processor, self._cancel, self._on_token = request, processor, cancel, on_token
        self.limit = min(self.context(device), len(request.prompt.ids) + request.options.max_new_tokens)
        self.lane = self.lane_type(
            device, request.prompt, self.limit, request.options.for_device(processor.stop_tokens)
        )
        self.drafters: list[Drafter] = []
        self.outcome: Result | Exception | None = None
        self.reserve_all = False  # whether its span of the KV cache must reach its limit
        self.new_branches: list[Sequence] = []  # for the scheduler to take, and to run before any other
        self.parent: Sequence | None = None  # whose KV cache holds its first `shared_prefix` tokens
        self.shared_prefix = 0
        self._abandoned, self._passes = False, 0
        self._ids: list[int] = []
        self._guard = LoopGuard()
        self._seconds = Seconds(preprocess=request.preprocess_seconds)
        self._started: float | None = None

    @classmethod
    def check(cls, device: Device, options: Options) -> None:
        """Refuses the options that do not apply."""
        requests.check_speculation(device, options)
        for name in options.changed(*DIFFUSION_OPTIONS):
            raise InputError(f"{name} is for block diffusion, which this model does not use. Leave it out.")

    @classmethod
    def context(cls, device: Device) -> int:
        """The most tokens that a sequence can have."""
        return device.artifact.manifest.limits["max_context"]

    @property
    def decoding(self) -> bool:
        """Whether it needs a lane. A parent that only waits for its branches keeps just its KV cache."""
        return True

    def abandon(self) -> None:
        self._abandoned = True

    def interrupted(self) -> bool:
        """Ends the sequence if it is cancelled or out of time. Time spent waiting for a lane does not count."""
        timeout = self.request.options.timeout
        if self.outcome is None and (self._abandoned or any(event.is_set() for event in self._cancel)):
            self._finish("cancelled")
        elif self.outcome is None and timeout is not None and self._spent() >= timeout:
            self._finish("timeout")
        return self.outcome is not None

    def prefill(self, index: int, base: int, shared: int, alone: bool) -> None:
        """Encodes the images and fills the KV cache from row `base`, less `shared` tokens of its parent's."""
        lane, started = self.lane, time.perf_counter()
        self._started = self._started or started
        if self.interrupted():
            return
        lane.state["seat"], lane.state["start"], lane.state["shared"] = index, base - shared, shared
        self.choose_drafters(alone and not self._ids)
        if self.parent and shared:
            lane.state["shared_start"] = self.parent.lane.state["start"]
            return lane.resume(shared)  # prefill cannot read another's span
        lane.upload(batched=False)
        try:
            for _ in lane.encode_images():
                lane.device.wait()
                if self.interrupted():
                    return
        finally:
            self._seconds.vision += time.perf_counter() - started

        started = time.perf_counter()
        try:
            for length in lane.prefill(prefilled := self.to_prefill()):
                for drafter in self.drafters:
                    drafter.prefilled(length)
                if self.interrupted():
                    return
            if prefilled < len(lane.tokens):
                return lane.resume(prefilled)
            self.first_token()
        finally:
            self._seconds.prefill += time.perf_counter() - started

    def to_prefill(self) -> int:
        """How many tokens go through prefill. Batch-invariant steps replay the rest, with the same bits."""
        return len(self.request.prompt.ids if self.lane.device.batch_invariant else self.lane.tokens)

    def first_token(self) -> None:
        self.lane.device.run("head")
        self.lane.collect()
        self.append_tokens(Round(0))

    def round(self, controller: SpeculationController) -> None:
        """Decodes one round at batch size 1."""
        round_alone(self.lane, self.drafters, controller)

    def choose_drafters(self, alone: bool) -> None:
        self.drafters = requests.choose_drafters(self.lane, self._processor, self.request, alone)

    def append_tokens(self, round: Round) -> None:
        """Streams the lane's new tokens, and finishes at a stop, the limit or a loop."""
        self._seconds.decode += round.seconds
        for token in self.lane.tokens[len(self.request.prompt.ids) + len(self._ids) :]:
            self._ids.append(token)
            if token in self._processor.stop_tokens:
                break
            if self._on_token:
                self._on_token(token, self.lane.logprobs[len(self._ids) - 1])
            if self.request.options.loop_guard and self._guard.looping(token):
                return self._finish("repetition")
        if not self.lane.running:
            self._finish("stop" if self.lane.state["status"] == Status.STOPPED else "length")

    def new_passes(self) -> int:
        """The target's passes since this was last asked."""
        before, self._passes = self._passes, max(0, int(self.lane.state["passes"]))
        return self._passes - before

    def filled_context(self) -> bool:
        stopped = self.lane.state["status"] == Status.STOPPED
        return not (self.lane.room or stopped) and len(self._ids) < self.request.options.max_new_tokens

    def _spent(self) -> float:
        return self._seconds.preprocess + time.perf_counter() - self._started if self._started else 0.0

    def _finish(self, reason: FinishReason) -> None:
        logprobs = self.lane.logprobs[: len(self._ids)]
        self.outcome = self._result(
            reason, self._ids, logprobs, self._stats(), reason == "length" and self.filled_context()
        )

    def _stats(self) -> Stats:
        prompt, state = self.request.prompt, self.lane.state
        passes = max(0, int(state["passes"]))
        return Stats(
            prompt_tokens=len(prompt.ids),
            image_tokens=sum(picture.tokens for picture in prompt.pictures),
            target_passes=passes,
            drafted=int(state["drafted"]),
            accepted=int(state["accepted"]),
            seconds=self._seconds,
            rounds=passes,
        )

    def _result(
        self, reason: FinishReason, ids: list[int], logprobs: list[float], stats: Stats, filled: bool
    ) -> Result:
        processor, prompt, task = self._processor, self.request.prompt, self.request.task
        warnings = list(prompt.warnings)
        if filled:
            context = self.lane.device.artifact.manifest.limits["max_context"]
            warnings.append(
                f"The output filled the context of {context} tokens. Build with a larger --max-context."
            )
        raw_text = processor.decode(ids[:-1] if ids and ids[-1] in processor.stop_tokens else ids)
        text = raw_text if task is None else processor.finish(task, raw_text)
        spots = [] if task is None else processor.spots(task, raw_text, prompt)
        resized = [picture.size for picture in prompt.pictures]
        return Result(text, raw_text, ids, logprobs, reason, warnings, stats, spots, resized, filled)
