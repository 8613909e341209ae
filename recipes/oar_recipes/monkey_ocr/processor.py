"""MonkeyOCRv2's pixels, positions and output. Its prompt is ChatML."""

import copy
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from PIL import Image

from oar_runtime.processor import Processor, Prompt
from oar_runtime.result import Spot

from ..common.chatml import ChatMlProcessor
from .pages import READER

AREA = 1003520  # pixels, which make 1,280 tokens


class MonkeyProcessor(ChatMlProcessor):
    """A ChatML processor that first rescales an image to the area that upstream uses."""

    multimodal_rope = False
    reader = READER
    areas = (0, AREA)  # the minimum and maximum of a rescaling that comes before Qwen2-VL's own

    def for_request(self, task: str | None, in_page: bool) -> Processor:
        """A task's image is enlarged to AREA, unless it is a region cut from a page."""
        if task is None or (in_page and task not in ("page", "layout")):
            return self
        processor = copy.copy(self)
        processor.areas = (AREA, AREA)
        return processor

    def with_pixels(self, least: int | None, most: int | None) -> Processor:
        processor = copy.copy(super().with_pixels(least, most))
        assert isinstance(processor, MonkeyProcessor)
        largest = most or max(self.areas[1], least or 0)
        processor.areas = (least or min(self.areas[0], largest), largest)
        return processor

    def defaults(self, task: str | None) -> Mapping[str, Any]:
        return {"max_new_tokens": {"layout": 4096, "page": 16384}.get(task or "page", 5000)}

    def prompt(self, images: Sequence[Image.Image], text: str, budget: int) -> Prompt:
        prompt = super().prompt([self._rescaled(image) for image in images], text, budget)
        return replace(prompt, image_sizes=[image.size for image in images])

    def finish(self, task: str, raw_text: str) -> str:
        return READER.finish(task, raw_text)

    def spots(self, task: str, raw_text: str, prompt: Prompt) -> list[Spot]:
        size = prompt.image_sizes[0]
        return READER.for_image(size, prompt.pictures[0].size).spots(task, raw_text, size)

    def _rescaled(self, image: Image.Image) -> Image.Image:
        image = self.prepared(image)
        area = image.width * image.height
        scale = (min(max(area, self.areas[0]), self.areas[1]) / area) ** 0.5
        size = max(1, int(image.width * scale)), max(1, int(image.height * scale))
        return image.resize(size, Image.Resampling.LANCZOS)
