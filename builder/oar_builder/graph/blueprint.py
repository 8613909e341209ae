"""All the programs of one artifact, and the distinct networks and kernels that they need."""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import chain

from oar_plugins import Plugin
from oar_runtime.artifact.network import Network
from oar_runtime.artifact.program import TEMPORARY, Copy, LaunchKernel, RunEngine, Spec, Step, View, views

from ..errors import BuildError
from ..trt.backend import Backend
from ..trt.readback import read_back
from ..trt.segment import Profile, Segment
from .fusion import UnfusibleError, fused_steps
from .program import ProgramBuilder, Storage


@dataclass(frozen=True)
class Engine:
    """A TensorRT network that is to be compiled to one plan."""

    title: str  # the first program to use it
    segment: Segment
    network: Network


class Blueprint:
    """An artifact's programs, buffers and weights, defined but not yet compiled."""

    def __init__(self, backend: Backend, dtype: str, quantize: str | None = None) -> None:
        self.backend, self.storage, self.quantize = backend, Storage(dtype), quantize
        self.programs: dict[str, list[Step]] = {}
        self.fused: dict[str, list[list[Step]]] = {}  # for each of a program's steps
        self.unfused: dict[str, str] = {}  # why a program has no fused steps
        self.weight_bytes: dict[str, int] = {}
        self.engines: dict[str, Engine] = {}
        self._builders: dict[str, ProgramBuilder] = {}
        self._buffer_names: dict[str, dict[str, str]] = {}  # of each program's temporaries

    @property
    def kernels(self) -> dict[str, Plugin]:
        steps = chain(*self.programs.values(), *chain(*self.fused.values()))
        return {step.kernel: step.plugin for step in steps if isinstance(step, LaunchKernel)}

    @contextmanager
    def program(self, name: str, **dims: Profile) -> Iterator[ProgramBuilder]:
        """Defines a program from what the `with` block does. `dims` bounds each row count that varies."""
        builder = ProgramBuilder(name, self.backend, self.storage, dims)
        # A tower is bound by arithmetic, so fewer bytes would buy only error.
        if not name.startswith("vision"):
            builder.quantize = self.quantize
        yield builder
        steps = [self._close(step, name) if isinstance(step, Segment) else step for step in builder.steps]
        self._buffer_names[name] = names = self._share_temporaries(steps, builder.temporaries, TEMPORARY)
        self.programs[name] = [_renamed(step, names) for step in steps]
        self._builders[name] = builder
        self.weight_bytes[name] = sum(self._weight_bytes(step, dims) for step in steps)

    @contextmanager
    def fusing(self) -> Iterator[None]:
        """Gives the programs of fixed size that are defined inside it fused steps: all of them, or none."""
        known = set(self.programs)
        yield
        builders = {
            name: each for name, each in self._builders.items() if name not in known and not each.dims
        }
        buffers = dict(self.storage.buffers)
        try:
            fused = {name: fused_steps(builder) for name, builder in builders.items()}
        except UnfusibleError as error:
            self.storage.buffers = buffers
            self.unfused |= dict.fromkeys(builders, str(error))
        else:
            for name, groups in fused.items():  # what crosses a cut lies in the same buffer in both lists
                names = self._buffer_names[name]
                inner = {each: spec for each, spec in builders[name].temporaries.items() if each not in names}
                names = names | self._share_temporaries(list(chain(*groups)), inner, f"{TEMPORARY}.fused")
                self.fused[name] = [[_renamed(step, names) for step in group] for group in groups]

    def _close(self, segment: Segment, title: str) -> RunEngine:
        if not segment.outputs:
            raise BuildError(
                f"A stretch of {title} computes nothing that is used. Remove it from the recipe."
            )
        network = read_back(segment)
        name = network.digest()
        self.engines.setdefault(name, Engine(title, segment, network))
        return RunEngine(name, tuple(segment.inputs), tuple(segment.outputs))

    def _share_temporaries(self, steps: list[Step], specs: Mapping[str, Spec], prefix: str) -> dict[str, str]:
        """Each temporary's buffer. Those of one shape take turns, but never within the step that frees one."""
        last_use = {view.buffer: index for index, step in enumerate(steps) for view in views(step)}
        busy: dict[Spec, set[str]] = defaultdict(set)
        names: dict[str, str] = {}
        for index, step in enumerate(steps):
            used = [name for name in dict.fromkeys(view.buffer for view in views(step)) if name in specs]
            for temporary in (name for name in used if name not in names):
                dtype, shape = spec = specs[temporary]
                stem = f"{prefix}.{dtype}.{'x'.join(map(str, shape))}"
                candidates = (f"{stem}.{number}" for number in range(len(busy[spec]) + 1))
                names[temporary] = next(name for name in candidates if name not in busy[spec])
                busy[spec].add(names[temporary])
                self.storage.declare(names[temporary], dtype, *shape)
            for temporary in (name for name in used if last_use[name] == index):
                busy[specs[temporary]].remove(names[temporary])
        return names

    def _weight_bytes(self, step: Step, dims: Mapping[str, Profile]) -> int:
        """Of a table that is only looked up, just the rows that are taken."""
        weights = {
            view.buffer: self.storage.spec(view.buffer)
            for view in views(step)
            if view.buffer in self.storage.weights
        }
        total = 0
        if isinstance(step, LaunchKernel):
            for param, view in zip(step.plugin.params, step.args, strict=True):
                if spec := weights.get(view.buffer):
                    rows = step.plugin.rows if param.lookup else spec.shape[0] * param.share
                    total += round(rows * spec.row_bytes)
        elif isinstance(step, RunEngine):
            network = self.engines[step.engine].network
            lookups = network.lookups()
            max_rows = max((profile[2] for name, profile in dims.items() if name != "past"), default=1)
            for index, view in enumerate(step.inputs):
                if spec := weights.get(view.buffer):
                    shapes = [
                        [max_rows if n < 0 else n for n in node["shape"]] for node in lookups.get(index, [])
                    ]
                    taken = sum(Spec(spec.dtype, (math.prod(shape),)).nbytes for shape in shapes)
                    total += min(taken or spec.nbytes, spec.nbytes)
            total += sum(array.nbytes for array in network.arrays.values() if array.size > 256)
        return total


def _renamed(step: Step, names: Mapping[str, str]) -> Step:
    def rename(*group: View) -> tuple[View, ...]:
        return tuple(view._replace(buffer=names.get(view.buffer, view.buffer)) for view in group)

    match step:
        case RunEngine():
            return replace(step, inputs=rename(*step.inputs), outputs=rename(*step.outputs))
        case LaunchKernel():
            return replace(step, args=rename(*step.args))
        case Copy():
            return Copy(*rename(step.source, step.target))
