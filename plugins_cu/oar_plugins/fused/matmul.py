"""The fused step's linear layer, and the kernel for the few row operations that no linear layer takes in."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..dtypes import DTYPES, HALF_PRECISION
from ..plugin import ANY, Param, Plugin, persistent_grid
from ..state import MAX_ROWS

THREADS, BLOCK_ROWS = 256, 16
NORMED_ROWS = 4  # that a block takes if it norms them. For more, a launch of `NormRows` first is faster.
# What a block of a persistent kernel asks for. Two fit in an H100's multiprocessor, and three do not.
SHARED_BYTES = 96 * 1024 + 512
SPAN = 512  # the inputs in a tile of weights
MAX_PROLOGUE_WIDTH = 2592  # of the rows that a matmul norms
MAX_NORM_WIDTH = 8192  # a block holds a row in registers


@dataclass(frozen=True)
class Matmul(Plugin):
    """A linear layer on tensor cores, with the norms before it and the activation or residual add after it.

    It is batch-invariant: a row's result has the same bits whatever the other rows are.
    """

    name = "matmul"
    _max_rows = MAX_ROWS
    threads = THREADS
    headers = ("common.cuh", "fused.cuh", "mma.cuh", "norm.cuh", "weight_tiles.cuh")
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
            raise ValueError(f"matmul norms rows of up to {MAX_PROLOGUE_WIDTH} channels, not {self.inputs}")
        if (self.post_normed or self.centered or self.keeps_normed) and not self.normed:
            raise ValueError("matmul takes a residual, a LayerNorm or a normed output only with a norm")
        if self.gated + self.gelu + self.sigmoid_gate > 1 or (self.sigmoid_gate and self.added):
            raise ValueError("matmul takes one activation and one operand")
        if self.gated and self.biased:
            raise ValueError("matmul takes no bias with SwiGLU")

    @staticmethod
    def can_norm(inputs: int) -> bool:
        return inputs <= MAX_PROLOGUE_WIDTH

    @property
    def constants(self) -> dict[str, Any]:
        return super().constants | {
            "block_rows": self._block_rows,
            "tile": self._tile,
            "stages": self._stages,
        }

    @property
    def blocks_per_sm(self) -> int:
        """One block leaves room for the next kernel's. Several blocks of rows are bound by L2, and need both."""
        return 1 if self.rows <= self._block_rows else 2

    @property
    def grid(self) -> tuple[int, int, int]:
        return persistent_grid(math.ceil(self.rows / self._block_rows), self.blocks_per_sm)

    @property
    def shared_bytes(self) -> int:
        return SHARED_BYTES

    @property
    def _block_rows(self) -> int:
        return NORMED_ROWS if self.normed else BLOCK_ROWS

    @property
    def _tile(self) -> int:
        """The output channels that a block takes at a time. In int8, 32 fill a sector, if every block gets some."""
        if self.quantized:
            return 32 if self.outputs >= 3072 and not self.gated else 16
        return 8 if self.gated else 16

    @property
    def _columns(self) -> int:
        return self._tile * (2 if self.gated else 1)

    @property
    def _tile_bytes(self) -> int:
        return self._columns * SPAN * (1 if self.quantized else 2)

    @property
    def _row_bytes(self) -> int:
        """A row's shared memory, for the warps' sums, and for the row once normed."""
        return 4 * (THREADS // 32 * self._columns + 8) + 2 * self.inputs * self.normed

    @property
    def _stages(self) -> int:
        """As many tiles of weights as fit. One cubin serves every row count, so this must not depend on it."""
        return (SHARED_BYTES - self._block_rows * self._row_bytes) // self._tile_bytes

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
    post_normed: bool = False  # as in `Matmul`

    def __post_init__(self) -> None:
        super().__post_init__()
        for width in (self.width, self.before, self.after):
            _check_rows(self.name, self.dtype, width)
        if self.width > MAX_NORM_WIDTH:
            raise ValueError(f"norm_rows takes rows of up to {MAX_NORM_WIDTH} channels, not {self.width}")
        if self.post_normed and self.added:
            raise ValueError("norm_rows adds its residual either before the norm or after it")

    @property
    def params(self) -> tuple[Param, ...]:
        dtype, rows, whole = self.dtype, (self.rows, self.width), self.before + self.width + self.after
        present = [
            (self.gathered, Param("x", "in", dtype, (ANY, self.width), lookup=True)),
            (not self.gathered, Param("x", "in", dtype, rows)),
            (self.gathered, Param("indices", "in", "int32", (self.rows,))),
            (self.post_normed, Param("post_norm_weight", "in", dtype, (self.width,))),
            (self.normed, Param("norm_weight", "in", dtype, (self.width,))),
            (self.centered, Param("norm_bias", "in", dtype, (self.width,))),
            (self.added or self.post_normed, Param("residual", "in", dtype, rows)),
            (self.post_normed, Param("summed", "out", dtype, rows)),
            (True, Param("output", "out" if whole == self.width else "update", dtype, (self.rows, whole))),
        ]
        return tuple(param for wanted, param in present if wanted)

    def twin(self, *arrays: np.ndarray) -> None:
        given = {param.name: array for param, array in zip(self.params, arrays, strict=True)}
        x = given["x"][given["indices"]] if self.gathered else given["x"]
        x = _rounded(x.astype(np.float32) * np.float32(self.scale), self.dtype)
        settings = (self.epsilon, self.norm_offset, self.dtype)
        if self.post_normed:
            branch = _normalized(x, given["post_norm_weight"].astype(np.float32), None, *settings)
            given["summed"][...] = x = _rounded(given["residual"] + branch, self.dtype)
        if self.normed:
            x = _normalized(x, given["norm_weight"].astype(np.float32), given.get("norm_bias"), *settings)
        given["output"][:, self.before : self.before + self.width] = x + (
            given["residual"] if self.added else 0
        )


def _check_rows(kernel: str, dtype: str, width: int) -> None:
    if dtype not in HALF_PRECISION:
        raise ValueError(f"{kernel} takes bf16 or fp16, not {dtype}")
    if width % 8:
        raise ValueError(f"{kernel} takes rows whose width 8 divides, not {width}")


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
