r"""Page rules for models that put maths within \( \) and \[ \]."""

import re

from oar_runtime.documents import Block

from .element_reader import Element, ElementReader
from .labels import MARGINS

# Each first skips LaTeX's line end, whose second backslash opens nothing.
_INLINE = re.compile(r"\\\\|\\\(((?:[^\\]|\\[^()])*+)\\\)")
_DISPLAY = re.compile(r"\\\\|\\\[((?:[^\\]|\\[^\[\]])*+)\\\]")


class BracketedReader(ElementReader):
    """An ElementReader that turns LaTeX's brackets into Markdown's dollars."""

    def to_blocks(self, element: Element) -> list[Block]:
        text = element.text
        if element.kind == "formula":
            text = _DISPLAY.sub(lambda maths: f"\n$${maths[1]}$$\n" if maths[1] else maths[0], text)
        elif element.kind not in ("code", *MARGINS):
            text = _INLINE.sub(
                lambda maths: f"${' '.join(maths[1].split())}$" if maths[1] else maths[0], text
            )
        return super().to_blocks(element._replace(text=text))
