"""A stand-in for TensorRT's runtime: torch computes each engine's read-back network on the device's buffers.

It is slow and cannot be captured in a graph, so no time of a program with an engine step means anything.
"""

import ctypes
import operator
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from types import SimpleNamespace
from typing import Any
from unittest import mock

import torch
from torch.nn import functional

from oar_plugins.dtypes import FLOATS, nbytes
from oar_runtime.artifact import Artifact
from oar_runtime.artifact.network import Network, Node
from oar_runtime.devices.cuda import device as cuda_device
from oar_runtime.devices.cuda.driver import GpuInfo, call

TYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32, "fp8": torch.float8_e4m3fn}
TYPES |= {name: getattr(torch, name) for name in ("int8", "int32", "int64", "uint8", "bool")}
POINTWISE: dict[str, Callable[..., Any]] = {
    "sum": operator.add,
    "sub": operator.sub,
    "prod": operator.mul,
    "div": operator.truediv,
    "floor_div": operator.floordiv,
    "min": torch.minimum,
    "max": torch.maximum,
    "less": torch.lt,
    "greater": torch.gt,
    "equal": torch.eq,
    "and": torch.logical_and,
    "or": torch.logical_or,
    "not": torch.logical_not,
    "recip": torch.reciprocal,
    "gelu_erf": functional.gelu,
    "gelu_tanh": lambda x: functional.gelu(x, approximate="tanh"),
    **{
        name: getattr(torch, name)
        for name in ("neg", "abs", "exp", "log", "sqrt", "floor", "relu", "sigmoid")
    },
}
REDUCTIONS = {"avg": torch.mean, "sum": torch.sum, "max": torch.amax, "min": torch.amin}


def _attention(node: Node, queries: Any, keys: Any, values: Any, mask: Any = None) -> Any:
    if node["causal"]:
        rows, length = queries.shape[2], keys.shape[2]
        mask = torch.ones(rows, length, dtype=torch.bool, device=keys.device).tril(length - rows)
    # Fresh copies, since torch's fused kernels want aligned, dense operands and as many heads in each.
    group = queries.shape[1] // keys.shape[1]
    keys, values = (x.repeat_interleave(group, 1).contiguous() for x in (keys, values))
    return functional.scaled_dot_product_attention(queries.contiguous(), keys, values, mask, scale=1.0)


def _convolution(node: Node, x: Any, kernel: Any, bias: Any) -> Any:
    (top, left), (bottom, right) = node["before"], node["after"]
    padded = functional.pad(x, (left, right, top, bottom))
    return functional.conv2d(
        padded, kernel.to(x.dtype), bias.to(x.dtype), node["stride"], groups=node["groups"]
    )


def _dequantize(node: Node, codes: Any, scales: Any) -> Any:
    return codes.float() * scales.float().reshape([-1 if i == node["axis"] else 1 for i in range(codes.ndim)])


def _gather(node: Node, table: Any, indices: Any) -> Any:
    axis = node["axis"]
    if node["mode"] == "element":
        return torch.take_along_dim(table, indices.long(), axis)
    return table[(slice(None),) * axis + (indices.long(),)]


def _matmul(node: Node, *operands: Any) -> Any:
    a, b = (x.mT if transposed else x for x, transposed in zip(operands, node["transpose"], strict=True))
    return a @ b


def _normalization(node: Node, x: Any, scale: Any, bias: Any) -> Any:
    variance, mean = torch.var_mean(x, node["axes"], correction=0, keepdim=True)
    return (x - mean) * torch.rsqrt(variance + node["epsilon"]) * scale + bias


def _shuffle(node: Node, x: Any) -> Any:
    x = x.permute(node["before"])
    if node["reshape"] is not None:
        copied = node["zero_is_placeholder"]
        x = x.reshape([x.shape[i] if copied and n == 0 else n for i, n in enumerate(node["reshape"])])
    return x.permute(node["after"])


def _slice(node: Node, x: Any) -> Any:
    for axis, start, size, step in zip(
        node["axes"], node["start"], node["size"], node["stride"], strict=True
    ):
        x = x[(slice(None),) * axis + (slice(start, start + size * step, step),)]
    return x


