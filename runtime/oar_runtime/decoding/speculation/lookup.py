"""Prompt-lookup (n-gram) drafts: what followed the same text in a hint, or earlier in the output."""

from ...processor import Processor
from ..lane import Lane
from .drafter import Drafter
from .hint import ANCHOR, Hint

MAX_NGRAM = 8
TAIL = 48  # tokens of output that are matched against the hint
MAX_UNMATCHED = 48  # tokens without a match after which a hint is no longer expected to help


class LookupDrafter(Drafter):
    DEFAULT_TOKENS = 15


class RepeatDrafter(LookupDrafter):
    """Guesses that the output goes on as it did the last time that it ended this way."""

    name = "repeat"

    def __init__(self, lane: Lane, tokens: int, conservative: bool) -> None:
        super().__init__(lane, tokens, conservative)
        self._output: list[int] = []
        self._followed: dict[tuple[int, ...], int] = {}  # an n-gram to where the token after it last stood

    @property
    def expects_draft(self) -> bool:
        return not self.conservative

    def guess(self) -> list[int]:
        output = self._output
        for token in self.lane.tokens[len(self.lane.prompt.ids) + len(output) :]:
            for size in range(1, min(MAX_NGRAM, len(output)) + 1):
                self._followed[tuple(output[-size:])] = len(output)
            output.append(token)
        for size in range(min(MAX_NGRAM, len(output)), 3 if self.conservative else 0, -1):
            if (at := self._followed.get(tuple(output[-size:]))) is not None:
                period = len(output) - at  # a draft that reaches the end of the output goes round again
                return [output[at + i % period] for i in range(self.tokens)]
        return []


class HintDrafter(LookupDrafter):
    """Guesses that the output goes on as the request's hint does."""

    name = "hint"

    def __init__(self, lane: Lane, tokens: int, conservative: bool, processor: Processor, hint: str) -> None:
        super().__init__(lane, tokens, conservative)
        self._processor, self._hint = processor, Hint(hint)
        self._vocab = lane.device.buffers["logits"].shape[1]
        self._matched_at = len(lane.tokens)
        self._offered = ""

    @property
    def expects_draft(self) -> bool:
        return len(self.lane.tokens) - self._matched_at < MAX_UNMATCHED

    def guess(self) -> list[int]:
        tokens = self.lane.tokens
        tail = self._processor.decode(tokens[max(len(self.lane.prompt.ids), len(tokens) - TAIL) :])
        if tail.rfind(">") < tail.rfind("<") > len(tail) - 40:  # inside a tag, of which a hint knows nothing
            return []
        text = self._hint.continuation(tail, 12 * self.tokens, 2 * ANCHOR if self.conservative else ANCHOR)
        if not text or text == self._offered:  # the model has already turned that down
            return []
        self._offered, self._matched_at = text, len(tokens)
        return [token for token in self._processor.encode(text) if token < self._vocab]
