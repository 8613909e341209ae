"""Page ranges such as `1-3,7,10-`. Pages count from 1."""

import re
import sys
from collections.abc import Iterable
from numbers import Integral

from oar_runtime.errors import InputError

Pages = str | int | Iterable[int] | None  # None is every page

_RANGE = re.compile(r"\s*([0-9]{1,15})\s*(?:(-)\s*([0-9]{1,15})?\s*)?")


def parse_ranges(text: str) -> list[tuple[int, int]]:
    """The first and last page of each range."""
    ranges = []
    for part in text.split(","):
        first = last = 0
        if match := _RANGE.fullmatch(part):
            first = int(match[1])
            last = int(match[3] or sys.maxsize) if match[2] else first
        if not 1 <= first <= last:
            raise InputError(f"{part!r} is not a page range. Count from 1, as in 1-3,7 or 10- (to the end).")
        ranges.append((first, last))
    return ranges


def select_pages(pages: Pages, count: int, name: str) -> list[int]:
    """The wanted pages that a document has, once each and in order."""
    if pages is None:
        return list(range(1, count + 1))
    if isinstance(pages, str):
        ranges = parse_ranges(pages)
    else:
        numbers = list(pages) if isinstance(pages, Iterable) else [pages]
        if not numbers or not all(isinstance(number, Integral) and number >= 1 for number in numbers):
            raise InputError("`pages` must list whole numbers from 1 up, or be a range such as '1-3,7'.")
        ranges = [(number, number) for number in numbers]
    selected = {number for first, last in ranges for number in range(first, min(last, count) + 1)}
    if not selected:
        raise InputError(f"{name} ends at page {count}, before the pages asked for. Ask for earlier ones.")
    return sorted(selected)
