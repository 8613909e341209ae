"""TensorRT's layers in OpenVINO's operations. Each function takes the read-back node, then the node's inputs."""

from collections.abc import Callable

import numpy as np

from ...artifact.network import Node
from .library import TYPES, Value, as_output, cast, floats, integers, op, reshape, take

MASKED = -1e30  # added to a hidden score; finite, so that a row that sees nothing gives no NaN

POINTWISE: dict[str, Callable[..., Value]] = {
    "sum": op.add,
    "sub": op.subtract,
    "prod": op.multiply,
    "div": op.divide,
    "floor_div": lambda x, y: (
        op.divide(x, y) if x.get_element_type().is_integral() else op.floor(op.divide(x, y))
    ),
    "min": op.minimum,
    "max": op.maximum,
    "less": op.less,
    "greater": op.greater,
    "equal": op.equal,
    "and": op.logical_and,
    "or": op.logical_or,
    "not": op.logical_not,
    "neg": op.negative,
    "abs": op.absolute,
    "exp": op.exp,
    "log": op.log,
    "sqrt": op.sqrt,
    "recip": lambda x: op.power(x, cast(floats(-1), x.get_element_type())),
    "sin": op.sin,
    "cos": op.cos,
    "floor": op.floor,
    "relu": op.relu,
    "sigmoid": op.sigmoid,
    "gelu_tanh": lambda x: op.gelu(x, "tanh"),
    "gelu_erf": lambda x: op.gelu(x, "erf"),
}
REDUCTIONS = {"avg": op.reduce_mean, "sum": op.reduce_sum, "max": op.reduce_max, "min": op.reduce_min}


def pointwise(node: Node, *operands: Value) -> Value:
    return POINTWISE[node["kind"]](*operands)


def shuffle(node: Node, x: Value) -> Value:
    def transpose(x: Value, order: list[int]) -> Value:
        return x if order == sorted(order) else op.transpose(x, integers(order))

    x = transpose(x, node["before"])
    if shape := node["reshape"]:
        if shape[0] == 0 and node["zero_is_placeholder"]:  # with no rows, a -1 could not be worked out
            known = np.array(node["shape"])[np.argsort(node["after"])]
            shape = [int(known[axis]) if size < 0 else size for axis, size in enumerate(shape)]
        x = op.reshape(x, integers(shape), node["zero_is_placeholder"])
    return transpose(x, node["after"])


def slice_(node: Node, x: Value) -> Value:
    stop = np.add(node["start"], np.multiply(node["size"], node["stride"]))
    return op.slice(x, *map(integers, (node["start"], stop, node["stride"], node["axes"])))


def gather(node: Node, table: Value, indices: Value) -> Value:
    if node["mode"] == "element":
        return op.gather_elements(table, indices, node["axis"])
    return take(table, indices, node["axis"])


def softmax(node: Node, x: Value) -> Value:
    return op.softmax(x, node["axis"])


def matmul(node: Node, x: Value, y: Value) -> Value:
    return op.matmul(x, y, *node["transpose"])


def concatenation(node: Node, *parts: Value) -> Value:
    *outer, last = node["shape"]
    if node["axis"] == len(outer) > 1 and last == len(parts) and outer.count(-1) < 2:
        # As columns of a matrix, since OpenVINO 2026.5 would fuse an interleaved rotation and then export it wrongly.
        return reshape(op.concat([reshape(part, -1, 1) for part in parts], 1), *outer, last)
    return op.concat(list(parts), node["axis"])


def reduce(node: Node, x: Value) -> Value:
    function, (*outer, last) = REDUCTIONS[node["kind"]], node["shape"]
    if node["kind"] != "avg" and node["keep"] and node["axes"] == [len(outer)] and outer.count(-1) < 2:
        # Over rows of a matrix, since OpenVINO 2026.5 drops a constant that is added to a sum of higher rank.
        return reshape(function(reshape(x, -1, _size(x, len(outer))), integers([1]), True), *outer, last)
    return function(x, integers(node["axes"]), node["keep"])


