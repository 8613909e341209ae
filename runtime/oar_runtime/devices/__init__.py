"""The `cuda`, `openvino` and `cpu` devices, and the choice among them."""

import functools
import importlib.util
import logging
import re

from ..artifact import Artifact
from ..artifact.program import MAX_LANES
from ..errors import DeviceError, InputError, install_command
from .base import KERNEL_CHOICES, Device
from .cpu.device import CpuDevice
from .cuda.device import CudaDevice
from .cuda.driver import NoGpuError

CPU_DEVICES = ("openvino", "cpu")
DEVICE_NAMES = "auto|cuda[:N]|openvino|cpu"
MAX_THREADS = 1024

log = logging.getLogger("oar")


def check_device(name: str) -> None:
    """Raises unless a device has this name."""
    if not re.fullmatch(r"auto|openvino|cpu|cuda(:\d{1,4})?", name):
        raise InputError(f"There is no device {name!r}. Use auto, openvino, cpu, cuda or cuda:N.")


def best_cpu_device() -> str:
    """`openvino` if it is installed, and otherwise `cpu`."""
    if importlib.util.find_spec("openvino"):
        return "openvino"
    _suggest_openvino()
    return "cpu"


@functools.cache
def _suggest_openvino() -> None:
    log.warning("For a faster CPU device, run %s.", install_command("cpu"))


def open_device(
    artifact: Artifact,
    name: str,
    *,
    graph: bool = True,
    rounding: bool = False,
    lanes: int | None = 1,
    kernels: str = "auto",
    threads: int | None = None,
) -> Device:
    """Loads an artifact on the named device.

    `auto` falls back to the CPU only when there is no GPU to use. A GPU that the artifact does not suit is an error.
    """
    check_device(name)
    for option, value, limit in (("lanes", lanes, MAX_LANES), ("threads", threads, MAX_THREADS)):
        if value is not None and (type(value) is not int or not 1 <= value <= limit):
            raise InputError(f"{option} must be a whole number from 1 to {limit}, not {value!r}.")
    if kernels not in KERNEL_CHOICES:
        raise InputError(f"There are no kernels {kernels!r}. Use auto, fused or tensorrt.")
    if kernels == "fused" and name == "cpu":
        raise InputError("The cpu device has no fused kernels. Use cuda or openvino, or leave --kernels out.")
    if rounding and name != "cpu":
        raise InputError("Rounding is a mode of the cpu device. Add --device cpu, or leave rounding off.")
    if name not in CPU_DEVICES:
        try:
            return CudaDevice(
                artifact, int(name.partition(":")[2] or 0), graph=graph, lanes=lanes, kernels=kernels
            )
        except NoGpuError as error:
            if kernels == "fused":
                raise NoGpuError(error.reason, "openvino") from error
            if name != "auto":
                raise
            log.warning("Running on the CPU, which is much slower: %s.", error.reason)
            name = best_cpu_device()
    if name == "cpu":
        return CpuDevice(artifact, rounding=rounding, lanes=lanes, threads=threads)
    try:
        from .openvino.device import OpenVinoDevice
    except ImportError as error:
        raise DeviceError(
            f"OpenVINO cannot be imported ({error}). Run {install_command('cpu')}, or use --device cpu."
        ) from error
    return OpenVinoDevice(artifact, lanes=lanes, threads=threads, kernels=kernels)
