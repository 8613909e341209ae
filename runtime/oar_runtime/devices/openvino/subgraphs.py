"""Cuts programs into subgraphs for OpenVINO, and groups those that share weights into one compiled model.

OpenVINO repacks a matmul's weight once for each compiled model, so programs that share weights must share a model.
"""

import functools
import hashlib
import itertools
from collections.abc import Hashable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any

from oar_plugins import Attention
from oar_plugins.dtypes import HALF_PRECISION
from oar_plugins.experts import ExpertsDown, ExpertsUp

from ...artifact import Artifact
from ...artifact.program import POOLS, TEMPORARY, Copy, LaunchKernel, RunEngine, Step, View

LOWERED = (Attention, ExpertsUp, ExpertsDown)  # the other kernels run as their twins, between subgraphs


@dataclass(eq=False)
class Subgraph:
    """Consecutive steps of a program that one call into OpenVINO computes."""

    steps: list[RunEngine | LaunchKernel]
    inputs: list[View] = field(default_factory=list)  # what it reads where it lies, in order of first use
    outputs: dict[View, int] = field(default_factory=dict)  # each with the id of its computation
    packed: set[str] = field(default_factory=set)  # the weights that OpenVINO repacks for its matmuls

    @property
    def attention(self) -> list[LaunchKernel]:
        return [step for step in self.steps if isinstance(step, LaunchKernel) and _is_attention(step)]

    def covers(self, other: "Subgraph") -> bool:
        """Whether it computes all that another does, from inputs of the same kinds."""
        sizes = [(len(each.inputs), len(each.steps)) for each in (self, other)]
        return sizes[0] == sizes[1] and set() < set(other.outputs.values()) <= set(self.outputs.values())


def reads_and_writes(step: Step) -> tuple[list[View], list[View]]:
    match step:
        case RunEngine():
            return list(step.inputs), list(step.outputs)
        case Copy():
            return [step.source], [step.target]
        case LaunchKernel():
            pairs = list(zip(step.plugin.params, step.args, strict=True))
            reads = [view for param, view in pairs if param.role in ("in", "update")]
            return reads, [view for param, view in pairs if param.role == "out"]


def is_whole_pool(view: View) -> bool:
    """Whether a view is an attention kernel's, of a pool of the KV cache. A network's views are of a few rows."""
    return view.buffer.endswith(POOLS) and isinstance(view.rows, int)


def _is_attention(step: Step) -> bool:
    return isinstance(step, LaunchKernel) and type(step.plugin) is Attention


def _is_lowered(step: Step) -> bool:
    return isinstance(step, RunEngine) or (isinstance(step, LaunchKernel) and type(step.plugin) in LOWERED)


def _outlives(view: View, later: tuple[Step, ...]) -> bool:
    for reads, writes in map(reads_and_writes, later if view.buffer.startswith(TEMPORARY) else ()):
        if any(each.buffer == view.buffer for each in reads + writes):
            return any(each.buffer == view.buffer for each in reads)
    return not view.buffer.startswith(TEMPORARY)


