"""The operations that the fused step can run. A tensor records the one that made it, if any did."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

from .weight import Weight

if TYPE_CHECKING:
    from .tensor import Tensor


@dataclass(frozen=True)
class LinearOp:
    """A linear layer. With `gated`, SwiGLU of two: 8-bit ones are joined in `weight`, and 16-bit ones are not."""

    x: "Tensor"
    weight: Weight
    scales: Weight | None
    bias: Weight | None
    gated: bool = False
    up_weight: Weight | None = None


@dataclass(frozen=True)
class Normed:
    """A LayerNorm if it has a bias, and otherwise an RMSNorm that scales by `offset` plus the weight."""

    x: "Tensor"
    weight: Weight
    bias: Weight | None
    epsilon: float
    offset: float = 0.0


@dataclass(frozen=True)
class Activated:
    """An activation."""

    x: "Tensor"
    kind: Literal["sigmoid", "gelu"]


@dataclass(frozen=True)
class Added:
    """The sum of two tensors of one shape."""

    left: "Tensor"
    right: "Tensor"


@dataclass(frozen=True)
class Multiplied:
    """A tensor times another of its shape, or times a number."""

    left: "Tensor"
    right: "Tensor | float"


@dataclass(frozen=True)
class Gathered:
    """Rows of a table."""

    table: "Tensor"
    indices: "Tensor"


@dataclass(frozen=True)
class FirstRows:
    """A tensor's first rows."""

    x: "Tensor"


@dataclass(frozen=True)
class SideBySide:
    """A concatenation along the last axis."""

    parts: "tuple[Tensor, ...]"


Fusible = LinearOp | Normed | Activated | Added | Multiplied | Gathered | FirstRows | SideBySide
