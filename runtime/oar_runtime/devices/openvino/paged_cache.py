"""The KV cache in the layout that OpenVINO's PagedAttention reads and writes in place: blocks of 32 rows."""

import math
import mmap

import numpy as np

BLOCK_SIZE = 32


class PagedPool:
    """A pool of keys or values, as [block, KV head, row, channel], that is indexed by row as any other buffer is.

    Spare blocks follow the pool's own, for the rows of a sequence that does not lie in whole blocks. They take no
    memory until they are used.
    """

    def __init__(self, shape: tuple[int, ...], dtype: np.dtype, lanes: int) -> None:
        self.rows, kv_heads, head_dim = shape
        self.first_spare = blocks_for(self.rows)
        shape = (2 * self.first_spare + 2 * lanes, kv_heads, BLOCK_SIZE, head_dim)
        # NumPy would ask for huge pages, and so take megabytes for a few rows of each pool.
        memory = mmap.mmap(-1, math.prod(shape) * dtype.itemsize, access=mmap.ACCESS_COPY)
        self.blocks = np.frombuffer(memory, dtype).reshape(shape)

    def __getitem__(self, rows: slice | np.ndarray) -> np.ndarray:
        """A copy of some rows, as [row, KV head, channel]."""
        return self.blocks[self._places(rows)]

    def __setitem__(self, rows: slice | np.ndarray, values: np.ndarray) -> None:
        self.blocks[self._places(rows)] = values

    def _places(self, rows: slice | np.ndarray) -> tuple[np.ndarray, slice, np.ndarray]:
        rows = np.arange(*rows.indices(self.rows)) if isinstance(rows, slice) else rows
        return rows // BLOCK_SIZE, slice(None), rows % BLOCK_SIZE


def blocks_for(rows: int) -> int:
    return -(-rows // BLOCK_SIZE)


class BlockTables:
    """The blocks of one step's sequences.

    A branch's own rows do not go on from its parent's last block. So they, and the rest of that block, are copied to
    spare blocks before the step, and its new rows are copied back after it.
    """

    def __init__(self, pools: list[PagedPool]) -> None:
        self._pools, self._spare = pools, pools[0].first_spare
        self._new: list[
            tuple[np.ndarray, np.ndarray]
        ] = []  # rows of the pool, and the spare rows that stand in

    def add(self, start: int, shared: int, shared_start: int, cached: int, end: int) -> list[int]:
        """The blocks of a sequence's slots below `end`, of which those from `cached` on are new."""
        first, offset = divmod(shared_start if shared else start, BLOCK_SIZE)
        in_place = 0 if offset else min(shared, cached) // BLOCK_SIZE if shared else blocks_for(end)
        spare = self.take_spare(blocks_for(end) - in_place)
        if spare:
            slots = np.arange(in_place * BLOCK_SIZE, end)
            rows = slots + np.where(slots < shared, shared_start, start)
            copies, old = spare[0] * BLOCK_SIZE + np.arange(len(slots)), slots < cached
            for pool in self._pools:
                pool[copies[old]] = pool[rows[old]]
            self._new.append((rows[~old], copies[~old]))
        return [*range(first, first + in_place), *spare]

    def take_spare(self, count: int) -> range:
        self._spare += count
        return range(self._spare - count, self._spare)

    def copy_back(self) -> None:
        for rows, copies in self._new:
            for pool in self._pools:
                pool[rows] = pool[copies]
