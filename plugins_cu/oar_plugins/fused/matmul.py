"""The fused step's linear layer, and the kernel for the few row operations that no linear layer takes in."""

import math
from dataclasses import dataclass

import numpy as np

from ..dtypes import DTYPES
from ..plugin import ANY, MAX_SHARED_BYTES, Param, Plugin
from ..state import MAX_ROWS

THREADS, BLOCK_ROWS = 256, 16
MAX_BLOCKS = 256  # each takes several tiles in turn, so that it norms its rows only once
MAX_NORM_WIDTH = 8192  # a block holds a row in registers


@dataclass(frozen=True)
class Matmul(Plugin):
    """A linear layer on tensor cores, with the norms before it and the activation or residual add after it.

    It is batch-invariant: a row's result has the same bits whatever the other rows are.
    """

    name = "matmul"
    _max_rows = MAX_ROWS
    threads = THREADS
    headers = ("common.cuh", "fused.cuh", "mma.cuh", "norm.cuh")
    overlaps = True
    dtype: str
    inputs: int
    outputs: int
    output_dtype: str
    padding: int = 0  # channels that the weight has after the outputs
    quantized: bool = False  # the weight is int8 and [in, out], with a scale for each output
    # The prologue.
    post_normed: bool = False  # x gets an RMSNorm and is added to `residual`, which gives `summed`
    normed: bool = False  # that, or else x, gets a norm
    centered: bool = False  # which is a LayerNorm, not an RMSNorm
    epsilon: float = 0.0
    norm_offset: float = 0.0  # added to the norms' weights
    keeps_normed: bool = False
    # The epilogue.
    biased: bool = False
    gated: bool = False  # SwiGLU. An int8 weight holds the gate's channels and then the up projection's.
    gelu: bool = False
    sigmoid_gate: bool = False  # the result is its sigmoid times `operand`
    added: bool = False  # `operand` is added to it

    def __post_init__(self) -> None:
        super().__post_init__()
        _check_rows(self.name, self.dtype, self.inputs)
        if self.quantized and (channels := self.outputs + self.padding) % 4:
            raise ValueError(f"matmul takes int8 weights whose outputs 4 divides, not {channels}")
        if self.normed and not self.can_norm(self.inputs):
            raise ValueError(f"matmul cannot hold 16 normed rows of {self.inputs} in shared memory")
        if (self.post_normed or self.centered or self.keeps_normed) and not self.normed:
            raise ValueError("matmul takes a residual, a LayerNorm or a normed output only with a norm")
        if self.gated + self.gelu + self.sigmoid_gate > 1 or (self.sigmoid_gate and self.added):
            raise ValueError("matmul takes one activation and one operand")
        if self.gated and self.biased:
            raise ValueError("matmul takes no bias with SwiGLU")

    @staticmethod
    def can_norm(inputs: int) -> bool:
        partial_sums = THREADS // 32 * BLOCK_ROWS * 33 * 4
        return BLOCK_ROWS * _staged_row_bytes(inputs) + partial_sums <= MAX_SHARED_BYTES

    @property
    def grid(self) -> tuple[int, int, int]:
        tiles = math.ceil(self.outputs / (32 if self.quantized else 16))
        return (math.ceil(self.rows / BLOCK_ROWS), math.ceil(tiles / math.ceil(tiles / MAX_BLOCKS)), 1)

    @property
    def shared_bytes(self) -> int:
        return min(self.rows, BLOCK_ROWS) * _staged_row_bytes(self.inputs) if self.normed else 0

    @property
    def params(self) -> tuple[Param, ...]:
        dtype, quantized, row = self.dtype, self.quantized, (self.inputs,)
        before, after = (self.rows, self.inputs), (self.rows, self.outputs)
        channels = (self.outputs + self.padding) * (2 if quantized and self.gated else 1)
        present = [
            (True, Param("x", "in", dtype, before)),
            (self.post_normed, Param("post_norm_weight", "in", dtype, row)),
            (self.post_normed, Param("residual", "in", dtype, before)),
            (self.normed, Param("norm_weight", "in", dtype, row)),
            (self.centered, Param("norm_bias", "in", dtype, row)),
            (quantized, Param("weight", "in", "int8", (self.inputs, channels))),
            (quantized, Param("scales", "in", self.output_dtype, (channels,))),
            (not quantized, Param("weight", "in", dtype, (channels, self.inputs))),
            (not quantized and self.gated, Param("up_weight", "in", dtype, (channels, self.inputs))),
            (self.biased, Param("bias", "in", dtype, (channels,))),
            (self.added or self.sigmoid_gate, Param("operand", "in", dtype, after)),
            (self.post_normed, Param("summed", "out", dtype, before)),
            (self.keeps_normed, Param("normed", "out", dtype, before)),
            (True, Param("output", "out", self.output_dtype, after)),
        ]
        return tuple(param for wanted, param in present if wanted)

    def twin(self, *arrays: np.ndarray) -> None:
        given = {param.name: array for param, array in zip(self.params, arrays, strict=True)}
        wide = {name: array.astype(np.float32) for name, array in given.items()}
        x, settings = wide["x"], (self.epsilon, self.norm_offset, self.dtype)
        if self.post_normed:
            branch = _normalized(x, wide["post_norm_weight"], None, *settings)
            given["summed"][...] = x = _rounded(wide["residual"] + branch, self.dtype)
        if self.normed:
            x = _normalized(x, wide["norm_weight"], wide.get("norm_bias"), *settings)
        if self.keeps_normed:
            given["normed"][...] = x

        if self.quantized:
            y = x @ wide["weight"] * wide["scales"]
        else:
            y = np.hstack([x @ wide[name].T for name in ("weight", "up_weight") if name in wide])
        y += wide.get("bias", 0)
        if self.gated:
            gate, up = np.hsplit(y, 2)
            y = gate * _sigmoid(gate) * up
        y = y[:, : self.outputs]
        if self.gelu:
            y = y * (1 + np.vectorize(math.erf)(y / math.sqrt(2))) / 2
        given["output"][...] = (
            _sigmoid(y) * wide["operand"] if self.sigmoid_gate else y + wide.get("operand", 0)
        )


