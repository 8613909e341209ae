"""Reads a network back out of TensorRT, as data for the CPU devices to compute and for replay.py to rebuild."""

from collections.abc import Callable
from typing import Any

import numpy as np

from oar_plugins.dtypes import TENSORRT_NAMES
from oar_runtime.artifact.network import Network, Node

from ..errors import BuildError
from .segment import Segment

SHORT_NAMES = {long: short for short, long in TENSORRT_NAMES.items()}


def _axes(mask: int) -> list[int]:
    return [axis for axis in range(8) if mask >> axis & 1]


def _permutation(permutation: Any, tensor: Any) -> list[int]:
    return [permutation[axis] for axis in range(len(tensor.shape))]  # it always has eight entries


def _shuffle(layer: Any) -> Node:
    return {
        "before": _permutation(layer.first_transpose, layer.get_input(0)),
        "reshape": None if layer.reshape_dims is None else list(layer.reshape_dims),
        "zero_is_placeholder": layer.zero_is_placeholder,
        "after": _permutation(layer.second_transpose, layer.get_output(0)),
    }


def _slice(layer: Any) -> Node:
    return {name: list(getattr(layer, name)) for name in ("axes", "start", "stride")} | {
        "size": list(layer.shape)
    }


def _attention(layer: Any) -> Node:
    attention = layer.attention
    causal = {"NONE": False, "LOWER_RIGHT": True}[attention.causal_kind.name]
    return {"causal": causal, "decomposable": attention.decomposable}


def _window(layer: Any) -> Node:
    return {
        "stride": list(layer.stride_nd),
        "before": list(layer.pre_padding),
        "after": list(layer.post_padding),
    }


def _convolution(layer: Any) -> Node:
    _require(layer, dilation_nd=(1, 1), padding_mode="EXPLICIT_ROUND_DOWN")
    kernel = layer.kernel.reshape(layer.num_output_maps, -1, *layer.kernel_size_nd)
    return _window(layer) | {"groups": layer.num_groups, "weights": [kernel, layer.bias]}


def _pooling(layer: Any) -> Node:
    _require(layer, type="MAX", padding_mode="EXPLICIT_ROUND_DOWN")
    return _window(layer) | {"size": list(layer.window_size_nd)}


def _resize(layer: Any) -> Node:
    if layer.resize_mode.name == "NEAREST":
        _require(layer, coordinate_transformation="ASYMMETRIC", nearest_rounding="FLOOR")
    else:
        _require(layer, resize_mode="LINEAR", coordinate_transformation="HALF_PIXEL")
    return {"kind": layer.resize_mode.name.lower()}


def _grid_sample(layer: Any) -> Node:
    _require(layer, interpolation_mode="LINEAR", align_corners=False, sample_mode="FILL")
    return {}


def _top_k(layer: Any) -> Node:
    _require(layer, op="MAX")
    return {"count": layer.k, "axis": _axes(layer.axes)[0]}


def _require(layer: Any, **settings: Any) -> None:
    """For settings that the `cpu` device computes in one way only."""
    for name, wanted in settings.items():
        value = getattr(layer, name)
        if (found := getattr(value, "name", value)) != wanted:
            raise BuildError(
                f"The cpu device computes {type(layer).__name__} with {name} {wanted}, not {found}. "
                "Add that case to readback.py."
            )


