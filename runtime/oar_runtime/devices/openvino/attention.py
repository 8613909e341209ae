"""The decode step's `Attention` kernel in OpenVINO's operations, and the indices that the host gives it.

A graph cannot write to its inputs. So each layer gathers the live keys and values from the pool, puts the step's new
rows among them and attends, and the host stores the new rows in the pool afterwards.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from oar_plugins import Attention

from ...artifact.program import POOLS, LaunchKernel, View
from .library import TYPES, Value, cast, floats, integers, op, ov, reshape, take
from .operations import MASKED

KEY_BLOCK = 64  # lengths are rounded up to this, since a change of shape costs OpenVINO some planning


class Metadata(NamedTuple):
    """One step's attention metadata, shared by its layers: arrays on the host, and parameters in the graph.

    A batch entry is one KV head of one sequence. Indices count heads, in a tensor flattened to [head, channel].
    """

    cosines: Value  # [row, 1, channel]
    sines: Value  # likewise, with the sign of each channel's partner
    cached: Value  # [batch * key]: each key's place in the pool
    fresh: Value  # [row, KV head]: each new key's place among those
    queries: Value  # [batch, query]: each one's place among the step's; by head of the group, then by row
    mask: Value  # [batch, query, key]
    answers: Value  # [row, head]: each answer's place among the batch's


def parameters(plugin: Attention, dtype: str) -> Metadata:
    rotary = TYPES["fp32"], [-1, 1, plugin.head_dim]
    shapes = [rotary, rotary, *((TYPES["int32"], shape) for shape in ([-1], [-1, plugin.kv_heads]))]
    shapes += [(TYPES["int32"], [-1, -1]), (TYPES[dtype], [-1, -1, -1])]
    shapes += [(TYPES["int32"], [-1, plugin.heads])]
    return Metadata(*(op.parameter(ov.PartialShape(shape), kind) for kind, shape in shapes))


def with_rows(metadata: Metadata, plugin: Attention) -> Metadata:
    """The same values with the number of rows fixed, which spares OpenVINO planning for most of the graph."""
    names = ("cosines", "sines", "fresh", "answers")
    sizes = {name: getattr(metadata, name).get_partial_shape().get_min_shape()[1:] for name in names}
    return metadata._replace(
        **{name: reshape(getattr(metadata, name), plugin.rows, *sizes[name]) for name in names}
    )


def _pairs(plugin: Attention) -> tuple[slice, slice]:
    half, end = plugin.rotary_dim // 2, plugin.rotary_dim
    return np.s_[0:end:2, 1:end:2] if plugin.interleaved else np.s_[:half, half:end]


def lower(
    plugin: Attention, metadata: Metadata, qkv: Value, norms: Value | None, pools: list[Value]
) -> tuple[Value, list[Value]]:
    """The kernel's output, and the new rows of the key pool and of the value pool."""
    kind, size, counts = qkv.get_element_type(), plugin.head_dim, [plugin.heads, plugin.kv_heads]

    def split(x: Value, *sizes: int) -> list[Value]:
        return list(op.variadic_split(x, integers(1), integers(sizes)).outputs())

    def normalize(x: Value) -> Value:
        weights = op.add(cast(norms, TYPES["fp32"]), floats(plugin.norm_offset))
        variance = op.add(op.reduce_mean(op.multiply(x, x), integers([2]), True), floats(plugin.epsilon))
        return op.multiply(
            op.divide(x, op.sqrt(variance)), take(weights, integers(np.repeat([0, 1], counts)))
        )

    def rotate(x: Value) -> Value:
        (first, second), partners = _pairs(plugin), np.arange(size)
        partners[first], partners[second] = np.arange(size)[second], np.arange(size)[first]
        swapped = take(x, integers(partners), 2)
        return op.add(op.multiply(x, metadata.cosines), op.multiply(swapped, metadata.sines))

    both, new_values = split(
        reshape(qkv, 0, sum(counts) + plugin.kv_heads, size), sum(counts), plugin.kv_heads
    )
    both = cast(both, TYPES["fp32"])
    stages = [normalize] * plugin.normed + [rotate] * bool(plugin.rotary_dim)
    for stage in stages if plugin.norm_first else stages[::-1]:
        both = stage(both)
    both = op.multiply(both, floats(np.repeat([plugin.scale, 1], counts)[:, None]))
    queries, new_keys = split(cast(both, kind), *counts)

    shape = op.concat([take(op.shape_of(metadata.mask), integers([0, 2])), integers([size])], 0)
    keys, values = (
        op.reshape(
            op.scatter_update(
                take(reshape(pool, -1, size), metadata.cached), metadata.fresh, new, integers(0)
            ),
            shape,
            False,
        )
        for pool, new in zip(pools, (new_keys, new_values), strict=True)
    )
    scores = op.matmul(take(reshape(queries, -1, size), metadata.queries), keys, False, True)
    answers = op.matmul(op.softmax(op.add(scores, metadata.mask), 2), values, False, False)
    output = reshape(take(reshape(answers, -1, size), metadata.answers), 0, plugin.heads * size)
    return output, [new_keys, new_values]


