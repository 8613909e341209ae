"""Runs subgraphs on a compiled model: binds their buffers, calls OpenVINO once, and stores the results."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from ...artifact.program import Dims, View
from . import attention
from .library import as_array, as_tensor, infer, ov
from .paged_cache import PagedPool
from .subgraphs import Branch, Subgraph, is_gated, is_whole_pool


class ModelRunner:
    """A compiled model's one inference request. Its inputs stay bound from a call to the next."""

    def __init__(self, model: Any, branches: list[Branch], weights: dict[int, np.ndarray]) -> None:
        """`weights` are those among the first branch's inputs, which it needs even when it has no rows."""
        self._weights = weights
        self.request, self.model, self._branches = model.create_infer_request(), model, branches
        self._bound: object = None
        self._tensors: dict[int, Any] = {}  # the request does not keep their arrays alive
        lowered = [branch[0] for branch in branches]
        inputs = [
            len(each.inputs) + len(attention.Metadata._fields) * bool(each.attention) for each in lowered
        ]
        outputs = [len(each.outputs) for each in lowered]
        self._first_input, self._first_output = (
            np.cumsum([0, *counts]).tolist() for counts in (inputs, outputs)
        )

    def bind(
        self,
        subgraph: Subgraph,
        dims: Dims,
        array_of: Callable[[View], np.ndarray],
        pools: Mapping[str, PagedPool],
    ) -> Callable[[], None]:
        """A function that runs the subgraph on these arrays and pools."""
        number = next(number for number, branch in enumerate(self._branches) if subgraph in branch)
        ids = list(self._branches[number][0].outputs.values())
        outputs: list[tuple[int, Any, slice]] = [
            (self._first_output[number] + ids.index(each), pools[view.buffer], view.span(dims))
            if view.buffer in pools
            else (self._first_output[number] + ids.index(each), array_of(view), slice(None))
            for view, each in subgraph.outputs.items()
        ]
        whole = [pools[view.buffer] for view in subgraph.inputs if is_whole_pool(view)]
        step = attention.Step(subgraph.attention[0], array_of, whole) if subgraph.attention else None
        copies = {
            index: pools[view.buffer]
            for index, view in enumerate(subgraph.inputs, self._first_input[number])
            if view.buffer in pools and not is_whole_pool(view)
        }
        first_metadata, token = self._first_input[number] + len(subgraph.inputs), object()

        def input_of(view: View) -> np.ndarray:
            if view.buffer not in pools:
                return array_of(view)
            return pools[view.buffer].blocks if is_whole_pool(view) else pools[view.buffer][view.span(dims)]

        def run() -> None:
            if self._bound is not token:
                self._select(number, list(map(input_of, subgraph.inputs)))
                self._bound = token
            metadata, tables = step.prepare() if step else ((), None)
            self._set_inputs(dict(enumerate(map(as_tensor, metadata), first_metadata)))
            infer(self.request)
            for index, target, rows in outputs:
                target[rows] = as_array(self.request.get_output_tensor(index))
            if tables:
                tables.copy_back()
            if copies:  # or a long prompt's KV cache would stay in memory twice
                self._set_inputs({index: as_tensor(pool[:0]) for index, pool in copies.items()})
                self._bound = None

        return run

    def _idle_inputs(self) -> dict[int, Any]:
        """Inputs with which the first branch computes next to nothing: no rows, and a cache of its own."""
        first, tensors = self._branches[0][0], {}
        for index, (view, port) in enumerate(zip(first.inputs, self.model.inputs, strict=False)):
            _, *shape = port.get_partial_shape().get_min_shape()
            empty = ov.Tensor(port.get_element_type(), [int(is_whole_pool(view)), *shape])
            tensors[index] = as_tensor(self._weights[index]) if index in self._weights else empty
        if first.attention:
            plugin: Any = first.attention[0].plugin
            tensors |= enumerate(map(as_tensor, attention.idle(plugin)), len(first.inputs))
        return tensors

    def _select(self, number: int, inputs: list[np.ndarray]) -> None:
        tensors = dict(enumerate(map(as_tensor, inputs), self._first_input[number]))
        tensors[self._first_input[-1]] = ov.Tensor(np.array(number, np.int32))
        if number and not is_gated(self._branches, 0):
            tensors |= self._idle_inputs()
        self._set_inputs(tensors)

    def _set_inputs(self, tensors: dict[int, Any]) -> None:
        self.request.set_input_tensors(tensors)
        self._tensors |= tensors
