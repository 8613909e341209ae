"""Builds the OpenVINO model of a group of subgraphs."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from oar_plugins import Attention
from oar_plugins.dtypes import FLOATS, HALF_PRECISION
from oar_plugins.experts import ExpertsDown, ExpertsUp

from ...artifact import Artifact
from ...artifact.network import Network
from ...artifact.program import RunEngine, View
from ..cpu.interpreter import widen
from . import attention, experts
from .library import TYPES, Value, as_output, cast, floats, op, ov, reshape
from .operations import LOWERINGS
from .subgraphs import Branch, Subgraph, is_gated, is_whole_pool, reads_and_writes


def computed_in(dtype: str, bf16: bool) -> str:
    """The type that stands for a declared one."""
    return "fp32" if dtype in FLOATS and not (bf16 and dtype == "bf16") else dtype


def upcasts_weights(artifact: Artifact, branches: list[Branch], bf16: bool) -> bool:
    """Whether a model's matmuls upcast packed 16-bit weights to float32."""
    dtypes = {artifact.specs[name].dtype for branch in branches for name in branch[0].packed}
    return any(dtype in HALF_PRECISION and computed_in(dtype, bf16) == "fp32" for dtype in dtypes)


def has_attention(branches: list[Branch]) -> bool:
    return any(branch[0].attention for branch in branches)


@dataclass(frozen=True)
class Lowering:
    """Turns an artifact's subgraphs into OpenVINO's operations."""

    artifact: Artifact
    network: Callable[[str], Network]
    weights: Mapping[str, Value]
    bf16: bool

    def model(self, branches: list[Branch]) -> Any:
        """A model with the inputs and outputs of each branch in turn. Its last input says which branch runs."""
        parameters, results, selector = list[Value](), list[Value](), op.parameter([], TYPES["int32"])
        unread = list[Value]()
        for number, branch in enumerate(branches):
            inputs, outputs, attended = self._branch(branch[0], any_rows=len(branch) > 1)
            unread += _unreachable(attended, outputs)  # such attention must still run, to write the KV cache
            if is_gated(branches, number):
                chosen = op.equal(selector, op.constant(np.int32(number)))
                inputs, outputs = _conditional(chosen, inputs, outputs)
            parameters, results = parameters + inputs, results + outputs
        needs_marker = upcasts_weights(self.artifact, branches, self.bf16) and not has_attention(branches)
        sinks = [_language_model_marker()] if needs_marker else []
        return ov.Model([op.result(each) for each in results + unread], sinks, [*parameters, selector])

    def _type(self, dtype: str) -> Any:
        return TYPES[computed_in(dtype, self.bf16)]

    def _branch(self, subgraph: Subgraph, *, any_rows: bool) -> tuple[list[Value], list[Value], list[Value]]:
        """A subgraph's parameters, its results, and the outputs of its attention."""
        parameters, values, attended = list[Value](), dict[View, Value](), list[Value]()
        for view in subgraph.inputs:
            is_weight, (dtype, (_, *shape)) = view.buffer in self.weights, self.artifact.specs[view.buffer]
            # OpenVINO would allocate a parameter of fixed size before it is given ours, so a reshape fixes it.
            declared = attention.cache_shape(*shape) if is_whole_pool(view) else [-1, *shape]
            value = op.parameter(ov.PartialShape(declared), TYPES[dtype] if is_weight else self._type(dtype))
            parameters.append(value)
            if isinstance(view.rows, int) and not is_whole_pool(view) and (is_weight or not any_rows):
                value = reshape(value, view.rows, *shape)
            values[view] = value
        if subgraph.attention:
            first: Any = subgraph.attention[0].plugin
            parameters += (metadata := attention.parameters(first))
            if not any_rows:  # a fixed number of rows spares OpenVINO planning for most of the graph
                metadata = metadata._replace(answers=reshape(metadata.answers, first.rows))
        for step in subgraph.steps:
            reads, writes = reads_and_writes(step)
            operands = [values[view] if view in values else self.weights[view.buffer] for view in reads]
            if isinstance(step, RunEngine):
                results = self._network(step, operands, subgraph)
            elif isinstance(step.plugin, ExpertsUp):
                results = experts.up(step.plugin, *operands)
            elif isinstance(step.plugin, ExpertsDown):
                results = experts.down(step.plugin, *operands)
            elif isinstance(step.plugin, Attention):
                norms = operands[-3] if step.plugin.normed else None
                results = [attention.lower(step.plugin, metadata, operands[0], norms, operands[-2:])]
                attended += results
            values |= zip(writes, results, strict=True)
        return parameters, [values[view] for view in subgraph.outputs], attended

    def _network(self, step: RunEngine, inputs: list[Value], subgraph: Subgraph) -> list[Value]:
        network, values = self.network(step.engine), list(inputs)
        lookups = network.lookups()
        for index, (node, view) in enumerate(zip(network.inputs, step.inputs, strict=True)):
            if view.buffer in self.weights and index not in lookups:
                kind = self._type(node["dtype"])
                if view in subgraph.inputs:
                    values[index] = cast(values[index], kind)
                else:
                    values[index] = self._constant(view.buffer, kind, view.buffer in subgraph.packed)
        residuals = _residuals(network) if self.bf16 else set()
        for index, node in enumerate(network.nodes[len(inputs) :], len(inputs)):
            operands = [values[source] for source in node["inputs"]]
            if index in residuals:
                node, operands = node | {"dtype": "fp32"}, [cast(each, TYPES["fp32"]) for each in operands]
            elif self.bf16 and node["op"] != "cast":  # any other use of a residual rounds it
                rounded = (network.nodes[source]["dtype"] == "bf16" for source in node["inputs"])
                operands = [
                    cast(x, TYPES["bf16"]) if r else x for x, r in zip(operands, rounded, strict=True)
                ]
            if node["op"] == "constant":
                value = op.constant(network.arrays[node["array"]].reshape(node["shape"]))
            else:
                value = LOWERINGS[node["op"]](node, *operands)
            values.append(cast(value, self._type(node["dtype"])))
        return [values[output] for output in network.outputs]

    def _constant(self, name: str, kind: Any, is_matrix: bool) -> Value:
        """A matrix stays in the file at its stored width. Any other weight is small, and is copied."""
        if not is_matrix:
            return cast(op.constant(np.array(widen(self.artifact.weights[name].map()))), kind)
        if (value := cast(self.weights[name], kind)) is not self.weights[name]:
            value.get_rt_info()["decompression_0"] = ""  # so the matmul widens it as it reads
        return value


