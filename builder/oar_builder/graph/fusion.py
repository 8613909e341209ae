"""The fused step: a program's networks, lowered to launches of our own kernels over the same buffers."""

from dataclasses import asdict
from typing import Any

import numpy as np

from oar_plugins import Attention, Plugin
from oar_plugins.dtypes import DTYPES
from oar_plugins.fused import Matmul, MmaAttention, NormRows
from oar_plugins.fused.matmul import NORMED_ROWS
from oar_plugins.plugin import OverLanes
from oar_runtime.artifact.program import Copy, LaunchKernel, Spec, Step, View

from ..trt.segment import Segment
from .fusible import Activated, Added, FirstRows, Gathered, LinearOp, Multiplied, Normed, SideBySide
from .program import ProgramBuilder
from .tensor import Tensor
from .weight import Weight

Arguments = dict[str, View | Weight | None]  # by parameter name


class UnfusibleError(Exception):
    """Why a program must keep TensorRT's steps."""


def fused_steps(program: ProgramBuilder) -> list[list[Step]]:
    """The fused steps for each of a program's steps. Raises UnfusibleError if our kernels cannot do one."""
    if (stored := "fp32" if program.dtype == "fp32" else program.quantize) in ("fp32", "fp8"):
        raise UnfusibleError(f"the fused kernels take bf16, fp16 and int8, not {stored}")
    plugins = [step.plugin for step in program.steps if isinstance(step, LaunchKernel)]
    lanes = max((plugin.lanes for plugin in plugins if isinstance(plugin, OverLanes)), default=1)
    steps: list[list[Step]] = []
    for step in program.steps:
        if isinstance(step, Segment):
            steps.append(_Lowering(program, step).steps)
        elif isinstance(step, LaunchKernel) and isinstance(step.plugin, Attention):
            given = {param.name: view for param, view in zip(step.plugin.params, step.args, strict=True)}
            attention = _declare(MmaAttention, **asdict(step.plugin), lanes=lanes)
            steps.append([_launch(program, attention, {**given})])
        else:
            steps.append([step])
    return steps


