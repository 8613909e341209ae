"""Resizing, patch order and positions for towers that take an image at close to its own size."""

import math
from collections.abc import Sequence

import numpy as np

from ..compat import old_names
from . import Picture

LONGEST_SIDE = 2048  # tokens, for the rotary tables; the publishers' limits allow about 1,800


def token_grid(
    width: int, height: int, cell: int, least_pixels: float, most_pixels: float
) -> tuple[int, int]:
    """Rows and columns of `cell`-pixel squares that keep the aspect ratio, with the area within bounds."""
    rows, columns = round(height / cell), round(width / cell)  # ties go to even, as the publishers' do
    if rows * columns * cell**2 > most_pixels:
        shrink = math.sqrt(height * width / most_pixels)
        return max(1, math.floor(height / shrink / cell)), max(1, math.floor(width / shrink / cell))
    if rows * columns * cell**2 < least_pixels:
        grow = math.sqrt(least_pixels / (height * width))
        return math.ceil(height * grow / cell), math.ceil(width * grow / cell)
    return rows, columns


def within_budget(grid: tuple[int, int], budget: int) -> tuple[int, int]:
    """A grid of about the same shape with at most `budget` cells, counted after rounding."""
    grid = rows, columns = min(grid[0], LONGEST_SIDE), min(grid[1], LONGEST_SIDE)
    if rows * columns <= budget:
        return grid
    shrink = math.sqrt(rows * columns / budget)
    short = max(1, math.floor(min(grid) / shrink))
    long = min(max(1, math.floor(max(grid) / shrink)), budget // short)
    return (short, long) if rows < columns else (long, short)


def grouped_patches(pixels: np.ndarray, patch: int, merge: int) -> dict[str, np.ndarray]:
    """[height, width, RGB] to patches, listed by the merge x merge group that becomes one token."""
    rows, columns = pixels.shape[0] // patch, pixels.shape[1] // patch
    patches = pixels.reshape(rows, patch, columns, patch, 3).transpose(0, 2, 4, 1, 3)
    positions = np.indices((rows, columns), np.int32).transpose(1, 2, 0)
    return {
        "pixels": _by_group(patches.reshape(rows, columns, 3, -1), merge),  # [tokens, group, RGB, y * x]
        "positions": _by_group(positions, merge),  # [tokens, group, 2]
    }


def table_corners(
    rows: int, columns: int, side: int, merge: int, stretch: float = 0, *, aligned: bool = False
) -> dict[str, np.ndarray]:
    """Bilinear resizing of a side x side table to a grid of patches: four rows and shares for each.

    The step is side / (patches + stretch), unless `aligned` puts the corner patches on the table's corners.
    """
    neighbours, shares = [], []
    for count in (rows, columns):
        index = np.arange(count, dtype=np.float32)
        if aligned:
            place = index * (side - 1) / max(count - 1, 1)
        else:
            place = np.maximum((index + 0.5) * np.float32(side / (count + stretch)) - 0.5, 0)
        before = np.floor(place)
        neighbours.append(np.minimum(np.stack([before, before + 1], -1), side - 1).astype(np.int32))
        shares.append(np.stack([1 - (place - before), place - before], -1))
    down, across = np.s_[:, None, :, None], np.s_[None, :, None, :]
    return {
        "corners": _by_group(
            (neighbours[0][down] * side + neighbours[1][across]).reshape(rows, columns, 4), merge
        ),
        "shares": _by_group((shares[0][down] * shares[1][across]).reshape(rows, columns, 4), merge),
    }


def _by_group(per_patch: np.ndarray, merge: int) -> np.ndarray:
    rows, columns, *rest = per_patch.shape
    groups = per_patch.reshape(rows // merge, merge, columns // merge, merge, *rest)
    return groups.swapaxes(1, 2).reshape(-1, merge * merge, *rest)


def grid_positions(is_image: np.ndarray, pictures: Sequence[Picture]) -> np.ndarray:
    """M-RoPE positions: time, row and column. Text counts up on all three; an image takes its longer side."""
    runs, done, position = [], 0, 0
    for picture in pictures:
        text = int(is_image[done:].argmax())
        runs.append(position + np.arange(text)[:, None].repeat(3, 1))
        runs.append(position + text + np.indices((1, *picture.grid)).reshape(3, -1).T)
        done += text + picture.tokens
        position += text + max(picture.grid)
    runs.append(position + np.arange(len(is_image) - done)[:, None].repeat(3, 1))
    return np.concatenate(runs)


__getattr__ = old_names(__name__)
