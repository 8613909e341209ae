"""Tensors and their operations. Each one adds TensorRT layers to the program's current network.

A new operation is a method here. A new layer also needs a reader in trt/readback.py and a writer in trt/replay.py.
A new layer, or a new kind of one (such as an activation), needs an entry in the operations.py of both of the
runtime's CPU devices, devices/cpu and devices/openvino. A decode step that uses it loses its fused steps until
fusible.py, fusion.py and a fused kernel take it too.
"""

import itertools
import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, TypeAlias, cast

import numpy as np

from oar_plugins.dtypes import DTYPES, FLOATS
from oar_runtime.artifact.program import View

from ..trt.readback import SHORT_NAMES
from ..trt.segment import Segment
from .fusible import Activated, Added, FirstRows, Fusible, Gathered, Multiplied, SideBySide
from .weight import Weight

if TYPE_CHECKING:
    from .program import ProgramBuilder

Operand: TypeAlias = "Tensor | Weight | np.ndarray | float"


class Tensor:
    """A value that lives in a buffer (`view`), in a network (`segment`), or, once it crosses a cut, in both.

    A dimension that varies from run to run is -1.
    """

    def __init__(
        self,
        program: "ProgramBuilder",
        dtype: str,
        shape: tuple[int, ...],
        *,
        view: View | None = None,
        segment: Segment | None = None,
        handle: Any = None,
    ) -> None:
        self.program, self.dtype, self.shape = program, dtype, shape
        self.view, self.segment, self.handle = view, segment, handle
        self.op: Fusible | None = None

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def trt(self) -> Any:
        return self.program.backend.trt

    def made_by(self, op: Fusible | None) -> "Tensor":
        """Records on a new tensor how the fused step can compute it."""
        self.op = op
        return self

    def layer(self, method: str, *arguments: Any, **settings: Any) -> "Tensor":
        """Calls `network.<method>`, and sets the new layer's attributes."""
        return self.layer_outputs(method, *arguments, **settings)[0]

    def layer_outputs(self, method: str, *arguments: Any, **settings: Any) -> list["Tensor"]:
        program = self.program

        def handle(argument: Any) -> Any:
            if isinstance(argument, list):
                return [handle(each) for each in argument]
            return program.handle(argument) if isinstance(argument, Tensor) else argument

        segment, action = program.segment, f"{method} for {self.dtype}{list(self.shape)} in {program.name}"
        layer = getattr(segment.network, method)(*map(handle, arguments))
        program.backend.check(action, failed=layer is None)
        for name, value in settings.items():
            setattr(layer, name, program.handle(value) if isinstance(value, Tensor) else value)
        results = []
        for output in map(layer.get_output, range(layer.num_outputs)):
            try:  # asking for the shape makes TensorRT report a mistake at the line that made it
                shape = tuple(output.shape)
            except (RuntimeError, ValueError):
                program.backend.check(action, failed=True)
            results.append(
                Tensor(program, SHORT_NAMES[output.dtype.name], shape, segment=segment, handle=output)
            )
        program.backend.check(action)
        return results

    def lift(self, operand: Operand) -> "Tensor":
        """`operand` as a tensor of this one's rank. Numbers also take its type, by way of float32."""
        if isinstance(operand, Weight):  # stored at this rank, since a reshape would cost a kernel
            operand = self.program.weight(operand.reshape(*_padded(operand.shape, self.rank)))
        elif not isinstance(operand, Tensor):
            array = np.asarray(operand, DTYPES["fp32" if self.dtype in FLOATS else self.dtype])
            operand = self.program.constant(array.reshape(_padded(array.shape, self.rank))).cast(self.dtype)
        return operand if operand.rank >= self.rank else operand.reshape(*_padded(operand.shape, self.rank))

    def cast(self, dtype: str) -> "Tensor":
        return (
            self if dtype == self.dtype else self.layer("add_cast", self, self.program.backend.dtype(dtype))
        )

    def dequantize(self, scales: "Tensor", axis: int) -> "Tensor":
        """8-bit codes times a scale for each index of `axis`, in the scales' type."""
        return self.layer("add_dequantize", self, scales, self.program.backend.dtype(scales.dtype), axis=axis)

    # Element by element, with broadcasting.

    def combine(self, operation: str, other: Operand) -> "Tensor":
        """An elementwise operation, named as a member of ElementWiseOperation."""
        kind = getattr(self.trt.ElementWiseOperation, operation)
        return self.layer("add_elementwise", self, self.lift(other), kind)

    def __add__(self, other: Operand) -> "Tensor":
        alike = isinstance(other, Tensor) and other.shape == self.shape
        return self.combine("SUM", other).made_by(Added(self, cast(Tensor, other)) if alike else None)

    def __sub__(self, other: Operand) -> "Tensor":
        return self.combine("SUB", other)

    def __mul__(self, other: Operand) -> "Tensor":
        alike = isinstance(other, float) or (isinstance(other, Tensor) and other.shape == self.shape)
        return self.combine("PROD", other).made_by(
            Multiplied(self, cast("Tensor | float", other)) if alike else None
        )

    def __truediv__(self, other: Operand) -> "Tensor":
        return self.combine("DIV", other)

    def __lt__(self, other: Operand) -> "Tensor":
        return self.combine("LESS", other)

    def __gt__(self, other: Operand) -> "Tensor":
        return self.combine("GREATER", other)

    def maximum(self, other: Operand) -> "Tensor":
        return self.combine("MAX", other)

    def minimum(self, other: Operand) -> "Tensor":
        return self.combine("MIN", other)

    def unary(self, operation: str) -> "Tensor":
        """A unary operation, named as a member of UnaryOperation."""
        return self.layer("add_unary", self, getattr(self.trt.UnaryOperation, operation))

    def rsqrt(self) -> "Tensor":
        return self.unary("SQRT").unary("RECIP")

    def activation(self, kind: str) -> "Tensor":
        """An activation, named as a member of ActivationType."""
        return self.layer("add_activation", self, getattr(self.trt.ActivationType, kind))

    def relu(self) -> "Tensor":
        return self.activation("RELU")

    def sigmoid(self) -> "Tensor":
        return self.activation("SIGMOID").made_by(Activated(self, "sigmoid"))

    def silu(self) -> "Tensor":
        return self.activation("SIGMOID") * self

    def gelu(self, *, tanh: bool = False) -> "Tensor":
        if tanh:
            return self.activation("GELU_TANH")
        return self.activation("GELU_ERF").made_by(Activated(self, "gelu"))

    def where(self, condition: "Tensor", otherwise: Operand) -> "Tensor":
        """This tensor where `condition` holds, and `otherwise` elsewhere."""
        return self.layer("add_select", condition, self, self.lift(otherwise))

    # Shapes.

    def reshape(self, *shape: int) -> "Tensor":
        """Reshapes: -1 takes what is left, and 0 keeps the size of the axis in that place."""
        return self.layer("add_shuffle", self, reshape_dims=shape)

    def permute(self, *order: int) -> "Tensor":
        return self.layer("add_shuffle", self, first_transpose=order)

    def narrow(self, axis: int, start: int, size: int) -> "Tensor":
        part = self.layer("add_slice", self, (start,), (size,), (1,), axes=(axis % self.rank,))
        return part.made_by(FirstRows(self) if axis == start == 0 else None)

    def split(self, sizes: Sequence[int], axis: int = -1) -> list["Tensor"]:
        starts = itertools.accumulate(sizes, initial=0)
        return [self.narrow(axis, start, size) for start, size in zip(starts, sizes, strict=False)]

    def take(self, indices: "Tensor", axis: int = 0) -> "Tensor":
        taken = self.layer("add_gather", self, indices, axis % self.rank)
        return taken.made_by(Gathered(self, indices) if axis == 0 else None)

    def take_along(self, indices: "Tensor", axis: int) -> "Tensor":
        return self.layer("add_gather_v2", self, indices, self.trt.GatherMode.ELEMENT, axis=axis % self.rank)

    # Reductions and matmuls.

    def reduce(self, operation: str, axis: int = -1, *, keep: bool = True) -> "Tensor":
        """A reduction along one axis, named as a member of ReduceOperation."""
        kind = getattr(self.trt.ReduceOperation, operation)
        return self.layer("add_reduce", self, kind, 1 << axis % self.rank, keep)

    def mean(self) -> "Tensor":
        return self.reduce("AVG")

    def softmax(self) -> "Tensor":
        """Softmax over the last axis."""
        return self.layer("add_softmax", self, axes=1 << self.rank - 1)

    def top_k(self, count: int) -> tuple["Tensor", "Tensor"]:
        """The largest values along the last axis, falling, and their indices. Ties come in any order."""
        largest = self.trt.TopKOperation.MAX
        values, indices = self.layer_outputs("add_topk", self, largest, count, 1 << self.rank - 1)
        return values, indices

    def layer_norm(self, scale: Weight, bias: Weight, epsilon: float) -> "Tensor":
        """LayerNorm over the last axis, in float32."""
        x = self.cast("fp32")
        affine = (x.lift(scale).cast("fp32"), x.lift(bias).cast("fp32"))
        return x.layer("add_normalization_v2", x, *affine, 1 << self.rank - 1, epsilon=epsilon).cast(
            self.dtype
        )

    def matmul(self, other: Operand, *, transposed: bool = False) -> "Tensor":
        how = self.trt.MatrixOperation
        second = how.TRANSPOSE if transposed else how.NONE
        return self.layer("add_matrix_multiply", self, how.NONE, self.lift(other), second)


