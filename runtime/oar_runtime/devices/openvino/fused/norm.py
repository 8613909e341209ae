"""The `NormRows` kernel, with a task for each row."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from oar_plugins.fused import NormRows

from .code import Array, Code
from .launch import Arrays, Launch
from .vectors import Int


def launches(plugin: NormRows, arrays: Mapping[str, np.ndarray]) -> list[Launch]:
    return [Launch(norm_row, replace(plugin, rows=1), arrays, plugin.rows)]


def norm_row(code: Code, plugin: NormRows, arrays: Arrays, row: Int, _: Int) -> None:
    width, x = plugin.width, code.local(plugin.width)
    source = arrays["x"].row(arrays["indices"].integer(row) if plugin.gathered else row, width)
    for at, count in code.blocks(width):
        x.store(at, count, source.load(at, count) * plugin.scale)
    if plugin.post_normed:
        normalize(code, x, width, arrays["post_norm_weight"], plugin.epsilon, plugin.norm_offset)
        for at, count in code.blocks(width):
            summed = x.load(at, count) + arrays["residual"].load(row * width + at, count)
            x.store(at, count, summed)
            arrays["summed"].store(row * width + at, count, summed)
    if plugin.centered:
        (total,) = code.variables(1)
        for at, count in code.blocks(width):
            total[0] += x.load(at, count)
        mean = total[0].sum() / width
        for at, count in code.blocks(width):
            x.store(at, count, x.load(at, count) - mean)
    if plugin.normed:
        normalize(code, x, width, arrays["norm_weight"], plugin.epsilon, plugin.norm_offset)
    output = arrays["output"] + row * (plugin.before + width + plugin.after) + plugin.before
    for at, count in code.blocks(width):
        y = x.load(at, count)
        if plugin.centered:
            y += arrays["norm_bias"].load(at, count)
        if plugin.added:
            y += arrays["residual"].load(row * width + at, count)
        output.store(at, count, y)


def normalize(code: Code, x: Array, width: int, weight: Array, epsilon: float, offset: float) -> None:
    """An RMSNorm, in place. `offset` is added to its weights."""
    (squares,) = code.variables(1)
    for at, count in code.blocks(width):
        values = x.load(at, count)
        squares[0] = values.fma(values, squares[0])
    scale = 1.0 / (squares[0].sum() / width + epsilon).sqrt()
    for at, count in code.blocks(width):
        x.store(at, count, x.load(at, count) * scale * (weight.load(at, count) + offset))
