"""The vision-transformer parts that image towers share."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from oar_runtime.artifact.program import Spec
from oar_runtime.processor.patches import LONGEST_SIDE

from ..checkpoint import Checkpoint
from ..graph.tensor import Tensor, attention, concat
from ..graph.weight import Weight
from . import Layer, LayerNorm, Linear, RmsNorm, Rotary, Rotation, frequencies, query_scales
from .tower import Normalize


@dataclass(frozen=True)
class Mlp:
    """Two linear layers with an activation between them."""

    up: Linear
    activation: Layer
    down: Linear

    @classmethod
    def load(
        cls, checkpoint: Checkpoint, names: Sequence[str], sizes: Sequence[int], activation: Layer
    ) -> "Mlp":
        """Two linears with biases. `sizes` are the widths going in, between them and coming out."""
        up, down = (
            Linear.load(checkpoint, name, *sizes[i : i + 2], bias=True) for i, name in enumerate(names)
        )
        return cls(up, activation, down)

    def __call__(self, x: Tensor) -> Tensor:
        return self.down.with_padded_inputs()(self.activation(self.up.with_padded_outputs()(x)))


@dataclass(frozen=True)
class VitLayer:
    """A pre-norm vision-transformer block."""

    heads: int
    norm1: Layer
    qkv: Linear
    out: Linear
    norm2: Layer
    mlp: Layer
    head_norms: tuple[RmsNorm, RmsNorm] | None = None  # for queries and keys, before rotation

    def __call__(
        self,
        x: Tensor,
        rotate: Rotation | None = None,
        *,
        span: int | None = None,
        mask: Tensor | None = None,
    ) -> Tensor:
        """`x` is [patches, width]. They all see each other, or only within each `span` of them, as `mask` lets."""
        width = x.shape[1]
        size = width // self.heads
        parts = self._for_attention(self.qkv(self.norm1(x)), rotate, size)
        if span:
            attended = attention(*(part.reshape(-1, span, self.heads, size) for part in parts), mask=mask)
        else:
            attended = attention(*parts, mask=mask)
        x = x + self.out(attended.reshape(-1 if span else 0, width))
        return x + self.mlp(self.norm2(x))

    def _for_attention(self, flat: Tensor, rotate: Rotation | None, size: int) -> list[Tensor]:
        """Scaled queries, keys and values, each [patches, heads, size]."""
        heads, scale = self.heads, size**-0.5
        qkv = flat.reshape(0, 3 * heads, size)
        if self.head_norms:  # queries and keys as one tensor, which saves a launch
            both, values = qkv.split([2 * heads, heads], 1)
            # The norm takes two kernels. If they shared a cast, its float32 result would be stored between them.
            widened = flat.narrow(1, 0, 2 * heads * size).cast("fp32").reshape(0, 2 * heads, size)
            wide = RmsNorm.by_head(self.head_norms, [heads] * 2)(both, widened).cast("fp32")
            wide = wide * query_scales(scale, [heads] * 2)
            return [*(rotate(wide) if rotate else wide).cast(qkv.dtype).split([heads] * 2, 1), values]
        queries, keys, values = qkv.split([heads] * 3, 1)
        if rotate:
            return [rotate(queries, scale), rotate(keys), values]
        return [(queries.cast("fp32") * scale).cast(qkv.dtype), keys, values]


class PixelLinear(Linear):
    """A Linear over a patch's pixels, whose count (588 for 14 x 14) is padded to a width that suits TensorRT."""

    def __call__(self, x: Tensor) -> Tensor:
        padded = Linear(self.weight, self.bias).with_padded_inputs()
        if extra := padded.weight.shape[1] - x.shape[-1]:  # these meet zeros, so any finite values will do
            x = concat([x, x.narrow(-1, 0, extra)], -1)
        return padded(x)


@dataclass(frozen=True)
class PatchEmbedding:
    """Embeds patches: from the `pixels` of `patch_inputs` to [patches, width]."""

    normalize: Normalize
    linear: Linear
    frames: int | None

    @classmethod
    def load(
        cls,
        checkpoint: Checkpoint,
        name: str,
        width: int,
        patch: int,
        frames: int | None = None,
        *,
        bias: bool = False,
    ) -> "PatchEmbedding":
        """`frames` is the length of the kernel's time axis, if it has one."""
        kernel = checkpoint.take(f"{name}.weight", width, 3, *([frames] if frames else []), patch, patch)
        linear = PixelLinear(kernel.flatten(), checkpoint.take(f"{name}.bias", width) if bias else None)
        return cls(Normalize(checkpoint.preprocessor), linear, frames)

    def __call__(self, pixels: Tensor) -> Tensor:
        x = self.normalize(pixels, channel_axis=2)
        if self.frames:  # a still is a short video
            x = concat([x] * self.frames, -1)  # [tokens, group, RGB, frame * y * x]
        return self.linear(x.reshape(-1, self.linear.weight.shape[1]))


