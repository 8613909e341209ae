"""Random models through the builder and the runtime, against transformers and against themselves."""

from typing import Any
from unittest import mock

import numpy as np

from oar_builder.build import Settings, build
from oar_runtime import DeviceError, Engine
from oar_runtime.devices.cuda.tensorrt import import_library
from tests.support import scripted
from tests.support.families import FAMILIES
from tests.support.oracle import assert_close, forced_trace, noise_image
from tests.support.pp_doclayout import write_detector

from . import Bench, SkippedError
from .builds import Model, artifact, best_kernels, build_together, checkpoint, flagship, small_models

IMAGE, TEXT = noise_image(211, 157), "Read this."
TOLERANCE = {"fp32": 2e-4, "bf16": 4e-2}  # of the largest logit; float32 sums run in another order on a GPU


def tensorrt_loads(bench: Bench) -> None:
    try:
        bench.note("version", import_library(bench.backend).__version__)
    except DeviceError as error:
        raise SkippedError(str(error)) from error
    with Engine.load(artifact(bench, Model("glm-ocr")), "cuda") as engine:
        bench.note("tokens", engine.generate(IMAGE, max_new_tokens=4).token_ids)
        device: Any = engine._device
        bench.note("programs in graphs", sorted(device._graphs))
        assert set(device._graphs) == {name for name, program in device.programs.items() if program.static}, (
            "a static program could not be captured"
        )


def whole_request(bench: Bench) -> None:
    """GLM-OCR at its published size: a request from pixels to tokens, and its teacher-forced logits."""
    bench.note("logit error", _compare(bench, flagship(bench.small)))


def against_transformers(bench: Bench) -> None:
    build_together(bench, models := small_models(bench.small))
    for model in models:
        with bench.part(model.title):
            bench.note(f"{model.title}, logit error", _compare(bench, model))
    if not bench.bundle:  # a detector is one engine, and has nothing of ours to try
        with bench.part("layout"):
            bench.note("layout, regions that agree with the cpu device", _compare_layout(bench))


def _compare(bench: Bench, model: Model) -> float | None:
    family, built, dtype = FAMILIES[model.family], artifact(bench, model), model.dtype
    theirs = family.expected(checkpoint(bench.work, model), [IMAGE], TEXT, 12)
    results = []
    for graph in (False, True):
        with Engine.load(built, "cuda", graph=graph, kernels=best_kernels(built)) as engine:
            ours = forced_trace(engine, [IMAGE], TEXT, theirs.token_ids) if family.causal else None
            results.append(
                engine.generate(
                    IMAGE, prompt=TEXT, max_new_tokens=12, speculation="off", temperature=0, **family.options
                )
            )
    assert results[0].fingerprint == results[1].fingerprint, "graph and eager differ"
    assert dtype != "fp32" or results[1].token_ids == theirs.token_ids, "the greedy ids differ"
    return assert_close(ours.logits, theirs.logits, TOLERANCE[dtype]) if ours else None


def _compare_layout(bench: Bench) -> int:
    write_detector(bench.work / "layout", 3)
    detector, found = (
        build(Settings(str(bench.work / "layout"), backend=bench.backend)),
        [],
    )
    for device in ("cpu", "cuda"):
        with Engine.load(artifact(bench, Model("glm-ocr", "fp32")), device) as engine:
            chosen: Any = engine._detectors.choose(detector, None)
            found.append(chosen.detect(IMAGE))
    assert found[0] and [region.label for region in found[0]] == [region.label for region in found[1]]
    on_cpu, on_gpu = ([region.box for region in regions] for regions in found)
    np.testing.assert_allclose(on_gpu, on_cpu, atol=1)  # pixels; on a GPU a detector computes in TF32
    return len(found[0])


def speculation(bench: Bench) -> None:
    """No drafter or lane may change a token in float32, or a bit on the fused steps."""
    requests: dict[str, dict[str, Any]] = {
        "penalties": {"repetition_penalty": 1.3, "frequency_penalty": 0.2, "no_repeat_ngram_size": 3},
        "sampled": {"temperature": 0.9, "top_k": 40, "top_p": 0.95, "seed": 1},
    }
    drafting = {"glm-ocr": "mtp"}
    if not bench.small:
        requests["a full KV cache past position 4,096"] = {"prompt": "x" * 4500, "max_new_tokens": 999}
        drafting |= {"hunyuan-ocr": "dflash", "hpd-parsing": "mtp", "xiaomi-ocr": "lookup"}
    for model in (Model(name, dtype) for dtype in ("bf16", "fp32") for name in drafting):
        built = artifact(bench, model)
        with Engine.load(built, "cuda", kernels=best_kernels(built)) as engine:
            for title, options in requests.items():
                with bench.part(part := f"{model.title}, {title}"):
                    bench.note(
                        f"{part}: accepted", _speculate(engine, drafting[model.family], options, bench.small)
                    )


def _speculate(engine: Engine, drafter: Any, options: dict[str, Any], small: bool) -> dict[str, int]:
    stops = engine.processor.stop_tokens
    options = {"max_new_tokens": 8 if small else 48, "banned_token_ids": stops, "loop_guard": False} | options
    image = noise_image(56, 56)
    plain = engine.generate(image, speculation="off", **options)
    results = {
        mode: engine.generate(image, speculation=mode, **options) for mode in (drafter, "lookup", "auto")
    }
    results["lanes"] = engine.generate([noise_image(90, 60), image, noise_image(30, 70)], **options)[1]
    for title, right in scripted.FORCED.items():
        with mock.patch(
            *scripted.forcing(plain.token_ids, right, engine.artifact.manifest.buffers["logits"].shape[1])
        ):
            results[title] = engine.generate(image, speculation="lookup", **options)
    for title, result in results.items():
        assert result.token_ids == plain.token_ids, f"{title} drafts changed a token"
        exact = engine.kernels.name == "fused"
        np.testing.assert_allclose(result.logprobs, plain.logprobs, rtol=0, atol=0 if exact else 1e-3)
    return {title: result.stats.accepted for title, result in results.items()}
