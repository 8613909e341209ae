"""MinerU2.5's decoding defaults."""

from collections.abc import Mapping
from typing import Any

from oar_runtime.documents import Listing

from . import layout, pages
from .two_step import TwoStepProcessor

NGRAM = 100


class MinerUProcessor(TwoStepProcessor):
    """The two-step processor with MinerU2.5's penalties against repetition."""

    reader = pages.READER

    def entries(self, answer: str) -> Listing:
        return layout.entries(answer)

    def defaults(self, task: str | None) -> Mapping[str, Any]:
        """The publisher's client sets these; the checkpoint does not."""
        if task in (None, "layout"):
            return {"no_repeat_ngram_size": NGRAM}
        frequency = 0.005 if task == "table" else 0.05
        return {"no_repeat_ngram_size": NGRAM, "presence_penalty": 1.0, "frequency_penalty": frequency}