def square_blocks(grid: Tensor, across: int, size: int, channels: int) -> Tensor:
    """Square grids in row order, to one row for each size x size block."""
    bands = grid.reshape(-1, size, across, size * channels)
    return bands.permute(0, 2, 1, 3).reshape(-1, size * size * channels)


def tile_embedding(checkpoint: Checkpoint, name: str, width: int, patch: int) -> Linear:
    """The convolution that embeds a tile's patches, for the rows that `square_blocks` makes of its pixels."""
    kernel = checkpoint.take(f"{name}.weight", width, 3, patch, patch)
    return PixelLinear(kernel.permute(0, 2, 3, 1).flatten(), checkpoint.take(f"{name}.bias", width))


def quick_gelu(x: Tensor) -> Tensor:
    """The sigmoid approximation of GELU."""
    return x * (x * 1.702).sigmoid()


def timm_layer(
    checkpoint: Checkpoint,
    name: str,
    width: int,
    heads: int,
    mlp: Layer,
    *,
    norm: Callable[[Checkpoint, str, int, float], Layer] = LayerNorm,
    epsilon: float = 1e-6,
    bias: bool = True,
) -> VitLayer:
    """A layer whose tensors are named as timm's are: `norm1`, `attn.qkv`, `attn.proj` and `norm2`."""
    return VitLayer(
        heads,
        norm1=norm(checkpoint, f"{name}.norm1", width, epsilon),
        qkv=Linear.load(checkpoint, f"{name}.attn.qkv", width, 3 * width, bias=bias),
        out=Linear.load(checkpoint, f"{name}.attn.proj", width, width, bias=bias),
        norm2=norm(checkpoint, f"{name}.norm2", width, epsilon),
        mlp=mlp,
    )


def separate_qkv(checkpoint: Checkpoint, name: str, width: int) -> Linear:
    """`q_proj`, `k_proj` and `v_proj` with their biases, as one."""
    return Linear.load_qkv(checkpoint, name, width, width, width, bias=True)


def siglip_layer(
    checkpoint: Checkpoint, name: str, width: int, inner: int, heads: int, epsilon: float
) -> VitLayer:
    """A layer whose tensors are named as SigLIP's are, with LayerNorm and the tanh GELU."""
    mlp = (f"{name}.mlp.fc1", f"{name}.mlp.fc2")
    return VitLayer(
        heads,
        norm1=LayerNorm(checkpoint, f"{name}.layer_norm1", width, epsilon),
        qkv=separate_qkv(checkpoint, f"{name}.self_attn", width),
        out=Linear.load(checkpoint, f"{name}.self_attn.out_proj", width, width, bias=True),
        norm2=LayerNorm(checkpoint, f"{name}.layer_norm2", width, epsilon),
        mlp=Mlp.load(checkpoint, mlp, (width, inner, width), lambda x: x.gelu(tanh=True)),
    )


def patch_inputs(patch: int, merge: int) -> dict[str, Spec]:
    """A tower's inputs for one group of patches, as `oar_runtime.processor.patches.grouped_patches` lists them."""
    return {"pixels": Spec("uint8", (merge**2, 3, patch**2)), "positions": Spec("int32", (merge**2, 2))}


def grid_rotary(head_dim: int, merge: int, theta: float = 10000) -> Rotary:
    """2D RoPE: half of the frequencies follow a patch's row, and then half its column."""
    per_axis = frequencies(head_dim // 2, theta)
    axes = [0] * len(per_axis) + [1] * len(per_axis)
    return Rotary("vision.rotary", np.tile(per_axis, 2), axes, LONGEST_SIDE * merge)


def table_inputs(merge: int) -> dict[str, Spec]:
    """The inputs of `resized_table`, as `oar_runtime.processor.patches.table_corners` lists them."""
    return {"corners": Spec("int32", (merge**2, 4)), "shares": Spec("fp32", (merge**2, 4))}


def resized_table(table: Weight, corners: Tensor, shares: Tensor) -> Tensor:
    """A learned position table at the image's own grid: for each patch, a blend of four rows."""
    rows = corners.program.weight(table)
    pairs = zip(corners.reshape(-1, 4).split([1] * 4), shares.reshape(-1, 4).split([1] * 4), strict=True)
    first, *rest = (rows.take(corner.reshape(-1)).cast("fp32") * share for corner, share in pairs)
    return sum(rest, first).cast(rows.dtype)
