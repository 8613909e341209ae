"""The small layers that the detectors' parts share. Rows are [row, channel], with no batch."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from oar_builder.checkpoint import Checkpoint
from oar_builder.graph.tensor import Tensor, concat
from oar_builder.graph.weight import Weight
from oar_builder.nn import LayerNorm, Linear
from oar_builder.nn.spatial import Convolution

from .config import Transformer

# A convolution and its batch norm go by three pairs of names.
LONG, SHORT, NUMBERED = ("convolution", "normalization"), ("conv", "norm"), ("0", "1")


def conv_norm(
    checkpoint: Checkpoint, name: str, parts: tuple[str, str], *sizes: int, **settings: Any
) -> Convolution:
    convolution = Convolution.load(checkpoint, f"{name}.{parts[0]}", *sizes, **settings)
    return convolution.with_batch_norm(checkpoint, f"{name}.{parts[1]}")


def linear(checkpoint: Checkpoint, name: str, inputs: int, outputs: int) -> Linear:
    return Linear.load(checkpoint, name, inputs, outputs, bias=True)


class Mlp:
    def __init__(self, checkpoint: Checkpoint, name: str, *widths: int) -> None:
        steps = enumerate(itertools.pairwise(widths))
        self.layers = [linear(checkpoint, f"{name}.layers.{i}", *sizes) for i, sizes in steps]

    def __call__(self, x: Tensor) -> Tensor:
        for layer in self.layers[:-1]:
            x = layer(x).relu()
        return self.layers[-1](x)


def attend(queries: Tensor, keys: Tensor, values: Tensor, heads: int, bias: Tensor | None = None) -> Tensor:
    """Attention, written out since TensorRT has no fused one for float32. `bias` is [head, row, row]."""
    rows, width = queries.shape
    q, k, v = (x.reshape(rows, heads, -1).permute(1, 0, 2) for x in (queries, keys, values))
    scores = (q * (width // heads) ** -0.5).matmul(k, transposed=True)
    shares = (scores if bias is None else scores + bias).softmax()
    return shares.matmul(v).permute(1, 0, 2).reshape(rows, width)


class SelfAttention:
    """Self-attention, its residual and the norm after it. Positions go into the queries and keys only."""

    def __init__(self, checkpoint: Checkpoint, layer: str, config: Transformer) -> None:
        self.heads, width = config.heads, config.width
        self.q_proj, self.k_proj, self.v_proj, self.out_proj = (
            linear(checkpoint, f"{layer}.self_attn.{part}_proj", width, width)
            for part in ("q", "k", "v", "out")
        )
        self.norm = LayerNorm(checkpoint, f"{layer}.self_attn_layer_norm", width, config.epsilon)

    def __call__(self, x: Tensor, positions: Tensor | Weight) -> Tensor:
        placed = x + positions
        mixed = attend(self.q_proj(placed), self.k_proj(placed), self.v_proj(x), self.heads)
        return self.norm(x + self.out_proj(mixed))


@dataclass(frozen=True)
class FeedForward:
    """An MLP, its residual and the norm after it."""

    up: Linear
    activation: Callable[[Tensor], Tensor]
    down: Linear
    norm: LayerNorm

    @classmethod
    def load(
        cls,
        checkpoint: Checkpoint,
        layer: str,
        config: Transformer,
        activation: Callable[[Tensor], Tensor],
        parts: tuple[str, str, str] = ("fc1", "fc2", "final_layer_norm"),
    ) -> "FeedForward":
        up, down, norm = (f"{layer}.{part}" for part in parts)
        return cls(
            linear(checkpoint, up, config.width, config.inner),
            activation,
            linear(checkpoint, down, config.inner, config.width),
            LayerNorm(checkpoint, norm, config.width, config.epsilon),
        )

    def __call__(self, x: Tensor) -> Tensor:
        return self.norm(x + self.down(self.activation(self.up(x))))


class Pointer:
    """Gives each row its votes: how many others it expects to be read after. Fewest votes is read first."""

    def __init__(self, checkpoint: Checkpoint, name: str, width: int, size: int) -> None:
        self.dense, self.size = linear(checkpoint, f"{name}.dense", width, 2 * size), size

    def __call__(self, x: Tensor) -> Tensor:
        queries, keys = self.dense(x).split([self.size] * 2)
        # For i < j only, [i, j] is the chance that i comes first.
        first = (queries.matmul(keys, transposed=True) * self.size**-0.5).sigmoid()
        rows = count(x, x.shape[0])
        pairs = (rows.reshape(-1, 1) < rows.reshape(1, -1)).cast("fp32")
        earlier = first * pairs
        return earlier.reduce("SUM", 0, keep=False) + (pairs - earlier).reduce("SUM", 1, keep=False)


def count(beside: Tensor, size: int) -> Tensor:
    """0, 1, 2... as floats, in the program of `beside`."""
    return beside.program.constant(np.arange(size, dtype=np.float32))


def to_corners(boxes: Tensor) -> Tensor:
    """(x, y, width, height) about the centre, to (left, top, right, bottom)."""
    centre, size = boxes.split([2, 2])
    half = size * 0.5
    return concat([centre - half, centre + half], -1)


def logit(x: Tensor) -> Tensor:
    """The inverse of the sigmoid, kept finite at 0 and 1."""
    return (x.maximum(1e-5) / (x.lift(1) - x).maximum(1e-5)).unary("LOG")