class _Lowering:
    """One network as launches. Each matmul takes in the norms before it and what is done to it afterwards."""

    def __init__(self, program: ProgramBuilder, segment: Segment) -> None:
        self.steps: list[Step] = []
        self._program, self._segment = program, segment
        results = program.results[segment]
        self._targets = dict(reversed(results))
        self._computed: dict[Tensor, View] = {}
        # Matmuls go first, since their prologues give most of the other results on the way.
        for tensor, target in sorted(results, key=lambda result: not isinstance(result[0].op, LinearOp)):
            if (view := self._view(tensor)) != target:
                self.steps.append(Copy(view, target))

    def _is_pending(self, tensor: Tensor) -> bool:
        return tensor not in self._computed and (tensor.segment is self._segment or tensor in self._targets)

    def _op(self, tensor: Tensor) -> object:
        """How to compute a tensor, unless it is in a buffer already."""
        return tensor.op if self._is_pending(tensor) else None

    def _inner(self, tensor: Tensor) -> object:
        """The same, for a tensor that need never be stored."""
        return None if tensor in self._targets else self._op(tensor)

    def _place(self, tensor: Tensor) -> View:
        """The buffer to which the next launch writes `tensor`."""
        if not (view := self._targets.get(tensor)):
            view = View(self._program.temporary(Spec(tensor.dtype, tensor.shape)), 0, tensor.shape[0])
        self._computed[tensor] = view
        return view

    def _view(self, tensor: Tensor) -> View:
        """Where `tensor` lies, once the launches that compute it have run."""
        if not self._is_pending(tensor):
            view = self._computed.get(tensor, tensor.view)
            assert view is not None
            return view
        if tensor.rank != 2 or tensor.op is None:
            raise _no_kernel(tensor)
        match tensor.op:
            case LinearOp():
                self._matmul(tensor, tensor.op)
            case Activated(x, "gelu") if isinstance(linear := self._inner(x), LinearOp):
                self._matmul(tensor, linear, gelu=True)
            case Added(residual, branch) if isinstance(linear := self._inner(branch), LinearOp):
                self._matmul(tensor, linear, residual, added=True)
            case Multiplied(operand, Tensor() as gate) if linear := self._sigmoid_of_linear(gate):
                self._matmul(tensor, linear, operand, sigmoid_gate=True)
            case FirstRows(x):
                self._computed[tensor] = self._view(x)._replace(rows=tensor.shape[0])
            case SideBySide(parts):
                output, before = self._place(tensor), 0
                for part in parts:
                    self._norm_rows(part, output, before, tensor.shape[1] - before - part.shape[1])
                    before += part.shape[1]
            case Added() | Normed() | Multiplied(_, float()) | Gathered():
                self._norm_rows(tensor)
            case _:
                raise _no_kernel(tensor)
        return self._computed[tensor]

    def _sigmoid_of_linear(self, gate: Tensor) -> LinearOp | None:
        match self._inner(gate):
            case Activated(x, "sigmoid") if isinstance(linear := self._inner(x), LinearOp):
                return linear
        return None

    def _matmul(
        self, result: Tensor, linear: LinearOp, operand: Tensor | None = None, **epilogue: bool
    ) -> None:
        x, quantized = linear.x, linear.scales is not None
        prologue, arguments = self._prologue(x)
        channels = linear.weight.shape[quantized] // (2 if quantized and linear.gated else 1)
        sizes = (x.shape[0], x.dtype, x.shape[1], result.shape[1], result.dtype, channels - result.shape[1])
        epilogue |= {"biased": linear.bias is not None, "gated": linear.gated}
        plugin = _declare(Matmul, *sizes, quantized, **prologue, **epilogue)
        arguments |= {name: getattr(linear, name) for name in ("weight", "up_weight", "scales", "bias")}
        arguments |= {"operand": self._view(operand) if operand else None, "output": self._place(result)}
        self.steps.append(_launch(self._program, plugin, arguments))

    def _prologue(self, x: Tensor) -> tuple[dict[str, Any], Arguments]:
        """The fields and arguments with which a matmul takes `x` in."""
        norm = self._op(x)
        if not isinstance(norm, Normed) or x.shape[0] > NORMED_ROWS or not Matmul.can_norm(x.shape[1]):
            return {}, {"x": self._view(x)}
        fields, arguments = _norm_settings(norm)
        post_norm = self._post_norm(norm)
        fields["post_normed"] = bool(post_norm)
        arguments |= post_norm or {"x": self._view(norm.x)}
        if x in self._targets:
            fields["keeps_normed"], arguments["normed"] = True, self._place(x)
        return fields, arguments

    def _post_norm(self, norm: Normed) -> Arguments:
        """The arguments with which a norm takes in the residual add before it, if that has a normed branch."""
        whole = first.x if isinstance(first := self._op(norm.x), FirstRows) else norm.x
        match self._op(norm.x) and (self._op(whole) if whole is norm.x else self._inner(whole)):
            case Added(residual, branch) if _joins(post := self._inner(branch), norm):
                assert isinstance(post, Normed)
                arguments: Arguments = {"x": self._view(post.x), "post_norm_weight": post.weight}
                return arguments | {"residual": self._view(residual), "summed": self._place(norm.x)}
        return {}

    def _norm_rows(self, result: Tensor, output: View | None = None, before: int = 0, after: int = 0) -> None:
        """Peels off what one launch can do, last operation first."""
        fields: dict[str, Any] = {"before": before, "after": after}
        arguments: Arguments = {}
        x, op = result, self._inner(result) if output else result.op
        if isinstance(op, Added):
            fields["added"], arguments["residual"] = True, self._view(op.left)
            op = self._inner(x := op.right)
        if isinstance(op, Normed):
            settings, weights = _norm_settings(op)
            post_norm = {} if arguments else self._post_norm(op)
            fields |= settings | {"post_normed": bool(post_norm)}
            arguments |= weights | post_norm
            op = self._inner(x := op.x)
        if isinstance(op, Multiplied) and isinstance(op.right, float):
            fields["scale"] = float(np.asarray(op.right, DTYPES[x.dtype]))  # rounded, as the network's is
            op = self._inner(x := op.left)
        if isinstance(op, Gathered):
            fields["gathered"], arguments["indices"], x = True, self._view(op.indices), op.table
        plugin = _declare(NormRows, result.shape[0], result.dtype, result.shape[1], **fields)
        arguments |= {"x": arguments.get("x") or self._view(x), "output": output or self._place(result)}
        self.steps.append(_launch(self._program, plugin, arguments))


def _no_kernel(tensor: Tensor) -> UnfusibleError:
    return UnfusibleError(
        f"the fused kernels lack the operation that gives its {tensor.dtype}{list(tensor.shape)} tensor"
    )


def _joins(post: object, norm: Normed) -> bool:
    """Whether a norm on a branch can share a prologue with the norm after the residual add."""
    settings = (None, norm.epsilon, norm.offset)
    return isinstance(post, Normed) and (post.bias, post.epsilon, post.offset) == settings


def _norm_settings(norm: Normed) -> tuple[dict[str, Any], Arguments]:
    fields = {
        "normed": True,
        "centered": norm.bias is not None,
        "epsilon": norm.epsilon,
        "norm_offset": norm.offset,
    }
    return fields, {"norm_weight": norm.weight, "norm_bias": norm.bias}


def _declare(kind: type[Plugin], *sizes: Any, **fields: Any) -> Plugin:
    try:
        return kind(*sizes, **fields)
    except ValueError as error:
        raise UnfusibleError(str(error)) from error


def _launch(program: ProgramBuilder, plugin: Plugin, arguments: Arguments) -> LaunchKernel:
    views = []
    for param in plugin.params:
        argument = None if param.role == "workspace" else arguments[param.name]
        if not isinstance(argument, View):
            name = argument.name if argument else program.storage.workspace(plugin, param)
            argument = View(name, 0, program.spec(name).shape[0])
        if (dtype := program.spec(argument.buffer).dtype) != param.dtype:
            raise UnfusibleError(f"{plugin.name} takes {param.name} in {param.dtype}, not {dtype}")
        views.append(argument)
    return LaunchKernel.of(plugin, tuple(views))
