"""Runs subgraphs on a compiled model: binds their buffers, calls OpenVINO once, and stores the results."""

from collections.abc import Callable
from typing import Any

import numpy as np

from ...artifact.program import POOLS, View
from . import attention
from .library import as_array, as_tensor, infer, ov
from .lowering import is_gated
from .subgraphs import Branch, Subgraph


class ModelRunner:
    """A compiled model's one inference request. Its inputs stay bound from a call to the next."""

    def __init__(self, model: Any, branches: list[Branch], weights: dict[int, np.ndarray]) -> None:
        """`weights` are those among the first branch's inputs, which it needs even when it has no rows."""
        self._weights = weights
        self.request, self.model, self._branches = model.create_infer_request(), model, branches
        self._bound: object = None
        lowered = [branch[0] for branch in branches]
        inputs = [
            len(each.inputs) + len(attention.Metadata._fields) * bool(each.attention) for each in lowered
        ]
        outputs = [len(each.outputs) + bool(each.attention) for each in lowered]
        self._first_input, self._first_output = (
            np.cumsum([0, *counts]).tolist() for counts in (inputs, outputs)
        )

    def bind(self, subgraph: Subgraph, array_of: Callable[[View], np.ndarray]) -> Callable[[], None]:
        """A function that runs the subgraph on these arrays."""
        number = next(number for number, branch in enumerate(self._branches) if subgraph in branch)
        first, last = self._first_output[number], self._first_output[number + 1] - 1
        ids = list(self._branches[number][0].outputs.values())
        inputs = list(map(array_of, subgraph.inputs))
        outputs = [(first + ids.index(each), array_of(view)) for view, each in subgraph.outputs.items()]
        step = attention.Step(subgraph.attention, array_of) if subgraph.attention else None
        is_pool = [step is not None and view.buffer.endswith(POOLS) for view in subgraph.inputs]
        token = object()

        def run() -> None:
            metadata, span = step.metadata() if step else ((), slice(None))
            if self._bound != (token, span):
                self._select(
                    number, [x[span] if pool else x for x, pool in zip(inputs, is_pool, strict=True)]
                )
                self._bound = token, span
            for index, array in enumerate(metadata, self._first_input[number] + len(inputs)):
                self.request.set_input_tensor(index, as_tensor(array))
            infer(self.request)
            for index, array in outputs:
                array[:] = as_array(self.request.get_output_tensor(index))
            if step:
                step.store(as_array(self.request.get_output_tensor(last)))

        return run

    def _select(self, number: int, inputs: list[np.ndarray]) -> None:
        tensors = dict(enumerate(map(as_tensor, inputs), self._first_input[number]))
        tensors[self._first_input[-1]] = ov.Tensor(np.array(number, np.int32))
        if number and not is_gated(self._branches, 0):
            for index, port in enumerate(self.model.inputs[: self._first_input[1]]):
                empty = ov.Tensor(port.get_element_type(), port.get_partial_shape().get_min_shape())
                tensors[index] = as_tensor(self._weights[index]) if index in self._weights else empty
        self.request.set_input_tensors(tensors)
