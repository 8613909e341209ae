"""A matmul in 8-bit arithmetic (W8A8): weights scaled for each output channel, and activations for each row."""

import functools

import numpy as np

from .library import TYPES, Value, cast, core, floats, integers, op, ov

LARGEST = 127
TINY = 1e-12  # so that a row of zeros has a scale
SCALING = ("elementwise", "normalization")  # the operations that may multiply by a constant


def matmul(x: Value, weight: np.ndarray) -> Value:
    """[..., in] by [out, in], in the form that OpenVINO turns into an integer matmul."""
    return _matmul(x, weight, LARGEST // 2 if _saturates() else LARGEST)


def kept_in_place(x: Value) -> Value:
    """The same values, behind an operation that OpenVINO's 8-bit passes do not look through.

    In 2026.5 they take any product with a constant for a dequantisation, and move it past reshapes and gathers wrongly.
    """
    return op.maximum(cast(floats(-3e38), x.get_element_type()), x)


def _matmul(x: Value, weight: np.ndarray, largest_weight: int) -> Value:
    weight = weight.astype(np.float32)
    scales = np.abs(weight).max(1, keepdims=True) / largest_weight + TINY
    codes = op.constant(np.rint(weight / scales).astype(np.int8))
    x = cast(x, TYPES["fp32"])
    peaks = op.add(op.reduce_max(op.absolute(x), integers([-1]), True), floats(TINY))
    limits = [floats(limit) for limit in (-(LARGEST + 1) / LARGEST, 1) * 2]
    rounded = op.fake_quantize(op.divide(x, peaks), *limits, 256)
    product = op.matmul(rounded, op.multiply(cast(codes, TYPES["fp32"]), floats(scales)), False, True)
    return op.multiply(product, peaks)


@functools.cache
def _saturates() -> bool:
    """Whether this processor adds pairs of products in 16 bits, as those without VNNI do. 7-bit weights fit there."""
    ones, x = np.ones((64, 64), np.float32), op.parameter([-1, 64], TYPES["fp32"])
    model = ov.Model([_matmul(x, ones, LARGEST)], [x])
    compiled = core().compile_model(model, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})
    return not np.allclose(compiled([ones])[0], ones @ ones, rtol=0.01)
