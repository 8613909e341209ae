"""The fused step's attention kernel."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ..attention import Attention
from ..dtypes import DTYPES
from ..plugin import MAX_SHARED_BYTES, Param
from ..state import MAX_ROWS

BLOCK_ROWS = 16  # that one block serves


@dataclass(frozen=True)
class MmaAttention(Attention):
    """`Attention` on tensor cores, for 16-bit types. It reads a lane's keys once for up to 16 of its rows.

    It is batch-invariant: a row's result has the same bits whatever the other rows are. The rows of one lane
    must be neighbours.
    """

    name = "mma_attention"
    threads = 256
    headers = ("common.cuh", "attention.cuh", "fused.cuh", "mma.cuh")
    launch_fields = ("rows", "lanes")
    overlaps = True
    lanes: int = 1  # the maximum that its rows belong to

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.dtype not in ("bf16", "fp16"):
            raise ValueError(f"attention on tensor cores takes bf16 or fp16, not {self.dtype}")
        if (channels := self.heads // self.kv_heads * self.head_dim) > 1024:
            raise ValueError(f"attention on tensor cores takes 1024 query channels a KV head, not {channels}")

    @property
    def tile(self) -> int:
        """The keys that a block takes at a time: as many as fit beside 16 rows of queries."""
        static = 5 * 1024
        return next(n for n in (64, 32, 16) if self._shared_bytes(n, BLOCK_ROWS) + static <= MAX_SHARED_BYTES)

    @property
    def parts(self) -> int:
        """The blocks that share a lane's keys. It must never depend on the rows, the length or the GPU."""
        return min(32, max(8, 128 // self.kv_heads))

    @property
    def constants(self) -> dict[str, Any]:
        return super().constants | {"tile": self.tile, "parts": self.parts, "max_rows": MAX_ROWS}

    @property
    def grid(self) -> tuple[int, int, int]:
        return (self.lanes + (self.rows - self.lanes) // BLOCK_ROWS, self.kv_heads, self.parts)

    @property
    def shared_bytes(self) -> int:
        return self._shared_bytes(self.tile, min(self.rows, BLOCK_ROWS))

    @property
    def params(self) -> tuple[Param, ...]:
        *shared, partials, arrivals = super().params
        return (*shared, replace(partials, shape=(*partials.shape[:-1], self.head_dim + 4)), arrivals)

    def _shared_bytes(self, tile: int, rows: int) -> int:
        """Two tiles of keys and of values, and a query and a tile of scores for each column."""
        columns, head = -(-rows * self.heads // self.kv_heads // 8) * 8, 2 * (self.head_dim + 8)
        return 4 * tile * head + columns * (head + 4 * (tile + 4))

    def _as_multiplied(self, queries: np.ndarray) -> np.ndarray:
        return queries.astype(DTYPES[self.dtype]).astype(np.float32)
