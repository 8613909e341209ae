"""The `DeltaNet` kernel, as two launches: keep each row in the convolution's ring, and then advance each head.

A row is replayed from the journal by the operations that first took it, so a step's size changes no bit.
"""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from oar_plugins.delta_net import RING, STEP_ROWS, DeltaNet

from .code import Array, Code, dot, pieces
from .launch import Arrays, Launch, row_record
from .norm import normalize
from .vectors import WIDTH, Int, Vector


def launches(plugin: DeltaNet, arrays: Mapping[str, np.ndarray]) -> list[Launch]:
    kernels = (update_conv_state, 1), (advance, plugin.value_heads)
    return [Launch(kernel, replace(plugin, rows=1), arrays, plugin.rows, tasks) for kernel, tasks in kernels]


def _mixed(plugin: DeltaNet, arrays: Arrays, row: Int) -> Array:
    return arrays["mixed"] + row * (plugin.convolved + plugin.value_width + 2 * plugin.value_heads)


def _in_ring(plugin: DeltaNet, arrays: Arrays, seat: Int, slot: Int) -> Array:
    return arrays["ring"].row(seat, RING * plugin.convolved) + slot % RING * plugin.convolved


def update_conv_state(code: Code, plugin: DeltaNet, arrays: Arrays, row: Int, _: Int) -> None:
    """Writes a row to the convolution's ring. It also zeroes the output, which stays so if the row is unused."""
    record = row_record(arrays, row)
    for at in code.range(0, plugin.value_width, WIDTH):
        arrays["output"][row * plugin.value_width + at] = code.constant(0.0)
    with code.when(record["visible"] > 0):
        for at in code.range(0, plugin.convolved, WIDTH):
            _in_ring(plugin, arrays, record["seat"], record["slot"])[at] = _mixed(plugin, arrays, row)[at]


def advance(code: Code, plugin: DeltaNet, arrays: Arrays, task: Int, rows: Int) -> None:
    """Advances one value head's state. The task at a lane's first row takes all of its rows; the others do nothing."""
    first, head = task // plugin.value_heads, task % plugin.value_heads
    seat = row_record(arrays, first)["seat"]

    def in_lane(row: Int) -> Int:
        record = row_record(arrays, row.min(rows - 1))
        return (row > -1) & (row < rows) & (record["visible"] > 0) & record["seat"].equals(seat)

    with code.when(in_lane(first) & ~in_lane(first - 1)):
        (count,) = code.loop(lambda i: in_lane(first + i))
        _advance_lane(code, plugin, arrays, first, count, head)


def _advance_lane(code: Code, plugin: DeltaNet, arrays: Arrays, first: Int, count: Int, head: Int) -> None:
    size, heads, record = plugin.head_dim, plugin.value_heads, row_record(arrays, first)
    seat, slot, entry, channels = record["seat"], record["slot"], 2 * size + 4, range(0, size, WIDTH)
    matrix = arrays["matrices"].row(seat, heads * size * size) + head * size * size
    journal = arrays["journal"].row(seat, heads * STEP_ROWS * entry) + head * STEP_ROWS * entry
    mark = arrays["marks"].row(seat, heads) + head
    accepted = (slot > mark.integer(0)).select((slot - mark.integer(0)).min(STEP_ROWS), 0)
    mark.set_integer(0, slot)

    # An entry is a key, the deltas, the decay's logarithm, and here also the decay and beta.
    replayed, fresh, queries, values = (code.local(STEP_ROWS * each) for each in (entry, entry, size, size))
    for row in code.range(0, accepted):
        for at in range(0, 2 * size, WIDTH):
            replayed[row * entry + at] = journal[row * entry + at]
        replayed.store(row * entry + 2 * size + 1, 1, journal.broadcast(row * entry + 2 * size).exp())
    for row in code.range(0, count):
        key_head, mine = head // (heads // plugin.key_heads), fresh + row * entry
        targets = queries + row * size, mine, values + row * size
        for kind, target in enumerate(targets):
            number = kind * plugin.key_heads + (head if kind == 2 else key_head)
            _convolve(code, plugin, arrays, seat, slot + row, number * size, target)
        _to_length(targets[0], size, size**-0.5)
        _to_length(targets[1], size, 1.0)
        gates = _mixed(plugin, arrays, first + row) + plugin.convolved + plugin.value_width + head
        rate, bias = (arrays["rates"].broadcast(head + at) for at in (0, heads))
        log_decay = rate.exp() * -1.0 * (gates.broadcast(heads) + bias).softplus()
        for i, gate in enumerate((log_decay, log_decay.exp(), gates.broadcast(0).sigmoid())):
            mine.store(2 * size + i, 1, gate)

    # Each channel of the values has a line of the matrix, which stays in registers.
    for channel in code.range(0, size):
        line = code.local(size)
        for at in channels:
            line[at] = matrix[channel * size + at]
        for row in code.range(0, accepted):
            _decay(line, replayed + row * entry, size)
            _learn(line, replayed + row * entry, size, replayed.broadcast(row * entry + size + channel))
        for at in channels:
            matrix[channel * size + at] = line[at]
        for row in code.range(0, count):
            mine, value = fresh + row * entry, values + row * size + channel
            _decay(line, mine, size)
            delta = mine.broadcast(2 * size + 2) * (value.broadcast(0) - dot(line, mine, size).sum())
            _learn(line, mine, size, delta)
            mine.store(size + channel, 1, delta)
            value.store(0, 1, dot(line, queries + row * size, size).sum())  # the answer takes its place

    for row in code.range(0, count):
        for at, width in pieces(2 * size + 1):
            journal.store(row * entry + at, width, fresh.load(row * entry + at, width))
        answer, z = values + row * size, _mixed(plugin, arrays, first + row) + plugin.convolved + head * size
        normalize(code, answer, size, arrays["norm"], plugin.epsilon, 0.0)
        for at in channels:
            arrays["output"][((first + row) * heads + head) * size + at] = answer[at] * z[at].silu()


def _convolve(
    code: Code, plugin: DeltaNet, arrays: Arrays, seat: Int, slot: Int, channel: Int, target: Array
) -> None:
    """One head of a slot, from that channel on."""
    for at in code.range(0, plugin.head_dim, WIDTH):
        total = code.constant(0.0)
        for tap in range(plugin.taps):
            source = slot + (tap + 1 - plugin.taps)
            x = (source > -1).select(_in_ring(plugin, arrays, seat, source)[channel + at], 0.0)
            total = arrays["taps"][tap * plugin.convolved + channel + at].fma(x, total)
        target[at] = total.silu()


def _to_length(x: Array, size: int, length: float) -> None:
    scale = length / (dot(x, x, size).sum() + 1e-6).sqrt()
    for at in range(0, size, WIDTH):
        x[at] *= scale


def _decay(line: Array, entry: Array, size: int) -> None:
    for at in range(0, size, WIDTH):
        line[at] *= entry.broadcast(2 * size + 1)


def _learn(line: Array, key: Array, size: int, delta: Vector) -> None:
    for at in range(0, size, WIDTH):
        line[at] = delta.fma(key[at], line[at])
