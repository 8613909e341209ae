"""Puts one kernel on a stream."""

from collections.abc import Sequence
from typing import Any, Protocol

import numpy as np
from cuda.bindings import driver as cu


class Shape(Protocol):
    """A kernel's launch configuration."""

    @property
    def rows(self) -> int: ...

    @property
    def grid(self) -> tuple[int, int, int]: ...

    @property
    def threads(self) -> int: ...

    @property
    def shared_bytes(self) -> int: ...


def allow_shared_bytes(function: Any, size: int) -> Any:
    """Lets a function be launched with up to `size` bytes of dynamic shared memory. Returns the driver's status."""
    attribute = cu.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
    return cu.cuFuncSetAttribute(function, attribute, size)[0]


def prefer_shared_memory(function: Any) -> Any:
    """Asks for the most shared memory, and the least L1, where a function runs. Returns the driver's status."""
    attribute = cu.CUfunction_attribute.CU_FUNC_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT
    return cu.cuFuncSetAttribute(function, attribute, 100)[0]


def launch(
    function: Any,
    shape: Shape,
    addresses: Sequence[int],
    stream: Any,
    *,
    overlap: bool = False,
    grid: tuple[int, int, int] | None = None,
) -> Any:
    """Launches a kernel and returns the driver's status. `addresses` has a device pointer for each param.

    With `overlap`, it is a programmatic dependent launch, which needs code compiled for sm_90 or later.
    A persistent kernel may be given another `grid` than its own.
    """
    grid = grid or shape.grid
    values = np.array([*addresses, shape.rows], np.uint64)  # the driver reads only those the kernel takes
    pointers = np.array([values.ctypes.data + 8 * i for i in range(len(values))], np.uint64)
    if not overlap:
        sizes = (*grid, shape.threads, 1, 1, shape.shared_bytes)
        return cu.cuLaunchKernel(function, *sizes, stream, pointers.ctypes.data, 0)[0]
    attribute, config = cu.CUlaunchAttribute(), cu.CUlaunchConfig()
    attribute.id = cu.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
    attribute.value.programmaticStreamSerializationAllowed = 1
    config.gridDimX, config.gridDimY, config.gridDimZ = grid
    config.blockDimX, config.blockDimY, config.blockDimZ = shape.threads, 1, 1
    config.sharedMemBytes, config.hStream = shape.shared_bytes, stream
    config.attrs, config.numAttrs = [attribute], 1
    return cu.cuLaunchKernelEx(config, function, pointers.ctypes.data, 0)[0]
