"""Defines a TensorRT network again from its read-back form: the inverse of readback.py."""

from collections.abc import Callable, Iterable
from typing import Any

from oar_runtime.artifact.network import Network, Node
from oar_runtime.artifact.program import View

from ..errors import BuildError
from .backend import Backend
from .segment import Segment


def _mask(axes: Iterable[int]) -> int:
    return sum(1 << axis for axis in axes)


def _member(segment: Segment, enum: str, name: str) -> Any:
    return getattr(getattr(segment.trt, enum), name.upper())


def _set(layer: Any, **settings: Any) -> Any:
    if layer is not None:  # TensorRT refused it, and `replay` says why
        for name, value in settings.items():
            setattr(layer, name, value)
    return layer


def _window(node: Node) -> dict[str, Any]:
    return {"stride_nd": node["stride"], "pre_padding": node["before"], "post_padding": node["after"]}


def _activation(segment: Segment, node: Node, x: Any) -> Any:
    return segment.network.add_activation(x, _member(segment, "ActivationType", node["kind"]))


def _attention(segment: Segment, node: Node, queries: Any, keys: Any, values: Any, mask: Any = None) -> Any:
    softmax = segment.trt.AttentionNormalizationOp.SOFTMAX
    kind = _member(segment, "CausalMaskKind", "lower_right" if node["causal"] else "none")
    layer = segment.network.add_attention_v2(queries, keys, values, softmax, kind)
    return _set(layer, decomposable=node["decomposable"], **({} if mask is None else {"mask": mask}))


def _cast(segment: Segment, node: Node, x: Any) -> Any:
    return segment.network.add_cast(x, segment.backend.dtype(node["dtype"]))


def _concatenation(segment: Segment, node: Node, *parts: Any) -> Any:
    return _set(segment.network.add_concatenation(list(parts)), axis=node["axis"])


def _constant(segment: Segment, node: Node, array: Any) -> Any:
    return segment.network.add_constant(node["shape"], segment.weights(array))


def _convolution(segment: Segment, node: Node, x: Any, kernel: Any, bias: Any) -> Any:
    weights = segment.weights(kernel), segment.weights(bias)
    layer = segment.network.add_convolution_nd(x, len(kernel), kernel.shape[2:], *weights)
    return _set(layer, num_groups=node["groups"], **_window(node))


def _dequantize(segment: Segment, node: Node, codes: Any, scales: Any) -> Any:
    layer = segment.network.add_dequantize(codes, scales, segment.backend.dtype(node["dtype"]))
    return _set(layer, axis=node["axis"])


def _elementwise(segment: Segment, node: Node, a: Any, b: Any) -> Any:
    return segment.network.add_elementwise(a, b, _member(segment, "ElementWiseOperation", node["kind"]))


def _gather(segment: Segment, node: Node, x: Any, indices: Any) -> Any:
    layer = segment.network.add_gather_v2(x, indices, _member(segment, "GatherMode", node["mode"]))
    return _set(layer, axis=node["axis"])


def _grid_sample(segment: Segment, node: Node, x: Any, grid: Any) -> Any:
    linear, zeros = segment.trt.InterpolationMode.LINEAR, segment.trt.SampleMode.FILL
    layer = segment.network.add_grid_sample(x, grid)
    return _set(layer, interpolation_mode=linear, align_corners=False, sample_mode=zeros)


def _matmul(segment: Segment, node: Node, a: Any, b: Any) -> Any:
    how = segment.trt.MatrixOperation
    first, second = (how.TRANSPOSE if transposed else how.NONE for transposed in node["transpose"])
    return segment.network.add_matrix_multiply(a, first, b, second)


def _max_pool(segment: Segment, node: Node, x: Any) -> Any:
    return _set(segment.network.add_pooling_nd(x, segment.trt.PoolingType.MAX, node["size"]), **_window(node))


def _normalization(segment: Segment, node: Node, x: Any, scale: Any, bias: Any) -> Any:
    layer = segment.network.add_normalization_v2(x, scale, bias, _mask(node["axes"]))
    return _set(layer, epsilon=node["epsilon"])


