"""Every family against transformers, on a small random checkpoint in the published layout."""

from itertools import product

import numpy as np
import pytest

from oar_runtime import Engine
from oar_runtime.devices.openvino import library
from tests.support.families import FAMILIES
from tests.support.oracle import assert_close, forced_trace, noise_image

TEXT = "Read this, please: é日本"
TOKENS = 12
DEVICES = ("cpu", "cuda", "openvino")
IMAGES = {
    "odd": [noise_image(211, 157)],  # its rows span several prefill chunks of 16
    "thin": [noise_image(20, 301)],
    "two": [noise_image(70, 126, 1), noise_image(190, 99, 2)],
    "none": [],
}


def for_families(names, cases, quick):
    """Each family with each case. `make test` takes the `quick` ones, for one layout of each architecture."""
    parameters = [
        pytest.param(name, *case, marks=() if family.quick and quick(name, *case) else pytest.mark.slow)
        for name, family in FAMILIES.items()
        for case in cases
    ]
    return pytest.mark.parametrize(["name", *names], parameters, indirect=[n for n in names if n == "device"])


def expected(checkpoint, name, images):
    if len(images) > FAMILIES[name].max_images:
        pytest.skip("it takes one image")
    return FAMILIES[name].expected(checkpoint(name), images, TEXT, TOKENS)


@for_families(
    ["images", "device"], list(product(IMAGES, DEVICES)), lambda _, images, on: images == "odd" or on == "cpu"
)
def test_float32_gives_the_same_logits_and_greedy_ids(artifact, checkpoint, name, images, device):
    theirs = expected(checkpoint, name, IMAGES[images])
    with Engine.load(artifact(name), device) as engine:
        request = dict(images=IMAGES[images], prompt=TEXT, max_new_tokens=TOKENS, temperature=0)
        assert engine.prepare(None, **request).prompt.ids.tolist() == theirs.prompt_ids
        if FAMILIES[name].causal:
            assert_close(
                forced_trace(engine, IMAGES[images], TEXT, theirs.token_ids).logits, theirs.logits, 2e-5
            )
        result = engine.generate(**request, **FAMILIES[name].options)
    assert result.token_ids == theirs.token_ids
    assert len(set(result.token_ids)) > 1 or len(result.token_ids) == 1


@for_families([], [()], lambda name: True)
def test_a_chunk_boundary_falls_inside_the_image(artifact, name):
    with Engine.load(artifact(name), "cpu") as engine:
        rows = engine.prepare(IMAGES["odd"][0], prompt=TEXT).prompt.image_rows
    assert ((rows[15:-1:16] >= 0) & (rows[16::16] >= 0)).any()


@for_families([], [()], lambda name: False)
def test_a_page_is_parsed(artifact, name):
    with Engine.load(artifact(name), "cpu") as engine:
        (page,) = engine.parse(IMAGES["odd"][0], layout=None, max_new_tokens=4, **FAMILIES[name].options)
    assert page.error is None and page.blocks
    assert [(answer.task, answer.tokens > 0) for answer in page.raw] == [("page", True)]


@for_families(
    ["device", "kernels"],
    [*product(DEVICES, ["auto"]), ("openvino", "tensorrt")],
    lambda name, *_: name == "glm-ocr",
)
def test_bf16_is_close_and_really_rounds(artifact, checkpoint, name, device, kernels):
    if not FAMILIES[name].causal:
        pytest.skip("its own tests compare its logits")
    theirs = expected(checkpoint, name, IMAGES["odd"])
    with Engine.load(
        artifact(name, dtype="bf16"), device, rounding=device == "cpu", kernels=kernels
    ) as engine:
        ours = forced_trace(engine, IMAGES["odd"], TEXT, theirs.token_ids)
    rounds = device != "openvino" or library.has_bf16()  # without those instructions it computes in float32
    rounds |= name == "nemotron-parse"  # it is published in float32, so the build rounds its weights
    assert (assert_close(ours.logits, theirs.logits, 4e-2) > 1e-4) == rounds


@for_families([], [()], lambda name: name == "glm-ocr")
def test_graph_and_eager_fingerprints_are_equal(artifact, name, cuda):
    results = []
    for graph in (True, False):
        before = cuda.calls["cuGraphLaunch"]
        with Engine.load(artifact(name), "cuda", graph=graph) as engine:
            results.append(
                engine.generate(
                    IMAGES["odd"][0],
                    max_new_tokens=TOKENS,
                    speculation="off",
                    seed=0,
                    **FAMILIES[name].options,
                )
            )
        assert (cuda.calls["cuGraphLaunch"] > before) == graph
    assert results[0].fingerprint == results[1].fingerprint
    np.testing.assert_array_equal(results[0].logprobs, results[1].logprobs)
