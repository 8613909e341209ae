"""The `Matmul` kernel. A task takes some output channels, and reads their weights where they lie in the file.

A channel's sum has one order, whatever the rows, the tiles and the threads are.
"""

import itertools
from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from oar_plugins.fused import Matmul, NormRows

from . import jit, norm
from .code import CACHE_LINE, Array, Code, pieces
from .launch import Arrays, Launch, Scratch
from .vectors import WIDTH, Int, Vector, sums

TILE_ROWS = 4
TASK_SUMS = 2**15  # that a task keeps on its stack
BLOCK_CHANNELS = 32  # of a 16-bit weight, which stay in L2 while each tile of rows passes over them
DEPTH = 8  # the rows of an int8 weight that are read side by side
_NORM_FIELDS = ("normed", "post_normed", "centered", "epsilon", "norm_offset")
_NORM_ARRAYS = ("post_norm_weight", "residual", "norm_weight", "norm_bias", "summed")


class Tiling(NamedTuple):
    """A matmul with no norm, and how it is cut."""

    plugin: Matmul
    channels: int  # of a task
    rows: int  # of a tile, whose sums stay in registers
    vectors: int  # of sums, for each row of a tile


def launches(
    plugin: Matmul, arrays: Mapping[str, np.ndarray], scratch: Scratch, threads: int
) -> list[Launch]:
    """The launches of one matmul: its norm, if it has one, and then the product."""
    before, arrays = [], dict(arrays)
    if plugin.normed:
        given = {name: arrays.pop(name) for name in ("x", *_NORM_ARRAYS) if name in arrays}
        arrays["x"] = (
            arrays.pop("normed") if plugin.keeps_normed else scratch("normed", (plugin.rows, plugin.inputs))
        )
        settings = {name: getattr(plugin, name) for name in _NORM_FIELDS}
        prologue = NormRows(plugin.rows, plugin.dtype, plugin.inputs, **settings)
        before = norm.launches(prologue, given | {"output": arrays["x"]})
        plugin = replace(plugin, keeps_normed=False, **{name: getattr(Matmul, name) for name in _NORM_FIELDS})
    tiling = _tiling(plugin, threads)
    tasks = -(-plugin.outputs // tiling.channels)
    return [*before, Launch(matmul, tiling, arrays, plugin.rows, tasks, per_row=False)]


def _tiling(plugin: Matmul, threads: int) -> Tiling:
    """Cuts a matmul into the fewest tasks that the threads share equally, since each starts unprefetched."""
    rows, unit = 1 if plugin.rows == 1 else TILE_ROWS, CACHE_LINE if plugin.quantized else WIDTH
    plugin = replace(plugin, rows=-(-plugin.rows // rows) * rows)
    tasks = threads * -(-plugin.outputs * plugin.rows * (1 + plugin.gated) // (threads * TASK_SUMS))
    channels = unit * -(-plugin.outputs // (unit * tasks))
    return Tiling(plugin, channels, rows, min(4, jit.registers() // (2 * rows)))


def matmul(code: Code, tiling: Tiling, arrays: Arrays, task: Int, rows: Int) -> None:
    plugin, x, first = tiling.plugin, arrays["x"], task * tiling.channels
    channels, width = (plugin.outputs - first).min(tiling.channels), plugin.outputs + plugin.padding
    halves = [code.local(plugin.rows * tiling.channels) for _ in range(1 + plugin.gated)]
    for half, (totals, name) in enumerate(zip(halves, ("weight", "up_weight"), strict=False)):
        if plugin.quantized:
            _int8_sums(code, tiling, x, arrays["weight"] + half * width + first, totals, rows, channels)
        else:
            _dot_products(code, tiling, x, arrays[name] + first * plugin.inputs, totals, rows, channels)

    for row in code.range(0, rows):
        for at, count in code.blocks(channels, rest=plugin.outputs % WIDTH):
            channel, place = first + at, row * plugin.outputs + first + at
            parts = [totals.load(row * tiling.channels + at, count) for totals in halves]
            if plugin.quantized:
                parts = [y * arrays["scales"].load(channel + i * width, count) for i, y in enumerate(parts)]
            y = parts[0] + arrays["bias"].load(channel, count) if plugin.biased else parts[0]
            if plugin.gated:
                y = y.silu() * parts[1]
            if plugin.gelu:
                y = y.gelu()
            if plugin.sigmoid_gate:
                y = y.sigmoid() * arrays["operand"].load(place, count)
            if plugin.added:
                y += arrays["operand"].load(place, count)
            arrays["output"].store(place, count, y)


def _rows(matrix: Array, width: int, first: Int, count: int, end: Int) -> list[Array]:
    """A tile's rows. One that reaches the end repeats the last row."""
    return [matrix + (first + i).min(end - 1) * width for i in range(count)]


def _dot_products(
    code: Code, tiling: Tiling, x: Array, weight: Array, totals: Array, rows: Int, channels: Int
) -> None:
    """The sums for a 16-bit weight, which is [out, in].

    The passes over a block share the prefetching of the next, so that memory is busy all the time.
    """
    inputs, passes = tiling.plugin.inputs, rows.cdiv(tiling.rows)
    block = tiling.vectors if tiling.rows == 1 else BLOCK_CHANNELS
    for first in code.range(0, channels, block):
        for number in code.range(0, passes):
            xs = _rows(x, inputs, number * tiling.rows, tiling.rows, rows)
            for channel in code.range(first, channels.min(first + block), tiling.vectors):
                weights = _rows(weight, inputs, channel, tiling.vectors, channels)
                ahead = (
                    weight + (first + block) * inputs + (number * block + channel - first) * inputs // passes
                )
                tile = _tile(code, xs, weights, inputs, ahead, passes)
                for i in range(tiling.rows):
                    mine = tile.take((i * tiling.vectors + place) % WIDTH for place in range(WIDTH))
                    totals.store((number * tiling.rows + i) * tiling.channels + channel, tiling.vectors, mine)


def _tile(
    code: Code, xs: list[Array], weights: list[Array], inputs: int, ahead: Array, passes: Int
) -> Vector:
    """Each row's dot product with each weight, row by row. It prefetches its pass's share from `ahead` on."""
    line, totals = ahead.per_line, code.variables(len(xs) * len(weights))
    pace = (line + passes - 1) // passes
    for start, size in code.blocks(inputs, line):
        for i in range(len(weights)):
            ahead.prefetch((start // line * len(weights) + i) * pace, level=1 if len(xs) == 1 else 2)
        for at, count in pieces(size):
            factors = ([each.load(start + at, count) for each in side] for side in (xs, weights))
            for total, (a, b) in zip(totals, itertools.product(*factors), strict=True):
                total[0] = a.fma(b, total[0])
    return sums([total[0] for total in totals])


def _int8_sums(
    code: Code, tiling: Tiling, x: Array, weight: Array, totals: Array, rows: Int, channels: Int
) -> None:
    """The sums for an int8 weight, which is [in, out]. A few of its rows at a time are added to all of them."""
    plugin, span = tiling.plugin, tiling.vectors * WIDTH
    stride = (plugin.outputs + plugin.padding) * (1 + plugin.gated)
    for place in code.range(0, rows.cdiv(tiling.rows) * tiling.rows * tiling.channels, WIDTH):
        totals[place] = code.constant(0.0)
    for depth in code.range(0, plugin.inputs, DEPTH):
        for row in code.range(0, rows, tiling.rows):
            xs = _rows(x + depth, plugin.inputs, row, tiling.rows, rows)
            for start, size in code.blocks(channels, span, plugin.outputs % span):
                starts = [totals + (row + i) * tiling.channels + start for i in range(tiling.rows)]
                places = [each + at for each in starts for at, _ in pieces(size)]
                tile = [place[0] for place in places]
                for k in range(DEPTH):
                    codes = weight + (depth + k) * stride + start
                    codes.prefetch(DEPTH * stride)
                    weights = [codes.load(at, count) for at, count in pieces(size)]
                    pairs = itertools.product([each.broadcast(k) for each in xs], weights)
                    tile = [a.fma(b, total) for (a, b), total in zip(pairs, tile, strict=True)]
                for place, total in zip(places, tile, strict=True):
                    place[0] = total
