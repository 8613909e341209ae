"""A weight is a name, a shape, and a way to get its values when the artifact is written."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

# TensorRT copies a matrix of odd width on every call, and has its fastest kernels for rows of whole 16 bytes.
WIDTH_MULTIPLE = 16


@dataclass(frozen=True)
class Weight:
    """A lazily loaded tensor. Its transforms are exact. A derived one needs its own name if both are used."""

    name: str
    shape: tuple[int, ...]
    load: Callable[[], np.ndarray]
    dtype: str | None = None  # None: the artifact's

    def flatten(self) -> "Weight":
        """A convolution kernel as the matrix that does its work when stride equals size."""
        return self.reshape(self.shape[0], math.prod(self.shape[1:]))

    def reshape(self, *shape: int) -> "Weight":
        return replace(self, shape=shape, load=lambda: self.load().reshape(shape))

    def permute(self, *order: int) -> "Weight":
        shape = tuple(self.shape[axis] for axis in order)
        return replace(self, shape=shape, load=lambda: self.load().transpose(order))

    def padded(self, axis: int) -> "Weight":
        """This weight with zeros after it along `axis`, up to a width that WIDTH_MULTIPLE divides."""
        extra = [-size % WIDTH_MULTIPLE if i == axis else 0 for i, size in enumerate(self.shape)]
        if not any(extra):
            return self
        shape = tuple(size + more for size, more in zip(self.shape, extra, strict=True))
        return Weight(
            f"{self.name}.padded", shape, lambda: np.pad(self.load(), [(0, n) for n in extra]), self.dtype
        )

    def halves(self) -> tuple["Weight", "Weight"]:
        half = self.shape[0] // 2
        shape = (half, *self.shape[1:])
        return (
            replace(self, name=f"{self.name}.first", shape=shape, load=lambda: self.load()[:half]),
            replace(self, name=f"{self.name}.second", shape=shape, load=lambda: self.load()[half:]),
        )

    def unless_same_as(self, other: "Weight") -> "Weight":
        """`other`, if it holds the same bits, so that the device keeps one copy."""
        mine, theirs = self.load(), other.load()
        if (mine.dtype, mine.shape) != (theirs.dtype, theirs.shape):
            return self
        blocks = (slice(at, at + 1024) for at in range(0, len(mine), 1024))
        return other if all(mine[rows].tobytes() == theirs[rows].tobytes() for rows in blocks) else self


def join(name: str, parts: Sequence[Weight]) -> Weight:
    """Stacks weights row after row, so that one matmul does the work of several."""
    shape = (sum(part.shape[0] for part in parts), *parts[0].shape[1:])
    return Weight(name, shape, lambda: np.concatenate([part.load().astype(np.float32) for part in parts]))
