"""Attention for decode and verify steps, whose cost follows the live length of the KV cache."""

from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from .plugin import ANY, Param, Plugin
from .state import MAX_ROWS, ROW, words

BLOCKS_WANTED = 264  # two for each multiprocessor of an H100


@dataclass(frozen=True)
class Attention(Plugin):
    """Rotates each row's query and key, caches its key and value, and attends within its lane.

    The rows of one lane must have consecutive slots, in any order, and none that it shares with another.
    An unused row gives zeros.
    """

    name = "attention"
    threads = 128
    _max_rows = MAX_ROWS
    headers: ClassVar[tuple[str, ...]] = ("common.cuh", "attention.cuh")
    dtype: str
    heads: int
    kv_heads: int
    head_dim: int
    interleaved: bool  # rotary pairs channels 2i and 2i + 1, not i and i + head_dim / 2
    scale: float
    normed: bool = False  # each query and key head gets an RMSNorm, whose weights are one more parameter
    norm_first: bool = False  # before rotation, not after it
    epsilon: float = 0.0
    norm_offset: float = 0.0  # added to the norms' weights
    unrotated: int = 0  # each head's last channels. If that is all of them, there are no tables.

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.head_dim not in (16, 32, 64, 128, 256):
            raise ValueError(f"attention takes heads of size 16, 32, 64, 128 or 256, not {self.head_dim}")
        if self.rotary_dim not in (0, 16, 32, 64, 128, 256) or self.unrotated < 0:
            raise ValueError(
                f"attention takes a rotary size of 0, or 16 to 256 by doubling, not {self.rotary_dim}"
            )
        if self.heads % self.kv_heads or self.heads > 8 * self.kv_heads:
            raise ValueError(f"attention takes 1 to 8 heads a KV head, not {self.heads} over {self.kv_heads}")

    @property
    def rotary_dim(self) -> int:
        return self.head_dim - self.unrotated

    @property
    def grid(self) -> tuple[int, int, int]:
        splits = -(-BLOCKS_WANTED // (self.rows * self.kv_heads))
        return (self.rows, self.kv_heads, 1 + min(max(splits, 8), 96))

    @property
    def params(self) -> tuple[Param, ...]:
        tables = ("cosines", "sines") if self.rotary_dim else ()
        pool = (ANY, self.kv_heads, self.head_dim)
        norms = [Param("norms", "in", self.dtype, (2, self.head_dim))] if self.normed else []
        return (
            Param("qkv", "in", self.dtype, (self.rows, (self.heads + 2 * self.kv_heads) * self.head_dim)),
            Param("rows", "in", "int32", (self.rows, words(ROW))),
            *(Param(name, "in", "fp32", (ANY, self.rotary_dim // 2), lookup=True) for name in tables),
            *norms,
            Param("keys", "update", self.dtype, pool),
            Param("values", "update", self.dtype, pool),
            Param("output", "out", self.dtype, (self.rows, self.heads * self.head_dim)),
            Param("partials", "workspace", "fp32", (self.rows, self.heads, self.grid[2], self.head_dim + 2)),
            Param("arrivals", "workspace", "int32", (self.rows, self.kv_heads)),
        )

    def twin(self, qkv: np.ndarray, rows: np.ndarray, *rest: np.ndarray) -> None:
        *weights, keys, values, output = rest
        start, slot, visible, position, seat, shared, shared_start = rows.T
        heads = qkv.astype(np.float32, copy=False).reshape(self.rows, -1, self.head_dim)
        rotated = heads[:, : -self.kv_heads]
        if self.normed and self.norm_first:
            rotated = self._normalize(rotated, weights[-1])
        if self.rotary_dim:
            rotated = self._rotate(rotated, weights[0][position, None], weights[1][position, None])
        if self.normed and not self.norm_first:
            rotated = self._normalize(rotated, weights[-1])
        live = visible > 0
        keys[(start + slot)[live]] = rotated[live, self.heads :]
        values[(start + slot)[live]] = heads[live, -self.kv_heads :]

        queries = self._as_multiplied(rotated[:, : self.heads]) * np.float32(self.scale)
        queries = queries.reshape(self.rows, self.kv_heads, -1, self.head_dim)
        output[~live] = 0
        for lane in set(seat[live].tolist()):  # a lane's rows read its KV cache together
            mine = np.flatnonzero(live & (seat == lane))
            one, length = mine[0], visible[mine].max()
            seen: slice | np.ndarray = slice(start[one], start[one] + length)
            if shared[one]:
                slots = np.arange(length)
                seen = slots + np.where(slots < shared[one], shared_start[one], start[one])
            output[mine] = self._attend(queries[mine], keys[seen], values[seen], visible[mine])

    def _as_multiplied(self, queries: np.ndarray) -> np.ndarray:
        return queries

    def _attend(
        self, queries: np.ndarray, keys: np.ndarray, values: np.ndarray, visible: np.ndarray
    ) -> np.ndarray:
        """`queries` are [row, KV head, group, channel]. BLAS reads the KV cache where it lies."""
        keys, values = (x.astype(np.float32, copy=False).swapaxes(0, 1) for x in (keys, values))
        queries = queries.swapaxes(0, 1)
        if len(visible) == 1:  # GEMVs, which spare BLAS a copy of the KV cache
            scores = (keys[:, None, None] @ queries[..., None])[..., 0]
        else:
            scores = queries.reshape(self.kv_heads, -1, self.head_dim) @ keys.mT
            scores = scores.reshape(*queries.shape[:3], -1)
            for row, count in enumerate(visible):
                scores[:, row, :, count:] = -np.inf
        scores -= scores.max(-1, keepdims=True)
        weights = np.exp(scores, out=scores)
        if len(visible) > 1 and np.isfinite(values[:, visible.min() :]).all():
            mixed = (weights.reshape(self.kv_heads, -1, keys.shape[1]) @ values).reshape(queries.shape)
        else:  # row by row, a value that is not finite stays hidden from the rows before it
            mixed = np.empty_like(queries)
            for row, count in enumerate(visible):
                mixed[:, row] = (weights[:, row, :, None, :count] @ values[:, None, :count])[:, :, 0]
        return (mixed / weights.sum(-1, keepdims=True)).swapaxes(0, 1).reshape(len(visible), -1)

    def _normalize(self, x: np.ndarray, norms: np.ndarray) -> np.ndarray:
        weights = (norms.astype(np.float32) + self.norm_offset).repeat([self.heads, self.kv_heads], 0)
        return x / np.sqrt(np.square(x).mean(-1, keepdims=True) + np.float32(self.epsilon)) * weights

    def _rotate(self, x: np.ndarray, cos: np.ndarray, sin: np.ndarray) -> np.ndarray:
        half, end = self.rotary_dim // 2, self.rotary_dim
        first, second = np.s_[0:end:2, 1:end:2] if self.interleaved else np.s_[:half, half:end]
        rotated = x.copy()
        rotated[..., first] = x[..., first] * cos - x[..., second] * sin
        rotated[..., second] = x[..., second] * cos + x[..., first] * sin
        return rotated
