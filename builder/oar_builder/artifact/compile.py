"""Compiles a blueprint's networks and kernels, and writes them and its weights into a folder."""

from collections.abc import Callable, Container, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np

from oar_plugins import nvrtc
from oar_plugins.dtypes import DTYPES
from oar_runtime.artifact import WEIGHTS
from oar_runtime.artifact.program import LaunchKernel, Program, RunEngine, Spec
from oar_runtime.artifact.tensor_file import write_tensors
from oar_runtime.errors import InputError

from ..errors import BuildError
from ..graph.blueprint import Blueprint, Engine
from ..graph.weight import Weight
from ..trt.backend import Backend, Plan
from .publish import check_space

Report = Callable[[str], None]


def compile_blueprint(
    blueprint: Blueprint, folder: Path, weights: Container[str], report: Report
) -> dict[str, Any]:
    """Writes the engines and kernels, and returns the fields of the manifest that describe them."""
    backend = blueprint.backend
    architectures = backend.targets or nvrtc.ARCHITECTURES
    engines = compile_engines(blueprint, folder, report)
    compile_kernels(blueprint, folder, architectures, report)
    return {
        "backend": {"name": backend.name, "version": backend.version},
        "targets": list(backend.targets),
        "cuda": nvrtc.version(),
        "kernel_targets": list(architectures),
        "engines": engines,
        "programs": finish_programs(blueprint, engines, weights),
    }


def compile_engine(backend: Backend, engine: Engine) -> Plan:
    return backend.compile(engine.segment.network, engine.segment.profile_shapes(), engine.title)


def compile_engines(blueprint: Blueprint, folder: Path, report: Report) -> dict[str, dict[str, Any]]:
    """Writes each engine's plan and network, and returns what its build log says."""
    (folder / "engines").mkdir()
    engines = {}
    for number, (name, engine) in enumerate(blueprint.engines.items(), 1):
        report(f"Compiling engine {number} of {len(blueprint.engines)} ({engine.title})")
        plan = compile_engine(blueprint.backend, engine)
        (folder / "engines" / f"{name}.plan").write_bytes(plan.data)
        (folder / "engines" / f"{name}.network").write_bytes(engine.network.to_bytes())
        engines[name] = asdict(plan.log)
    return engines


def compile_kernels(blueprint: Blueprint, folder: Path, architectures: Sequence[int], report: Report) -> None:
    """Writes a cubin for each architecture, and the oldest one's PTX for later GPUs."""
    for number, (name, plugin) in enumerate(blueprint.kernels.items(), 1):
        report(f"Compiling kernel {number} of {len(blueprint.kernels)} ({plugin.name})")
        try:
            with ThreadPoolExecutor() as pool:
                results = pool.map(partial(nvrtc.compile_kernel, plugin.source()), architectures)
                compiled = dict(zip(architectures, results, strict=True))
        except RuntimeError as error:
            raise BuildError(f"The {plugin.name} kernel did not compile: {error}") from error
        (folder / "kernels").mkdir(exist_ok=True)
        (folder / "kernels" / f"{name}.ptx").write_bytes(compiled[min(compiled)].ptx)
        for sm, result in compiled.items():
            (folder / "kernels" / f"{name}.sm{sm}.cubin").write_bytes(result.cubin)


def write_weights(blueprint: Blueprint, folder: Path, report: Report) -> None:
    """Writes the weights in their stored types, one tensor at a time."""
    storage = blueprint.storage
    # Widest type first, so that every tensor in the file is aligned for its type.
    names = sorted(storage.weights, key=lambda name: -DTYPES[storage.spec(name).dtype].itemsize)
    specs = {name: storage.spec(name) for name in names}
    total = sum(spec.nbytes for spec in specs.values())
    check_space(folder, total)
    report(f"Writing {total / 1e9:.2f} GB of weights")

    def arrays() -> Iterator[np.ndarray]:
        for name, spec in specs.items():
            yield _converted(storage.weights[name], spec)

    write_tensors(folder / WEIGHTS, specs, arrays())


def _converted(weight: Weight, spec: Spec) -> np.ndarray:
    stored = weight.load()
    with np.errstate(over="ignore"):
        converted = stored.astype(DTYPES[spec.dtype], copy=False)
    if not np.isfinite(converted).all():
        if np.isfinite(stored).all():
            raise InputError(
                f"Tensor {weight.name} has values too large for {spec.dtype}. Build with --dtype bf16."
            )
        raise InputError(f"Tensor {weight.name} holds NaN or infinity. Download the checkpoint again.")
    return converted


def finish_programs(
    blueprint: Blueprint, engines: dict[str, dict[str, Any]], weights: Container[str]
) -> dict[str, Program]:
    """The programs with their costs, as the build logs in `engines` tell them."""
    matrices = {name: engine.network.matrices() for name, engine in blueprint.engines.items()}
    programs = {}
    for name, steps in blueprint.programs.items():
        runs = [step for step in steps if isinstance(step, RunEngine)]
        in_engines = sum(len(engines[step.engine]["kernels"]) for step in runs)
        plugins = sum(isinstance(step, LaunchKernel) for step in steps)
        copied = 2 * sum(  # a copy is written, and then read
            engines[step.engine]["copies"].get(f"in{index}", 0)
            for step in runs
            for index in matrices[step.engine]
            if step.inputs[index].buffer in weights
        )
        costs = in_engines + plugins, blueprint.weight_bytes[name] + copied, copied
        groups = blueprint.fused.get(name, [])
        fused = tuple(chain(*groups)), tuple(map(len, groups))
        programs[name] = Program(tuple(steps), *costs, *fused, blueprint.unfused.get(name))
    return programs
