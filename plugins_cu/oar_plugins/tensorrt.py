"""Any of our kernels as a layer of classic TensorRT, through IPluginV3. docs/plugins.md shows its use.

The layer's inputs are the parameters that the kernel reads or updates, and its outputs those that it
updates or writes, each in the declared order.
"""

import json
from collections.abc import Sequence
from functools import cache
from typing import Any

import numpy as np
from cuda.bindings import driver as cu

from . import from_description, nvrtc
from .dtypes import TENSORRT_NAMES, nbytes
from .launch import allow_shared_bytes, launch
from .plugin import ANY, Plugin

NAME, VERSION, NAMESPACE = "OarKernel", "1", "oar"


@cache
def register(trt: Any) -> Any:
    """Registers the creator with `tensorrt` or `tensorrt_lean`. Do it before loading a plan that uses it."""

    class Layer(
        _Layer, trt.IPluginV3, trt.IPluginV3OneCore, trt.IPluginV3OneBuildV2, trt.IPluginV3OneRuntime
    ):
        def __init__(self, settings: bytes) -> None:
            for base in Layer.__bases__[1:]:
                base.__init__(self)
            _Layer.__init__(self, trt, settings)

    class Creator(trt.IPluginCreatorV3One):
        def __init__(self) -> None:
            trt.IPluginCreatorV3One.__init__(self)
            self.name, self.plugin_version, self.plugin_namespace = NAME, VERSION, NAMESPACE
            self.field_names = _fields(trt, np.zeros(0, np.int8))

        def create_plugin(self, name: str, fields: Any, phase: Any) -> Any:
            return Layer(next(field.data.tobytes() for field in fields if field.name == "settings"))

    creator = Creator()  # the cache keeps it alive, which the registry does not
    if not trt.get_plugin_registry().register_creator(creator, NAMESPACE):
        raise RuntimeError(f"Another package has registered a plugin named {NAMESPACE}::{NAME}.")
    return creator


def create(trt: Any, plugin: Plugin, *, in_place: bool = False) -> Any:
    """An object for `network.add_plugin_v3`.

    With `in_place`, updated tensors alias their inputs, which needs TensorRT's ALIASED_PLUGIN_IO preview
    feature. Without it, they are copied first.
    """
    settings = np.frombuffer(
        json.dumps({"plugin": plugin.describe(), "in_place": in_place}).encode(), np.int8
    )
    return register(trt).create_plugin(NAME, _fields(trt, settings), trt.TensorRTPhase.BUILD)


def _fields(trt: Any, settings: np.ndarray) -> Any:
    return trt.PluginFieldCollection([trt.PluginField("settings", settings, trt.PluginFieldType.INT8)])


