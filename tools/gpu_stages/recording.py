"""TensorRT's part in a build, recorded on one machine and played back on a host that has no TensorRT.

A recording has what TensorRT answered: each layer's type and shape, the read-back networks and the build logs.
The rest of the build runs on the host, from seeded checkpoints, so its weights and kernels need not travel.
"""

import json
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import asdict
from pathlib import Path
from types import SimpleNamespace
from typing import Any
from unittest import mock

from oar_builder import build
from oar_builder.artifact import compile
from oar_builder.graph import blueprint
from oar_builder.graph.tensor import Tensor
from oar_builder.trt.backend import Plan
from oar_builder.trt.build_log import BuildLog
from oar_plugins.dtypes import TENSORRT_NAMES
from oar_runtime.artifact.network import Network

VERSION = "recorded"
STALE = "The bundle was prepared from other code than this. Run gpu_check.py --prepare again."


@contextmanager
def recording(bundle: Path, title: str) -> Iterator[None]:
    """Around one build. It writes no weights and compiles no kernels, so its artifact is of no use."""
    answers: dict[str, Any] = {"layers": [], "networks": [], "logs": {}}
    add_layer, read_back, compile_engine = Tensor.layer_outputs, blueprint.read_back, compile.compile_engine
    (bundle / "networks").mkdir(parents=True, exist_ok=True)

    def layer_outputs(tensor: Tensor, method: str, *arguments: Any, **settings: Any) -> list[Tensor]:
        outputs = add_layer(tensor, method, *arguments, **settings)
        answers["layers"].append([method, [(output.dtype, output.shape) for output in outputs]])
        return outputs

    def network_of(segment: Any) -> Network:
        network = read_back(segment)
        answers["networks"].append(network.digest())
        (bundle / "networks" / network.digest()).write_bytes(network.to_bytes())
        return network

    def plan_of(backend: Any, engine: Any) -> Plan:
        plan = compile_engine(backend, engine)
        answers["logs"][engine.network.digest()] = asdict(plan.log)
        return plan

    with (
        mock.patch.object(Tensor, "layer_outputs", layer_outputs),
        mock.patch.object(blueprint, "read_back", network_of),
        mock.patch.object(compile, "compile_engine", plan_of),
        mock.patch.object(compile, "compile_kernels"),
        mock.patch.object(compile, "_converted"),
        mock.patch.object(
            compile, "write_tensors", lambda path, *_: path.write_bytes(b"\2" + bytes(7) + b"{}")
        ),
    ):
        yield
    (bundle / f"{title}.json").write_text(json.dumps(answers, separators=(",", ":")))


@contextmanager
def playing_back(bundle: Path, title: str, architecture: int) -> Iterator[None]:
    """Around the same build. Its plans are empty, so only `torch_engines` can run the artifact."""
    if not (path := bundle / f"{title}.json").is_file():
        raise RuntimeError(f"{path} is missing. Run gpu_check.py --prepare, with --small if this run has it.")
    answers = json.loads(path.read_text())
    backend, networks = _Backend(architecture, deque(answers["layers"])), deque(answers["networks"])

    def network_of(segment: Any) -> Network:
        network = Network.from_bytes((bundle / "networks" / networks.popleft()).read_bytes())
        if (len(network.inputs), len(network.outputs)) != (len(segment.inputs), len(segment.outputs)):
            raise RuntimeError(STALE)
        return network

    def plan_of(backend: Any, engine: Any) -> Plan:
        return Plan(b"", BuildLog(**answers["logs"][engine.network.digest()]))

    with (
        mock.patch.object(build, "Backend", lambda *_: backend),
        mock.patch.object(blueprint, "read_back", network_of),
        mock.patch.object(compile, "compile_engine", plan_of),
    ):
        yield


class _Anything:
    """Any member of TensorRT's module, or any tensor of a network, whose value the builder only passes on."""

    def __getattr__(self, name: str) -> "_Anything":
        return self

    def __call__(self, *arguments: Any) -> "_Anything":
        return _Anything()


class _Layer:
    """It takes the next recorded answer when asked for its number of outputs, as only `Tensor` does."""

    def __init__(self, method: str, answers: deque[Any]) -> None:
        self._method, self._answers = method, answers
        self._outputs: list[Any] = [_Anything()]

    @property
    def num_outputs(self) -> int:
        method, outputs = self._answers.popleft() if self._answers else (None, [])
        if method != self._method:
            raise RuntimeError(STALE)
        self._outputs = [_Anything() for _ in outputs]
        for tensor, (dtype, shape) in zip(self._outputs, outputs, strict=True):
            tensor.dtype, tensor.shape = SimpleNamespace(name=TENSORRT_NAMES[dtype]), shape
        return len(outputs)

    def get_output(self, index: int) -> Any:
        return self._outputs[index]


class _Network:
    def __init__(self, answers: deque[Any]) -> None:
        self._answers = answers

    def __getattr__(self, method: str) -> Any:
        return _Anything() if method == "add_input" else lambda *_: _Layer(method, self._answers)


class _Backend:
    name, version = "rtx", VERSION
    trt = dtype = _Anything()

    def __init__(self, architecture: int, answers: deque[Any]) -> None:
        self.targets, self._answers = (architecture,), answers

    def building(self, exact: bool) -> Any:
        return nullcontext()

    def network(self) -> _Network:
        return _Network(self._answers)

    def check(self, action: str, failed: bool = False) -> None:
        """TensorRT accepted all of this when it was recorded."""
