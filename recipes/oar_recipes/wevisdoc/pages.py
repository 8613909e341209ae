r"""WeVisDoc's page rules. It writes Markdown with HTML tables, and maths within \( \) and \[ \]."""

import re

from ..common.element_reader import ElementReader
from ..common.qwen3_vl import SPECIAL_TOKEN

# A formula stops at the next opening mark, which keeps the work linear. Escapes go in pairs, as in `\\[2pt]`.
_DISPLAY = r"(?:[^\\]|\\[^\[\]])++"
_MATHS = re.compile(
    r"```.*?(?:```|\Z)|`[^`\n]++`|\\\\|\\\[\d[\d,-]*+\\\]"  # kept: code, a backslash, a citation
    rf"|^[ \t]*+\\\[(?P<block>{_DISPLAY})(?:(?P<closed>\\\])|\\?\Z)"
    rf"|\\\[(?P<in_line>{_DISPLAY})\\\]|\\\((?P<inline>(?:[^\\]|\\[^()])++)\\\)",
    re.DOTALL | re.MULTILINE,
)
_CITATION = re.compile(r"\d[\d,-]*+")


def _dollars(match: re.Match[str]) -> str:
    if (block := match["block"]) and not _CITATION.fullmatch(block):
        return f"$${block}$$" if match["closed"] else f"$${block}"
    latex = " ".join((match["in_line"] or match["inline"] or "").split())
    return f"${latex}$" if latex else match[0]


class WeVisDocReader(ElementReader):
    """Reads Markdown, once LaTeX's brackets have become dollars."""

    dpi = 200

    def tidy(self, raw_text: str) -> str:
        return _MATHS.sub(_dollars, SPECIAL_TOKEN.sub("", raw_text))


READER = WeVisDocReader()
