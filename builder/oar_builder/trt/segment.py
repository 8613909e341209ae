"""One TensorRT network of a program: the stretch between two plugin calls."""

from typing import Any

import numpy as np

from oar_runtime.artifact.program import View

from .backend import Backend

Profile = tuple[int, int, int]  # the min, opt and max rows


class Segment:
    """A network being defined. It stays open to the program's end, as later steps decide what leaves it."""

    def __init__(self, backend: Backend) -> None:
        self.backend, self.trt = backend, backend.trt
        self.network = backend.network()
        self.inputs: dict[View, Any] = {}
        self.profiles: dict[str, Profile] = {}  # by input name
        self.outputs: list[View] = []
        self._arrays: list[np.ndarray] = []  # TensorRT does not copy constants

    def input(self, view: View, dtype: str, row_shape: tuple[int, ...], profile: Profile | None) -> Any:
        if view not in self.inputs:
            name = f"in{len(self.inputs)}"
            tensor = self.network.add_input(
                name, self.backend.dtype(dtype), (-1 if profile else view.rows, *row_shape)
            )
            if profile:
                tensor.set_dimension_name(0, view.rows)
                self.profiles[name] = profile
            self.inputs[view] = tensor
        return self.inputs[view]

    def output(self, tensor: Any, view: View) -> None:
        if tensor.is_network_input or tensor.is_network_output:
            tensor = self.network.add_cast(tensor, tensor.dtype).get_output(0)
        tensor.name = f"out{len(self.outputs)}"
        self.network.mark_output(tensor)
        self.outputs.append(view)

    def constant(self, array: np.ndarray) -> Any:
        return self.network.add_constant(array.shape, self.weights(array)).get_output(0)

    def weights(self, array: np.ndarray) -> Any:
        self._arrays.append(np.ascontiguousarray(array))
        return self.trt.Weights(self._arrays[-1])

    def profile_shapes(self) -> dict[str, list[tuple[int, ...]]]:
        shapes = {tensor.name: tuple(tensor.shape)[1:] for tensor in self.inputs.values()}
        return {name: [(rows, *shapes[name]) for rows in profile] for name, profile in self.profiles.items()}
