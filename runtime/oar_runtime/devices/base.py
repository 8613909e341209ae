"""The `Device` interface, through which decoding runs an artifact's programs."""

import time
from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import NamedTuple

import numpy as np

from ..artifact import Artifact
from ..artifact.capabilities import Capabilities
from ..artifact.program import IMAGE_CACHE, POOLS, STATES, Spec, View
from ..compat import old_names, renamed

__getattr__ = old_names(__name__)

KERNEL_CHOICES = ("auto", "fused", "tensorrt")
ROWS_PER_LANE = 1024  # of KV cache, on average; the pool is never smaller than the context

# Waits for a read-back, and gives its rows and the device's seconds since the read-back before it.
PendingRead = Callable[[], tuple[np.ndarray, float]]


class Kernels(NamedTuple):
    """Which kernels decode, and why: `fused`, or else `tensorrt` on a GPU and `openvino` or `numpy` on the CPU."""

    name: str
    reason: str


@renamed(least_sharing="min_batch_size")
class Device(ABC):
    """Holds an artifact's buffers and runs its programs, in the order given. One thread at a time."""

    name: str
    kernels = Kernels("numpy", "the cpu device computes TensorRT's networks itself")
    threads = 0  # of the host, that compute
    queue_depth: int  # steps worth queuing ahead of the host; 1 on a device that computes as it is called
    min_batch_size = 2  # fewer sequences than this are faster one after another

    def __init__(self, artifact: Artifact) -> None:
        self.artifact = artifact
        self.dtype = artifact.manifest.dtype  # that it computes in
        self.capabilities = Capabilities.of(artifact.manifest.programs)
        self.plan_lanes(1)
        self.programs = artifact.manifest.programs
        self._last_read = time.perf_counter()

    @property
    def batch_invariant(self) -> bool:
        """Whether a row of a decode step has the same bits whatever else the batch holds."""
        return self.kernels.name == "fused"

    def plan_lanes(self, lanes: int) -> None:
        """Sizes the KV cache pool for this many lanes. Call it only before anything is allocated."""
        context = self.artifact.manifest.limits.get("max_context", 0)
        lanes = min(lanes, self.capabilities.max_lanes)
        self.lanes, self.pool_rows = lanes, max(context, lanes * min(context, ROWS_PER_LANE))
        self.buffers = dict(self.artifact.manifest.buffers)
        for name, (dtype, (rows, *shape)) in self.buffers.items():
            if name.endswith((*POOLS, STATES)):
                self.buffers[name] = Spec(
                    dtype, (self.pool_rows if name.endswith(POOLS) else lanes * rows, *shape)
                )
        if "image_rows" in self.buffers:
            self.buffers[IMAGE_CACHE] = self.buffers["image_rows"]

    def active(self) -> AbstractContextManager[None]:
        """A context manager that must wrap every use of the device, on whichever thread."""
        return nullcontext()

    def padded_rows(self, rows: int) -> int:
        """The rows that a prompt's first chunk runs as, on a device that is faster at a few fixed sizes."""
        return rows

    @abstractmethod
    def write(self, buffer: str, rows: np.ndarray, at: int = 0) -> None:
        """Queues a copy of `rows` into a buffer, from row `at`. The caller may reuse `rows` at once."""

    @abstractmethod
    def run(self, program: str, **dims: int) -> None:
        """Queues a program. `dims` gives the numbers that its views name, such as `rows`."""

    @abstractmethod
    def read(self, buffer: str, rows: int | None = None, at: int = 0) -> np.ndarray:
        """Waits for all queued work, and returns a copy of some rows, from row `at`."""

    def read_later(self, buffer: str, rows: int) -> PendingRead:
        """Queues a read-back of a few rows, which later work does not change. At most two may be pending."""
        data, before, self._last_read = self.read(buffer, rows), self._last_read, time.perf_counter()
        result = data, self._last_read - before
        return lambda: result

    def copy(self, source: View, target: View) -> None:
        """Queues a copy of rows between buffers."""
        span = source.span({})
        self.write(target.buffer, self.read(source.buffer, span.stop)[span], target.span({}).start)

    @abstractmethod
    def wait(self) -> None:
        """Waits for all queued work."""

    @abstractmethod
    def close(self) -> None:
        """Frees everything that the device holds."""
