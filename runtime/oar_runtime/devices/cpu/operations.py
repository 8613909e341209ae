"""TensorRT's layers in NumPy. Each function takes the read-back node, then the node's inputs."""

import math
from collections.abc import Callable

import numpy as np

from ...artifact.network import Node
from . import matmul, spatial
from .quantized import dequantize
from .threads import by_rows

UFUNCS: dict[str, np.ufunc] = {
    "sum": np.add,
    "sub": np.subtract,
    "prod": np.multiply,
    "div": np.true_divide,
    "floor_div": np.floor_divide,
    "min": np.minimum,
    "max": np.maximum,
    "less": np.less,
    "greater": np.greater,
    "equal": np.equal,
    "and": np.logical_and,
    "or": np.logical_or,
    "not": np.logical_not,
    "neg": np.negative,
    "abs": np.abs,
    "exp": np.exp,
    "log": np.log,
    "sqrt": np.sqrt,
    "recip": np.reciprocal,
    "sin": np.sin,
    "cos": np.cos,
    "floor": np.floor,
}


def _sigmoid(x: np.ndarray, out: np.ndarray) -> None:
    np.exp(np.negative(x, out=out), out=out)
    out += 1
    np.reciprocal(out, out=out)


def _gelu_tanh(x: np.ndarray, out: np.ndarray) -> None:
    scale = -2 * math.sqrt(2 / math.pi)  # (1 + tanh(u)) / 2 is the sigmoid of 2u
    u = np.square(x)
    u *= 0.044715 * scale
    u += scale
    u *= x
    np.exp(u, out=u)
    u += 1
    np.divide(x, u, out=out)


def _gelu_erf(x: np.ndarray, out: np.ndarray) -> None:
    """NumPy has no erf. Abramowitz and Stegun's formula 7.1.26 is within 1.5e-7 of it."""
    t = 1 / (1 + np.abs(x) * (0.3275911 / math.sqrt(2)))
    series = t * (0.254829592 + t * (-0.284496736 + t * (1.421413741 + t * (-1.453152027 + t * 1.061405429))))
    tail = series * np.exp(x * x * -0.5) * 0.5
    np.subtract(np.maximum(x, 0), np.abs(x) * tail, out=out)


# `out` may be `x` itself.
ACTIVATIONS: dict[str, Callable[..., object]] = {
    "relu": lambda x, out: np.maximum(x, 0, out=out),
    "sigmoid": _sigmoid,
    "gelu_tanh": _gelu_tanh,
    "gelu_erf": _gelu_erf,
}


def activation(node: Node, x: np.ndarray) -> np.ndarray:
    return by_rows(ACTIVATIONS[node["kind"]], np.empty_like(x), x)


def shuffle(node: Node, x: np.ndarray) -> np.ndarray:
    x = x.transpose(node["before"])
    if node["reshape"] is not None:
        copied = node["zero_is_placeholder"]
        x = x.reshape([x.shape[i] if copied and n == 0 else n for i, n in enumerate(node["reshape"])])
    return x.transpose(node["after"])


def slice_(node: Node, x: np.ndarray) -> np.ndarray:
    index = [slice(None)] * x.ndim
    for axis, start, size, stride in zip(
        node["axes"], node["start"], node["size"], node["stride"], strict=True
    ):
        index[axis] = slice(start, start + size * stride, stride)
    return x[tuple(index)]


def gather(node: Node, table: np.ndarray, indices: np.ndarray) -> np.ndarray:
    if indices.size and indices.min() < 0:  # NumPy would count from the end
        raise IndexError("a gather was given a negative index")
    if node["mode"] == "element":
        return np.take_along_axis(table, indices, node["axis"])
    return np.take(table, indices, node["axis"])


def select(node: Node, condition: np.ndarray, chosen: np.ndarray, otherwise: np.ndarray) -> np.ndarray:
    return np.where(condition, chosen, otherwise)


def reduce(node: Node, x: np.ndarray) -> np.ndarray:
    axes = tuple(node["axes"])
    if node["kind"] == "avg":
        return np.add.reduce(x, axes, keepdims=node["keep"]) / math.prod(x.shape[axis] for axis in axes)
    return UFUNCS[node["kind"]].reduce(x, axes, x.dtype, keepdims=node["keep"])


def softmax(node: Node, x: np.ndarray) -> np.ndarray:
    powers = np.exp(x - x.max(node["axis"], keepdims=True))
    return powers / powers.sum(node["axis"], keepdims=True)


def top_k(node: Node, x: np.ndarray) -> np.ndarray:
    """The layer's first output is the values, and its second their indices. Of equals, the first wins."""
    axis = node["axis"]
    indices = np.argsort(-x, axis, kind="stable").take(range(node["count"]), axis)
    return indices.astype(np.int32) if node.get("output") else np.take_along_axis(x, indices, axis)


def normalization(node: Node, x: np.ndarray, scale: np.ndarray, bias: np.ndarray) -> np.ndarray:
    axes = tuple(node["axes"])

    def normalize(x: np.ndarray, scale: np.ndarray, bias: np.ndarray, out: np.ndarray) -> np.ndarray:
        np.subtract(x, x.mean(axes, keepdims=True), out=out)
        out *= 1 / np.sqrt(np.square(out).mean(axes, keepdims=True) + node["epsilon"])
        out *= scale
        out += bias
        return out

    if math.prod(x.shape[: min(axes)]) == 1:  # a block of rows would cut through what is averaged
        return normalize(x, scale, bias, np.empty_like(x))
    return by_rows(normalize, np.empty_like(x), x, scale, bias)


OPERATIONS: dict[str, Callable[..., np.ndarray]] = {
    "activation": activation,
    "attention": matmul.attention,
    "concatenation": lambda node, *parts: np.concatenate(parts, node["axis"]),
    "convolution": spatial.convolution,
    "dequantize": dequantize,
    "gather": gather,
    "grid_sample": spatial.grid_sample,
    "matmul": matmul.matmul,
    "max_pool": spatial.max_pool,
    "normalization": normalization,
    "reduce": reduce,
    "resize": spatial.resize,
    "select": select,
    "shuffle": shuffle,
    "slice": slice_,
    "softmax": softmax,
    "top_k": top_k,
}
VIEWS = ("cast", "constant", "input", "shuffle", "slice")  # their result may share another array's memory
