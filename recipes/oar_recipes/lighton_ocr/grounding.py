"""Version 3's grounded answers: `![label](left,top,right,bottom)` before each part, in thousandths."""

import json
import re
from typing import NamedTuple

from oar_runtime.documents.layout import Box
from oar_runtime.documents.layout.boxes import from_thousandths

_NUMBER = r"\s*+([0-9]{1,9})\s*+"
_MARK = re.compile(rf"!\[([A-Za-z_][\w-]*+)(\+?)\]\({_NUMBER},{_NUMBER},{_NUMBER},{_NUMBER}\)")


class Part(NamedTuple):
    """One mark and the text that follows it."""

    label: str  # empty for text before the first mark
    box: Box | None  # fractions of the image; None if it has no area there
    text: str
    continues: bool


def parts(text: str) -> list[Part]:
    """A part runs to the next mark. A mark that is malformed or cut short is text."""
    before, *rest = _MARK.split(text)
    found = [Part("", None, before.strip(), False)] if before.strip() else []
    for start in range(0, len(rest), _MARK.groups + 1):
        label, plus, *corners, body = rest[start : start + _MARK.groups + 1]
        found.append(Part(label, from_thousandths(corners), body.strip(), bool(plus)))
    return found


def as_json(text: str) -> str:
    """An answer's parts as a JSON array."""
    return json.dumps([part._asdict() for part in parts(text)], ensure_ascii=False)
