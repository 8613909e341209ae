"""The choice between the fused steps and TensorRT's, made on the GPU and remembered."""

import json
import logging
from pathlib import Path
from typing import TYPE_CHECKING

from ...errors import InputError
from ...files import write_atomically
from ..base import Kernels
from .driver import CudaError, OutOfMemoryError
from .probe import Probe

if TYPE_CHECKING:
    from .device import CudaDevice

log = logging.getLogger("oar")

KEYS = 2100  # about what a page has, and enough for a part of the attention kernel to have a second tile
REPEATS = 5
TOLERANCE = 0.1  # of a row's length. docs/generation.md says how far rounding alone moves a row.
NOISE = 1.03  # times this close are equal
TARGET_STEPS = (
    "decode",
    "verify_4",
    "verify",
    "denoise",
    "lanes",
    "lanes_64",
)  # where requests spend their time


def choose_kernels(device: "CudaDevice", wanted: str, choice_file: Path, *, remember: bool) -> Kernels:
    """Chooses fused or TensorRT steps, and readies the device for them. `choice_file` keeps `auto`'s choice."""
    if lack := device.artifact.manifest.unfused:
        if wanted == "fused":
            raise InputError(f"{device.artifact.title} has no fused steps: {lack}. Use --kernels auto.")
        choice = Kernels("tensorrt", f"the artifact has no fused steps: {lack}")
    elif wanted != "auto":
        choice = Kernels(wanted, "they were asked for")
    else:
        if not (known := _recall(choice_file)):
            known = _compare(device, choice_file)
            if remember:
                _remember(choice_file, known)
        if (choice := known).name != "fused":
            log.warning(
                "Decoding on TensorRT's steps: %s. To compare again, delete %s.", choice.reason, choice_file
            )
    device.use_steps(fused=choice.name == "fused")
    return choice


def _compare(device: "CudaDevice", choice_file: Path) -> Kernels:
    device.use_steps(fused=False)
    baseline = _times(device, Probe(device, KEYS))
    try:
        device.use_steps(fused=True)
        return _judge(device, Probe(device, KEYS), baseline)
    except OutOfMemoryError:
        raise
    except CudaError as error:
        choice = Kernels("tensorrt", f"the fused steps could not run ({error.summary})")
        try:
            device.wait()
        except CudaError:  # CUDA lets no process use its context after a kernel's fault
            _remember(choice_file, choice)
            advice = "Load the engine again in a new process, which will decode on TensorRT's steps."
            raise CudaError(f"The fused steps faulted on this GPU: {error.summary}", advice) from error
        return choice


def _times(device: "CudaDevice", probe: Probe) -> dict[str, float]:
    return {name: probe.milliseconds(name, REPEATS) for name in TARGET_STEPS if name in device.programs}


def _judge(device: "CudaDevice", probe: Probe, baseline: dict[str, float]) -> Kernels:
    def wrong(how: str) -> Kernels:
        return Kernels("tensorrt", f"the fused steps give wrong results ({how})")

    largest, first_rows = 0.0, set()
    for name in (name for name, program in device.programs.items() if program.fused):
        for place, error in probe.errors(name).items():
            if not error <= TOLERANCE:
                return wrong(f"{place} is off by {error:.0%}")
            largest = max(largest, error)
        results = probe.results(name)
        if results != probe.results(name, stepwise=True):
            return wrong(f"{name} changes when its launches run one after another")
        if name in TARGET_STEPS:
            first_rows.add(results["logits"][: device.buffers["logits"].row_bytes])
    if len(first_rows) > 1:
        return wrong("a row's logits depend on the other rows")

    fused = _times(device, probe)
    times = {
        name: f"{name} takes {fused[name]:.3f} ms against TensorRT's {baseline[name]:.3f}" for name in fused
    }
    for name in fused:
        if fused[name] > NOISE * baseline[name]:
            return Kernels("tensorrt", f"the fused steps are slower ({times[name]})")
    return Kernels(
        "fused", f"they agree with TensorRT's within {largest:.1%}, and {next(iter(times.values()))}"
    )


def _recall(choice_file: Path) -> Kernels | None:
    try:
        choice = Kernels(**json.loads(choice_file.read_bytes()))
    except (OSError, ValueError, TypeError):
        return None
    return choice if choice.name in ("fused", "tensorrt") and isinstance(choice.reason, str) else None


def _remember(choice_file: Path, choice: Kernels) -> None:
    try:
        write_atomically(choice_file, json.dumps(choice._asdict()).encode())
    except OSError as error:
        log.warning("The choice of kernels was not kept (%s). Set OAR_HOME to a writable folder.", error)
