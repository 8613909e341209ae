"""Operations on square grids of features, which are [view, row * column, channel]."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from PIL import Image

from oar_builder.checkpoint import Checkpoint
from oar_builder.graph.tensor import Tensor
from oar_builder.graph.weight import Weight
from oar_builder.nn import Linear


def pick(x: Tensor, places: np.ndarray) -> Tensor:
    """The features at `places`, in that order. Place -1 gives zeros."""
    places = places.reshape(-1).astype(np.int32)
    taken = x.take(x.program.constant(places.clip(0)), 1)
    return taken * (places >= 0)[:, None] if places.min() < 0 else taken


def squares(side: int, size: int, stride: int, padding: tuple[int, int]) -> np.ndarray:
    """The places in each square of `size`, with -1 for the padding before and after the grid."""
    places = np.pad(np.arange(side * side).reshape(side, side), padding, constant_values=-1)
    return np.lib.stride_tricks.sliding_window_view(places, (size, size))[::stride, ::stride]


@dataclass(frozen=True)
class Conv:
    """A convolution as a matmul, so that both views' programs share one copy of the kernel."""

    linear: Linear
    size: int
    stride: int

    @classmethod
    def load(
        cls, checkpoint: Checkpoint, name: str, inputs: int, outputs: int, size: int, stride: int = 1
    ) -> "Conv":
        kernel = checkpoint.take(f"{name}.weight", outputs, inputs, size, size)
        return cls(Linear(kernel.permute(0, 2, 3, 1).flatten()), size, stride)

    def __call__(self, x: Tensor) -> Tensor:
        side, (outputs, inputs) = side_of(x), self.linear.weight.shape
        if self.size > 1:
            x = pick(x, squares(side, self.size, self.stride, (self.size // 2,) * 2))
        return self.linear(x.reshape(-1, inputs)).reshape(-1, (side // self.stride) ** 2, outputs)


def side_of(x: Tensor) -> int:
    return round(x.shape[1] ** 0.5)


def derived(
    source: Weight, side: int, shape: tuple[int, ...], make: Callable[[np.ndarray], np.ndarray]
) -> Weight:
    """A table for grids of one side, made from `source` and kept in float32."""
    return Weight(f"{source.name}.{side}", shape, lambda: make(source.load().astype(np.float32)), "fp32")


def resampled(table: np.ndarray, side: int) -> np.ndarray:
    """[row * column, channel] for another side: bicubic with antialiasing, where torch follows Pillow."""
    known = round(len(table) ** 0.5)
    identity = Image.fromarray(np.eye(known, dtype=np.float32))
    blend = np.asarray(identity.resize((known, side), Image.Resampling.BICUBIC))
    return (blend @ (blend @ table.reshape(known, -1)).reshape(side, known, -1)).reshape(side * side, -1)
