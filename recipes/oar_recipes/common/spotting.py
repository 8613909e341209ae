"""Coordinates for the tasks that locate text."""

import math

from oar_runtime.images import MAX_ASPECT


def pixel_point(x: float, y: float, size: tuple[int, int]) -> tuple[float, float]:
    """From thousandths of the image that the model saw, which was padded if very thin, to the original's pixels."""

    def pixels(thousandths: float, side: int) -> float:
        padded = max(side, math.ceil(max(size) / MAX_ASPECT))
        return round(min(max(thousandths / 1000 * padded - (padded - side) // 2, 0.0), float(side)), 2)

    return pixels(x, size[0]), pixels(y, size[1])
