"""Layers that the model families share."""

from collections.abc import Callable, Sequence
from copy import copy
from dataclasses import dataclass, replace

import numpy as np

from ..checkpoint import Checkpoint
from ..graph.fusible import LinearOp, Normed
from ..graph.quantize import quantized
from ..graph.tensor import Tensor, concat
from ..graph.weight import Weight, join

Layer = Callable[[Tensor], Tensor]


@dataclass(frozen=True)
class Linear:
    """A linear layer, whose weight is quantised if the program's are."""

    weight: Weight  # [out, in], the layout that TensorRT multiplies without a copy
    bias: Weight | None = None

    @classmethod
    def load(
        cls, checkpoint: Checkpoint, name: str, inputs: int, outputs: int, *, bias: bool = False
    ) -> "Linear":
        weight = checkpoint.take(f"{name}.weight", outputs, inputs)
        return cls(weight, checkpoint.take(f"{name}.bias", outputs) if bias else None)

    @classmethod
    def joined(cls, name: str, parts: Sequence["Linear"]) -> "Linear":
        """One layer whose outputs are those of `parts`, side by side."""
        biases = [part.bias for part in parts if part.bias]
        weight = join(f"{name}.weight", [part.weight for part in parts])
        return cls(weight, join(f"{name}.bias", biases) if biases else None)

    @classmethod
    def load_qkv(
        cls, checkpoint: Checkpoint, name: str, width: int, queries: int, keys: int, *, bias: bool = False
    ) -> "Linear":
        """`q_proj`, `k_proj` and `v_proj` as one layer. `queries` and `keys` are their output widths."""
        sizes = {"q": queries, "k": keys, "v": keys}
        parts = [
            cls.load(checkpoint, f"{name}.{part}_proj", width, n, bias=bias) for part, n in sizes.items()
        ]
        return cls.joined(f"{name}.qkv_proj", parts)

    def with_padded_outputs(self) -> "Linear":
        return replace(self, weight=self.weight.padded(0), bias=self.bias and self.bias.padded(0))

    def with_padded_inputs(self) -> "Linear":
        return replace(self, weight=self.weight.padded(1))

    def __call__(self, x: Tensor) -> Tensor:
        op = self.op(x)
        if op.scales:
            codes, scales = map(x.program.weight, (op.weight, op.scales))
            y = x.matmul(codes.dequantize(scales, axis=1))
        else:
            y = x.matmul(self.weight, transposed=True)
        return (y + self.bias if self.bias else y).made_by(op)

    def op(self, x: Tensor) -> LinearOp:
        """This layer on `x`, with its weight as the program stores it."""
        if scheme := x.program.quantize:
            return LinearOp(x, *quantized(self.weight, scheme, x.dtype), self.bias)
        return LinearOp(x, self.weight, None, self.bias)

    def logits(self, x: Tensor) -> Tensor:
        """The output in float32, with no launch for the cast and no copy of the weight.

        TensorRT fuses a cast into the end of a 16-bit matmul, but into no 8-bit one.
        """
        padded, vocab = self.with_padded_outputs(), self.weight.shape[0]
        logits = padded(given := x.cast("fp32") if x.program.quantize else x).cast("fp32")
        logits = logits if logits.shape[-1] == vocab else logits.narrow(-1, 0, vocab)
        return logits.made_by(replace(padded.op(given), x=x))


def embed(table: Weight, tokens: Tensor) -> Tensor:
    """The tokens' rows of an embedding table. It is padded as a head is, so that a tied one is held once."""
    return tokens.program.weight(table.padded(0)).take(tokens)


class RmsNorm:
    """RMSNorm over the last axis, in float32. It scales by `offset` plus the weight."""

    def __init__(
        self, checkpoint: Checkpoint, name: str, width: int, epsilon: float, offset: float = 0.0
    ) -> None:
        self.weight, self.epsilon, self.offset = checkpoint.take(f"{name}.weight", width), epsilon, offset

    @staticmethod
    def by_head(norms: Sequence["RmsNorm"], heads: Sequence[int]) -> "RmsNorm":
        """One norm for [rows, heads, head_dim] that gives each of `norms` its number of heads in turn."""
        pairs = zip(norms, heads, strict=True)
        rows = [norm.weight.reshape(1, *norm.weight.shape) for norm, count in pairs for _ in range(count)]
        joint = copy(norms[0])
        joint.weight = join(f"{norms[0].weight.name}.by_head", rows)
        return joint

    def __call__(self, x: Tensor, widened: Tensor | None = None) -> Tensor:
        """`widened` is `x` in float32, reached another way, to take the statistics from."""
        wide = x.cast("fp32")
        measured = widened or wide
        unit = wide * ((measured * measured).mean() + self.epsilon).rsqrt()
        scale = unit.lift(self.weight).cast("fp32")
        y = (unit * (scale + self.offset if self.offset else scale)).cast(x.dtype)  # rounded only once
        return y.made_by(Normed(x, self.weight, None, self.epsilon, self.offset))


class LayerNorm:
    """LayerNorm over the last axis, in float32."""

    def __init__(self, checkpoint: Checkpoint, name: str, width: int, epsilon: float) -> None:
        self.weight, self.bias = (checkpoint.take(f"{name}.{part}", width) for part in ("weight", "bias"))
        self.epsilon = epsilon

    def __call__(self, x: Tensor) -> Tensor:
        settings = (self.weight, self.bias, self.epsilon)
        return x.layer_norm(*settings).made_by(Normed(x, *settings))


