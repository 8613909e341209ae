"""Detection of a model that repeats itself without end."""

import numpy as np

MAX_UNIT = 1024


class LoopGuard:
    """Detects an output that ends in one unit of tokens, repeated for longer than documents do.

    That is 32 copies, but at least 256 tokens; for a unit of over 32 tokens, 1,024 tokens and 4 copies.
    So a word said 20 times, a dotted line and a table of 30 empty rows all pass.
    """

    def __init__(self) -> None:
        units = np.arange(1, MAX_UNIT + 1)
        self._needed = np.maximum(np.clip(32 * units, 256, 1024), 4 * units) - units
        self._recent = np.full(MAX_UNIT, -1)  # newest first
        self._runs = np.zeros(MAX_UNIT, int)  # by unit: tokens in a row equal to the one a unit before

    def looping(self, token: int) -> bool:
        self._runs = (self._runs + 1) * (self._recent == token)
        self._recent[1:] = self._recent[:-1]
        self._recent[0] = token
        return bool((self._runs >= self._needed).any())