class Step:
    """The host's part in a subgraph's attention layers, which all have the same sizes and rows."""

    def __init__(self, launches: list[LaunchKernel], array_of: Callable[[View], np.ndarray]) -> None:
        first = launches[0]
        self._plugin: Any = first.plugin
        self._rows = array_of(first.args[1])
        self._tables = [
            array_of(view)
            for param, view in zip(first.plugin.params, first.args, strict=True)
            if param.lookup
        ]
        self._pools = [
            array_of(view) for launch in launches for view in launch.args if view.buffer.endswith(POOLS)
        ]

    def metadata(self) -> tuple[Metadata, slice]:
        """The metadata of the rows that are staged, and the span of the pool that its indices count from."""
        return _metadata(self._plugin, self._rows, self._tables, self._pools[0].dtype)

    def store(self, new: np.ndarray) -> None:
        """Puts the step's new keys and values, [row, pool and KV head, channel], in the pools."""
        start, slot, visible, *_ = self._rows.T
        places, new = (start + slot)[visible > 0], new[visible > 0]
        by_pool = new.reshape(len(new), len(self._pools), *self._pools[0].shape[1:]).swapaxes(0, 1)
        for pool, rows in zip(self._pools, by_pool, strict=True):
            pool[places] = rows


def _metadata(
    plugin: Attention, rows: np.ndarray, tables: list[np.ndarray], dtype: np.dtype
) -> tuple[Metadata, slice]:
    start, slot, visible, position, lane, shared, shared_start = rows.T
    live, kv_heads, group = visible > 0, plugin.kv_heads, plugin.heads // plugin.kv_heads
    members = [np.flatnonzero(live & (lane == each)) for each in np.unique(lane[live])] or [np.zeros(1, int)]
    width = max(map(len, members))
    needed = max(visible.max(), slot.max() + 1) + 1  # unused rows put their keys in the last place
    length = -(-needed // KEY_BLOCK) * KEY_BLOCK

    chosen, (sequence, order) = (
        np.empty((len(members), width), np.int32),
        np.zeros((2, len(rows), 1), np.int32),
    )
    for number, mine in enumerate(members):
        chosen[number] = np.resize(mine, width)
        sequence[mine], order[mine, 0] = number, range(len(mine))
    first, slots = chosen[:, :1], np.arange(length, dtype=np.int32)
    # Hidden keys are copies of the first, since the rest of the pool may hold another request's NaN.
    cached = np.where(slots < slot[chosen].min(1, keepdims=True), slots, 0)
    cached += np.where(cached < shared[first], shared_start[first], start[first])
    span = slice(cached.min(), (cached.max() // KEY_BLOCK + 1) * KEY_BLOCK)

    cosines, sines = np.zeros((2, len(rows), 1, plugin.head_dim), np.float32)
    cosines[:] = 1
    for channels, sign in zip(_pairs(plugin), (-1, 1), strict=True) if tables else ():
        cosines[:, 0, channels], sines[:, 0, channels] = tables[0][position], sign * tables[1][position]
    each_kv, each_head = np.arange(kv_heads, dtype=np.int32), np.arange(plugin.heads, dtype=np.int32)
    mask = np.where(slots < visible[chosen][..., None], np.float32(0), np.float32(MASKED)).astype(dtype)
    metadata = Metadata(
        cosines,
        sines,
        ((cached - span.start)[:, None] * kv_heads + each_kv[:, None]).reshape(-1),
        ((sequence * kv_heads + each_kv) * length + np.where(live, slot, length - 1)[:, None]).astype(
            np.int32
        ),
        (chosen[:, None] * plugin.heads + each_head[:, None]).reshape(-1, group * width),
        np.tile(mask, (1, group, 1)).repeat(kv_heads, 0),
        (sequence * plugin.heads + each_head) * width + order,
    )
    return metadata, span
