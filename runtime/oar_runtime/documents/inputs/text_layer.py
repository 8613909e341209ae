"""The text that a born-digital page already holds. It only ever serves as a speculation hint."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from oar_runtime.documents.layout import Box


class Word(NamedTuple):
    """A word of a PDF's text layer, and where it is."""

    text: str
    x: int  # its middle, in pixels of the rendered page
    y: int


@dataclass(frozen=True)
class TextLayer:
    """The words of one page, in the PDF's order."""

    words: Sequence[Word] = ()

    def text(self, box: Box | None = None) -> str | None:
        """The words of the page or of a box, without line breaks, as models write a paragraph."""
        words = self.words
        if box is not None:
            words = [word for word in words if box[0] <= word.x <= box[2] and box[1] <= word.y <= box[3]]
        return " ".join(word.text for word in words) or None
