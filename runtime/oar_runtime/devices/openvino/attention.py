"""The decode step's `Attention` kernel as OpenVINO's PagedAttention, and the metadata that the host gives it.

PagedAttention takes sequences of tokens. It writes each token's key and value to the cache, and attends causally.
A lane's rows, in the order of their slots, are one sequence. A row that sees later rows, as in diffusion, is also a
sequence of its own: one token, with its query and with the key and value of the last row that it sees.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from oar_plugins import Attention

from ...artifact.program import LaunchKernel, View
from ...errors import DeviceError, install_command
from .library import TYPES, Value, as_output, cast, floats, integers, op, ov, reshape, take
from .paged_cache import BLOCK_SIZE, BlockTables, PagedPool


class Metadata(NamedTuple):
    """One step's attention metadata, shared by its layers: arrays on the host, and parameters in the graph."""

    cosines: Value  # [token, channel of the queries, keys and values]
    sines: Value  # likewise, with the sign of each channel's partner
    heads: Value  # [token, head of the queries, keys and values]: each one's place among the step's
    answers: Value  # [row]: the token that has its answer
    past_lens: Value  # [sequence]; this and the rest are PagedAttention's
    subsequence_begins: Value  # [sequence + 1]
    block_indices: Value
    block_indices_begins: Value  # [sequence + 1]
    max_context_len: Value


def _heads(plugin: Attention) -> list[int]:
    return [plugin.heads, plugin.kv_heads, plugin.kv_heads]


def _kinds(plugin: Attention) -> np.ndarray:
    """The kind of each head of a row: 0 for a query, 1 for a key and 2 for a value."""
    return np.repeat([0, 1, 2], _heads(plugin))


def parameters(plugin: Attention) -> Metadata:
    heads = sum(_heads(plugin))
    shapes = [("fp32", [-1, heads * plugin.head_dim])] * 2 + [("int32", [-1, heads])]
    shapes += [("int32", [-1])] * 5 + [("int32", [])]
    return Metadata(*(op.parameter(ov.PartialShape(shape), TYPES[dtype]) for dtype, shape in shapes))


def cache_shape(kv_heads: int, head_dim: int) -> list[int]:
    return [-1, kv_heads, BLOCK_SIZE, head_dim]


def _pairs(plugin: Attention) -> tuple[slice, slice]:
    half, end = plugin.rotary_dim // 2, plugin.rotary_dim
    return np.s_[0:end:2, 1:end:2] if plugin.interleaved else np.s_[:half, half:end]


def lower(
    plugin: Attention, metadata: Metadata, qkv: Value, norms: Value | None, pools: list[Value]
) -> Value:
    """The kernel's output. Values go through the norm and the rotation unchanged, which saves splitting twice."""
    size, counts = plugin.head_dim, _heads(plugin)
    width = sum(counts) * size

    def normalize(x: Value) -> Value:
        x, kinds = reshape(x, 0, sum(counts), size), _kinds(plugin)
        weights = op.add(cast(norms, TYPES["fp32"]), floats(plugin.norm_offset))
        variance = op.add(op.reduce_mean(op.multiply(x, x), integers([2]), True), floats(plugin.epsilon))
        normed = op.multiply(op.divide(x, op.sqrt(variance)), take(weights, integers(kinds % 2)))
        return reshape(op.select(op.constant(kinds[:, None] == 2), x, normed), 0, width)

    def rotate(x: Value) -> Value:
        (first, second), channels = _pairs(plugin), np.arange(width).reshape(-1, size)
        partners = channels.copy()
        partners[:, first], partners[:, second] = channels[:, second], channels[:, first]
        swapped = take(x, integers(partners.ravel()), 1)
        return op.add(op.multiply(x, metadata.cosines), op.multiply(swapped, metadata.sines))

    x = cast(reshape(take(reshape(qkv, -1, size), metadata.heads), 0, width), TYPES["fp32"])
    stages = [normalize] * plugin.normed + [rotate] * bool(plugin.rotary_dim)
    for stage in stages if plugin.norm_first else stages[::-1]:
        x = stage(x)
    parts = op.variadic_split(cast(x, qkv.get_element_type()), integers(1), integers(counts * np.array(size)))
    return take(_paged_attention(plugin, [*parts.outputs(), *pools], metadata), metadata.answers)


