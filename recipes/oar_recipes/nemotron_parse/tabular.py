"""LaTeX `tabular`, read in one pass. Whatever is not understood stays in its cell as text."""

import html
import re
from collections.abc import Iterator
from dataclasses import dataclass, field

from oar_runtime.documents import Block, blocks
from oar_runtime.documents.markup.html_tables import parse_html_table
from oar_runtime.documents.markup.markdown import read_markdown

_GROUP = r"\{(?:[^{}]|\{[^{}]*+\})*+\}"
_OPTION = r"(?:\[[^\[\]\\&]*+\])?"
_BEGIN = re.compile(rf"\\begin\{{tabular\}}{_OPTION}(?:{_GROUP})?")
_TOKEN = re.compile(
    rf"(?P<begin>{_BEGIN.pattern})|(?P<end>\\end\{{tabular\}})"
    r"|(?P<row>\\\\(?:\[[0-9.]++[a-z]{2}\])?)|(?P<cell>&)"
    rf"|\\multicolumn\{{(?P<columns>[0-9]{{1,3}})\}}{_GROUP}\{{"
    rf"|\\multirow{_OPTION}\{{(?P<rows>[0-9]{{1,3}})\}}(?:\*|{_GROUP})\{{"
    rf"|(?P<lines>\\(?:makecell|shortstack){_OPTION}\{{)"
    r"|\\(?P<style>textbf|textit|emph|underline|textsuperscript|textsubscript)\{"
    r"|(?P<rule>\\(?:hline|(?:top|mid|bottom)rule)\b|\\c(?:line|midrule)(?:\([lr]*+\))?\{[0-9-]*+\})"
    r"|\\(?P<symbol>linebreak|newline|text(?:backslash|asciitilde|asciicircum|less|greater))\b(?:\{\})?"
    r"|\\(?P<escaped>[&%$#_*{}])|(?P<tag></?su[bp]>|<br>)|\*\*(?P<bold>[^*&\\{}<$]++)\*\*"
    r"|(?P<open>\{)|(?P<close>\})"
    # Maths is kept whole. Its `&` and `\\` are its own only within an environment, such as a matrix.
    r"|\$(?:\\begin\{(?!tabular)[a-z]++\}(?:[^$\\]|\\(?!begin|end).)*+\\end|[^$&\\]|\\(?!end\{tabular)[^\\])++\$"
    r"|[^\\&{}$<*]++|.",
    re.DOTALL,
)
_STYLES = {"textbf": "b", "textit": "i", "emph": "i", "underline": "u"}
_STYLES |= {"textsuperscript": "sup", "textsubscript": "sub"}
_SYMBOLS = {"linebreak": "<br>", "newline": "<br>", "textbackslash": "\\", "textasciitilde": "~"}
_SYMBOLS |= {"textasciicircum": "^", "textless": "&lt;", "textgreater": "&gt;"}


@dataclass
class _Cell:
    parts: list[str] = field(default_factory=list)  # HTML
    closings: list[str] = field(default_factory=list)  # what each open brace becomes when it closes
    style_end = ""  # of the style that is open. A cell's HTML has none within another.
    columns: int = 1
    rows: int = 1

    @property
    def markup(self) -> str:
        lines = ("".join(self.parts) + self.style_end).removesuffix("<br>").split("<br>")
        return "<br>".join(" ".join(line.split()) for line in lines)


def with_tables(text: str) -> list[Block]:
    """Markdown, among which each `tabular` becomes a table."""
    found, done = [], 0
    while begin := _BEGIN.search(text, done):
        rows, end = _read(text, begin.end())
        found += read_markdown(text[done : begin.start()])
        found.append(blocks.table(parse_html_table("".join(_html(rows)))))
        if end is None:
            found[-1].flags.append("unclosed")
        done = end or len(text)
    return found + read_markdown(text[done:])


def _read(text: str, start: int) -> tuple[list[list[_Cell]], int | None]:
    """The rows, and where the table ends if it does. A table within a cell gives that cell's lines."""
    rows = [[_Cell()]]
    nested = 0
    lines_at = None  # how many braces were open when a group of lines began
    for token in _TOKEN.finditer(text, start):
        cell, kind = rows[-1][-1], token.lastgroup
        value, closings = token[kind or 0], cell.closings
        match kind:
            case "begin":
                nested += 1
            case "end" if nested:
                nested -= 1
            case "end":
                return rows, token.end()
            case "row" if nested or lines_at is not None:
                cell.parts.append("<br>")
            case "cell" if nested:
                cell.parts.append(" ")
            case "row":
                rows.append([_Cell()])
            case "cell":
                rows[-1].append(_Cell())
                lines_at = None
            case "columns" | "rows":
                setattr(cell, kind, max(1, int(value)))
                closings.append("")
            case "lines":
                lines_at = len(closings)
                closings.append("")
            case "style" if cell.style_end:
                closings.append("")
            case "style":
                cell.style_end = f"</{_STYLES[value]}>"
                cell.parts.append(f"<{_STYLES[value]}>")
                closings.append(cell.style_end)
            case "open":
                cell.parts.append("{")
                closings.append("}")
            case "close":
                cell.parts.append(closings.pop() if closings else "}")
                cell.style_end = "" if cell.parts[-1] == cell.style_end else cell.style_end
                lines_at = None if lines_at == len(closings) else lines_at
            case "symbol":
                cell.parts.append(_SYMBOLS[value])
            case "tag":
                cell.parts.append(value)
            case "bold":
                cell.parts.append(f"<b>{html.escape(value)}</b>")
            case None | "escaped":
                cell.parts.append(html.escape(value))
    return rows, None


def _html(rows: list[list[_Cell]]) -> Iterator[str]:
    """LaTeX has an empty cell wherever one from above reaches down, and HTML has none."""
    if len(rows[-1]) == 1 and not rows[-1][0].markup:  # after the last line end
        rows.pop()
    above: dict[int, _Cell] = {}  # by their first column, the cells that may reach further down
    wanted: dict[int, int] = {}
    kept: list[list[_Cell]] = []
    for row in rows:
        column, reaching, covered_to = 0, {}, 0
        kept.append([])
        for cell in row:
            upper = above.get(column)
            if upper and upper.rows < wanted[column] and not cell.markup:
                upper.rows += 1
                reaching[column], covered_to = upper, column + upper.columns
            elif column >= covered_to or cell.markup:
                reaching[column], wanted[column], cell.rows = cell, cell.rows, 1
                kept[-1].append(cell)
            column += cell.columns
        above = reaching
    for row in kept:
        cells = (f"<td colspan={cell.columns} rowspan={cell.rows}>{cell.markup}" for cell in row)
        yield f"<tr>{''.join(cells)}</tr>"