# By LayerType: our name for it, its class, and how to read its settings.
READERS: dict[str, tuple[str, str, Callable[[Any], Node]]] = {
    "ACTIVATION": ("activation", "IActivationLayer", lambda layer: {"kind": layer.type.name.lower()}),
    "ATTENTION_OUTPUT": ("attention", "IAttentionOutputLayer", _attention),
    "CAST": ("cast", "ICastLayer", lambda layer: {}),
    "CONCATENATION": ("concatenation", "IConcatenationLayer", lambda layer: {"axis": layer.axis}),
    "CONSTANT": ("constant", "IConstantLayer", lambda layer: {"array": layer.weights}),
    "CONVOLUTION": ("convolution", "IConvolutionLayer", _convolution),
    "DEQUANTIZE": ("dequantize", "IDequantizeLayer", lambda layer: {"axis": layer.axis}),
    "ELEMENTWISE": ("elementwise", "IElementWiseLayer", lambda layer: {"kind": layer.op.name.lower()}),
    "GATHER": ("gather", "IGatherLayer", lambda layer: {"axis": layer.axis, "mode": layer.mode.name.lower()}),
    "GRID_SAMPLE": ("grid_sample", "IGridSampleLayer", _grid_sample),
    "MATRIX_MULTIPLY": (
        "matmul",
        "IMatrixMultiplyLayer",
        lambda layer: {"transpose": [op.name == "TRANSPOSE" for op in (layer.op0, layer.op1)]},
    ),
    "NORMALIZATION": (
        "normalization",
        "INormalizationLayer",
        lambda layer: {"axes": _axes(layer.axes), "epsilon": layer.epsilon},
    ),
    "POOLING": ("max_pool", "IPoolingLayer", _pooling),
    "REDUCE": (
        "reduce",
        "IReduceLayer",
        lambda layer: {"kind": layer.op.name.lower(), "axes": _axes(layer.axes), "keep": layer.keep_dims},
    ),
    "RESIZE": ("resize", "IResizeLayer", _resize),
    "SELECT": ("select", "ISelectLayer", lambda layer: {}),
    "SHUFFLE": ("shuffle", "IShuffleLayer", _shuffle),
    "SLICE": ("slice", "ISliceLayer", _slice),
    "SOFTMAX": ("softmax", "ISoftMaxLayer", lambda layer: {"axis": _axes(layer.axes)[0]}),
    "TOPK": ("top_k", "ITopKLayer", _top_k),
    "UNARY": ("unary", "IUnaryLayer", lambda layer: {"kind": layer.op.name.lower()}),
}


def read_back(segment: Segment) -> Network:
    """A segment's network as plain data. Tensors are numbered in order, so TensorRT's names leave no trace."""
    trt, network = segment.trt, segment.network
    nodes: list[Node] = []
    arrays: dict[str, np.ndarray] = {}
    numbers: dict[str, int] = {}

    def add_weights(array: np.ndarray) -> int:
        """A layer's own float32 weights become a constant, and one more of its inputs."""
        name, shape = f"{len(nodes)}.array", list(array.shape)
        arrays[name] = array.copy()
        nodes.append({"op": "constant", "inputs": [], "dtype": "fp32", "shape": shape, "array": name})
        return len(nodes) - 1

    def add(tensor: Any, op: str, inputs: list[Any], settings: Node) -> None:
        weights = [add_weights(array) for array in settings.pop("weights", [])]
        for key, value in settings.items():
            if isinstance(value, np.ndarray):
                settings[key] = f"{len(nodes)}.{key}"
                arrays[settings[key]] = value.copy()
        numbers[tensor.name] = len(nodes)
        sources = [numbers[source.name] for source in inputs if source is not None] + weights
        dtype, shape = SHORT_NAMES[tensor.dtype.name], list(tensor.shape)
        nodes.append({"op": op, "inputs": sources, "dtype": dtype, "shape": shape, **settings})

    for tensor in map(network.get_input, range(network.num_inputs)):
        profile = segment.profiles.get(tensor.name)
        dynamic = {"profile": list(profile), "rows": tensor.get_dimension_name(0)} if profile else {}
        add(tensor, "input", [], dynamic)
    # We never rewire a layer, so the order in which they were added is a running order.
    for layer in map(network.get_layer, range(network.num_layers)):
        kind = trt.ILayer.type.fget(layer).name
        if kind == "ATTENTION_INPUT":
            continue
        if kind not in READERS:
            raise BuildError(
                f"A {kind} layer cannot be read back. Add it to readback.py, replay.py and each operations.py."
            )
        op, class_name, read = READERS[kind]
        layer.__class__ = getattr(trt, class_name)  # get_layer returns a bare ILayer
        if op == "attention":
            inputs = [*map(layer.attention.get_input, range(3)), layer.attention.mask]
        else:
            inputs = [layer.get_input(i) for i in range(layer.num_inputs)]
        for index in range(layer.num_outputs):
            add(layer.get_output(index), op, inputs, read(layer) | ({"output": index} if index else {}))
    return Network(nodes, [numbers[network.get_output(i).name] for i in range(network.num_outputs)], arrays)
