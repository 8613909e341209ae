"""The prompts, pixels and decoding defaults of OvisOCR2 and Xiaomi-OCR-0."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from PIL import Image

from ..common.qwen3_vl import Qwen35Processor
from .pages import OvisReader, TrimmingReader, XiaomiReader

OVIS_AREAS = (448**2, 2880**2)  # the model card's, in place of the checkpoint's
XIAOMI_SIDE = 2048


class Qwen35OcrProcessor(Qwen35Processor):
    """The token limit and post-processing of both models."""

    reader: TrimmingReader

    def defaults(self, task: str | None) -> Mapping[str, Any]:
        return {"max_new_tokens": 16384}

    def finish(self, task: str, raw_text: str) -> str:
        return self.reader.finish(task, raw_text)


class OvisProcessor(Qwen35OcrProcessor):
    """OvisOCR2's processor, with its model card's pixel limits."""

    reader = OvisReader()

    def __init__(self, folder: Path) -> None:
        super().__init__(folder)
        self.pixel_limits = OVIS_AREAS


class XiaomiProcessor(Qwen35OcrProcessor):
    """Xiaomi-OCR-0's processor, which first limits an image's longest side."""

    reader = XiaomiReader()

    def prepared(self, image: Image.Image) -> Image.Image:
        if max(image.size) > XIAOMI_SIDE:
            image = image.copy()
            image.thumbnail((XIAOMI_SIDE, XIAOMI_SIDE), Image.Resampling.LANCZOS)
        return super().prepared(image)
