"""The `cpu` and `cuda` devices, and the choice between them."""

import logging
import re

from ..artifact import Artifact
from ..artifact.program import MAX_LANES
from ..errors import InputError
from .base import KERNEL_CHOICES, Device
from .cpu.device import CpuDevice
from .cuda.device import CudaDevice
from .cuda.driver import NoGpuError

log = logging.getLogger("oar")


def open_device(
    artifact: Artifact,
    name: str,
    *,
    graph: bool = True,
    rounding: bool = False,
    lanes: int | None = 1,
    kernels: str = "auto",
) -> Device:
    """Loads an artifact on the named device.

    `auto` falls back to the CPU only when there is no GPU to use. A GPU that the artifact does not suit is an error.
    """
    if not (match := re.fullmatch(r"auto|cpu|cuda(?::(\d{1,4}))?", name)):
        raise InputError(f"There is no device {name!r}. Use auto, cpu, cuda or cuda:N.")
    if lanes is not None and (type(lanes) is not int or not 1 <= lanes <= MAX_LANES):
        raise InputError(f"lanes must be a whole number from 1 to {MAX_LANES}, not {lanes!r}.")
    if kernels not in KERNEL_CHOICES:
        raise InputError(f"There are no kernels {kernels!r}. Use auto, fused or tensorrt.")
    if kernels == "fused" and name == "cpu":
        raise InputError("The fused kernels run only on a GPU. Use --device cuda, or leave --kernels out.")
    if rounding and name != "cpu":
        raise InputError("Rounding is a mode of the cpu device. Add --device cpu, or leave rounding off.")
    if name != "cpu":
        try:
            return CudaDevice(artifact, int(match[1] or 0), graph=graph, lanes=lanes, kernels=kernels)
        except NoGpuError as error:
            if name != "auto" or kernels == "fused":
                raise
            log.warning("Running on the CPU, which is much slower: %s.", error.reason)
    return CpuDevice(artifact, rounding=rounding, lanes=lanes)