class _Layer:
    """The methods of IPluginV3's core, build and runtime capabilities."""

    def __init__(self, trt: Any, settings: bytes) -> None:
        self._trt, self._settings = trt, np.frombuffer(settings, np.int8)
        values = json.loads(settings)
        self._plugin, self._in_place = from_description(values["plugin"]), values["in_place"]
        params = self._plugin.params
        self._inputs = [param for param in params if param.role in ("in", "update")]
        self._outputs = [param for param in params if param.role in ("update", "out")]
        self._workspaces = [param for param in params if param.role == "workspace"]
        self._function: Any = None
        self.plugin_name, self.plugin_version, self.plugin_namespace = NAME, VERSION, NAMESPACE
        self.num_outputs = len(self._outputs)

    def get_capability_interface(self, kind: Any) -> "_Layer":
        return self

    def clone(self) -> Any:
        return type(self)(self._settings.tobytes())  # type: ignore[call-arg]

    def attach_to_context(self, resources: Any) -> Any:
        return self.clone()

    def get_fields_to_serialize(self) -> Any:
        return _fields(self._trt, self._settings)

    def get_output_data_types(self, input_types: Sequence[Any]) -> list[Any]:
        return [self._type(param.dtype) for param in self._outputs]

    def get_output_shapes(self, inputs: Sequence[Any], shape_inputs: Any, expressions: Any) -> list[Any]:
        shapes = []
        for param in self._outputs:
            if param.role == "update":
                shapes.append(self._trt.DimsExprs(inputs[self._inputs.index(param)]))
            else:
                shapes.append(self._trt.DimsExprs(len(param.shape)))
                for axis, size in enumerate(param.shape):
                    shapes[-1][axis] = expressions.constant(size)
        return shapes

    def get_aliased_input(self, output: int) -> int:
        param = self._outputs[output]
        return self._inputs.index(param) if self._in_place and param.role == "update" else -1

    def supports_format_combination(self, position: int, tensors: Sequence[Any], input_count: int) -> bool:
        param, tensor = (self._inputs + self._outputs)[position], tensors[position].desc
        return tensor.format == self._trt.TensorFormat.LINEAR and tensor.type == self._type(param.dtype)

    def configure_plugin(self, inputs: Sequence[Any], outputs: Sequence[Any]) -> None:
        self._check_shapes([tensor.max for tensor in inputs])

    def get_workspace_size(self, inputs: Any, outputs: Any) -> int:
        return sum(_padded(nbytes(param.dtype, param.shape)) for param in self._workspaces)

    def set_tactic(self, tactic: int) -> None:
        """There is one."""

    def on_shape_change(self, inputs: Sequence[Any], outputs: Sequence[Any]) -> None:
        self._check_shapes([tensor.dims for tensor in inputs])

    def enqueue(
        self,
        input_descs: Sequence[Any],
        output_descs: Any,
        inputs: Any,
        outputs: Any,
        workspace: int,
        stream: int,
    ) -> None:
        addresses = dict(zip(self._inputs, inputs, strict=True))
        for param, address in zip(self._outputs, outputs, strict=True):
            if param.role == "update" and address != addresses[param]:
                size = nbytes(param.dtype, tuple(input_descs[self._inputs.index(param)].dims))
                _check(*cu.cuMemcpyDtoDAsync(address, addresses[param], size, stream))
            addresses[param] = address
        for param in self._workspaces:  # TensorRT shares its workspace between layers, so clear it each time
            size, addresses[param] = nbytes(param.dtype, param.shape), workspace
            _check(*cu.cuMemsetD8Async(workspace, 0, size, stream))
            workspace += _padded(size)
        self._function = self._function or _load(self._plugin)
        _check(
            launch(self._function, self._plugin, [addresses[param] for param in self._plugin.params], stream)
        )

    def _type(self, dtype: str) -> Any:
        return getattr(self._trt.DataType, TENSORRT_NAMES[dtype])

    def _check_shapes(self, shapes: Sequence[Any]) -> None:
        if len(shapes) != len(self._inputs):
            raise ValueError(f"{self._plugin.name} takes {', '.join(param.name for param in self._inputs)}.")
        for param, shape in zip(self._inputs, map(tuple, shapes), strict=True):
            wanted = (shape[0], *param.shape[1:]) if param.shape[0] == ANY else param.shape
            if shape != wanted:
                raise ValueError(f"{self._plugin.name} takes {param.name} as {param.shape}, not {shape}.")


_functions: dict[tuple[int, str], Any] = {}  # by context and source; modules last as long as their context
_allowed_bytes: dict[tuple[int, str], int] = {}  # of dynamic shared memory


def _load(plugin: Plugin) -> Any:
    """Compiles for the GPU of the current context."""
    key = (int(_check(*cu.cuCtxGetId(None))), plugin.source())
    if key not in _functions:
        device, attributes = _check(*cu.cuCtxGetDevice()), cu.CUdevice_attribute
        parts = (
            getattr(attributes, f"CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_{x}") for x in ("MAJOR", "MINOR")
        )
        major, minor = (_check(*cu.cuDeviceGetAttribute(part, device)) for part in parts)
        cubin = np.frombuffer(nvrtc.compile_kernel(key[1], 10 * major + minor).cubin, np.uint8)
        module = _check(*cu.cuModuleLoadData(cubin.ctypes.data))
        _functions[key] = _check(*cu.cuModuleGetFunction(module, plugin.name.encode()))
    if plugin.shared_bytes > _allowed_bytes.get(key, 0):
        _check(allow_shared_bytes(_functions[key], plugin.shared_bytes))
        _allowed_bytes[key] = plugin.shared_bytes
    return _functions[key]


def _check(status: Any, value: Any = None) -> Any:
    if status:
        raise RuntimeError(f"CUDA failed with {status.name} in an oar-trt plugin.")
    return value


def _padded(size: int) -> int:
    return -(-size // 256) * 256
