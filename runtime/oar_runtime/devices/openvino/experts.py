"""The two mixture-of-experts kernels in OpenVINO's operations, which read only the experts that some row chose.

What passes between them differs from the kernels': the experts in use, and each row's activations for all of those.
"""

import numpy as np

from oar_plugins.experts import ExpertsDown, ExpertsUp

from .library import TYPES, Value, cast, floats, integers, op, reshape, take
from .operations import matmul_in_place


def up(plugin: ExpertsUp, x: Value, scores: Value, *weights: Value) -> list[Value]:
    """The experts in use, and their activations as [row, expert * channel], each times its share."""
    kind, shared = x.get_element_type(), np.arange(plugin.routed, plugin.total, dtype=np.int32)
    best = op.topk(op.softmax(scores, 1), integers(plugin.top_k), 1, "max", "value", "i32", stable=True)
    used = op.unique(op.concat([reshape(best.output(1), -1), op.constant(shared)], 0)).output(0)
    experts = reshape(used, 1, -1, 1)
    values, chosen = (reshape(each, 0, 1, plugin.top_k) for each in best.outputs())
    shares = op.reduce_sum(op.select(op.equal(chosen, experts), values, floats(0)), integers([2]), True)
    shares = op.add(
        shares, cast(op.greater_equal(experts, op.constant(np.int32(plugin.routed))), TYPES["fp32"])
    )

    def project(weight: Value, scales: Value | None = None) -> Value:
        matrix = reshape(take(reshape(weight, plugin.total, -1), used), -1, plugin.width)
        result = cast(matmul_in_place(x, cast(matrix, kind)), TYPES["fp32"])
        if scales is not None:
            result = op.multiply(
                result, cast(reshape(take(reshape(scales, plugin.total, -1), used), 1, -1), TYPES["fp32"])
            )
        return reshape(result, 0, -1, plugin.inner)

    half = len(weights) // 2
    hidden = op.multiply(op.multiply(op.swish(project(*weights[:half])), project(*weights[half:])), shares)
    # An expert may overflow on a row that it was never meant for, and infinity times zero is NaN.
    return [used, reshape(cast(op.select(op.greater(shares, floats(0)), hidden, floats(0)), kind), 0, -1)]


def down(
    plugin: ExpertsDown, used: Value, hidden: Value, weight: Value, scales: Value | None = None
) -> list[Value]:
    """The sum of the experts' down projections."""
    kind = hidden.get_element_type()
    matrix = cast(take(reshape(weight, plugin.width, plugin.total, plugin.inner), used, 1), kind)
    if scales is not None:
        matrix = op.multiply(matrix, cast(reshape(take(scales, used, 1), plugin.width, -1, 1), kind))
    return [reshape(matmul_in_place(hidden, reshape(matrix, plugin.width, -1)), 0, plugin.width)]
