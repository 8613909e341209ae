"""How far a model's text is from the true text, in characters, with box coordinates and markup aside."""

import html
import re
import unicodedata
from collections.abc import Iterable
from dataclasses import dataclass

# Each pattern becomes a space, in this order.
_NOT_TEXT = [
    re.compile(pattern, re.MULTILINE)
    for pattern in (
        r"<\|box_start\|>[^<]*+<\|box_end\|>|<\|ref_start\|>\w*+<\|ref_end\|>",  # a box and its label
        r"\(\d{1,4}, ?\d{1,4}\), ?\(\d{1,4}, ?\d{1,4}\)",  # a box as two corners
        r"<\|\w++\|>",  # control and location tokens
        r"</?[A-Za-z_][\w-]*+(?:\s++[\w-]++=(?:\"[^\"<>]*+\"|'[^'<>]*+'|\w++))*+ ?/?>",  # layout tags, OTSL, HTML
        r"^ {0,3}(?:#{1,6} |```\w*+)|\*\*",  # Markdown headings, fences and bold
        r"^[ :-]*+\|[ :|-]*+$",  # the rule under a Markdown table's header
        r"\$\$|\\[][()]|\\[,;:!]",  # formula delimiters and spacing
    )
]
_TABLE_ROW = re.compile(r"^ *+\|.*\| *+$", re.MULTILINE)
_INLINE_FORMULA = re.compile(r"\$(?=\S)([^$\n]++)(?<=\S)\$(?!\d)")  # and not two prices
_LOOSE_SPACE = re.compile(r"(?<![^\W_]) | (?![^\W_])")


@dataclass(frozen=True)
class Score:
    errors: int  # characters to insert, delete or replace
    characters: int  # of the true text

    @property
    def rate(self) -> float:
        """The character error rate. It passes 1 when an output is much longer than the truth."""
        return self.errors / max(self.characters, 1)


def plain_text(text: str) -> str:
    """Only what is read. A space counts only between two letters or digits, as LaTeX is spaced freely."""
    text = "\n".join(text.splitlines())  # the patterns know only one line ending
    text = _TABLE_ROW.sub(lambda row: row[0].replace("|", " "), _without_markup(text))
    text = unicodedata.normalize("NFC", html.unescape(_INLINE_FORMULA.sub(r"\1", text)))
    return _LOOSE_SPACE.sub("", " ".join(text.split()))


def score(output: str, truth: str) -> Score:
    """Either text may hold markup."""
    from rapidfuzz.distance import Levenshtein

    wanted = plain_text(truth)
    return Score(Levenshtein.distance(plain_text(output), wanted), len(wanted))


def total(scores: Iterable[Score]) -> Score:
    """Over several texts, so that each character weighs the same."""
    listed = list(scores)
    return Score(sum(each.errors for each in listed), sum(each.characters for each in listed))


def _without_markup(text: str) -> str:
    for pattern in _NOT_TEXT:
        text = pattern.sub(" ", text)
    return text
