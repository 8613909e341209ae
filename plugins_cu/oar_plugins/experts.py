"""A mixture of SwiGLU experts for a few rows, which reads only the experts that the rows choose."""

from dataclasses import dataclass

import numpy as np

from .plugin import Param, Plugin

MAX_EXPERTS = 256  # a thread ranks each
MOST_EXPERTS = MAX_EXPERTS  # its released name


@dataclass(frozen=True)
class _Experts(Plugin):
    """The experts lie side by side, as one wide SwiGLU: the routed ones, and then those that every row takes.

    Each row has its own blocks, so its result depends on no other row. Blocks that read the same weights are
    neighbours in the grid, which leaves it to the L2 cache to fetch an expert once for all of its rows.
    """

    headers = ("common.cuh", "experts.cuh")
    dtype: str
    quantized: bool  # the weights are int8, with a scale for each expert's output channel
    width: int
    inner: int  # of one expert
    routed: int
    top_k: int
    shared: int

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.width % 8 or self.inner % 8:
            raise ValueError(f"experts take widths that 8 divides, not {self.width} and {self.inner}")
        if not 1 <= self.top_k <= self.routed <= MAX_EXPERTS:
            raise ValueError(
                f"experts take a choice among at most {MAX_EXPERTS}, not {self.top_k} of {self.routed}"
            )

    @property
    def slots(self) -> int:
        """The experts that one row takes."""
        return self.top_k + self.shared

    @property
    def total(self) -> int:
        return self.routed + self.shared

    def _weight(self, name: str, shape: tuple[int, int], groups: int) -> list[Param]:
        share = (min(self.rows * self.top_k, self.routed) + self.shared) / self.total
        values = Param(name, "in", "int8" if self.quantized else self.dtype, shape, share=share)
        scales = Param(f"{name}_scales", "in", self.dtype, (shape[0], groups), share=share)
        return [values, scales] if self.quantized else [values]


@dataclass(frozen=True)
class ExpertsUp(_Experts):
    """Routes each row, and gives its experts' activations, each times that expert's share.

    A row takes its `top_k` highest scores, best first. The lowest expert wins a tie, and NaN ranks as +inf.
    A share is the softmax over all the scores, with no renormalising, and 1 for a shared expert.
    """

    name = "experts_up"
    threads = 256

    @property
    def grid(self) -> tuple[int, int, int]:
        return (self.rows, self.slots, self.inner // 8)

    @property
    def params(self) -> tuple[Param, ...]:
        shape = (self.total * self.inner, self.width)
        return (
            Param("x", "in", self.dtype, (self.rows, self.width)),
            Param("scores", "in", "fp32", (self.rows, self.routed)),
            *self._weight("gate", shape, 1),
            *self._weight("up", shape, 1),
            Param("chosen", "out", "int32", (self.rows, self.slots)),
            Param("hidden", "out", self.dtype, (self.rows, self.slots, self.inner)),
        )

    def twin(self, x: np.ndarray, scores: np.ndarray, *rest: np.ndarray) -> None:
        *weights, chosen, hidden = rest
        best = np.argsort(-np.where(np.isnan(scores), np.inf, scores), kind="stable")[:, : self.top_k]
        chosen[:, : self.top_k], chosen[:, self.top_k :] = best, range(self.routed, self.total)
        powers = np.exp(scores - scores.max(1, keepdims=True))
        shares = np.ones(chosen.shape, np.float32)
        shares[:, : self.top_k] = np.take_along_axis(powers, best, 1) / powers.sum(1, keepdims=True)
        for expert in np.unique(chosen):
            rows, slots = np.nonzero(chosen == expert)
            mine = [weight[expert * self.inner : (expert + 1) * self.inner] for weight in weights]
            gate, up = (_matmul(x[rows], *part) for part in (mine[: len(mine) // 2], mine[len(mine) // 2 :]))
            hidden[rows, slots] = gate / (1 + np.exp(-gate)) * up * shares[rows, slots, None]


@dataclass(frozen=True)
class ExpertsDown(_Experts):
    """Sums the chosen experts' down projections, in float32 and in a fixed order."""

    name = "experts_down"
    threads = 128

    @property
    def grid(self) -> tuple[int, int, int]:
        return (self.rows, self.width // 2, 1)

    @property
    def params(self) -> tuple[Param, ...]:
        return (
            Param("chosen", "in", "int32", (self.rows, self.slots)),
            Param("hidden", "in", self.dtype, (self.rows, self.slots, self.inner)),
            *self._weight("down", (self.width, self.total * self.inner), self.total),
            Param("output", "out", self.dtype, (self.rows, self.width)),
        )

    def twin(self, chosen: np.ndarray, hidden: np.ndarray, *rest: np.ndarray) -> None:
        *weights, output = rest
        sums = np.zeros(output.shape, np.float32)
        for expert in np.unique(chosen):
            rows, slots = np.nonzero(chosen == expert)
            mine = [weight.reshape(self.width, self.total, -1)[:, expert] for weight in weights]
            sums[rows] += _matmul(hidden[rows, slots], *mine)
        output[:] = sums


def _matmul(x: np.ndarray, weight: np.ndarray, scales: np.ndarray | None = None) -> np.ndarray:
    """[row, in] by [out, in], whose scales are [out, 1]."""
    y = x.astype(np.float32, copy=False) @ weight.astype(np.float32, copy=False).T
    return y if scales is None else y * scales.astype(np.float32).T
