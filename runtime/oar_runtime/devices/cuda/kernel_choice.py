"""The choice between the fused steps and TensorRT's, made on the card and remembered."""

import json
import logging
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from ...errors import InputError
from ...files import write_atomically
from ..base import Kernels
from .driver import CudaError, OutOfMemoryError
from .probe import Probe

if TYPE_CHECKING:
    from .device import CudaDevice

log = logging.getLogger("oar")

KEYS = 1100  # about what a page has, and enough for a block of the attention kernel to take a second tile
REPEATS = 5
TOLERANCE = 0.1  # of a row's length. docs/generation.md says how far rounding alone moves a row.
NOISE = 1.03  # times this close are equal
TARGET_STEPS = ("decode", "verify_4", "verify", "lanes", "denoise")  # where a request spends its time


class Trial(NamedTuple):
    results: dict[str, np.ndarray]  # by buffer
    milliseconds: float


def choose_kernels(device: "CudaDevice", wanted: str, verdict: Path, *, remember: bool) -> Kernels:
    """Makes the device ready to run the steps that it chooses. `verdict` is the file that keeps `auto`'s choice."""
    programs = device.programs.values()
    if not any(program.fused for program in programs):
        lack = next(filter(None, (each.unfused for each in programs)), "it was built before there were any")
        if wanted == "fused":
            raise InputError(f"{device.artifact.title} has no fused steps: {lack}. Use --kernels auto.")
        choice = Kernels("tensorrt", f"the artifact has no fused steps: {lack}")
    elif wanted != "auto":
        choice = Kernels(wanted, "they were asked for")
    else:
        if not (known := _recall(verdict)):
            known = _compare(device, verdict)
            if remember:
                _remember(verdict, known)
        if (choice := known).name != "fused":
            log.warning(
                "Decoding on TensorRT's steps: %s. To compare again, delete %s.", choice.reason, verdict
            )
    device.use_steps(fused=choice.name == "fused")
    return choice


def _compare(device: "CudaDevice", verdict: Path) -> Kernels:
    names = [name for name, program in device.programs.items() if program.fused]

    def trials(fused: bool) -> dict[str, Trial]:
        device.use_steps(fused=fused)
        probe = Probe(device, KEYS)
        return {
            name: Trial(probe.results(name), probe.milliseconds(name, REPEATS) if name in TARGET_STEPS else 0)
            for name in names
        }

    theirs = trials(fused=False)
    try:
        ours = trials(fused=True)
    except OutOfMemoryError:
        raise
    except CudaError as error:
        choice = Kernels("tensorrt", f"the fused steps could not run ({error.summary})")
        try:
            device.wait()
        except CudaError:  # CUDA lets no process use its context after a kernel's fault
            _remember(verdict, choice)
            advice = "Load the engine again in a new process, which will decode on TensorRT's steps."
            raise CudaError(f"The fused steps faulted on this GPU: {error.summary}", advice) from error
        return choice
    return _judge(ours, theirs)


def _judge(ours: dict[str, Trial], theirs: dict[str, Trial]) -> Kernels:
    errors = {
        f"{buffer} in {name}": _distance(values, theirs[name].results[buffer])
        for name, trial in ours.items()
        for buffer, values in trial.results.items()
    }
    for place, error in errors.items():
        if not error <= TOLERANCE:
            return Kernels("tensorrt", f"the fused steps give wrong results ({place} is off by {error:.0%})")
    steps = [name for name in TARGET_STEPS if name in ours]
    if len({ours[name].results["logits"][0].tobytes() for name in steps}) > 1:
        return Kernels(
            "tensorrt", "the fused steps give wrong results (a row's logits depend on the other rows)"
        )

    def times(name: str) -> str:
        return f"{name} takes {ours[name].milliseconds:.3f} ms against TensorRT's {theirs[name].milliseconds:.3f}"

    for name in steps:
        if ours[name].milliseconds > NOISE * theirs[name].milliseconds:
            return Kernels("tensorrt", f"the fused steps are slower ({times(name)})")
    return Kernels(
        "fused", f"they agree with TensorRT's within {max(errors.values()):.1%}, and {times(steps[0])}"
    )


def _distance(ours: np.ndarray, theirs: np.ndarray) -> float:
    """The largest difference of two rows, as a share of the second's length. Adding to all logits changes nothing."""
    with np.errstate(all="ignore"):
        wide = [rows.reshape(len(rows), -1).astype(np.float32) for rows in (ours, theirs)]
        got, wanted = (rows - rows.mean(1, keepdims=True) for rows in wide)
        lengths = np.maximum(np.linalg.norm(wanted, axis=1), 1e-6)
        return float(np.max(np.linalg.norm(got - wanted, axis=1) / lengths))


def _recall(verdict: Path) -> Kernels | None:
    try:
        choice = Kernels(**json.loads(verdict.read_bytes()))
    except (OSError, ValueError, TypeError):
        return None
    return choice if choice.name in ("fused", "tensorrt") and isinstance(choice.reason, str) else None


def _remember(verdict: Path, choice: Kernels) -> None:
    try:
        write_atomically(verdict, json.dumps(choice._asdict()).encode())
    except OSError as error:
        log.warning("The choice of kernels was not kept (%s). Set OAR_HOME to a writable folder.", error)
