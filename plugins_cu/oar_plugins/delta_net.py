"""The gated delta net: a recurrence that takes the place of attention, with state of a fixed size.

Each value head has a matrix M, [value channel, key channel], which a row advances and then reads:

    M = decay * M;  delta = beta * (value - M @ key);  M += outer(delta, key);  answer = M @ query

Query, key and value come through a short causal convolution, whose inputs wait in a ring at their slots.
"""

from dataclasses import dataclass

import numpy as np

from .plugin import ANY, STATE_IN, Param, Plugin
from .state import ROW, STATE, record, words

STEP_ROWS = 16
RING = 20  # as in delta_net.cuh
BLOCK = 32  # rows that a twin takes at once, as matmuls
NEGLIGIBLE = -50  # the logarithm of a decay; below it lie denormal numbers, which are slow

PAST = Param("past", "in", "int32", (1,))
LAST = Param("last", "in", "int32", (1,))


@dataclass(frozen=True)
class _DeltaKernel(Plugin):
    """A row of `mixed` is the queries, keys and values, the output's gate z, and each value head's b and a."""

    headers = ("common.cuh", "delta_net.cuh")
    dtype: str
    key_heads: int
    value_heads: int
    head_dim: int
    taps: int  # of the convolution

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.head_dim not in (32, 64, 128):
            raise ValueError(f"the delta net takes heads of size 32, 64 or 128, not {self.head_dim}")
        if self.value_heads % self.key_heads or self.value_heads % 4:
            raise ValueError(
                "the delta net takes a number of value heads that 4 and the key heads divide, "
                f"not {self.value_heads} over {self.key_heads}"
            )
        if not 2 <= self.taps <= 1 + RING - STEP_ROWS:
            raise ValueError(f"the delta net takes a convolution of 2 to 5 taps, not {self.taps}")

    @property
    def value_width(self) -> int:
        return self.value_heads * self.head_dim

    @property
    def convolved(self) -> int:
        return 2 * self.key_heads * self.head_dim + self.value_width

    def _params(self, *names: str) -> tuple[Param, ...]:
        heads, size = self.value_heads, self.head_dim
        known = (
            Param("mixed", "in", self.dtype, (self.rows, self.convolved + self.value_width + 2 * heads)),
            Param("taps", "in", self.dtype, (self.taps, 1, self.convolved)),
            Param("rates", "in", "fp32", (2, heads)),  # A_log, then dt_bias
            Param("ring", "update", self.dtype, (ANY, RING, self.convolved)),  # by lane, like the next three
            Param("matrices", "update", "fp32", (ANY, heads, size, size)),
            Param("marks", "update", "int32", (ANY, heads)),  # the first slot that a matrix lacks
            Param("journal", "update", "fp32", (ANY, heads, STEP_ROWS, 2 * size + 4)),
        )
        return tuple(param for name in names for param in known if param.name == name)

    def _convolve(self, mixed: np.ndarray, taps: np.ndarray, ring: np.ndarray, first_slot: int) -> np.ndarray:
        """[row, head, channel]: unit queries, scaled; unit keys; and values."""
        before = np.arange(first_slot - self.taps + 1, first_slot)
        inputs = np.concatenate([ring[before % RING], mixed[:, : self.convolved]]).astype(
            np.float32, copy=False
        )
        inputs[: self.taps - 1][before < 0] = 0
        x = sum(tap * inputs[i : i + len(mixed)] for i, tap in enumerate(taps.astype(np.float32)))
        heads = _silu(np.asarray(x)).reshape(len(mixed), -1, self.head_dim)
        unit = heads[:, : 2 * self.key_heads]
        unit /= np.sqrt(np.square(unit).sum(-1, keepdims=True) + 1e-6)
        unit[:, : self.key_heads] *= self.head_dim**-0.5
        return heads

    def _gates(self, mixed: np.ndarray, rates: np.ndarray) -> np.ndarray:
        """[row, head, 2]: the decay's logarithm, and beta."""
        b, a = np.split(mixed[:, -2 * self.value_heads :].astype(np.float32), 2, 1)
        return np.stack([-np.exp(rates[0]) * np.logaddexp(a + rates[1], 0), 1 / (1 + np.exp(-b))], -1)

    def _delta_rule(self, matrix: np.ndarray, heads: np.ndarray, gates: np.ndarray) -> tuple[np.ndarray, ...]:
        """The keys, deltas and answers of some rows, each [head, row, channel]. The matrix stays as it is."""
        queries, keys, values = np.split(heads.swapaxes(0, 1), [self.key_heads, 2 * self.key_heads])
        queries, keys = (x.repeat(self.value_heads // self.key_heads, 0) for x in (queries, keys))
        (log_decay, beta), count = gates.T, len(heads)
        total = log_decay.cumsum(1, np.float64)
        asked = np.stack([keys, queries], 2).reshape(self.value_heads, 2 * count, -1)
        # A row reads the matrix as it was, and each row before it, both faded by the decays since.
        shape = (self.value_heads, count, 2, -1)
        old = (matrix @ asked.mT).mT.reshape(shape) * _fade(total)[..., None, None]
        new = (asked @ keys.mT).reshape(shape) * _fade(total[:, :, None] - total[:, None])[:, :, None]
        deltas, answers = np.empty((2, *values.shape), np.float32)
        for row in range(count):
            read = old[:, row] + new[:, row, :, :row] @ deltas[:, :row]
            deltas[:, row] = beta[:, row, None] * (values[:, row] - read[:, 0])
            answers[:, row] = read[:, 1] + new[:, row, 1, row, None] * deltas[:, row]
        return keys, deltas, answers


@dataclass(frozen=True)
class DeltaNet(_DeltaKernel):
    """A decode step: the convolution, the delta rule, then each head's RMSNorm times SiLU(z).

    A lane's rows are neighbours, with rising slots. They go to its journal and not into its matrices; the next
    step replays those below its own first slot, and so drops rejected drafts. An unused row gives zeros.
    """

    name = "delta_net"
    threads = 256
    _max_rows = STEP_ROWS
    epsilon: float

    @property
    def grid(self) -> tuple[int, int, int]:
        return (self.rows, self.value_heads, 1)

    @property
    def params(self) -> tuple[Param, ...]:
        return (
            *self._params("mixed"),
            Param("rows", "in", "int32", (self.rows, words(ROW))),
            *self._params("taps", "rates"),
            Param("norm", "in", "fp32", (self.head_dim,)),
            *self._params("ring", "matrices", "marks", "journal"),
            Param("output", "out", self.dtype, (self.rows, self.value_width)),
        )

    def twin(self, mixed: np.ndarray, rows: np.ndarray, *rest: np.ndarray) -> None:
        taps, rates, norm, ring, matrices, marks, journal, output = rest
        _, slots, visible, _, seats, *_ = rows.T
        size, output[:] = self.head_dim, 0
        for seat in set(seats[visible > 0].tolist()):
            mine = np.flatnonzero((visible > 0) & (seats == seat))
            inputs, first = mixed[mine], slots[mine[0]]
            keys, deltas = journal[seat, ..., :size], journal[seat, ..., size : 2 * size]
            log_decay = journal[seat, ..., 2 * size]
            if (kept := min(first - marks[seat, 0], STEP_ROWS)) > 0:
                _advance(matrices[seat], keys[:, :kept], deltas[:, :kept], log_decay[:, :kept])
            marks[seat] = first

            heads, gates = self._convolve(inputs, taps, ring[seat], first), self._gates(inputs, rates)
            ring[seat, slots[mine] % RING] = inputs[:, : self.convolved]
            keys[:, : len(mine)], deltas[:, : len(mine)], x = self._delta_rule(matrices[seat], heads, gates)
            log_decay[:, : len(mine)] = gates.T[0]
            x = x / np.sqrt(np.square(x).mean(-1, keepdims=True) + self.epsilon) * norm
            z = inputs[:, self.convolved : self.convolved + self.value_width].astype(np.float32)
            output[mine] = x.swapaxes(0, 1).reshape(z.shape) * _silu(z)


@dataclass(frozen=True)
class DeltaNetPrepare(_DeltaKernel):
    """A prefill chunk's queries, keys, values and gates. It takes rows 0 to `last`, from slot `past` on."""

    name = "delta_net_prepare"
    threads = 128

    @property
    def grid(self) -> tuple[int, int, int]:
        return (-(-self.rows // 4), -(-self.convolved // (8 * self.threads)), 1)

    @property
    def params(self) -> tuple[Param, ...]:
        return (
            *self._params("mixed"),
            STATE_IN,
            PAST,
            LAST,
            *self._params("taps", "rates", "ring"),
            Param("convolved", "out", "fp32", (self.rows, self.convolved)),
            Param("gates", "out", "fp32", (self.rows, self.value_heads, 2)),
        )

    def twin(self, mixed: np.ndarray, state: np.ndarray, *rest: np.ndarray) -> None:
        (past,), (last,), taps, rates, rings, convolved, gates = rest
        ring, mixed = rings[record(state, STATE)["seat"]], mixed[: last + 1]
        convolved[: last + 1] = self._convolve(mixed, taps, ring, past).reshape(last + 1, -1)
        gates[: last + 1] = self._gates(mixed, rates)
        kept = np.arange(last + 1)[1 - self.taps :]
        ring[(past + kept) % RING] = mixed[kept, : self.convolved]


@dataclass(frozen=True)
class DeltaNetScan(_DeltaKernel):
    """The delta rule over a prepared chunk, up to the answers before their norm. Slot 0 starts from zeros."""

    name = "delta_net_scan"
    threads = 128

    @property
    def grid(self) -> tuple[int, int, int]:
        return (self.head_dim // 16, self.value_heads, 1)

    @property
    def params(self) -> tuple[Param, ...]:
        return (
            Param("convolved", "in", "fp32", (self.rows, self.convolved)),
            Param("gates", "in", "fp32", (self.rows, self.value_heads, 2)),
            STATE_IN,
            PAST,
            LAST,
            *self._params("matrices", "marks"),
            Param("output", "out", "fp32", (self.rows, self.value_heads, self.head_dim)),
        )

    def twin(self, convolved: np.ndarray, gates: np.ndarray, state: np.ndarray, *rest: np.ndarray) -> None:
        (past,), (last,), matrices, marks, output = rest
        seat, heads = record(state, STATE)["seat"], convolved.reshape(len(convolved), -1, self.head_dim)
        if past == 0:
            matrices[seat] = 0
        for first in range(0, last + 1, BLOCK):
            block = slice(first, min(first + BLOCK, last + 1))
            keys, deltas, answers = self._delta_rule(matrices[seat], heads[block], gates[block])
            _advance(matrices[seat], keys, deltas, gates[block].T[0])
            output[block] = answers.swapaxes(0, 1)
        marks[seat] = past + last + 1


def _advance(matrix: np.ndarray, keys: np.ndarray, deltas: np.ndarray, log_decay: np.ndarray) -> None:
    """Advances [head, value channel, key channel] over rows whose deltas are known."""
    total = log_decay.cumsum(1, np.float64)
    faded = deltas * _fade(total[:, -1:] - total)[..., None]
    matrix *= _fade(total[:, -1, None, None])
    matrix += faded.mT * keys if keys.shape[1] == 1 else faded.mT @ keys  # matmul is slow at outer products


def _fade(log_decay: np.ndarray) -> np.ndarray:
    return np.exp(log_decay.clip(NEGLIGIBLE, 0)).astype(np.float32)


def _silu(x: np.ndarray) -> np.ndarray:
    return x / (1 + np.exp(-x))
