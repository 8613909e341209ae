"""Programs: straight lists of steps over named buffers. The builder writes them and devices run them."""

import hashlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import islice
from typing import Any, NamedTuple

from oar_plugins import Plugin, from_description
from oar_plugins.dtypes import nbytes

ALIGNMENT = 256  # bytes; TensorRT demands it of every address that it is given
MAX_LANES = 16  # sequences in a batch
POOLS = (".keys", ".values")  # how the names of the KV cache's buffers end
STATES = ".states"  # and those of recurrent state, which an artifact declares for one lane
TEMPORARY = "temporary"  # how the names begin of buffers whose contents do not outlive a run
IMAGE_CACHE = "image_cache"  # the buffer that a device adds, as large as `image_rows`, for recent images
SELF_TEST = "self_test"  # the program that tries TensorRT's float32 matmuls, and its buffers' prefix

Dims = Mapping[str, int]


class Spec(NamedTuple):
    """The type and shape of a buffer or weight."""

    dtype: str
    shape: tuple[int, ...]

    @property
    def nbytes(self) -> int:
        return nbytes(self.dtype, self.shape)

    @property
    def row_bytes(self) -> int:
        return nbytes(self.dtype, self.shape[1:])


class View(NamedTuple):
    """Consecutive rows of a buffer or weight. A string names a number that is given for each run."""

    buffer: str
    start: int | str
    rows: int | str

    def span(self, dims: Dims) -> slice:
        start = dims[self.start] if isinstance(self.start, str) else self.start
        return slice(start, start + (dims[self.rows] if isinstance(self.rows, str) else self.rows))


@dataclass(frozen=True)
class RunEngine:
    """A step that runs a TensorRT engine."""

    engine: str
    inputs: tuple[View, ...]
    outputs: tuple[View, ...]


@dataclass(frozen=True)
class LaunchKernel:
    """A step that launches one of our kernels. It stores the launch shape, so a later release may tune its own."""

    kernel: str
    plugin: Plugin
    args: tuple[View, ...]
    grid: tuple[int, int, int]
    threads: int
    shared_bytes: int = 0
    overlaps: bool = False
    blocks_per_sm: int = 0  # if not 0, the kernel is persistent, and a GPU fits the grid to itself

    @property
    def rows(self) -> int:
        return self.plugin.rows

    @classmethod
    def of(cls, plugin: Plugin, args: tuple[View, ...]) -> "LaunchKernel":
        name = f"{plugin.name}-{hashlib.sha256(plugin.source().encode()).hexdigest()[:8]}"
        shape = plugin.grid, plugin.threads, plugin.shared_bytes, plugin.overlaps, plugin.blocks_per_sm
        return cls(name, plugin, args, *shape)


@dataclass(frozen=True)
class Copy:
    """A step that copies rows between buffers."""

    source: View
    target: View


Step = RunEngine | LaunchKernel | Copy


def views(step: Step) -> tuple[View, ...]:
    """Everything that a step reads or writes."""
    match step:
        case RunEngine():
            return step.inputs + step.outputs
        case LaunchKernel():
            return step.args
        case Copy():
            return (step.source, step.target)


@dataclass(frozen=True)
class Program:
    """The steps of one pass, such as `prefill` or `decode`, and what a run costs."""

    steps: tuple[Step, ...]
    launches: int  # GPU kernels in one run: those in TensorRT's build log, and ours
    weight_bytes: int  # read by one run at its largest size
    copied_bytes: int = 0  # the part of those that TensorRT spends on copying or widening weights
    fused: tuple[Step, ...] = ()  # the same work over the same buffers, by our kernels alone
    fused_counts: tuple[int, ...] = ()  # how many of those do the work of each of `steps`
    unfused: str | None = None  # why a program of the decode step has no such list

    @property
    def static(self) -> bool:
        """Whether every run is the same, so that it can be captured in a graph."""
        spans = (view[1:] for step in self.steps for view in views(step))
        return not any(isinstance(number, str) for span in spans for number in span)

    def pairs(self) -> Iterator[tuple[Step, tuple[Step, ...]]]:
        """Each step, and the fused steps that turn the same inputs into the same outputs."""
        fused = iter(self.fused)
        for step, count in zip(self.steps, self.fused_counts, strict=False):
            yield step, tuple(islice(fused, count))

    def to_json(self) -> dict[str, Any]:
        steps = [_step_to_json(step) for step in self.steps]
        return {**vars(self), "steps": steps, "fused": [_step_to_json(step) for step in self.fused]}

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> "Program":
        steps, fused = (tuple(map(_step_from_json, each)) for each in (data["steps"], data.get("fused", ())))
        costs = data["launches"], data["weight_bytes"], data.get("copied_bytes", 0)
        return cls(steps, *costs, fused, tuple(data.get("fused_counts", ())), data.get("unfused"))


def _step_to_json(step: Step) -> dict[str, Any]:
    match step:
        case RunEngine():
            return {"engine": step.engine, "inputs": step.inputs, "outputs": step.outputs}
        case LaunchKernel():
            shape = {"grid": step.grid, "threads": step.threads}
            shape |= {"shared_bytes": step.shared_bytes, "overlaps": step.overlaps}
            shape |= {"blocks_per_sm": step.blocks_per_sm}
            return {"kernel": step.kernel, "plugin": step.plugin.describe(), "args": step.args, **shape}
        case Copy():
            return {"copy": step.source, "to": step.target}


def _step_from_json(data: dict[str, Any]) -> Step:
    def listed(key: str) -> tuple[View, ...]:
        return tuple(View(*view) for view in data[key])

    if "engine" in data:
        return RunEngine(data["engine"], listed("inputs"), listed("outputs"))
    if "kernel" in data:
        plugin = from_description(data["plugin"])
        shape = tuple(data["grid"]), data["threads"], data.get("shared_bytes", 0), data.get("overlaps", False)
        return LaunchKernel(data["kernel"], plugin, listed("args"), *shape, data.get("blocks_per_sm", 0))
    return Copy(View(*data["copy"]), View(*data["to"]))