def _unreachable(values: list[Value], results: list[Value]) -> list[Value]:
    """The values on which no result depends."""
    reached, pending = set[str](), [as_output(each).get_node() for each in results] if values else []
    while pending:
        if (node := pending.pop()).get_name() not in reached:
            reached.add(node.get_name())
            pending += [each.get_node() for each in node.input_values()]
    return [each for each in values if as_output(each).get_node().get_name() not in reached]


def _residuals(network: Network) -> set[int]:
    """The residual adds, which are the sums that a norm takes. Keeping them in float32 lowers the logits' error."""
    widened = {node["inputs"][0] for node in network.nodes if (node["op"], node["dtype"]) == ("cast", "fp32")}
    return {
        index
        for index in widened
        if network.nodes[index].get("kind") == "sum" and network.nodes[index]["op"] == "elementwise"
    }


def _language_model_marker() -> Value:
    """A dummy stateful attention, which makes OpenVINO treat a model with no PagedAttention as a language model.

    For any other model, OpenVINO 2026.5 widens 16-bit weights to float32 as it repacks them. Its export drops this
    attention, so such a model cannot be cached.
    """
    info = ov.op.util.VariableInfo()
    info.data_shape, info.data_type, info.variable_id = ov.PartialShape([1] * 4), TYPES["fp32"], "marker"
    variable = ov.op.util.Variable(info)
    value = op.read_value(floats(np.zeros([1] * 4)), variable)
    return op.assign(op.scaled_dot_product_attention(value, value, value), variable)


def _conditional(
    condition: Value, parameters: list[Value], outputs: list[Value]
) -> tuple[list[Value], list[Value]]:
    """The same graph inside an `If`, which gives zeros when it does not run."""
    ranks = (len(as_output(each).get_partial_shape()) for each in outputs)
    zeros = [
        cast(floats(np.zeros([1] * rank)), each.get_element_type())
        for rank, each in zip(ranks, outputs, strict=True)
    ]
    # The graph is joined to its results last, since OpenVINO checks a whole body for each input and output.
    results, empties = ([op.result(each) for each in zeros] for _ in range(2))
    gate = op.if_op(condition.output(0))
    gate.set_then_body(ov.Model(results, parameters))
    gate.set_else_body(ov.Model(empties, []))
    outer = [op.parameter(each.get_partial_shape(), each.get_element_type()) for each in parameters]
    for given, taken in zip(outer, parameters, strict=True):
        gate.set_input(given.output(0), taken, None)
    gated = [gate.set_output(*pair) for pair in zip(results, empties, strict=True)]
    for result, value in zip(results, outputs, strict=True):
        result.input(0).replace_source_output(as_output(value))
    gate.validate_and_infer_types()
    return outer, gated
