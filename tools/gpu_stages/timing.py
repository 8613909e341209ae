"""GLM-OCR at its published size, with random weights, timed by stage."""

import os
import time
from typing import Any

from oar_runtime import Engine, Result
from oar_runtime.artifact import Artifact
from oar_runtime.bench.floor import StepBytes
from tests.support.oracle import noise_image

from . import Bench
from .builds import artifact, flagship
from .kernels import copy_rate, open_gpu


def tokens_to_time(bench: Bench) -> int:
    return 5 if bench.small else 158


def full_size(bench: Bench) -> None:
    """Random weights agree with no draft, so for MTP this times a round, not a request."""
    built = Artifact.open(artifact(bench, flagship(bench.small)))
    with open_gpu() as gpu:
        rate = copy_rate(gpu, bench.small)
    step = StepBytes.of(built, on_cpu=False)
    bench.note("a step's weights at the copy rate (ms)", step.weights / rate * 1e3)

    images = {"crop": (60, 40)} if bench.small else {"crop": (700, 300), "page": (1700, 2200)}
    tokens = tokens_to_time(bench)

    def options(engine: Engine) -> dict[str, Any]:
        return {
            "banned_token_ids": engine.processor.stop_tokens,
            "max_new_tokens": tokens,
            "loop_guard": False,
        }

    def fastest(engine: Engine, size: tuple[int, int], speculation: Any = "off") -> Result:
        image = noise_image(*size)
        results = [engine.generate(image, speculation=speculation, **options(engine)) for _ in range(3)]
        return min(results, key=lambda result: sum(vars(result.stats.seconds).values()))

    def note_stages(title: str, result: Result) -> None:
        seconds = result.stats.seconds
        bench.note(f"{title} (ms)", {stage: round(1e3 * value, 2) for stage, value in vars(seconds).items()})
        bench.note(f"{title}, a pass (ms)", 1e3 * seconds.decode / result.stats.target_passes)
        floor = result.stats.target_passes * step.mean(result.stats.prompt_tokens, tokens) / rate
        bench.note(f"{title}, fraction of the floor", floor / seconds.decode)

    for title, graph, specialize in (
        ("graph", True, "buckets"),
        ("eager", False, "buckets"),
        ("lazy", True, "lazy"),
    ):
        os.environ["OAR_SPECIALIZE"], started = specialize, time.perf_counter()
        with (
            bench.part(title),
            Engine.load(built.path, "cuda", graph=graph, kernels="fused", image_cache=False) as engine,
        ):
            bench.note(f"{title}, load (s)", time.perf_counter() - started)
            for name, size in images.items():
                note_stages(f"{title}, {name}", result := fastest(engine, size))
                bench.note(f"{title}, {name}, fingerprint", result.fingerprint)
            if title == "graph":
                for speculation in ("mtp", "auto"):
                    note_stages(f"{speculation}, crop", fastest(engine, images["crop"], speculation))
                crops = [noise_image(*images["crop"], seed) for seed in range(2 if bench.small else 16)]
                *_, last = engine.generate(crops, speculation="off", **options(engine))
                passes = last.stats.target_passes
                bench.note(f"{len(crops)} crops, a pass (ms)", 1e3 * last.stats.seconds.decode / passes)
    with bench.part("graph against eager"):
        for name in images:
            assert (
                bench.figures[f"graph, {name}, fingerprint"] == bench.figures[f"eager, {name}, fingerprint"]
            )