def _reduce(segment: Segment, node: Node, x: Any) -> Any:
    kind = _member(segment, "ReduceOperation", node["kind"])
    return segment.network.add_reduce(x, kind, _mask(node["axes"]), node["keep"])


def _resize(segment: Segment, node: Node, x: Any) -> Any:
    origin = "asymmetric" if node["kind"] == "nearest" else "half_pixel"
    return _set(
        segment.network.add_resize(x),
        shape=node["shape"],
        resize_mode=_member(segment, "InterpolationMode", node["kind"]),
        coordinate_transformation=_member(segment, "ResizeCoordinateTransformation", origin),
    )


def _select(segment: Segment, node: Node, condition: Any, a: Any, b: Any) -> Any:
    return segment.network.add_select(condition, a, b)


def _shuffle(segment: Segment, node: Node, x: Any) -> Any:
    settings = {"zero_is_placeholder": node["zero_is_placeholder"]}
    if node["reshape"] is not None:
        settings["reshape_dims"] = node["reshape"]
    for name, order in (("first_transpose", node["before"]), ("second_transpose", node["after"])):
        if order != sorted(order):
            settings[name] = order
    return _set(segment.network.add_shuffle(x), **settings)


def _slice(segment: Segment, node: Node, x: Any) -> Any:
    return _set(segment.network.add_slice(x, node["start"], node["size"], node["stride"]), axes=node["axes"])


def _softmax(segment: Segment, node: Node, x: Any) -> Any:
    return _set(segment.network.add_softmax(x), axes=_mask([node["axis"]]))


def _top_k(segment: Segment, node: Node, x: Any) -> Any:
    return segment.network.add_topk(x, segment.trt.TopKOperation.MAX, node["count"], _mask([node["axis"]]))


def _unary(segment: Segment, node: Node, x: Any) -> Any:
    return segment.network.add_unary(x, _member(segment, "UnaryOperation", node["kind"]))


# By our name for an op: what adds its layer, given the node and its operands. One for each of READERS.
WRITERS: dict[str, Callable[..., Any]] = {
    "activation": _activation,
    "attention": _attention,
    "cast": _cast,
    "concatenation": _concatenation,
    "constant": _constant,
    "convolution": _convolution,
    "dequantize": _dequantize,
    "elementwise": _elementwise,
    "gather": _gather,
    "grid_sample": _grid_sample,
    "matmul": _matmul,
    "max_pool": _max_pool,
    "normalization": _normalization,
    "reduce": _reduce,
    "resize": _resize,
    "select": _select,
    "shuffle": _shuffle,
    "slice": _slice,
    "softmax": _softmax,
    "top_k": _top_k,
    "unary": _unary,
}


def replay(backend: Backend, network: Network) -> Segment:
    """Call it within `backend.building()`. Reading the result back gives `network` again."""
    segment = Segment(backend)
    # A convolution's kernel and bias are nodes to us, but to TensorRT they are part of the layer.
    held = {source for node in network.nodes if node["op"] == "convolution" for source in node["inputs"][1:]}
    values: list[Any] = []
    for number, node in enumerate(network.nodes):
        op = node["op"]
        if op == "input":
            rows, *row_shape = node["shape"]
            view = View(f"in{number}", 0, node.get("rows", rows))
            values.append(segment.input(view, node["dtype"], tuple(row_shape), node.get("profile")))
        elif number in held:
            values.append(network.arrays[node["array"]])
        elif op not in WRITERS:
            raise BuildError(f"This oar-trt cannot compile the {op} layers in the artifact. Upgrade oar-trt.")
        else:
            if "output" not in node:  # a layer's later outputs follow its first
                operands = [values[source] for source in node["inputs"]]
                operands += [network.arrays[node["array"]]] if "array" in node else []
                layer = WRITERS[op](segment, node, *operands)
                backend.check(f"add the {op} layer of node {number}", failed=layer is None)
            values.append(layer.get_output(node.get("output", 0)))
    for index, number in enumerate(network.outputs):
        segment.output(values[number], View(f"out{index}", 0, 0))
    return segment
