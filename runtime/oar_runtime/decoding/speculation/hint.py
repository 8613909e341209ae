"""Follows the output through a hint: any text that probably resembles it."""

import bisect
import re
import unicodedata
from collections import defaultdict

MAX_HINT = 200_000  # characters
ANCHOR = 3  # the fewest matching characters that count as finding the place
CONTEXT = 48  # the most that are compared
CANDIDATES = 32  # places tried on each side of the last one

_MARKUP = re.compile(r"<[^<>]{0,60}(?:>|$)|&\w{2,6};|\\[a-zA-Z]+")
_SOFT_BREAK = re.compile(r"[\u00ad\ufffe\x02]\s*")  # PDF text layers mark a split word with one of these
_SPLIT_WORD = re.compile(r"(?<=[^\W\d_])[-\u2010][ \t]*\r?\n\s*(?=[^\W\d_])")
_LIGATURE = re.compile("[\ufb00-\ufb06]")
_UNSPACED = "\u2e80-\u9fff\uff00-\uffef"  # Chinese and Japanese lines are joined without a space
_UNSPACED_BREAK = re.compile(f"(?<=[{_UNSPACED}])\r?\n(?=[{_UNSPACED}])")


def flow(text: str) -> str:
    """One line, as a model would write it: words rejoined, ligatures spelt out, single spaces."""
    text = _LIGATURE.sub(lambda match: unicodedata.normalize("NFKC", match[0]), text)
    text = _SOFT_BREAK.sub("", unicodedata.normalize("NFC", text))
    text = _SPLIT_WORD.sub(lambda match: "" if match.string[match.end()].islower() else "-", text)
    return " ".join(_UNSPACED_BREAK.sub("", text).split())


class Hint:
    """An index of a hint's letters and digits, so that markup, spacing and punctuation may differ."""

    def __init__(self, text: str) -> None:
        self.text = flow(text)
        self._places = [place for place, character in enumerate(self.text) if character.isalnum()]
        self._letters = "".join(self.text[place].lower()[0] for place in self._places)
        self._ends: dict[str, list[int]] = defaultdict(list)
        for end in range(ANCHOR, len(self._letters) + 1):
            self._ends[self._letters[end - ANCHOR : end]].append(end)
        self._last = 0

    def continuation(self, output: str, characters: int, min_match: int = ANCHOR) -> str:
        """The text that follows the end of `output` in the hint.

        To jump there, `min_match` letters must match. Just ahead of the last place, a few are enough.
        """
        plain = _MARKUP.sub("\0", output)
        tail = "".join(character.lower()[0] for character in plain if character.isalnum())[-CONTEXT:]
        ends = self._ends.get(tail[-ANCHOR:], [])
        middle = bisect.bisect_left(ends, self._last)
        nearby = ends[middle : middle + CANDIDATES] + ends[max(0, middle - CANDIDATES) : middle][::-1]
        if not nearby:
            return ""
        end = max(nearby, key=lambda end: self._matched(tail, end))  # the first of equals: the next one on
        if self._matched(tail, end) < min_match and not 0 <= end - self._last <= CONTEXT:
            return ""
        self._last = end

        place = self._places[end - 1] + 1
        written = plain[max(i for i, character in enumerate(plain) if character.isalnum()) + 1 :]
        for character in written.replace("\0", " "):  # punctuation that the output already has
            if not character.isspace() and self.text[place : place + 2] == f" {character}":
                place += 1
            if self.text[place : place + 1] == (" " if character.isspace() else character):
                place += 1
        return self.text[place : place + characters]

    def _matched(self, tail: str, end: int) -> int:
        length = ANCHOR
        while length < min(len(tail), end) and tail[-length - 1] == self._letters[end - length - 1]:
            length += 1
        return length
