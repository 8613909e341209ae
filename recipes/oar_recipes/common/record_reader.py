"""Page rules for a model that lists a page's elements as records, with DocLayNet's categories."""

import copy
from collections.abc import Collection, Iterable
from typing import Self

from oar_runtime.documents import blocks
from oar_runtime.documents.layout import THOUSANDTHS, Box
from oar_runtime.documents.markup.records import image_frame, read_records
from oar_runtime.result import Spot

from .element_reader import Element, ElementReader
from .labels import kind_of


class RecordReader(ElementReader):
    """An ElementReader for answers that are JSON or Python lists of boxes, labels and text."""

    listing_tasks: Collection[str] = ("page",)  # those that are answered with records
    frame: Box = THOUSANDTHS  # the image, in the model's coordinates

    def task(self, label: str) -> str | None:
        return None if kind_of(label) == "picture" else "page"

    def for_image(self, size: tuple[int, int], resized: tuple[int, int]) -> Self:
        reader = copy.copy(self)
        reader.frame = image_frame(size, self.extent(resized))
        return reader

    def extent(self, resized: tuple[int, int]) -> tuple[int, int]:
        """The coordinates of the far corner of the image that the model saw."""
        return 1000, 1000

    def elements(self, text: str, task: str) -> Iterable[Element]:
        if task not in self.listing_tasks:
            return super().elements(text, task)
        found: dict[tuple[object, ...], Element] = {}
        for at, record in enumerate(read_records(text)):
            key, box = (record.box or at, record.label, record.text), record.within(self.frame)
            flags = ["unclosed"] if not record.closed else [] if box else ["malformed"]
            if key in found:
                flags = ["collapsed"] if box else ["malformed", "collapsed"]
            found[key] = Element(record.text, kind_of(record.label), record.label, box, tuple(flags))
        return found.values()

    def finish(self, task: str, raw_text: str) -> str:
        """As ElementReader's, but the layout task gives a label on each line."""
        if task == "layout":
            lines = (blocks.paragraph(record.label or record.text) for record in read_records(raw_text))
            return "\n".join(line.markdown for line in lines if line.markdown)
        return super().finish(task, raw_text)

    def spots(self, task: str, raw_text: str, size: tuple[int, int]) -> list[Spot]:
        """Each record's text, or else its label, with its box in pixels of an image of `size`."""
        spots = []
        for record in read_records(raw_text) if task in (*self.listing_tasks, "layout") else ():
            corners = []
            if box := record.within(self.frame):
                left, top, right, bottom = (
                    round(at * side, 2) for at, side in zip(box, size * 2, strict=True)
                )
                corners = [(left, top), (right, top), (right, bottom), (left, bottom)]
            if text := record.text or record.label:
                spots.append(Spot(text, corners))
        return spots
