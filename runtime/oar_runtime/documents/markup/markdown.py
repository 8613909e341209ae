"""Markdown that a model wrote, split into safe blocks.

The rules are not CommonMark's, so a Markdown parser cannot do the splitting: each line is a block, a table may
start in mid-line, a table or a formula may hold blank lines and fences, and a line such as `~~~ Thanks! ~~~`
opens no fence, which would swallow the rest of the page.
"""

import re
from collections.abc import Callable, Iterator

from oar_runtime.documents import blocks
from oar_runtime.documents.markup.escaping import printable, sanitize_markdown
from oar_runtime.documents.markup.html_tables import parse_html_table
from oar_runtime.documents.markup.tables import to_html
from oar_runtime.documents.page import Block, BlockType, join_blocks

_OPENING = re.compile(
    r"^[ \t]*+(?:(?P<fence>`{3,}+|~{3,}+)(?P<info>[\w+#. -]{0,30})$|(?P<maths>\$\$))"
    r"|<table\b[^<>]*+>(?=\s*+<(?:caption|colgroup|thead|tbody|tr)\b)",  # a lone <table> is text about HTML
    re.MULTILINE | re.IGNORECASE,
)
_TABLE_END = re.compile(r"</table\s*+>(?!\s*+</t[dh]>)", re.IGNORECASE)  # not that of a nested table
_MATHS_END = re.compile(r"\$\$")
_PROSE = re.compile(r"(?:^[ \t]*+\|.*+\n?)++|^.++", re.MULTILINE)  # a pipe table, or one line
BARE_ROWS = re.compile(r"<(?:tr|td|th|thead|tbody)\b")  # with no <table> round them
_HEADING = re.compile(r"(#{1,6}) ++(.*)")


def read_markdown(text: str, tidy: Callable[[str], str] = str) -> list[Block]:
    """Code, formulas, HTML tables, and a block for each other line, which first goes through `tidy`."""
    text = printable(text)
    found: list[Block] = []
    start = 0
    while opening := _OPENING.search(text, start):
        closing = _closing(opening).search(text, opening.end())
        if not closing and opening["maths"] and "\\" not in text[opening.end() :]:
            found += _prose(text[start : opening.end()], tidy)  # just dollars, not a cut-off formula
            start = opening.end()
            continue
        found += _prose(text[start : opening.start()], tidy)
        body = text[opening.end() : closing.start() if closing else None]
        if opening["fence"]:
            block = blocks.fenced(opening["info"], body.removeprefix("\n"))
        else:
            block = blocks.formula(body) if opening["maths"] else html_table(body)
        if not closing:
            block.flags.append("unclosed")
        found.append(block)
        start = closing.end() if closing else len(text)
    return [*found, *_prose(text[start:], tidy)]


def read_code(text: str) -> list[Block]:
    """Code, whether or not the model fenced it."""
    return (read_markdown(text) if text.startswith("```") else []) or [blocks.code(text)]


def as_one(found: list[Block], kind: BlockType) -> list[Block]:
    """The lines of one region as one block, unless there is more among them than text."""
    if not found or any(block.type != "text" for block in found):
        return found
    return [Block(kind, "\n".join(block.content for block in found), join_blocks(found))]


def html_table(source: str) -> Block:
    """A table block from a model's HTML, rewritten so that it is safe."""
    markup = to_html(parse_html_table(source))
    return Block("table", markup, markup)


def _closing(opening: re.Match[str]) -> re.Pattern[str]:
    if fence := opening["fence"]:
        return re.compile(rf"^[ \t]*+{fence[0]}{{{len(fence)},}}+[ \t]*+$", re.MULTILINE)
    return _MATHS_END if opening["maths"] else _TABLE_END


def _prose(text: str, tidy: Callable[[str], str]) -> Iterator[Block]:
    for part in _PROSE.findall(text):
        lines = [tidy(line.strip()).strip() for line in part.strip().split("\n")]
        content, markdown = "\n".join(lines), "\n".join(map(sanitize_markdown, lines))
        kind: BlockType = "text"
        if heading := _HEADING.fullmatch(content):
            kind, content = "title" if heading[1] == "#" else "heading", heading[2]
        if markdown:
            yield Block(kind, content, markdown)
