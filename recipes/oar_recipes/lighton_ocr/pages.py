"""LightOnOCR's page rules. Every version reads a whole page as Markdown, and version 3 also gives boxes."""

from collections.abc import Iterator

from oar_runtime.documents import Block, blocks
from oar_runtime.documents.markup.markdown import read_markdown
from oar_runtime.documents.page import join_blocks

from ..common.element_reader import Element, ElementReader
from ..common.labels import HEADING_LEVELS, MARGINS, kind_of
from ..common.qwen3_vl import SPECIAL_TOKEN
from .dollars import repair_dollars
from .grounding import parts

_PROSE = ("text", "caption", "footnote")


class PlainReader(ElementReader):
    dpi = 600  # so that `max_side` decides: the maker draws every page at that size

    def __init__(self, max_side: int) -> None:
        self.max_side = max_side

    def tidy(self, raw_text: str) -> str:
        return repair_dollars(SPECIAL_TOKEN.sub("", raw_text))


class GroundedReader(PlainReader):
    def task(self, label: str) -> str | None:
        """A detector's crop has its box already."""
        return "text" if super().task(label) else None

    def read(self, raw_text: str, task: str, label: str | None) -> list[Block]:
        found = super().read(raw_text, task, label)
        _continue_paragraphs(found)
        return found

    def elements(self, text: str, task: str) -> Iterator[Element]:
        for part in parts(text):
            kind = kind_of(part.label)
            plain = kind in ("text", *HEADING_LEVELS)  # the model writes a heading's marks itself
            yield Element(part.text, None if plain else kind, part.label, part.box, continues=part.continues)

    def to_blocks(self, element: Element) -> list[Block]:
        """At least one, so that every box is kept."""
        if element.kind == "picture" and element.label != "chart" and element.box:
            picture = blocks.picture()
            picture.content = element.text  # the model's description, which is not on the page
            return [picture]
        if element.kind in MARGINS:
            return [Block(element.kind, element.text, "")]
        return super().to_blocks(element) or [Block("text", "", "", flags=["empty"])]


def _continue_paragraphs(found: list[Block]) -> None:
    """Each block keeps its box and content, and the Markdown of the first has the whole paragraph."""
    paragraphs: list[list[Block]] = []
    latest: dict[str, list[Block]] = {}  # by label, so that a figure may come between two columns
    for block in found:
        if block.type not in _PROSE or not block.content or block.content.startswith("|"):
            latest.pop(block.label, None)
        elif block.continues and block.label in latest and block.label != "list":
            latest[block.label].append(block)
        else:
            paragraphs.append([block])
            latest[block.label] = paragraphs[-1]
    for first, *rest in paragraphs:
        if rest:  # escaped afresh, because a joint may be markup
            first.markdown = join_blocks(read_markdown(" ".join(block.content for block in (first, *rest))))
        for block in rest:
            block.markdown = ""