def _paged_attention(plugin: Attention, operands: list[Value], metadata: Metadata) -> Value:
    """The PagedAttention operation, with OpenVINO 2026.5's inputs. Most are for features that we do not use."""
    zero, no_integers, no_floats = op.constant(np.int32(0)), op.constant(np.zeros(0, np.int32)), floats([])
    inputs = [*operands, metadata.past_lens, metadata.subsequence_begins]
    inputs += [metadata.block_indices, metadata.block_indices_begins, floats(plugin.scale)]
    inputs += [zero, no_floats, metadata.max_context_len, no_integers]  # a window, ALiBi, and summed scores
    inputs += [no_integers, no_integers, no_floats]  # rotation of the cache
    inputs += [no_floats, zero, zero, floats(np.zeros([0] * 4))]  # XAttention, and sinks
    inputs += [zero, no_integers, no_integers, no_integers]  # eviction
    inputs += [no_integers, op.constant(np.zeros(0, np.uint8)), no_integers]  # token types, and a tree's mask
    try:
        node = ov.op._PagedAttentionExtension(list(map(as_output, inputs)))
    except (AttributeError, RuntimeError) as error:
        raise DeviceError(
            f"OpenVINO {ov.__version__} has another PagedAttention than 2026.5. "
            f"Run {install_command('cpu')}, or use --device cpu."
        ) from error
    for kind in "kv":
        node.get_rt_info()[f"num_{kind}_heads"] = plugin.kv_heads
        node.get_rt_info()[f"{kind}_head_size"] = plugin.head_dim
    return node.output(0)


def idle(plugin: Attention) -> Metadata:
    """The metadata of a step with no rows. It has one token, since PagedAttention gives no shape for none."""
    heads = sum(_heads(plugin))
    angles = np.zeros((1, heads * plugin.head_dim), np.float32)
    lists: list[Any] = [[[0] * heads], [], [0], [0, 1], [0], [0, 1], 1]
    return Metadata(angles, angles, *(np.array(each, np.int32) for each in lists))


class Step:
    """The host's part in a subgraph's attention layers, which all have the same sizes and rows."""

    def __init__(
        self, launch: LaunchKernel, array_of: Callable[[View], np.ndarray], pools: list[PagedPool]
    ) -> None:
        plugin: Any = launch.plugin
        self._rows, self._pools = array_of(launch.args[1]), pools
        self._tables = [
            array_of(view) for param, view in zip(plugin.params, launch.args, strict=True) if param.lookup
        ]
        self._kinds, self._rotated = _kinds(plugin), slice(plugin.heads + plugin.kv_heads)
        self._heads = np.arange(len(self._kinds), dtype=np.int32)
        self._size, self._pairs = plugin.head_dim, _pairs(plugin)

    def prepare(self) -> tuple[Metadata, BlockTables]:
        """The metadata of the rows that are staged, and the block tables to copy back from after the step."""
        rows, tables = self._rows.tolist(), BlockTables(self._pools)
        lanes: dict[int, dict[int, int]] = {}  # each one's rows, by slot
        for row, (_, slot, visible, _, lane, _, _) in enumerate(rows):
            if visible:
                lanes.setdefault(lane, {})[slot] = row
        tokens: list[tuple[int, int, int]] = []  # the rows of each one's query, key and value
        answers, pasts, begins, blocks, block_begins = [0] * len(rows), [], [0], [], [0]

        def add_sequence(pairs: list[tuple[int, int]], past: int, table: list[int]) -> None:
            for query, key in pairs:
                answers[query] = len(tokens)
                tokens.append((query, key, key))
            pasts.append(past)
            begins.append(len(tokens))
            blocks.extend(table)
            block_begins.append(len(blocks))

        for by_slot in lanes.values():
            cached, end = min(by_slot), max(by_slot) + 1
            start, *_, shared, shared_start = rows[by_slot[cached]]
            table = tables.add(start, shared, shared_start, cached, end)
            add_sequence([(by_slot[slot],) * 2 for slot in range(cached, end)], cached, table)
            # A row that sees no new key is there only to fill the cache, and nothing reads its answer.
            for slot, row in by_slot.items():
                if (last := rows[row][2] - 1) != slot and last >= cached:
                    add_sequence([(row, by_slot[last])], last, table[: last // BLOCK_SIZE + 1])
        if not tokens:
            add_sequence([(0, 0)], 0, list(tables.take_spare(1)))

        sources = np.array(tokens, np.int32)[:, self._kinds]
        longest = max((max(by_slot) + 1 for by_slot in lanes.values()), default=1)
        lists = answers, pasts, begins, blocks, block_begins, longest
        arrays = sources * np.int32(len(self._heads)) + self._heads, *(np.array(x, np.int32) for x in lists)
        return Metadata(*self._rotation(self._rows[sources, 3]), *arrays), tables

    def _rotation(self, positions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        cosines, sines = np.zeros((2, *positions.shape, self._size), np.float32)
        cosines[:] = 1
        if self._tables:
            rotated, (first, second) = self._rotated, self._pairs
            cosine, sine = (table[positions[:, rotated]] for table in self._tables)
            cosines[:, rotated, first] = cosines[:, rotated, second] = cosine
            sines[:, rotated, first], sines[:, rotated, second] = -sine, sine
        return cosines.reshape(len(positions), -1), sines.reshape(len(positions), -1)
