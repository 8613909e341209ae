"""Layers over float32 feature maps, which are [batch, channel, row, column] with static sizes."""

from dataclasses import dataclass, replace

import numpy as np

from oar_runtime.errors import InputError

from ..checkpoint import Checkpoint
from ..graph.tensor import Tensor


@dataclass(frozen=True, eq=False)
class Convolution:
    """A 2D convolution, zero-padded so that stride 1 keeps the size. An even kernel's extra pixel comes last.

    The kernel is a constant of the network: as an input, TensorRT would lay it out afresh on every run.
    """

    kernel: np.ndarray  # [out, in / groups, size, size]
    bias: np.ndarray
    stride: int = 1
    groups: int = 1

    @classmethod
    def load(
        cls,
        checkpoint: Checkpoint,
        name: str,
        inputs: int,
        outputs: int,
        size: int = 1,
        *,
        stride: int = 1,
        groups: int = 1,
        bias: bool = False,
    ) -> "Convolution":
        kernel = _values(checkpoint, f"{name}.weight", outputs, inputs // groups, size, size)
        offset = _values(checkpoint, f"{name}.bias", outputs) if bias else np.zeros(outputs, np.float32)
        return cls(kernel, offset, stride, groups)

    def with_batch_norm(self, checkpoint: Checkpoint, name: str, epsilon: float = 1e-5) -> "Convolution":
        """One convolution that also does the work of the batch norm after it."""
        weight, bias, mean, variance = (
            _values(checkpoint, f"{name}.{part}", len(self.kernel))
            for part in ("weight", "bias", "running_mean", "running_var")
        )
        if variance.min() + epsilon <= 0:
            raise InputError(f"Tensor {name}.running_var is negative. Download the checkpoint again.")
        scale = weight / np.sqrt(variance + epsilon)
        kernel = self.kernel * scale[:, None, None, None]
        return replace(self, kernel=kernel, bias=(self.bias - mean) * scale + bias)

    def plus(self, smaller: "Convolution") -> "Convolution":
        """One convolution for the sum of two that read the same map, with odd sizes and equal strides."""
        margin = (self.kernel.shape[2] - smaller.kernel.shape[2]) // 2
        centred = np.pad(smaller.kernel, [(0, 0), (0, 0), (margin, margin), (margin, margin)])
        return replace(self, kernel=self.kernel + centred, bias=self.bias + smaller.bias)

    def __call__(self, x: Tensor) -> Tensor:
        outputs, _, size, _ = self.kernel.shape
        constants = map(x.program.segment.weights, (self.kernel, self.bias))
        settings = _window(size, self.stride) | {"num_groups": self.groups}
        return x.layer("add_convolution_nd", x, outputs, (size, size), *constants, **settings)


def max_pool(x: Tensor, size: int, stride: int = 1) -> Tensor:
    """Max pooling. Windows lie as a convolution's do, and the padding never wins."""
    return x.layer("add_pooling_nd", x, x.trt.PoolingType.MAX, (size, size), **_window(size, stride))


def upsample(x: Tensor, *, bilinear: bool = False) -> Tensor:
    """Doubles the size: by repeating pixels, or by interpolating between their centres."""
    batch, channels, rows, columns = x.shape
    mode, origin = ("LINEAR", "HALF_PIXEL") if bilinear else ("NEAREST", "ASYMMETRIC")
    return x.layer(
        "add_resize",
        x,
        shape=(batch, channels, 2 * rows, 2 * columns),
        resize_mode=getattr(x.trt.InterpolationMode, mode),
        coordinate_transformation=getattr(x.trt.ResizeCoordinateTransformation, origin),
    )


def grid_sample(x: Tensor, grid: Tensor) -> Tensor:
    """Bilinear samples at `grid`, which is [batch, row, column, (x, y)].

    The map's outer edges lie at -1 and 1, and beyond them it is zero.
    """
    linear, zeros = x.trt.InterpolationMode.LINEAR, x.trt.SampleMode.FILL
    return x.layer(
        "add_grid_sample", x, grid, interpolation_mode=linear, align_corners=False, sample_mode=zeros
    )


def to_rows(x: Tensor) -> Tensor:
    """One map as [pixel, channel]."""
    return x.reshape(x.shape[1], -1).permute(1, 0)


def _window(size: int, stride: int) -> dict[str, object]:
    before, after = (size - 1) // 2, size // 2
    return {"stride_nd": (stride, stride), "pre_padding": (before, before), "post_padding": (after, after)}


def _values(checkpoint: Checkpoint, name: str, *shape: int) -> np.ndarray:
    values = checkpoint.take(name, *shape).load().astype(np.float32)
    if not np.isfinite(values).all():
        raise InputError(f"Tensor {name} holds NaN or infinity. Download the checkpoint again.")
    return values