OPERATIONS: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(("activation", "elementwise", "unary"), lambda node, *x: POINTWISE[node["kind"]](*x)),
    "attention": _attention,
    "cast": lambda node, x: x,
    "concatenation": lambda node, *parts: torch.cat(parts, node["axis"]),
    "convolution": _convolution,
    "dequantize": _dequantize,
    "gather": _gather,
    "matmul": _matmul,
    "normalization": _normalization,
    "reduce": lambda node, x: REDUCTIONS[node["kind"]](x, node["axes"], node["keep"]),
    "select": lambda node, *operands: torch.where(*operands),
    "shuffle": _shuffle,
    "slice": _slice,
    "softmax": lambda node, x: x.softmax(node["axis"]),
    "top_k": lambda node, x: x.topk(node["count"], node["axis"])[node.get("output", 0)],
}


def compute(network: Network, inputs: Sequence[Any]) -> list[Any]:
    """In float32 throughout, so that what error a stage finds is our kernels' and the buffers'."""
    last_use = {source: index for index, node in enumerate(network.nodes) for source in node["inputs"]}
    tables = network.lookups()
    values = {i: x if i in tables else _widened(x) for i, x in enumerate(inputs)}
    for index, node in list(enumerate(network.nodes))[len(inputs) :]:
        if node["op"] == "constant":
            value = torch.tensor(network.arrays[node["array"]], device=inputs[0].device).reshape(
                node["shape"]
            )
        else:
            value = OPERATIONS[node["op"]](node, *(values[source] for source in node["inputs"]))
        values[index] = value.to(TYPES["fp32" if node["dtype"] in FLOATS else node["dtype"]])
        for source in set(node["inputs"]) - set(network.outputs):
            if last_use[source] == index:
                del values[source]
    return [values[output] for output in network.outputs]


def _widened(x: Any) -> Any:
    return x.float() if x.is_floating_point() else x


def _at(address: int, dtype: str, shape: Sequence[int]) -> Any:
    """A tensor over the device's memory. The simulated driver's is the host's."""
    size, on_gpu = nbytes(dtype, shape), torch.cuda.is_available()
    if not size:
        return torch.empty(tuple(shape), dtype=TYPES[dtype], device="cuda" if on_gpu else "cpu")
    if on_gpu:
        interface = {"shape": (size,), "typestr": "|u1", "data": (address, False), "version": 2}
        raw = torch.as_tensor(SimpleNamespace(__cuda_array_interface__=interface), device="cuda")
    else:
        raw = torch.frombuffer((ctypes.c_uint8 * size).from_address(address), dtype=torch.uint8)
    return raw.view(TYPES[dtype]).reshape(tuple(shape))


class _Context:
    def __init__(self, network: Network) -> None:
        self._network = network
        self._bound: dict[str, tuple[int, Sequence[int] | None]] = {}

    def bind(self, name: str, address: int, shape: Sequence[int] | None = None) -> None:
        self._bound[name] = address, shape

    def enqueue(self, scratch: int, size: int, stream: int) -> None:
        """torch works on its own stream, so each side waits for the other."""
        call("cuStreamSynchronize", stream)
        inputs = []
        for index, node in enumerate(self._network.inputs):
            address, shape = self._bound[f"in{index}"]
            inputs.append(_at(address, node["dtype"], shape or node["shape"]))
        for index, result in enumerate(compute(self._network, inputs)):
            dtype = self._network.nodes[self._network.outputs[index]]["dtype"]
            _at(self._bound[f"out{index}"][0], dtype, result.shape).copy_(result)
        if torch.cuda.is_available():
            torch.cuda.synchronize()

    def capturable(self, stream: int) -> bool:
        return False


class _Plans:
    takes_buckets = False

    def __init__(self, artifact: Artifact, gpu: GpuInfo) -> None:
        self._networks = {engine: artifact.network(engine) for engine in artifact.manifest.engines}
        self._folder = TemporaryDirectory()  # a choice of kernels made against torch must not bind TensorRT
        self.cache_file = Path(self._folder.name) / "kernels"

    def load(self) -> int:
        return 0

    def context(self, name: str) -> _Context:
        return _Context(self._networks[name])

    def save_cache(self) -> None:
        """Nothing is compiled."""

    def close(self) -> None:
        self._folder.cleanup()


@contextmanager
def standing_in() -> Iterator[None]:
    """Within it, the `cuda` device runs its engine steps on torch."""
    torch.backends.cudnn.allow_tf32 = False
    with mock.patch.object(cuda_device, "Plans", _Plans):
        yield
