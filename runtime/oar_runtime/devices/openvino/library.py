"""OpenVINO itself, imported so that it sends nothing, and the exchange of arrays with it."""

import functools
import importlib
import os
import sys
from typing import Any

import numpy as np

from oar_plugins.dtypes import DTYPES


def _import() -> Any:
    """`import openvino` imports its model converter if it can, and that reports usage over the network."""
    converter = "openvino.tools.ovc"
    if converter in sys.modules:  # the program has imported it itself
        return importlib.import_module("openvino")
    sys.modules[converter] = None  # type: ignore[assignment]
    try:
        return importlib.import_module("openvino")
    finally:
        del sys.modules[converter]


ov = _import()
op = ov.opset13
Value = Any  # an output of a node in OpenVINO's graph

_NAMES = {"bf16": "bf16", "fp16": "f16", "fp32": "f32", "fp8": "f8e4m3", "int8": "i8", "uint8": "u8"}
_NAMES |= {"int32": "i32", "int64": "i64", "bool": "boolean"}
TYPES = {ours: getattr(ov.Type, theirs) for ours, theirs in _NAMES.items()}
_BY_NUMPY = {DTYPES[name]: kind for name, kind in TYPES.items()}
_TO_NUMPY = {kind: dtype for dtype, kind in _BY_NUMPY.items()}


@functools.cache
def core() -> Any:
    """OpenVINO's runtime, with a small oneDNN cache. By default that keeps code for hundreds of image sizes."""
    runtime, variable = ov.Core(), "ONEDNN_PRIMITIVE_CACHE_CAPACITY"
    if variable not in os.environ:
        os.environ[variable] = "64"
        try:  # oneDNN reads it once, at its first matmul
            runtime.compile_model(_smallest_matmul(), "CPU", {"INFERENCE_NUM_THREADS": 1})
        finally:
            del os.environ[variable]
    return runtime


def _smallest_matmul() -> Any:
    x = op.parameter([2, 2], TYPES["fp32"])
    return ov.Model([op.matmul(x, x, False, False)], [x])


def threads_used(config: dict[str, Any]) -> int:
    """The threads that OpenVINO takes with these settings. It knows which cores are physical, and takes no more."""
    return int(core().compile_model(_smallest_matmul(), "CPU", config).get_property("INFERENCE_NUM_THREADS"))


def has_bf16() -> bool:
    """Whether the processor multiplies in bf16."""
    return "BF16" in core().get_property("CPU", "OPTIMIZATION_CAPABILITIES")


def infer(request: Any) -> None:
    """Runs a request. On one thread, OpenVINO 2026.5's own `infer` hides any error and leaves the last outputs."""
    request.start_async()
    request.wait()


def as_tensor(array: np.ndarray) -> Any:
    """A tensor that shares a contiguous array's memory. It keeps that alive, and a request does not."""
    kind, shape = _BY_NUMPY[array.dtype], ov.Shape(array.shape)
    return ov.Tensor(array.reshape(-1).view(np.uint8), shape, kind) if array.size else ov.Tensor(kind, shape)


def as_array(tensor: Any) -> np.ndarray:
    """An array that shares a tensor's memory. OpenVINO itself would present bf16 as float16."""
    return np.asarray(tensor.data).view(_TO_NUMPY[tensor.element_type])


def as_output(x: Value) -> Value:
    """Most of OpenVINO's functions take a node for its only output, and a few do not."""
    return x.output(0) if isinstance(x, ov.Node) else x


def integers(values: Any) -> Value:
    return op.constant(np.asarray(values, np.int64))


def floats(values: Any) -> Value:
    return op.constant(np.asarray(values, np.float32))


def cast(x: Value, kind: Any) -> Value:
    return x if x.get_element_type() == kind else op.convert(x, kind)


def reshape(x: Value, *shape: int) -> Value:
    """A 0 keeps that dimension."""
    return op.reshape(x, integers(shape), True)


def take(x: Value, indices: Value, axis: int = 0) -> Value:
    return op.gather(x, indices, integers(axis))
