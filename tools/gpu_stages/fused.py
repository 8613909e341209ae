"""Fused steps at the published sizes: what `auto` makes of them, and their distance from the floor."""

from typing import Any

from oar_runtime import Engine
from oar_runtime.bench.floor import StepBytes
from oar_runtime.devices.cuda.probe import Probe

from . import Bench
from .builds import Model, artifact, build_together, flagship, timed_models
from .kernels import copy_rate

PROGRAMS = ("decode", "verify_4", "verify", "lanes", "lanes_64", "draft", "draft_next", "lanes_draft")


def steps(bench: Bench) -> None:
    """Each time is of one graph replay, by CUDA events. A fused step has no engine, so no stand-in is in it."""
    for quantize in (None,) if bench.small else (None, "int8"):
        _check_and_time(bench, quantize or "bf16", flagship(bench.small, quantize), (1500, 4000))


def other_families(bench: Bench) -> None:
    build_together(bench, models := timed_models(bench.small))
    for model in models:
        _check_and_time(bench, model.family, model, (1500,))


def _check_and_time(bench: Bench, title: str, model: Model, lengths: tuple[int, ...]) -> None:
    with bench.part(title):
        with Engine.load(artifact(bench, model), "cuda") as engine:
            bench.note(f"{title}, auto", ": ".join(engine.kernels))
            device: Any = engine._device
            with device.active():
                _time(bench, title, device, (100,) if bench.small else lengths)
        assert engine.kernels.name == "fused", engine.kernels.reason


def _time(bench: Bench, title: str, device: Any, lengths: tuple[int, ...]) -> None:
    step, rate = StepBytes.of(device.artifact, on_cpu=False), copy_rate(device.gpu, bench.small)
    programs = [name for name in PROGRAMS if name in device.programs and device.programs[name].fused]
    for fused in (True,) if bench.bundle else (True, False):
        device.use_steps(fused=fused)
        for keys in lengths:
            probe, name = Probe(device, keys), f"{title}, {'fused' if fused else 'TensorRT'}, {keys} keys"
            times = {program: probe.milliseconds(program, 1 if bench.small else 30) for program in programs}
            floor = (step.weights + keys * step.cache_per_token) / rate * 1e3
            bench.note(f"{name} (ms)", {program: round(value, 4) for program, value in times.items()})
            bench.note(f"{name}, decode's fraction of the floor", floor / times["decode"])
            bench.note(f"{name}, verify over decode", times["verify"] / times["decode"])