def normalization(node: Node, x: Value, scale: Value, bias: Value) -> Value:
    return op.add(
        op.multiply(op.mvn(x, integers(node["axes"]), True, node["epsilon"], "inside_sqrt"), scale), bias
    )


def top_k(node: Node, x: Value) -> Value:
    best = op.topk(x, integers(node["count"]), node["axis"], "max", "value", "i32", stable=True)
    return best.output(node.get("output", 0))


def dequantize(node: Node, codes: Value, scales: Value) -> Value:
    """In the form that OpenVINO recognises, so that it widens the codes inside the matmul."""
    shape = [-1 if axis == node["axis"] else 1 for axis in range(len(node["shape"]))]
    return op.multiply(op.convert(codes, scales.get_element_type()), reshape(scales, *shape))


def attention(node: Node, queries: Value, keys: Value, values: Value, mask: Value | None = None) -> Value:
    """Unscaled attention over [batch, head, row, channel]. Causal rows are aligned with the last keys."""
    kind, heads, kv_heads = queries.get_element_type(), node["shape"][1], _size(keys, 1)
    if node["causal"]:
        rows, length = (take(op.shape_of(x), integers(2)) for x in (queries, keys))
        slots = (
            op.range(start, length, integers(1), "i32") for start in (op.subtract(length, rows), integers(0))
        )
        mask = op.greater_equal(reshape(next(slots), 1, 1, -1, 1), reshape(next(slots), 1, 1, 1, -1))
    if mask is not None and mask.get_element_type() == TYPES["bool"]:
        mask = op.select(mask, floats(0), floats(MASKED))
    if kv_heads != heads:
        keys, values = (take(x, integers(np.arange(heads) * kv_heads // heads), 1) for x in (keys, values))
    operands = (cast(x, kind) for x in (floats(0) if mask is None else mask, floats(1)))
    return op.scaled_dot_product_attention(queries, keys, values, *operands)


def _size(x: Value, axis: int) -> int:
    return int(as_output(x).get_partial_shape()[axis].get_length())


def convolution(node: Node, x: Value, kernel: Value, bias: Value) -> Value:
    window = node["stride"], node["before"], node["after"], [1, 1]
    kernel, bias = (cast(each, x.get_element_type()) for each in (kernel, bias))
    if (groups := node["groups"]) == 1:
        x = op.convolution(x, kernel, *window)
    else:
        x = op.group_convolution(
            x, reshape(kernel, groups, -1, *(_size(kernel, i) for i in (1, 2, 3))), *window
        )
    return op.add(x, reshape(bias, 1, -1, 1, 1))


def max_pool(node: Node, x: Value) -> Value:
    return op.max_pool(x, node["stride"], [1, 1], node["before"], node["after"], node["size"]).output(0)


def resize(node: Node, x: Value) -> Value:
    mode, origin = ("nearest", "asymmetric") if node["kind"] == "nearest" else ("linear_onnx", "half_pixel")
    settings = {"coordinate_transformation_mode": origin, "nearest_mode": "floor", "axes": integers([2, 3])}
    return op.interpolate(x, integers(node["shape"][2:]), mode, "sizes", **settings)


def grid_sample(node: Node, x: Value, grid: Value) -> Value:
    return op.grid_sample(x, grid, {"align_corners": False, "mode": "bilinear", "padding_mode": "zeros"})


LOWERINGS: dict[str, Callable[..., Value]] = {
    "activation": pointwise,
    "attention": attention,
    "cast": lambda *operands: operands[1],  # every result is converted to its node's type
    "concatenation": concatenation,
    "convolution": convolution,
    "dequantize": dequantize,
    "elementwise": pointwise,
    "gather": gather,
    "grid_sample": grid_sample,
    "matmul": matmul,
    "max_pool": max_pool,
    "normalization": normalization,
    "reduce": reduce,
    "resize": resize,
    "select": lambda node, *operands: op.select(*operands),
    "shuffle": shuffle,
    "slice": slice_,
    "softmax": softmax,
    "top_k": top_k,
    "unary": pointwise,
}
