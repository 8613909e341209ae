"""What takes TensorRT's place on a GPU host without it: the recorded build, and torch for the engines."""

import json
from dataclasses import replace

import pytest

from oar_builder.build import Settings, build
from oar_runtime import Engine
from oar_runtime.artifact import Artifact
from tests.conftest import SMALL
from tests.support.families import FAMILIES
from tests.support.oracle import noise_image
from tools.gpu_stages.recording import playing_back, recording
from tools.gpu_stages.torch_engines import standing_in

NAMES = [
    pytest.param(name, marks=() if name == "jina-ocr" else pytest.mark.slow)  # it has the most operations
    for name, family in FAMILIES.items()
    if family.quick
]


@pytest.mark.parametrize("name", NAMES)
def test_a_played_back_build_is_the_real_one_and_torch_runs_it(
    artifact, checkpoint, cuda, compile_once, tmp_path, name
):
    family, real = FAMILIES[name], Artifact.open(artifact(name))
    settings = Settings(str(checkpoint(name)), family.recipe, **SMALL | family.flags)
    with recording(tmp_path / "bundle", name):
        build(replace(settings, output=tmp_path / "recorded"))
    with playing_back(tmp_path / "bundle", name, 89):
        played = Artifact.open(build(replace(settings, output=tmp_path / "played")))
    assert (played.manifest.programs, played.manifest.buffers) == (
        real.manifest.programs,
        real.manifest.buffers,
    )
    assert played.manifest.files["weights.safetensors"] == real.manifest.files["weights.safetensors"]

    request = dict(prompt="Read", max_new_tokens=6, temperature=0, **family.options)
    with Engine.load(real.path, "cpu") as engine:
        expected = engine.generate(noise_image(211, 157), **request)
    with standing_in(), Engine.load(played.path, "cuda") as engine:
        result = engine.generate(noise_image(211, 157), **request)
    assert result.token_ids == expected.token_ids and cuda.calls["execute_async_v3"] == 0
    assert result.logprobs == pytest.approx(expected.logprobs, abs=1e-4)


def test_a_bundle_from_other_code_is_refused(checkpoint, compile_once, tmp_path):
    settings = Settings(str(checkpoint("glm-ocr")), **SMALL)
    with recording(tmp_path, "old"):
        build(replace(settings, output=tmp_path / "recorded"))
    answers = json.loads((tmp_path / "old.json").read_text())
    del answers["layers"][40]
    (tmp_path / "old.json").write_text(json.dumps(answers))
    with playing_back(tmp_path, "old", 89), pytest.raises(RuntimeError, match="--prepare again"):
        build(replace(settings, output=tmp_path / "played"))
