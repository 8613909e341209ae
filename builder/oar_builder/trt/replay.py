"""Defines a TensorRT network again from its read-back form: the inverse of readback.py."""

from collections.abc import Iterable
from typing import Any

from oar_runtime.artifact.network import Network, Node
from oar_runtime.artifact.program import View

from ..errors import BuildError
from .backend import Backend
from .segment import Segment


def _mask(axes: Iterable[int]) -> int:
    return sum(1 << axis for axis in axes)


def _set(layer: Any, **settings: Any) -> Any:
    if layer is not None:  # TensorRT refused it, and `replay` says why
        for name, value in settings.items():
            setattr(layer, name, value)
    return layer


def _window(node: Node) -> dict[str, Any]:
    return {"stride_nd": node["stride"], "pre_padding": node["before"], "post_padding": node["after"]}


class _LayerWriter:
    """A method for each op of READERS, which adds its TensorRT layer, given the node and its operands."""

    def __init__(self, segment: Segment) -> None:
        self.network, self.trt = segment.network, segment.trt
        self.backend, self.weights = segment.backend, segment.weights

    def _member(self, enum: str, name: str) -> Any:
        return getattr(getattr(self.trt, enum), name.upper())

    def activation(self, node: Node, x: Any) -> Any:
        return self.network.add_activation(x, self._member("ActivationType", node["kind"]))

    def attention(self, node: Node, queries: Any, keys: Any, values: Any, mask: Any = None) -> Any:
        softmax = self.trt.AttentionNormalizationOp.SOFTMAX
        kind = self._member("CausalMaskKind", "lower_right" if node["causal"] else "none")
        layer = self.network.add_attention_v2(queries, keys, values, softmax, kind)
        return _set(layer, decomposable=node["decomposable"], **({} if mask is None else {"mask": mask}))

    def cast(self, node: Node, x: Any) -> Any:
        return self.network.add_cast(x, self.backend.dtype(node["dtype"]))

    def concatenation(self, node: Node, *parts: Any) -> Any:
        return _set(self.network.add_concatenation(list(parts)), axis=node["axis"])

    def constant(self, node: Node, array: Any) -> Any:
        return self.network.add_constant(node["shape"], self.weights(array))

    def convolution(self, node: Node, x: Any, kernel: Any, bias: Any) -> Any:
        weights = self.weights(kernel), self.weights(bias)
        layer = self.network.add_convolution_nd(x, len(kernel), kernel.shape[2:], *weights)
        return _set(layer, num_groups=node["groups"], **_window(node))

    def dequantize(self, node: Node, codes: Any, scales: Any) -> Any:
        layer = self.network.add_dequantize(codes, scales, self.backend.dtype(node["dtype"]))
        return _set(layer, axis=node["axis"])

    def elementwise(self, node: Node, a: Any, b: Any) -> Any:
        return self.network.add_elementwise(a, b, self._member("ElementWiseOperation", node["kind"]))

    def gather(self, node: Node, x: Any, indices: Any) -> Any:
        layer = self.network.add_gather_v2(x, indices, self._member("GatherMode", node["mode"]))
        return _set(layer, axis=node["axis"])

    def grid_sample(self, node: Node, x: Any, grid: Any) -> Any:
        linear, zeros = self.trt.InterpolationMode.LINEAR, self.trt.SampleMode.FILL
        layer = self.network.add_grid_sample(x, grid)
        return _set(layer, interpolation_mode=linear, align_corners=False, sample_mode=zeros)

    def matmul(self, node: Node, a: Any, b: Any) -> Any:
        how = self.trt.MatrixOperation
        first, second = (how.TRANSPOSE if transposed else how.NONE for transposed in node["transpose"])
        return self.network.add_matrix_multiply(a, first, b, second)

    def max_pool(self, node: Node, x: Any) -> Any:
        return _set(self.network.add_pooling_nd(x, self.trt.PoolingType.MAX, node["size"]), **_window(node))

    def normalization(self, node: Node, x: Any, scale: Any, bias: Any) -> Any:
        layer = self.network.add_normalization_v2(x, scale, bias, _mask(node["axes"]))
        return _set(layer, epsilon=node["epsilon"])

    def reduce(self, node: Node, x: Any) -> Any:
        kind = self._member("ReduceOperation", node["kind"])
        return self.network.add_reduce(x, kind, _mask(node["axes"]), node["keep"])

    def resize(self, node: Node, x: Any) -> Any:
        origin = "asymmetric" if node["kind"] == "nearest" else "half_pixel"
        return _set(
            self.network.add_resize(x),
            shape=node["shape"],
            resize_mode=self._member("InterpolationMode", node["kind"]),
            coordinate_transformation=self._member("ResizeCoordinateTransformation", origin),
        )

    def select(self, node: Node, condition: Any, a: Any, b: Any) -> Any:
        return self.network.add_select(condition, a, b)

    def shuffle(self, node: Node, x: Any) -> Any:
        settings = {"zero_is_placeholder": node["zero_is_placeholder"]}
        if node["reshape"] is not None:
            settings["reshape_dims"] = node["reshape"]
        for name, order in (("first_transpose", node["before"]), ("second_transpose", node["after"])):
            if order != sorted(order):
                settings[name] = order
        return _set(self.network.add_shuffle(x), **settings)

    def slice(self, node: Node, x: Any) -> Any:
        return _set(self.network.add_slice(x, node["start"], node["size"], node["stride"]), axes=node["axes"])

    def softmax(self, node: Node, x: Any) -> Any:
        return _set(self.network.add_softmax(x), axes=_mask([node["axis"]]))

    def top_k(self, node: Node, x: Any) -> Any:
        return self.network.add_topk(x, self.trt.TopKOperation.MAX, node["count"], _mask([node["axis"]]))

    def unary(self, node: Node, x: Any) -> Any:
        return self.network.add_unary(x, self._member("UnaryOperation", node["kind"]))


WRITERS = {op: write for op, write in vars(_LayerWriter).items() if not op.startswith("_")}


def replay(backend: Backend, network: Network) -> Segment:
    """Defines a network again, within `backend.building()`. Reading the result back gives `network`."""
    writer = _LayerWriter(segment := Segment(backend))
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
                layer = WRITERS[op](writer, node, *operands)
                backend.check(f"add the {op} layer of node {number}", failed=layer is None)
            values.append(layer.get_output(node.get("output", 0)))
    for index, number in enumerate(network.outputs):
        segment.output(values[number], View(f"out{index}", 0, 0))
    return segment
