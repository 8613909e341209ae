"""Lists of layout records that a model wrote, as JSON or as a Python literal.

    [{"bbox": [left, top, right, bottom], "category": "Text", "text": "..."}, ...]

They are read as a flat run of fields and nesting is never followed, so a list that is cut short or
malformed gives all that it holds, in linear time.
"""

import math
import re
from dataclasses import dataclass

from oar_runtime.documents.layout import Box
from oar_runtime.documents.layout.boxes import within
from oar_runtime.images import MAX_ASPECT

_KEYS = {"bbox": "box", "category": "label", "label": "label", "text": "text", "content": "text"}

# A quote ends a string only where the list can go on, since a model may forget to escape one.
_GOES_ON = r"""\s*+,?\s*+(?:\}|\{\s*+["']|["'][\w -]{1,40}+["']\s*+:|(?:[\]{]\s*+|["']\w*+["']?\s*+)?\Z)"""
_CLOSING = rf"(?P=quote)(?={_GOES_ON})"
_NEXT_RECORD = r"\}\s*+,\s*+\{\s*+(?P=quote)bbox(?P=quote)"  # the closing quote is missing
_FIELD = re.compile(
    rf"""["'](?P<key>{"|".join(_KEYS)})["']\s*+:\s*+(?:"""
    rf"""(?P<quote>["'])(?P<string>(?:\\.|(?!{_CLOSING}|{_NEXT_RECORD})[^\\])*+)(?:(?P<closed>(?P=quote))|\\)?"""
    r"""|[\[(](?P<numbers>[-+\d\s.,"']{0,200}+)(?:(?P<whole>[\])])|\Z)"""
    r"|null\b|None\b|(?P<number>-?[\d.]++))?",
    re.DOTALL,
)
_NUMBER = re.compile(r"-?[0-9]++(?:\.[0-9]*+)?")
_PUNCTUATION = re.compile(r"""(?:[\s\[\]{},]|```(?:json|python)?)*+(?:["']\w{0,8}["']?\s*+\Z)?""")

# Before a letter, \b and \f are LaTeX that was not escaped, as in \beta and \frac.
_ESCAPE = re.compile(
    r"""\\(?:(?P<hex>x[0-9a-fA-F]{2}|u[0-9a-fA-F]{4}|U00(?:0[0-9a-fA-F]|10)[0-9a-fA-F]{4})"""
    r"""|[nrt"'\\/]|[bf](?![A-Za-z]))"""
)
_CONTROLS = dict(zip("nrtbf", "\n\r\t\b\f", strict=True))


@dataclass
class Record:
    """One layout record. A part of the answer that is no field comes as a record with only its text."""

    box: Box | None = None  # as the model wrote it
    label: str = ""
    text: str = ""
    closed: bool = True  # false if a string of it has no end

    def within(self, frame: Box) -> Box | None:
        """Its box as fractions of `frame`, with the corners in order. None if nothing of it is inside."""
        return self.box and within(self.box, frame)


def read_records(answer: str) -> list[Record]:
    """The records of an answer, in order. Any string is accepted."""
    records: list[Record] = []
    record, seen, done = None, set[str](), 0
    for field in _FIELD.finditer(answer):
        gap, key = answer[done : field.start()], _KEYS[field["key"]]
        records += _stray(gap.lstrip("}], \n").rstrip("[{, \n"))
        if record is None or key in seen or "{" in gap:
            record, seen = Record(), set()
            records.append(record)
        seen.add(key)
        _fill(record, key, field)
        done = field.end()
    if answer.lstrip()[:1] not in "[{`" and not any(record.box or record.label for record in records):
        return [Record(text=answer.strip())]  # prose, whatever it quotes
    return records + _stray(answer[done:].lstrip("}], \n") if done else answer)


def image_frame(size: tuple[int, int], extent: tuple[int, int]) -> Box:
    """Where an image lies in coordinates that run up to `extent`. A very thin one was padded first."""
    min_side = math.ceil(max(size) / MAX_ASPECT)
    (left, right), (top, bottom) = (
        [((max(side, min_side) - side) // 2 + edge) * span / max(side, min_side) for edge in (0, side)]
        for side, span in zip(size, extent, strict=True)
    )
    return left, top, right, bottom


def _fill(record: Record, key: str, field: re.Match[str]) -> None:
    if key == "box":
        numbers = _NUMBER.findall((field["whole"] and field["numbers"]) or field["string"] or "")
        if len(numbers) == 4 and max(map(len, numbers)) < 30:
            left, top, right, bottom = map(float, numbers)
            record.box = left, top, right, bottom
    else:
        setattr(record, key, _unescaped(field["string"] or field["number"] or field["numbers"] or ""))
    if field["quote"] and not field["closed"]:
        record.closed = False


def _stray(text: str) -> list[Record]:
    return [] if _PUNCTUATION.fullmatch(text) else [Record(text=text.strip())]


def _unescaped(source: str) -> str:
    def character(escape: re.Match[str]) -> str:
        if escape["hex"]:
            return chr(int(escape["hex"][1:], 16))
        return _CONTROLS.get(escape[0][1], escape[0][1])

    halves = _ESCAPE.sub(character, source)  # JSON writes a character beyond U+FFFF as two
    return halves.encode("utf-16-le", "surrogatepass").decode("utf-16-le", "replace")
