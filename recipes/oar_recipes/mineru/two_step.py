"""The processor of a model that first lists a page's regions and then reads each crop."""

import copy
import math
from abc import abstractmethod
from collections.abc import Sequence

from PIL import Image

from oar_runtime.documents import Listing
from oar_runtime.images import pad_to_aspect
from oar_runtime.processor import Processor, Prompt

from ..common.chatml import ChatMlProcessor
from .listing import as_json
from .regions import RegionReader

LAYOUT_SIZE = (1036, 1036)  # whatever the page's shape
CROP_ASPECT = 50


class TwoStepProcessor(ChatMlProcessor):
    """A ChatML processor that resizes a page to a fixed square for layout, and pads thin crops."""

    reader: RegionReader
    layout_tasks: Sequence[str] = ("layout",)
    task: str | None = None

    @abstractmethod
    def entries(self, answer: str) -> Listing:
        """All that a layout task listed, in fractions of the image."""

    def for_request(self, task: str | None, in_page: bool) -> Processor:
        processor = copy.copy(self)
        processor.task = task
        return processor

    def prompt(self, images: Sequence[Image.Image], text: str, budget: int) -> Prompt:
        if self.task in self.layout_tasks:
            images = [image.resize(LAYOUT_SIZE, Image.Resampling.BICUBIC) for image in images]
        elif self.task:
            images = [self._legible(image) for image in images]
        return super().prompt(images, text, budget)

    def finish(self, task: str, raw_text: str) -> str:
        if task in self.layout_tasks:
            return as_json(self.entries(raw_text))
        return self.reader.finish(task, raw_text)

    def whole_pixels(self, side: float) -> int:
        return math.ceil(side)

    def _legible(self, crop: Image.Image) -> Image.Image:
        """A crop as the publisher's client hands it over: not too thin, and at least one token high and wide."""
        crop = pad_to_aspect(crop, CROP_ASPECT, "white")
        if (scale := self.cell / min(crop.size)) <= 1:
            return crop
        width, height = (self.whole_pixels(side * scale) for side in crop.size)
        return crop.resize((width, height), Image.Resampling.BICUBIC)
