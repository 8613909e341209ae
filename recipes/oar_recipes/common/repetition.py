"""Shortening an answer that ends in a loop. Each publisher has its own limits for what counts as one."""

from collections.abc import Iterable


def collapse_ending(
    text: str,
    periods: Iterable[int],
    min_copies: int,
    *,
    min_length: int = 0,
    min_share: float = 0,
    keep_partial: bool = True,
) -> str:
    """Keeps one copy of a phrase that repeats to the end of the text, trying each of `periods` as its length.

    The loop must hold `min_copies` whole copies, which make up more than `min_share` of the text, and be
    `min_length` characters long. With `keep_partial`, a last copy that is cut short stays too.
    """
    for period in periods:
        phrase, whole = text[-period:], len(text) - period
        while text.endswith(phrase, 0, whole):
            whole -= period
        if len(text) - whole < min_copies * period or len(text) - whole <= min_share * len(text):
            continue
        start = whole  # the loop may begin up to one copy earlier
        while start and text[start - 1] == text[start - 1 + period]:
            start -= 1
        if len(text) - start >= min_length:
            return text[: (whole if keep_partial else start) + period]
    return text