@dataclass(frozen=True)
class NormRows(Plugin):
    """Looks up, scales and norms each row and adds a residual, each only if asked. It rounds as `Matmul` does."""

    name = "norm_rows"
    threads = THREADS
    headers = ("common.cuh", "fused.cuh", "norm.cuh")
    overlaps = True
    dtype: str
    width: int
    gathered: bool = False  # x is a table, and `indices` names its rows
    scale: float = 1.0
    normed: bool = False
    centered: bool = False  # a LayerNorm, not an RMSNorm
    epsilon: float = 0.0
    norm_offset: float = 0.0
    added: bool = False
    before: int = 0  # columns of the output that it leaves alone, on each side
    after: int = 0

    def __post_init__(self) -> None:
        super().__post_init__()
        for width in (self.width, self.before, self.after):
            _check_rows(self.name, self.dtype, width)
        if self.width > MAX_NORM_WIDTH:
            raise ValueError(f"norm_rows takes rows of up to {MAX_NORM_WIDTH} channels, not {self.width}")

    @property
    def params(self) -> tuple[Param, ...]:
        dtype, rows, whole = self.dtype, (self.rows, self.width), self.before + self.width + self.after
        present = [
            (self.gathered, Param("x", "in", dtype, (ANY, self.width), lookup=True)),
            (not self.gathered, Param("x", "in", dtype, rows)),
            (self.gathered, Param("indices", "in", "int32", (self.rows,))),
            (self.normed, Param("norm_weight", "in", dtype, (self.width,))),
            (self.centered, Param("norm_bias", "in", dtype, (self.width,))),
            (self.added, Param("residual", "in", dtype, rows)),
            (True, Param("output", "out" if whole == self.width else "update", dtype, (self.rows, whole))),
        ]
        return tuple(param for wanted, param in present if wanted)

    def twin(self, *arrays: np.ndarray) -> None:
        given = {param.name: array for param, array in zip(self.params, arrays, strict=True)}
        x = given["x"][given["indices"]] if self.gathered else given["x"]
        x = _rounded(x.astype(np.float32) * np.float32(self.scale), self.dtype)
        if self.normed:
            settings = (self.epsilon, self.norm_offset, self.dtype)
            x = _normalized(x, given["norm_weight"].astype(np.float32), given.get("norm_bias"), *settings)
        given["output"][:, self.before : self.before + self.width] = x + given.get("residual", 0)


def _check_rows(kernel: str, dtype: str, width: int) -> None:
    if dtype not in ("bf16", "fp16"):
        raise ValueError(f"{kernel} takes bf16 or fp16, not {dtype}")
    if width % 8:
        raise ValueError(f"{kernel} takes rows whose width 8 divides, not {width}")


def _staged_row_bytes(inputs: int) -> int:
    return 2 * ((inputs + 31) // 64 * 64 + 32)


def _rounded(x: np.ndarray, dtype: str) -> np.ndarray:
    return x.astype(DTYPES[dtype]).astype(np.float32)


def _sigmoid(x: np.ndarray) -> np.ndarray:
    return (1 + np.tanh(x / 2)) / 2


def _normalized(
    x: np.ndarray, weight: np.ndarray, bias: np.ndarray | None, epsilon: float, offset: float, dtype: str
) -> np.ndarray:
    """A LayerNorm if there is a bias, and otherwise an RMSNorm."""
    x = x if bias is None else x - x.mean(-1, keepdims=True)
    x = x / np.sqrt(np.square(x).mean(-1, keepdims=True) + np.float32(epsilon)) * (weight + offset)
    return _rounded(x if bias is None else x + bias, dtype)
