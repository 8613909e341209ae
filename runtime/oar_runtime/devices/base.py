"""What the decoding loop needs of a device."""

from abc import ABC, abstractmethod
from contextlib import AbstractContextManager, nullcontext
from typing import NamedTuple

import numpy as np

from ..artifact import Artifact
from ..artifact.program import POOLS, STATES, Spec

KERNEL_CHOICES = ("auto", "fused", "tensorrt")
MOST_LANES = 16
ROWS_A_LANE = 1024  # of cache, on average; the pool is never smaller than the context


class Kernels(NamedTuple):
    """Which steps decode, and why: `fused` or `tensorrt` on a GPU, and `numpy` on the CPU."""

    name: str
    reason: str


class Device(ABC):
    """Holds an artifact's buffers and runs its programs, in the order given. One thread at a time."""

    name: str
    kernels = Kernels("numpy", "the cpu device computes TensorRT's networks itself")
    queue_depth: int  # steps worth queuing before the host looks at their result
    least_sharing = 2  # fewer sequences than this are faster one after another

    def __init__(self, artifact: Artifact) -> None:
        self.artifact = artifact
        self.plan_lanes(1)
        self.programs = artifact.manifest.programs

    @property
    def batch_invariant(self) -> bool:
        """Whether a row of a decode step has the same bits whatever else the step holds."""
        return self.kernels.name == "fused"

    def plan_lanes(self, lanes: int) -> None:
        """Sizes the cache pool. Only before anything is allocated."""
        context = self.artifact.manifest.limits.get("max_context", 0)
        lanes = lanes if "lanes" in self.artifact.manifest.programs else 1
        self.lanes, self.pool_rows = lanes, max(context, lanes * min(context, ROWS_A_LANE))
        self.buffers = dict(self.artifact.manifest.buffers)
        for name, (dtype, (rows, *shape)) in self.buffers.items():
            if name.endswith((*POOLS, STATES)):
                self.buffers[name] = Spec(
                    dtype, (self.pool_rows if name.endswith(POOLS) else lanes * rows, *shape)
                )

    def active(self) -> AbstractContextManager[None]:
        """Wraps every use of the device, on whichever thread."""
        return nullcontext()

    def padded_rows(self, rows: int) -> int:
        """The rows that a prompt's first chunk runs as, on a device that is faster at a few fixed sizes."""
        return rows

    @abstractmethod
    def write(self, buffer: str, rows: np.ndarray, at: int = 0) -> None:
        """The caller may reuse `rows` as soon as this returns."""

    @abstractmethod
    def run(self, program: str, **dims: int) -> None: ...

    @abstractmethod
    def read(self, buffer: str, rows: int | None = None) -> np.ndarray:
        """Waits for all queued work, and returns a copy of the first rows."""

    @abstractmethod
    def wait(self) -> None: ...

    @abstractmethod
    def close(self) -> None: ...
