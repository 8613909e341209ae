"""TensorRT's layers over [batch, channel, row, column] in NumPy. Each takes its node, then its inputs."""

import functools
import itertools

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from ...artifact.network import Node

PATCH_VALUES = 2**21  # a convolution unfolds this many values at a time, however large the map


def convolution(node: Node, x: np.ndarray, kernel: np.ndarray, bias: np.ndarray) -> np.ndarray:
    groups, size = node["groups"], kernel.shape[2:]
    windows = _windows(node, x, size, 0)
    batch, channels, _, _, rows, columns = windows.shape
    if groups == channels == len(kernel):  # one filter a channel: too thin to be worth a matmul
        result = np.zeros((batch, channels, rows, columns), np.float32)
        for i, j in np.ndindex(size):
            result += windows[:, :, i, j] * kernel[:, :, i, j, None]
    else:
        filters = kernel.reshape(groups, len(kernel) // groups, -1)
        result = np.empty((batch, len(kernel), rows, columns), np.float32)
        step = max(1, PATCH_VALUES // windows[..., 0, :].size)
        for at in range(0, rows, step):
            patches = windows[..., at : at + step, :].reshape(batch, groups, filters.shape[2], -1)
            result[:, :, at : at + step] = (filters @ patches).reshape(batch, len(kernel), -1, columns)
    result += bias[:, None, None]
    return result


def max_pool(node: Node, x: np.ndarray) -> np.ndarray:
    return _windows(node, x, node["size"], -np.inf).max((2, 3))


def resize(node: Node, x: np.ndarray) -> np.ndarray:
    for axis in (2, 3):
        old, new = x.shape[axis], node["shape"][axis]
        if node["kind"] == "nearest":
            x = x.take(np.arange(new) * old // new, axis)
        else:
            place = np.clip((np.arange(new) + 0.5) * old / new - 0.5, 0, old - 1)
            low = place.astype(int)
            share = (place - low).astype(np.float32).reshape(new, *[1] * (3 - axis))
            x = x.take(low, axis) * (1 - share) + x.take(np.minimum(low + 1, old - 1), axis) * share
    return x


def grid_sample(node: Node, x: np.ndarray, grid: np.ndarray) -> np.ndarray:
    """Samples bilinearly. The map's outer edges lie at -1 and 1, and beyond them it is zero."""
    batch, _, rows, columns = x.shape
    pixels, image = x.transpose(0, 2, 3, 1), np.arange(batch)[:, None, None]
    neighbours = itertools.product(_neighbours(grid[..., 1], rows), _neighbours(grid[..., 0], columns))
    parts = (pixels[image, i, j] * (up * across)[..., None] for (i, up), (j, across) in neighbours)
    return functools.reduce(np.add, parts).transpose(0, 3, 1, 2)


def _neighbours(coordinate: np.ndarray, size: int) -> list[tuple[np.ndarray, np.ndarray]]:
    """The pixel on either side along one axis, each with its share, which is zero off the map."""
    place = ((coordinate + 1) * size - 1) / 2
    low = np.floor(place)
    return [
        (index.astype(int).clip(0, size - 1), share * ((index >= 0) & (index < size)))
        for index, share in ((low, low + 1 - place), (low + 1, place - low))
    ]


def _windows(node: Node, x: np.ndarray, size: tuple[int, ...], fill: float) -> np.ndarray:
    """A view of the padded map as [batch, channel, window row, window column, row, column]."""
    if any(node["before"] + node["after"]):
        padding = [(0, 0), (0, 0), *zip(node["before"], node["after"], strict=True)]
        x = np.pad(x, padding, constant_values=fill)
    down, across = node["stride"]
    windows = sliding_window_view(x, (1, 1, *size))[:, :, ::down, ::across, 0, 0]
    return windows.transpose(0, 1, 4, 5, 2, 3)
