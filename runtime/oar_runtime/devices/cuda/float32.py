"""The check, at load, that TensorRT's float32 matmuls work on this GPU and are as exact as they should be."""

import logging

import numpy as np

from ...artifact.program import SELF_TEST, RunEngine
from ...errors import DeviceError
from ..base import Device
from ..cpu.interpreter import Interpreter

log = logging.getLogger("oar")

TF32_ERROR, FLOAT32_ERROR = 5e-3, 2e-5  # the most that each allows, as a share of the largest result


def check_float32(device: Device) -> None:
    """Runs the artifact's `self_test` program, if it has one, and compares it with NumPy."""
    if SELF_TEST not in device.programs:
        return
    artifact, source = device.artifact, f"{SELF_TEST}.input"
    (step,) = device.programs[SELF_TEST].steps
    assert isinstance(step, RunEngine)
    values = np.random.default_rng(0).standard_normal(device.buffers[source].shape, np.float32)
    inputs = [
        values if view.buffer == source else artifact.weights[view.buffer].map() for view in step.inputs
    ]
    (expected,) = Interpreter(artifact.network(step.engine))(inputs)
    device.write(source, values)
    device.run(SELF_TEST)
    error = np.abs(device.read(f"{SELF_TEST}.output") - expected).max() / np.abs(expected).max()
    if not error <= TF32_ERROR:
        raise DeviceError(
            f"TensorRT's float32 matmuls are wrong on {device.name}, by {error:.2g} of the largest result. "
            "Use --device cpu, and report this with the output of `oar-run doctor --json`."
        )
    if error > FLOAT32_ERROR and artifact.manifest.exact:
        log.warning(
            "TensorRT rounds float32 matmuls to TF32 on %s, so a near tie may give another token than on the "
            "CPU. For true float32, use --device cpu.",
            device.name,
        )
