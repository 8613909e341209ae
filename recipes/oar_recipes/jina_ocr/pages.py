"""jina-ocr's page rules. It answers with Markdown, with LaTeX formulas and HTML tables."""

import re
from collections.abc import Iterator

from oar_runtime.documents.layout.boxes import from_thousandths

from ..common.element_reader import Element, ElementReader

_CONTROL = re.compile("<\uff5c(?:end▁of▁sentence|begin▁of▁sentence|▁pad▁)\uff5c>|<image>")
# DeepSeek-OCR, from which it was trained, can put a label and boxes before each block.
_GROUNDING = re.compile(r"<\|ref\|>([^<\n]*+)<\|/ref\|><\|det\|>([\d\[\], ]*+)<\|/det\|>")
_BOX = re.compile(r"\[(\d{1,4}), ?(\d{1,4}), ?(\d{1,4}), ?(\d{1,4})\]")
_LABELS = re.compile(r"(?:sub_)?title|text|(?:table|image|figure)(?:_\w+)?|equation|formula|header|footer")


class JinaOcrReader(ElementReader):
    """Reads Markdown, with any labels and boxes that come before its blocks."""

    def tidy(self, raw_text: str) -> str:
        return _CONTROL.sub("", raw_text)

    def elements(self, text: str, task: str) -> Iterator[Element]:
        first, *rest = _GROUNDING.split(text)
        yield Element(first)
        for label, numbers, content in zip(rest[::3], rest[1::3], rest[2::3], strict=True):
            boxes = list(filter(None, map(from_thousandths, _BOX.findall(numbers))))
            box = boxes[0] if len(boxes) == 1 else None
            if label == "image":
                yield from (Element("", "picture", label, box) for box in boxes)
                yield Element(content)
            elif _LABELS.fullmatch(label):
                yield Element(content, label=label, box=box)
            else:  # it is what the page says
                yield Element(label + content, box=box)


READER = JinaOcrReader()
