"""Weight-only quantisation to 8 bits: symmetric, with one scale for each output channel."""

from collections.abc import Sequence

import numpy as np

from oar_plugins.dtypes import DTYPES
from oar_runtime.devices.cuda.suitability import MIN_FP8
from oar_runtime.errors import InputError

from .weight import Weight

LARGEST = {"int8": 127.0, "fp8": 448.0}  # what a channel's largest magnitude becomes
CHANNELS_PER_BLOCK = 256  # a head is never held whole in float32


def check_scheme(scheme: str | None, targets: Sequence[int]) -> None:
    """Raises unless `--quantize` names a scheme that every target supports."""
    if scheme is not None and scheme not in LARGEST:
        raise InputError(f"--quantize takes {' or '.join(LARGEST)}, not {scheme!r}.")
    if scheme == "fp8" and (old := [f"sm{target}" for target in targets if target < MIN_FP8]):
        raise InputError(
            f"fp8 needs sm{MIN_FP8} (Ada) or later, and this build is for {', '.join(old)}. "
            "Use --quantize int8."
        )


def quantized(weight: Weight, scheme: str, dtype: str) -> tuple[Weight, Weight]:
    """For [out, in]: codes [in, out] and scales [out] in `dtype`, whose product is nearly its transpose.

    TensorRT fuses 8-bit weights into a matmul only in that layout. It would copy the other on every call.
    """
    outputs, inputs = weight.shape
    blocks = [slice(at, at + CHANNELS_PER_BLOCK) for at in range(0, outputs, CHANNELS_PER_BLOCK)]

    def scales() -> np.ndarray:
        values = weight.load()
        return np.concatenate([_scales(values[block].astype(np.float32), scheme, dtype) for block in blocks])

    def codes() -> np.ndarray:
        values, result = weight.load(), np.empty((inputs, outputs), DTYPES[scheme])
        for block in blocks:
            result[:, block] = _codes(values[block].astype(np.float32), scheme, dtype).T
        return result

    return (
        Weight(f"{weight.name}.{scheme}", (inputs, outputs), codes, scheme),
        Weight(f"{weight.name}.scales", (outputs,), scales, dtype),
    )


def _scales(channels: np.ndarray, scheme: str, dtype: str) -> np.ndarray:
    """In float32. Writing them refuses NaN and overflow, as it does for any weight."""
    floor = 2.0**-24 if dtype == "fp16" else 2.0**-126  # TensorRT wants a positive scale, even for zeros
    return np.maximum(np.abs(channels).max(1) / LARGEST[scheme], floor)


def _codes(channels: np.ndarray, scheme: str, dtype: str) -> np.ndarray:
    """Chosen for the scales as they are stored, so that rounding those adds no error."""
    stored = _scales(channels, scheme, dtype).astype(DTYPES[dtype]).astype(np.float32)
    steps = np.clip(channels / stored[:, None], -LARGEST[scheme], LARGEST[scheme])
    return (np.rint(steps) if scheme == "int8" else steps).astype(DTYPES[scheme])