@dataclass(frozen=True)
class SwiGlu:
    """A SwiGLU MLP. Gate and up stay apart: TensorRT then fuses the activation in, and needs less scratch."""

    gate: Linear
    up: Linear
    down: Linear

    @classmethod
    def load(
        cls, checkpoint: Checkpoint, name: str, width: int, inner: int, *, bias: bool = False
    ) -> "SwiGlu":
        return cls(
            Linear.load(checkpoint, f"{name}.gate_proj", width, inner, bias=bias),
            Linear.load(checkpoint, f"{name}.up_proj", width, inner, bias=bias),
            Linear.load(checkpoint, f"{name}.down_proj", inner, width, bias=bias),
        )

    def __call__(self, x: Tensor) -> Tensor:
        gate, up = self.gate.with_padded_outputs(), self.up.with_padded_outputs()
        down = self.down.with_padded_inputs()
        if not x.program.quantize:
            gated = replace(gate.op(x), gated=True, up_weight=up.weight)
            return down((gate(x).silu() * up(x)).made_by(gated))
        # Given two 8-bit weights for one input, TensorRT would widen and join them on every call.
        both = Linear.joined(f"{gate.weight.name}.and_up", [gate, up])
        gates, ups = both(x).split([gate.weight.shape[0]] * 2)
        return down((gates.silu() * ups).made_by(replace(both.op(x), gated=True)))


@dataclass(frozen=True)
class Rotation:
    """The cosines and sines of some rows' angles, each [rows, 1, rotated channels / 2] in float32."""

    cos: Tensor
    sin: Tensor
    interleaved: bool
    partner: tuple[Tensor, Tensor] | None = None  # for the second channel of each pair, where they differ

    def __call__(self, x: Tensor, scale: float = 1.0) -> Tensor:
        """Rotates and scales [rows, heads, head_dim] in float32."""
        _, heads, size = x.shape
        wide = x.cast("fp32") if scale == 1 else x.cast("fp32") * scale
        if rest := size - 2 * self.cos.shape[-1]:
            turned, kept = wide.split([size - rest, rest])
            return concat([self(turned), kept], -1).cast(x.dtype)
        tables = [self.cos, self.sin, *(self.partner or ())]
        if self.interleaved:
            first, second = wide.reshape(0, heads, size // 2, 2).split([1, 1])
            tables = [table.reshape(0, 1, size // 2, 1) for table in tables]
        else:
            first, second = wide.split([size // 2, size // 2])
        (cos, sin), (second_cos, second_sin) = tables[:2], tables[-2:]
        rotated = concat([first * cos - second * sin, second * second_cos + first * second_sin], -1)
        return rotated.reshape(0, heads, size).cast(x.dtype)


class Rotary:
    """Rotary position embedding (RoPE), from float32 tables that engines and kernels share."""

    def __init__(
        self,
        name: str,
        frequencies: np.ndarray,
        axes: Sequence[int],
        positions: int,
        *,
        interleaved: bool = False,
        partner_axes: Sequence[int] | None = None,
    ) -> None:
        """Frequency i follows the position on axis `axes[i]`: in both its channels, or only in the first."""
        self.axes, self.partner_axes, self.interleaved = axes, partner_axes, interleaved

        def angles() -> np.ndarray:  # multiplied in float32, as the models were trained
            return (np.arange(positions, dtype=np.float32)[:, None] * frequencies).astype(np.float64)

        shape = (positions, len(frequencies))
        self.cos = Weight(f"{name}.cos", shape, lambda: np.cos(angles()), "fp32")
        self.sin = Weight(f"{name}.sin", shape, lambda: np.sin(angles()), "fp32")

    def __call__(self, positions: Tensor) -> Rotation:
        """`positions` is [rows, axes]."""
        cos, sin = self._look_up(positions, self.axes)
        partner = self._look_up(positions, self.partner_axes) if self.partner_axes else None
        return Rotation(cos, sin, self.interleaved, partner)

    def _look_up(self, positions: Tensor, axes: Sequence[int]) -> tuple[Tensor, Tensor]:
        program = positions.program
        by_frequency = positions.take(program.constant(np.array(axes, np.int32)), 1)
        cos, sin = (
            program.weight(table).take_along(by_frequency, 0).reshape(0, 1, len(axes))
            for table in (self.cos, self.sin)
        )
        return cos, sin


@dataclass(frozen=True)
class HeadNorms:
    """An RMSNorm for each query head and each key head of a decoder layer."""

    queries: RmsNorm
    keys: RmsNorm
    before_rotary: bool

    @property
    def weights(self) -> Weight:
        """[2, head_dim], as the attention kernel takes them."""
        parts = [self.queries.weight, self.keys.weight]
        return join(f"{parts[0].name}.and_keys", parts).reshape(2, *parts[0].shape)

    def around(self, rotate: Layer, x: Tensor, norm: RmsNorm) -> Tensor:
        """Norms and rotates [rows, heads, head_dim], rounding once as the kernel does."""
        wide = x.cast("fp32")
        wide = rotate(norm(wide)) if self.before_rotary else norm(rotate(wide))
        return wide.cast(x.dtype)


def query_scales(scale: float, heads: Sequence[int]) -> np.ndarray:
    """A factor for each head of a joined [rows, heads, head_dim] tensor: `scale` for queries, and 1 for keys."""
    return np.repeat([scale, 1], heads)[:, None]


def frequencies(channels: int, theta: float) -> np.ndarray:
    """RoPE's inverse frequencies, one for each pair of channels."""
    exponents = np.arange(0, channels, 2, dtype=np.float32) / np.float32(channels)
    return 1 / (theta ** exponents.astype(np.float64)).astype(np.float32)
