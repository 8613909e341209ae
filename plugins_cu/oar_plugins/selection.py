"""From logits to tokens: mask, argmax, then sample."""

from dataclasses import dataclass

import numpy as np

from .plugin import ANY, HISTORY_IN, OPTIONS_IN, STATE_IN, OverLanes, Param, Plugin
from .state import ALL_MASKED, NOT_FINITE, OPTIONS

MAX_TOP_LOGPROBS = 20


@dataclass(frozen=True)
class Mask(OverLanes):
    """Applies penalties and bans to the logits. Row i's history includes the i drafts before it.

    The repetition penalty and the n-gram rule count the prompt; presence and frequency do not.
    A NaN or +inf is never masked away.

    A `constrained` one also reads three numbers at the lane's seat in `constraints`: the length below which its stop
    tokens are banned, its first row in `bitmasks`, and its number of rows there, which is 0 with no grammar. A token
    bitmask has a bit set for each allowed token. A row that lacks its bitmask allows none.
    """

    name = "mask"
    threads = 256
    vocab: int
    constrained: bool = False

    @property
    def params(self) -> tuple[Param, ...]:
        constraints = (
            Param("constraints", "in", "int32", (ANY, 3)),
            Param("bitmasks", "in", "int32", (ANY, bitmask_words(self.vocab))),
        )
        return (
            self.for_each_lane(STATE_IN),
            self.for_each_lane(OPTIONS_IN),
            HISTORY_IN,
            *(constraints if self.constrained else ()),
            Param("logits", "update", "fp32", (self.rows, self.vocab)),
            Param("tallies", "workspace", "int32", (self.rows, self.vocab)),
        )

    def twin(
        self,
        state: np.ndarray,
        options: np.ndarray,
        history: np.ndarray,
        logits: np.ndarray,
        *rest: np.ndarray,
    ) -> None:
        *tables, logits = logits, *rest  # a constrained one has its two tables first
        for number, lane, rows in self.spans(state):
            rules = options.view(OPTIONS)[number]
            for i, row in enumerate(logits[rows]):
                _mask(row, history[number * self.stride :][: lane["count"] + i], lane["prompt"], rules)
                if self.constrained:
                    _constrain(row, i, lane, rules, *tables)


