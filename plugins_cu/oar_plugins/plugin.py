"""What every kernel declares: its parameters, its launch shape and its NumPy twin."""

from abc import ABC, abstractmethod
from dataclasses import asdict, dataclass, field, replace
from importlib.resources import files
from typing import Any, ClassVar, Literal

import numpy as np

from . import state

ANY = -1  # a leading dimension that the kernel does not need to know
MAX_SHARED_BYTES = 99 * 1024  # that a block may have on every target
MULTIPROCESSORS = 128  # that a persistent kernel's `grid` assumes. A device launches it for its own number.
PLUGINS: dict[str, Any] = {}  # every kind of kernel, by name


@dataclass(frozen=True)
class Param:
    """One pointer argument. Kernels take what they read first, then what they write.

    A `workspace` is zero at the first launch and belongs to the kernel; the twin does not get it.
    """

    name: str
    role: Literal["in", "out", "update", "workspace"]
    dtype: str
    shape: tuple[int, ...]
    lookup: bool = False  # a table of which each query row reads one row
    share: float = 1.0  # the largest fraction of a weight that one launch reads


STATE_IN = Param("state", "in", "int32", (state.words(state.STATE),))
STATE_UPDATE = Param("state", "update", "int32", STATE_IN.shape)
OPTIONS_IN = Param("options", "in", "int32", (state.words(state.OPTIONS),))
HISTORY_IN = Param("history", "in", "int32", (ANY,))
HISTORY_UPDATE = Param("history", "update", "int32", (ANY,))


@dataclass(frozen=True)
class Plugin(ABC):
    """A kernel at fixed sizes. `kernels/<name>.cu` defines `<name>`.

    Every field but the `launch_fields` becomes an upper-case constant in the source. The row count comes from
    the launch shape or a last `int` argument, so one cubin serves decoding and verification.
    """

    name: ClassVar[str]
    headers: ClassVar[tuple[str, ...]] = ("common.cuh",)
    launch_fields: ClassVar[tuple[str, ...]] = ("rows",)
    overlaps: ClassVar[bool] = False  # whether it may start before the kernel before it has ended
    takes_padding: ClassVar[bool] = False  # whether a prefill chunk that it is part of may be padded
    _max_rows: ClassVar[int | None] = None
    rows: int

    def __init_subclass__(cls) -> None:
        if "name" in vars(cls):
            PLUGINS[cls.name] = cls

    def __post_init__(self) -> None:
        if self.rows < 1:
            raise ValueError(f"{self.name} needs at least one row, not {self.rows}")
        if self._max_rows and self.rows > self._max_rows:
            raise ValueError(f"{self.name} takes 1 to {self._max_rows} rows, not {self.rows}")

    @property
    @abstractmethod
    def params(self) -> tuple[Param, ...]:
        """The kernel's pointer arguments, in order."""

    @property
    def grid(self) -> tuple[int, int, int]:
        return (self.rows, 1, 1)

    @property
    @abstractmethod
    def threads(self) -> int:
        """The threads in a block."""

    @property
    def shared_bytes(self) -> int:
        """The dynamic shared memory of a block."""
        return 0

    @property
    def blocks_per_sm(self) -> int:
        """The blocks on each multiprocessor for a persistent kernel, whose grid may have any y. 0 for others."""
        return 0

    @property
    def constants(self) -> dict[str, Any]:
        return {name: value for name, value in asdict(self).items() if name not in self.launch_fields}

    @abstractmethod
    def twin(self, *arrays: Any, **named: Any) -> None:
        """The NumPy reference, which defines the right answer. Takes the parameters in order, and writes in place."""

    def source(self) -> str:
        """One self-contained translation unit that needs no CUDA header."""
        lines = [f"#define {name.upper()} {_literal(value)}" for name, value in self.constants.items()]
        lines.append(state.declarations())
        for name in (*self.headers, f"{self.name}.cu"):
            lines += [f'#line 1 "{name}"', (files("oar_plugins") / "kernels" / name).read_text("utf-8")]
        return "\n".join(lines)

    def describe(self) -> dict[str, Any]:
        """The name and fields, as a manifest stores them."""
        return {"name": self.name, **asdict(self)}


@dataclass(frozen=True)
class OverLanes(Plugin):
    """A kernel that serves a batch of sequences. The lanes take the rows in order.

    `state` and `options` hold a record for each lane, and `history` has `stride` entries for each.
    """

    lanes: int = field(default=1, kw_only=True)
    stride: int = field(default=0, kw_only=True)

    def __post_init__(self) -> None:
        super().__post_init__()
        if not 1 <= self.lanes <= self.rows:
            raise ValueError(f"{self.name} takes 1 to {self.rows} lanes in its rows, not {self.lanes}")

    def for_each_lane(self, param: Param) -> Param:
        return replace(param, shape=(self.lanes * param.shape[0],))

    def spans(self, states: np.ndarray) -> list[tuple[int, np.void, slice]]:
        """Each lane's number, its state, and its live rows."""
        spans, first = [], 0
        for number, lane in enumerate(states.view(state.STATE)):
            end = first + state.live_rows(lane, self.rows - first)
            spans.append((number, lane, slice(first, end)))
            first = end
        return spans


def persistent_grid(
    x: int, blocks_per_sm: int, multiprocessors: int = MULTIPROCESSORS
) -> tuple[int, int, int]:
    """A grid of `x` by as many blocks as give each multiprocessor `blocks_per_sm`."""
    return x, max(1, blocks_per_sm * multiprocessors // x), 1


def _literal(value: object) -> str:
    if isinstance(value, bool):
        return str(value).lower()
    return f"{value!r}f" if isinstance(value, float) else str(value)
