"""Packs from every format version, which each later release must still open.

tools/make_format_sample.py wrote them. When one stops working, mend the code and leave the pack as it is.
"""

import json
from pathlib import Path

import pytest
import tensorrt_rtx

from oar_plugins import Attention
from oar_runtime import Engine
from oar_runtime.artifact import FORMAT, file_digest
from oar_runtime.artifact.locations import open_artifact
from oar_runtime.artifact.program import LaunchKernel
from tests.support.commands import oar_build


@pytest.fixture(params=range(1, FORMAT + 1))
def pack(request):
    return Path(__file__).with_name(f"v{request.param}.oar")


def stored(pack):
    return json.loads(pack.with_suffix(".json").read_text())


def assert_answers(location, device, pack):
    expected = stored(pack)
    with Engine.load(location, device) as engine:
        result = engine.generate(
            pack.with_suffix(".png"), prompt=expected["prompt"], max_new_tokens=len(expected["token_ids"])
        )
    assert result.token_ids == expected["token_ids"] and len(set(result.token_ids)) > 3
    assert result.logprobs == pytest.approx(expected["logprobs"], abs=1e-4)


def is_of_this_release(pack):
    manifest = open_artifact(pack).manifest
    steps = [step for program in manifest.programs.values() for step in program.steps]
    return manifest.backend["version"] == tensorrt_rtx.__version__ and all(
        step == LaunchKernel.of(step.plugin, step.args) for step in steps if isinstance(step, LaunchKernel)
    )


def test_it_is_small_and_whole(pack):
    assert pack.stat().st_size < 300_000 and file_digest(pack) == stored(pack)["sha256"]
    assert "files match" in oar_build("verify", pack).stdout
    assert json.loads(oar_build("inspect", pack, "--json").stdout)["programs"]["decode"]["launches"] > 0


@pytest.mark.parametrize("name", ["cpu", "openvino"])
def test_it_gives_its_tokens_on_the_cpu(pack, name):
    assert_answers(pack, name, pack)


def test_it_gives_its_tokens_on_cuda(pack, cuda):
    """The simulated driver cannot run a cubin. It runs today's source of each kernel in the stored shape."""
    if open_artifact(pack).manifest.backend["version"] != tensorrt_rtx.__version__:
        pytest.skip("plans load only in the TensorRT that built them")
    assert_answers(pack, "cuda", pack)


def test_a_later_release_launches_kernels_in_the_shape_that_they_were_built_for(artifact, cuda, monkeypatch):
    with Engine.load(artifact("glm-ocr"), "cuda") as engine:
        expected = engine.generate(prompt="Read", max_new_tokens=3).token_ids
    monkeypatch.setattr(Attention, "threads", 32)
    with Engine.load(artifact("glm-ocr"), "cuda") as engine:
        assert engine.generate(prompt="Read", max_new_tokens=3).token_ids == expected


def test_rebuilt_for_another_gpu_it_gives_its_tokens_on_both_devices(pack, cuda, tmp_path):
    cuda.gpu.architecture = 86
    result = oar_build("rebuild", pack, "--target=sm86", "--output", rebuilt := tmp_path / "rebuilt.oar")
    assert result.exit_code == 0 and is_of_this_release(rebuilt), result.stderr
    for device in ("cuda", "cpu"):
        assert_answers(rebuilt, device, pack)