def bitmask_words(vocab: int) -> int:
    """The int32 words of one token bitmask."""
    return -(-vocab // 32)


def _constrain(
    row: np.ndarray, index: int, lane: np.void, rules: np.void, constraints: np.ndarray, bitmasks: np.ndarray
) -> None:
    min_count, first, count = constraints[lane["seat"]]
    if lane["count"] + index < min_count:
        stops = rules["stop"][: rules["stop_count"]]
        row[stops[row[stops] < np.inf]] = -np.inf
    if count:
        words = bitmasks[first + index] if index < count else np.zeros_like(bitmasks[0])
        allowed = np.unpackbits(words.view(np.uint8), count=len(row), bitorder="little")
        row[(allowed == 0) & (row < np.inf)] = -np.inf


def _mask(row: np.ndarray, past: np.ndarray, prompt: int, rules: np.void) -> None:
    if (penalty := rules["repetition_penalty"]) != 1:
        row[past] = np.where(row[past] < 0, row[past] * penalty, row[past] / penalty)
    if rules["presence_penalty"] or rules["frequency_penalty"]:
        tokens, counts = np.unique(past[prompt:], return_counts=True)
        row[tokens] -= rules["presence_penalty"] + rules["frequency_penalty"] * counts.astype("f4")
    banned = np.concatenate([rules["banned"][: rules["banned_count"]], _repeats(past, rules)])
    row[banned[row[banned] < np.inf]] = -np.inf


def _repeats(past: np.ndarray, rules: np.void) -> np.ndarray:
    """Tokens that would complete an n-gram which lies within the window."""
    size = int(rules["ngram_size"])
    window = past[-rules["ngram_window"] :]
    if not 0 < size <= len(window):
        return past[:0]
    ngrams = np.lib.stride_tricks.sliding_window_view(window, size)
    followers = ngrams[(ngrams[:, :-1] == past[len(past) - size + 1 :]).all(-1), -1]
    return followers[~np.isin(followers, rules["allowed"][: rules["allowed_count"]])]


@dataclass(frozen=True)
class Argmax(Plugin):
    """Each row's best token, the lowest on a tie, and its log-probability.

    A row with a NaN or +inf gives NOT_FINITE, and a row of -inf gives ALL_MASKED.
    """

    name = "argmax"
    threads = 1024
    headers = ("common.cuh", "logits.cuh")
    vocab: int

    @property
    def params(self) -> tuple[Param, ...]:
        return (
            Param("logits", "in", "fp32", (self.rows, self.vocab)),
            Param("choices", "out", "int32", (self.rows,)),
            Param("logprobs", "out", "fp32", (self.rows,)),
        )

    def twin(self, logits: np.ndarray, choices: np.ndarray, logprobs: np.ndarray) -> None:
        for i, row in enumerate(logits):
            peak = row.max()
            if np.isfinite(peak):
                choices[i], logprobs[i] = row.argmax(), -np.log(np.exp(row - peak).sum())
            else:
                choices[i], logprobs[i] = ALL_MASKED if peak < 0 else NOT_FINITE, 0


@dataclass(frozen=True)
class TopLogprobs(Plugin):
    """The `k` best tokens of each of the first `count` rows, the lowest first on a tie, with their log-probabilities.

    Once no token with a finite logit is left, the places hold ALL_MASKED.
    """

    name = "top_logprobs"
    threads = 1024
    vocab: int
    k: int = MAX_TOP_LOGPROBS

    @property
    def params(self) -> tuple[Param, ...]:
        return (
            Param("count", "in", "int32", (1,)),
            Param("logits", "in", "fp32", (self.rows, self.vocab)),
            Param("top_tokens", "update", "int32", (self.rows, self.k)),
            Param("top_logprobs", "update", "fp32", (self.rows, self.k)),
        )

    def twin(self, count: np.ndarray, logits: np.ndarray, tokens: np.ndarray, logprobs: np.ndarray) -> None:
        for i, row in enumerate(logits[: count[0]]):
            tokens[i], logprobs[i] = ALL_MASKED, 0
            if np.isfinite(peak := row.max()):
                best = np.flatnonzero((row >= np.sort(row)[-self.k :][0]) & (row > -np.inf))
                best = best[np.argsort(-row[best], kind="stable")][: self.k]
                tokens[i, : len(best)] = best
                logprobs[i, : len(best)] = row[best] - peak - np.log(np.exp(row - peak).sum())


@dataclass(frozen=True)
class Sample(OverLanes):
    """Redraws Argmax's choices under temperature, then top-k, then top-p. Ties at a cut all stay in.

    `logprobs` stay those of the logits as given. `confidences` are the chance that the draw had;
    at temperature 0, which leaves the choices alone, they are the plain probability.
    """

    name = "sample"
    threads = 1024
    headers = ("common.cuh", "logits.cuh")
    vocab: int

    @property
    def params(self) -> tuple[Param, ...]:
        return (
            self.for_each_lane(STATE_IN),
            self.for_each_lane(OPTIONS_IN),
            Param("logits", "in", "fp32", (self.rows, self.vocab)),
            Param("choices", "update", "int32", (self.rows,)),
            Param("logprobs", "update", "fp32", (self.rows,)),
            Param("confidences", "out", "fp32", (self.rows,)),
        )

    def twin(
        self,
        state: np.ndarray,
        options: np.ndarray,
        logits: np.ndarray,
        choices: np.ndarray,
        logprobs: np.ndarray,
        confidences: np.ndarray,
    ) -> None:
        confidences[:] = np.where(choices < 0, 0, np.exp(logprobs))
        spans = self.spans(state)
        for i in np.flatnonzero(choices >= 0):
            number, lane, rows = next((span for span in spans if i < span[2].stop), spans[-1])
            rules = options.view(OPTIONS)[number]
            if rules["temperature"] == 0:
                continue
            seed = int(rules["seed_high"]) << 32 | int(rules["seed_low"])
            index = lane["count"] - lane["prompt"] + i - rows.start
            row, peak = logits[i], logits[i, choices[i]]
            kept = np.flatnonzero(row >= _cutoff(row, rules))
            scaled = (row[kept] - peak) / rules["temperature"]
            winner = np.argmax(scaled - np.log(_clocks(seed, index, kept)))
            choices[i] = kept[winner]
            logprobs[i] += row[kept[winner]] - peak
            confidences[i] = np.exp(scaled[winner]) / np.exp(scaled).sum()


def _cutoff(row: np.ndarray, rules: np.void) -> float:
    """The lowest logit that top-k and top-p keep."""
    if rules["top_k"] == 0 and rules["top_p"] >= 1:
        return -np.inf
    ranked = np.sort(row)[::-1]
    if 0 < rules["top_k"] < len(row):
        ranked = ranked[ranked >= ranked[rules["top_k"] - 1]]
    if rules["top_p"] >= 1:
        return ranked[-1]
    mass = np.exp((ranked - ranked[0]) / rules["temperature"]).cumsum(dtype=np.float64)
    return ranked[np.searchsorted(mass, rules["top_p"] * mass[-1])]


def _clocks(seed: int, index: int, tokens: np.ndarray) -> np.ndarray:
    """One exponential variate for each token, fixed by the seed and the index in the output."""
    stream = _mix(_mix(np.array([seed], np.uint64)) + np.uint64(index))
    bits = (_mix(stream + tokens.astype(np.uint64)) >> np.uint64(32)).astype(np.float32)
    return -np.log1p(-np.minimum((bits + 0.5) / 2**32, 1 - 2**-24))


def _mix(x: np.ndarray) -> np.ndarray:
    """The SplitMix64 step."""
    x = x + np.uint64(0x9E3779B97F4A7C15)
    x = (x ^ x >> np.uint64(30)) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ x >> np.uint64(27)) * np.uint64(0x94D049BB133111EB)
    return x ^ x >> np.uint64(31)
