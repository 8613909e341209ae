"""The `Attention` kernel, as three launches: rotate and cache, attend to each part of the keys, and merge the parts.

A row's parts depend only on its own length, so its result has the same bits whatever the other rows are.
"""

import math
from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from oar_plugins import Attention

from ..paged_cache import BLOCK_SIZE
from .code import Array, Code, dot
from .launch import Arrays, Launch, Scratch, row_record
from .norm import normalize
from .vectors import WIDTH, Int, Vector, sums

TASKS = 16  # of a row, at least
MIN_PART = 512  # keys. A part starts with nothing prefetched, so a short row leaves some parts empty.
TILE = 256  # the keys whose scores a task holds at a time
LOWEST = float(np.finfo(np.float32).min)  # the peak before any key. It is finite, so that differences are.


def launches(plugin: Attention, arrays: Mapping[str, np.ndarray], scratch: Scratch) -> list[Launch]:
    """The launches of one attention layer. Its keys and values are the blocks of a `PagedPool`."""
    rows, settings, parts = plugin.rows, replace(plugin, rows=1), _parts(plugin)
    arrays = dict(
        arrays,
        queries=scratch("queries", (rows, plugin.heads, plugin.head_dim)),
        partials=scratch("partials", (rows, plugin.heads, parts, _partial_size(plugin))),
    )
    kernels = (rotate_and_cache, 1), (attend, plugin.kv_heads * parts), (merge, 1)
    return [Launch(kernel, settings, arrays, rows, tasks) for kernel, tasks in kernels]


