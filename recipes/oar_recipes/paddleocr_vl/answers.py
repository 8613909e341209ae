"""The forms of PaddleOCR-VL's answers: maths in LaTeX's brackets, OTSL, charts and located text."""

import re
from collections import Counter
from collections.abc import Iterator
from itertools import groupby
from statistics import median_low

from oar_runtime.documents.markup.otsl import OTSL_TOKEN, parse_otsl
from oar_runtime.documents.markup.tables import Cell, Rows
from oar_runtime.result import Spot

from ..common.repetition import collapse_ending
from ..common.spotting import pixel_point

_CONTROL = re.compile(r"<\|(?:LOC_\w+|TEXT_START|TEXT_END|IMAGE_[A-Z]+|(?:begin|end)_of_sentence)\|>")
_RULE = re.compile(r"\|?(?: *+:?-{3,}+:? *+\|?)*+")  # under a Markdown table's header, or an empty line
_LOCATIONS = re.compile(r"((?:<\|LOC_\d{1,4}\|>(?:\s|<\|LOC_SEP\|>)*+)++)")
# A backslash takes the next character with it, so the `\\[2pt]` of a matrix opens nothing.
_INLINE = re.compile(r"(?<!\\)\\\(((?:[^\\]|\\[^()])*+)\\\)")
_DISPLAY = re.compile(r"(?<!\\)(?:\\\[){1,2}((?:[^\\]|\\[^\[\]])*+)(?:\\\]){1,2}")


def without_controls(text: str) -> str:
    """The text without location and control tokens."""
    return _CONTROL.sub("", text)


def inline_maths(text: str, mark: str = "$") -> str:
    r"""`\( x \)` as `$x$`. In a title or a cell, `\[ x \]` is inline too."""

    def marked(maths: re.Match[str]) -> str:
        latex = " ".join(maths[1].split())
        return latex and f"{mark}{latex}{mark}"

    return _INLINE.sub(marked, _DISPLAY.sub(marked, text))


def split_displays(text: str) -> Iterator[tuple[str, bool]]:
    r"""The parts of a text, each with whether it stood between `\[` and `\]`."""
    return ((part, index % 2 == 1) for index, part in enumerate(_DISPLAY.split(text)) if part.strip())


def table_rows(otsl: str) -> Rows:
    """Ragged rows get the width that needs the fewest cells added or removed, and loses no text."""
    rows = [re.split(r"(?=<[a-z]cel>)", row.strip()) for row in otsl.split("<nl>")]
    rows = [cells for row in rows if (cells := list(filter(None, row)))]
    if not rows:
        return []
    filled = (i + 1 for row in rows for i, cell in enumerate(row) if _is_filled(cell))
    width = max([median_low(map(len, rows)), *filled])  # the median has the least total distance
    return parse_otsl("<nl>".join("".join(map(inline_maths, row[:width])) for row in rows))


def _is_filled(cell: str) -> bool:
    return cell.startswith("<fcel>") or bool(OTSL_TOKEN.sub("", cell).strip())


def chart_rows(text: str) -> Rows:
    """A line for each row with `|` between its cells, the header first."""
    lines = [line.strip() for line in text.split("\n") if not _RULE.fullmatch(line.strip())]
    if all(line.startswith("|") and line.endswith("|") for line in lines):  # it wrote Markdown
        lines = [line[1:-1] for line in lines]
    return [
        [Cell(inline_maths(cell.strip()), header=row == 0) for cell in line.split("|")]
        for row, line in enumerate(lines)
    ]


def located(raw_text: str) -> Iterator[tuple[str, list[int]]]:
    """Each text with the numbers that follow it, whether or not markers wrap the two."""
    parts = [*_LOCATIONS.split(raw_text), ""]
    for before, run in zip(parts[::2], parts[1::2], strict=True):
        *unplaced, text = (without_controls(piece).strip() for piece in before.split("<|TEXT_START|>"))
        yield from ((piece, []) for piece in unplaced if piece)
        if text:
            yield text, [int(number) for number in re.findall(r"\d+", run)]


def spots(raw_text: str, size: tuple[int, int]) -> list[Spot]:
    """Eight numbers are four corners, in thousandths of the image as the model saw it."""
    found = []
    for text, numbers in located(raw_text):
        corners = zip(numbers[0:8:2], numbers[1:8:2], strict=True) if len(numbers) >= 8 else ()
        found.append(Spot(text, [pixel_point(x, y, size) for x, y in corners]))
    return found


def without_loop(text: str) -> str:
    """PaddleX's three tests for a runaway. One copy of what repeats is kept, and all that does not."""
    if "\n" in text:
        lines = [line.strip() for line in text.split("\n") if line.strip()]
        commonest, count = Counter(lines).most_common(1)[0]
        if count < 10 or count < 0.8 * len(lines):
            return text
        return "\n".join(
            kept for line, run in groupby(lines) for kept in ([line] if line == commonest else run)
        )
    period = (text + text).find(text, 1)
    if len(text) >= 10 * period:
        return text[:period]
    periods = range(8, len(text) // 5 + 1) if len(text) > 100 else ()
    return collapse_ending(text, periods, 5, min_share=0.5)