class Partitioner:
    """Cuts an artifact's programs. Equal computations get equal ids, whatever their numbers of rows."""

    def __init__(self, artifact: Artifact, compute_dtype: str, programs: list[str]) -> None:
        self._compute_dtype = compute_dtype
        self.artifact, self.network = artifact, functools.cache(artifact.network)
        self._ids: dict[Hashable, int] = {}
        self._layers = functools.cache(self._describe_layers)
        self.programs = programs
        static = [
            artifact.manifest.programs[name] for name in programs if artifact.manifest.programs[name].static
        ]
        self._decode_matrices = {view.buffer for program in static for view in self._matrices(program.steps)}

    def partition(self, program: str, *, cut_at_attention: bool = False) -> Iterator[Subgraph | Step]:
        """A program as subgraphs, and the steps between them that NumPy computes."""

        def kind(step: Step) -> tuple[bool, bool]:
            return _is_lowered(step), cut_at_attention and _is_attention(step)

        whole, done = self.artifact.manifest.programs[program], 0
        steps = whole.steps
        for (lowered, _), run in itertools.groupby(steps, kind):
            done += len(part := list(run))
            yield from [self._subgraph(part, steps[done:], whole.static)] if lowered else part

    def _matrices(self, steps: Iterable[Step]) -> set[View]:
        engines = [step for step in steps if isinstance(step, RunEngine)]
        return {step.inputs[index] for step in engines for index in self.network(step.engine).matrices()}

    def _is_packed(self, matrix: str, static: bool) -> bool:
        """Whether OpenVINO repacks a matrix once, which a few rows need. Otherwise it is read from the file."""
        dtype = self.artifact.specs[matrix].dtype
        if dtype in HALF_PRECISION and dtype != self._compute_dtype:
            return static  # for many rows, it would keep the matrix in float32
        return matrix in self._decode_matrices

    def _id(self, *description: Hashable) -> int:
        return self._ids.setdefault(description, len(self._ids))

    def _describe_layers(self, engine: str) -> list[tuple[int, list[int]]]:
        network, layers = self.network(engine), []
        for node in network.nodes[len(network.inputs) :]:
            settings = {**node, "inputs": None, "shape": node["shape"][1:], "array": None}
            array = network.arrays[node["array"]].tobytes() if "array" in node else None
            layers.append(
                (self._id(repr(settings), array and hashlib.sha256(array).digest()), node["inputs"])
            )
        return layers

    def _subgraph(self, steps: list[Any], later: tuple[Step, ...], static: bool) -> Subgraph:
        subgraph, known, matrices = Subgraph(steps), dict[View, int](), self._matrices(steps)
        kernels = [step for step in steps if isinstance(step, LaunchKernel)]
        experts = {view for step in kernels if type(step.plugin) is not Attention for view in step.args}

        def read(view: View) -> int:
            dtype, shape = self.artifact.specs[view.buffer]
            is_weight = self.artifact.is_whole_weight(view)
            if view not in known:
                known[view] = self._id(view.buffer if is_weight else len(subgraph.inputs), dtype, shape[1:])
                if (
                    is_weight
                    and view in matrices
                    and view not in experts
                    and self._is_packed(view.buffer, static)
                ):
                    subgraph.packed.add(view.buffer)
                elif not is_weight or view in experts or view in matrices:
                    subgraph.inputs.append(view)
            return known[view]

        written: dict[str, View] = {}
        for step in steps:
            reads, writes = reads_and_writes(step)
            ids = list(map(read, reads))
            if isinstance(step, RunEngine):
                network = self.network(step.engine)
                for layer, sources in self._layers(step.engine):
                    ids.append(self._id(layer, *[ids[source] for source in sources]))
                results = [ids[output] for output in network.outputs]
            else:
                results = [self._id(replace(step.plugin, rows=1), i, *ids) for i in range(len(writes))]
            known |= zip(writes, results, strict=True)
            written |= {view.buffer: view for view in writes}
        subgraph.outputs = {view: known[view] for view in written.values() if _outlives(view, later)}
        return subgraph


# The first is lowered, and the others are the same computation at other numbers of rows.
Branch = list[Subgraph]


def group(subgraphs: list[Subgraph]) -> list[list[Branch]]:
    """The compiled models, each as its branches, with the one that most programs run first."""
    branches: list[Branch] = []
    for subgraph in sorted(subgraphs, key=lambda each: -len(each.outputs)):
        # A graph for a fixed number of rows is faster, so only repacked weights are a reason to share one.
        if branch := next((each for each in branches if subgraph.packed and each[0].covers(subgraph)), None):
            branch.append(subgraph)
        else:
            branches.append([subgraph])

    models: list[list[Branch]] = []
    for branch in branches:
        sharing = [model for model in models if any(branch[0].packed & other[0].packed for other in model)]
        models = [*(model for model in models if model not in sharing), [*itertools.chain(*sharing), branch]]
    return [sorted(model, key=lambda branch: -len(branch)) for model in models]


def is_gated(branches: list[Branch], number: int) -> bool:
    """Whether a branch lies in an `If`, which copies its inputs. The decode step is skipped by having no rows."""
    return len(branches) > 1 and (number > 0 or len(branches[0]) == 1)


def arrange(partitioner: Partitioner) -> tuple[dict[str, list[Subgraph | Step]], list[list[Branch]]]:
    """Each program's parts, and the compiled models.

    Attention in an `If` would write to a copy of the KV cache. So a program that has it there, as a draft model's
    does, is cut at its attention, which then has a model of its own.
    """
    parts = {name: list(partitioner.partition(name)) for name in partitioner.programs}
    while True:
        models = group([part for each in parts.values() for part in each if isinstance(part, Subgraph)])
        gated = [branch for model in models for i, branch in enumerate(model) if is_gated(model, i)]
        misplaced = [subgraph for branch in gated for subgraph in branch if subgraph.attention]
        if not misplaced:
            return parts, models
        for name in (name for name in parts if any(part in misplaced for part in parts[name])):
            parts[name] = list(partitioner.partition(name, cut_at_attention=True))
