"""The fused step's attention kernel."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ..attention import Attention
from ..dtypes import DTYPES, HALF_PRECISION
from ..plugin import Param, persistent_grid
from ..state import MAX_ROWS
from .matmul import SHARED_BYTES

MAX_COLUMNS = 16  # the rows times the heads that a block serves at once


@dataclass(frozen=True)
class MmaAttention(Attention):
    """`Attention` on tensor cores, for 16-bit types. It reads a lane's keys once for several of its rows.

    It is batch-invariant: a row's result has the same bits whatever the other rows are. The rows of one lane
    must be neighbours, and each must see its own slot.
    """

    name = "mma_attention"
    threads = 256
    headers = ("common.cuh", "attention.cuh", "fused.cuh", "mma.cuh", "query_groups.cuh", "mma_softmax.cuh")
    launch_fields = ("rows", "lanes")
    overlaps = True
    lanes: int = 1  # the maximum that its rows belong to. Manifests store it; the grid does not depend on it.

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.dtype not in HALF_PRECISION:
            raise ValueError(f"attention on tensor cores takes bf16 or fp16, not {self.dtype}")
        if (channels := self.heads // self.kv_heads * self.head_dim) > 1024:
            raise ValueError(f"attention on tensor cores takes 1024 query channels a KV head, not {channels}")

    @property
    def tile(self) -> int:
        """The keys that a block takes at a time."""
        return 64 if self.head_dim > 128 else 128

    @property
    def parts(self) -> int:
        """The shares of a lane's keys that are merged. It must never depend on the rows, the length or the GPU."""
        return 8 if self.kv_heads > 8 else 16

    @property
    def constants(self) -> dict[str, Any]:
        sizes = {"tile": self.tile, "parts": self.parts, "block_rows": self._block_rows}
        return super().constants | sizes | {"max_rows": MAX_ROWS, "shared_bytes": SHARED_BYTES}

    @property
    def blocks_per_sm(self) -> int:
        return 1

    @property
    def grid(self) -> tuple[int, int, int]:
        return persistent_grid(1, self.blocks_per_sm)

    @property
    def shared_bytes(self) -> int:
        return SHARED_BYTES

    @property
    def params(self) -> tuple[Param, ...]:
        *shared, partials, arrivals = super().params
        return (
            *shared,
            replace(partials, shape=(self.rows, self.heads, self.parts, self.head_dim + 4)),
            arrivals,
        )

    @property
    def _block_rows(self) -> int:
        return MAX_COLUMNS * self.kv_heads // self.heads

    def _as_multiplied(self, queries: np.ndarray) -> np.ndarray:
        return queries.astype(DTYPES[self.dtype]).astype(np.float32)