def _parts(plugin: Attention) -> int:
    return -(-TASKS // plugin.kv_heads)


def _partial_size(plugin: Attention) -> int:
    """A head's weighted values, then a vector of its peak score, and one that sums to its weights' total."""
    return plugin.head_dim + 2 * WIDTH


def _in_pool(plugin: Attention, pool: Array, row: Int, head: Int) -> Array:
    block = pool.row(row // BLOCK_SIZE, plugin.kv_heads * BLOCK_SIZE * plugin.head_dim)
    return block + (head * BLOCK_SIZE + row % BLOCK_SIZE) * plugin.head_dim


def rotate_and_cache(code: Code, plugin: Attention, arrays: Arrays, row: Int, _: Int) -> None:
    size, record, head = plugin.head_dim, row_record(arrays, row), code.local(plugin.head_dim)
    qkv, channels = arrays["qkv"] + row * (plugin.heads + 2 * plugin.kv_heads) * size, range(0, size, WIDTH)

    def prepare(number: Int, kind: int) -> None:
        """Leaves a query, of kind 0, or a key, of kind 1, in `head`."""
        for at in channels:
            head[at] = qkv[number * size + at]
        if plugin.rotary_dim and not plugin.norm_first:
            _rotate(plugin, arrays, head, record["position"])
        if plugin.normed:
            normalize(code, head, size, arrays["norms"] + kind * size, plugin.epsilon, plugin.norm_offset)
        if plugin.rotary_dim and plugin.norm_first:
            _rotate(plugin, arrays, head, record["position"])

    with code.when(record["visible"] > 0):
        for number in code.range(0, plugin.heads):
            prepare(number, 0)
            for at in channels:
                arrays["queries"][(row * plugin.heads + number) * size + at] = head[at] * plugin.scale
        for number in code.range(0, plugin.kv_heads):
            prepare(number + plugin.heads, 1)
            key, value = (
                _in_pool(plugin, arrays[name], record["start"] + record["slot"], number)
                for name in ("keys", "values")
            )
            for at in channels:
                key[at], value[at] = head[at], qkv[(number + plugin.heads + plugin.kv_heads) * size + at]


def _rotate(plugin: Attention, arrays: Arrays, head: Array, position: Int) -> None:
    half, channels = plugin.rotary_dim // 2, np.arange(plugin.rotary_dim).reshape(-1, WIDTH)
    partners, angles = (
        (channels ^ 1, channels // 2) if plugin.interleaved else (channels ^ half, channels % half)
    )
    tables, rotated = [arrays[name].row(position, half) for name in ("cosines", "sines")], {}
    for mine, theirs, angle in zip(channels, partners, angles, strict=True):
        at, other, first = int(mine[0]), int(theirs.min()), int(angle.min())
        cosine, sine = (table.load(first, len(set(angle))).take(angle - first) for table in tables)
        signs = np.sign(mine - theirs).astype(float).tolist()
        rotated[at] = head[at].fma(cosine, head[other].take(theirs - other) * (sine * signs))
    for at, vector in rotated.items():
        head[at] = vector


def attend(code: Code, plugin: Attention, arrays: Arrays, task: Int, rows: Int) -> None:
    """One row's query heads of one KV head, over one part of the keys. Rows are neighbours, so they share L2."""
    size, group, parts = plugin.head_dim, plugin.heads // plugin.kv_heads, _parts(plugin)
    row, part, kv_head = task % rows, task // rows % parts, task // rows // parts
    record, first_head = row_record(arrays, row), row * plugin.heads + kv_head * group
    share = record["visible"].cdiv(parts * BLOCK_SIZE).max(MIN_PART // BLOCK_SIZE) * BLOCK_SIZE
    end = ((part + 1) * share).min(record["visible"])

    def cached(name: str, slot: Int) -> Array:
        """A key or a value. It prefetches the same row of the next block."""
        start = (slot < record["shared"]).select(record["shared_start"], record["start"])
        place = _in_pool(plugin, arrays[name], start + slot, kv_head)
        for at in range(0, size, place.per_line):
            place.prefetch(plugin.kv_heads * BLOCK_SIZE * size + at)
        return place

    heads = [_Head(code, arrays["queries"] + (first_head + i) * size, size) for i in range(group)]
    for tile in code.range(part * share, end, TILE):
        count = (end - tile).min(TILE)
        for first in code.range(0, count, WIDTH):
            for key in code.range(0, (count - first).min(WIDTH)):
                vector = cached("keys", tile + first + key)
                for head in heads:
                    head.multiply(key, vector)
            for head in heads:
                head.score(first, count)
        for head in heads:
            head.weigh(count)
        for key in code.range(0, count):
            vector = cached("values", tile + key)
            for head in heads:
                head.mix(key, vector)
    for i, head in enumerate(heads):
        partial = arrays["partials"] + ((first_head + i) * parts + part) * _partial_size(plugin)
        for j, each in enumerate([*head.mixed, head.peak, head.total]):
            partial[j * WIDTH] = each[0]


class _Head:
    """One query head's online softmax, a tile of keys at a time."""

    def __init__(self, code: Code, query: Array, size: int) -> None:
        self._code, self._query, self._size = code, query, size
        self._products, self._scores = code.local(WIDTH * WIDTH), code.local(TILE)
        self.peak, self._peaks = code.variables(2, LOWEST)
        self.total, *self.mixed = code.variables(1 + size // WIDTH)

    def multiply(self, place: Int, key: Array) -> None:
        """Keeps the products with one of 16 keys, which `score` then sums together."""
        self._products[place * WIDTH] = dot(self._query, key, self._size)

    def score(self, first: Int, count: Int) -> None:
        scores = sums([self._products[i * WIDTH] for i in range(WIDTH)]).masked(count - first, -math.inf)
        self._scores[first], self._peaks[0] = scores, self._peaks[0].max(scores)

    def weigh(self, count: Int) -> None:
        """Turns the tile's scores into weights, and rescales what the tiles before it gave."""
        peak = self._peaks[0].reduce(Vector.max)
        rescale, self.peak[0] = (self.peak[0] - peak).exp(), peak
        for each in (self.total, *self.mixed):
            each[0] *= rescale
        for first in self._code.range(0, count, WIDTH):
            self._scores[first] = weights = (self._scores[first] - peak).exp()
            self.total[0] += weights

    def mix(self, key: Int, value: Array) -> None:
        weight = self._scores.broadcast(key)
        for i, each in enumerate(self.mixed):
            each[0] = weight.fma(value[i * WIDTH], each[0])


def merge(code: Code, plugin: Attention, arrays: Arrays, row: Int, _: Int) -> None:
    size, parts, is_used = plugin.head_dim, _parts(plugin), row_record(arrays, row)["visible"] > 0
    for head in code.range(row * plugin.heads, (row + 1) * plugin.heads):
        partials, stride = arrays["partials"] + head * parts * _partial_size(plugin), _partial_size(plugin)
        (peak,), (total, *mixed) = code.variables(1, LOWEST), code.variables(1 + size // WIDTH)
        for part in code.range(0, parts * stride, stride):
            peak[0] = peak[0].max(partials[part + size])
        for part in code.range(0, parts * stride, stride):
            weight = (partials[part + size] - peak[0]).exp()
            total[0] = weight.fma(partials[part + size + WIDTH], total[0])
            for i, each in enumerate(mixed):
                each[0] = weight.fma(partials[part + i * WIDTH], each[0])
        for i, each in enumerate(mixed):
            arrays["output"][head * size + i * WIDTH] = is_used.select(each[0] / total[0].sum(), 0.0)
