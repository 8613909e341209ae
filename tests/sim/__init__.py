"""A simulated GPU: libcuda, TensorRT's runtime, and our real kernel sources compiled for the host.

It checks how we call CUDA and what our kernels compute. It is not a GPU run, and says nothing of speed,
of memory ordering between blocks, or of TensorRT's own kernels.
"""

from functools import cache


@cache
def install():
    """Must come before the process first finds a real driver. Returns the driver, which has no GPU yet."""
    from . import tensorrt
    from .driver import Driver

    driver = Driver()
    tensorrt.install(driver)
    return driver