def concat(parts: Sequence[Tensor], axis: int) -> Tensor:
    """Concatenates tensors along an axis."""
    joined = parts[0].layer("add_concatenation", list(parts), axis=axis % parts[0].rank)
    return joined.made_by(SideBySide(tuple(parts)) if axis == -1 else None)


def attention(
    queries: Tensor, keys: Tensor, values: Tensor, *, causal: bool = False, mask: Tensor | None = None
) -> Tensor:
    """TensorRT's fused attention over [row, head, channel], or a batch of those. It applies no scale.

    Causal rows are aligned with the last keys. In place of that, `mask` is [batch or 1, head or 1, row, key]:
    true where a row may look, or numbers to add to the scores. No fused kernel exists for float32.
    """
    if queries.rank == 4:
        by_head = [x.permute(0, 2, 1, 3) for x in (queries, keys, values)]
        return _attention(by_head, causal, mask).permute(0, 2, 1, 3)
    # The batch axis comes after the transposition and goes before it. Otherwise TensorRT copies the result.
    by_head = [x.permute(1, 0, 2).reshape(1, x.shape[1], -1, x.shape[2]) for x in (queries, keys, values)]
    return _attention(by_head, causal, mask).reshape(queries.shape[1], -1, values.shape[2]).permute(1, 0, 2)


def _attention(by_head: Sequence[Tensor], causal: bool, mask: Tensor | None) -> Tensor:
    """[batch, head, row, channel]."""
    queries, keys, _ = by_head
    trt, program = queries.trt, queries.program
    kind = trt.CausalMaskKind.LOWER_RIGHT if causal else trt.CausalMaskKind.NONE
    softmax, unfused = trt.AttentionNormalizationOp.SOFTMAX, queries.dtype == "fp32"
    if unfused and -1 not in (scores := (*queries.shape[:3], keys.shape[2])):
        program.max_scores = max(program.max_scores, math.prod(scores))
    settings = {"decomposable": unfused} | ({"mask": mask} if mask else {})
    return queries.layer("add_attention_v2", *by_head, softmax, kind, **settings)


def _padded(shape: tuple[int, ...], rank: int) -> tuple[int, ...]:
    return (1,) * (rank - len(shape)) + shape
