"""The lowering of a decode program to fused steps, and what `inspect` says of it."""

import json

import pytest

from oar_builder.artifact.rebuild import rebuild
from oar_plugins.fused import Matmul
from oar_runtime import Engine
from oar_runtime.artifact import Artifact
from oar_runtime.artifact.program import LaunchKernel
from tests.support.commands import oar_build
from tests.support.glm_ocr import glm_config, write_glm


def inspected(folder):
    return json.loads(oar_build("inspect", folder, "--json").stdout)["programs"]


def test_a_layer_is_five_launches_and_reading_the_prompt_stays_on_tensorrt(artifact):
    built = artifact("glm-ocr", dtype="bf16")
    names = [step.plugin.name for step in Artifact.open(built).manifest.programs["decode"].fused]
    layer = ["matmul", "mma_attention", "matmul", "matmul", "matmul"]
    assert names == [
        "stage",
        "norm_rows",
        *layer * 3,
        "matmul",
        "keep_rows",
        "mask",
        "argmax",
        "sample",
        "verify",
    ]
    norms = 2 * 3 + 1  # which have launches of their own in a step of more than four rows
    launches = {name: program["fused_launches"] for name, program in inspected(built).items()}
    assert launches == dict.fromkeys(
        ("vision", "prefill", "draft_fill", "lanes_lookup", "top_logprobs")
    ) | dict(
        head=5,
        decode=23,
        verify_4=23,
        verify=23 + norms,
        lanes=23 + norms,
        lanes_64=23 + norms,
        draft=12 + 2,
        draft_next=12,
        lanes_draft=15 + 2,
    )
    assert "fused step" not in oar_build("inspect", built).stdout


@pytest.mark.parametrize(
    ("name", "flags", "reason"),
    [
        ("glm-ocr", {}, "not fp32"),
        pytest.param("glm-ocr", dict(dtype="bf16", quantize="fp8"), "not fp8", marks=pytest.mark.slow),
        pytest.param("jina-ocr", dict(dtype="bf16"), "lack the operation", marks=pytest.mark.slow),
    ],
)
def test_a_model_that_does_not_fit_keeps_tensorrts_steps_and_inspect_says_why(artifact, name, flags, reason):
    built = artifact(name, **flags)
    programs = inspected(built)
    assert not any(program["fused_launches"] for program in programs.values())
    assert reason in programs["decode"]["unfused"] and programs["prefill"]["unfused"] is None
    assert f"TensorRT's steps: {programs['decode']['unfused']}" in oar_build("inspect", built).stdout
    assert not [buffer for buffer in Artifact.open(built).manifest.buffers if "mma_attention" in buffer]


@pytest.mark.slow
def test_rows_too_wide_for_a_prologue_are_normed_by_launches_of_their_own(artifact, cuda):
    def write(folder):
        config = glm_config(small=True)
        config["text_config"] |= dict(hidden_size=2688, num_hidden_layers=1)
        config["vision_config"] |= dict(out_hidden_size=2688)
        return write_glm(folder, config=config)

    built = artifact("wide-glm", write, dtype="bf16")
    plugins = [step.plugin for step in Artifact.open(built).manifest.programs["decode"].fused]
    assert not any(plugin.normed for plugin in plugins if isinstance(plugin, Matmul))
    with Engine.load(built, "cuda", lanes=2) as engine:
        assert "wrong" not in engine.kernels.reason and cuda.launched["norm_rows"]


def test_a_rebuild_keeps_the_fused_steps(artifact, tmp_path, compile_once):
    before = Artifact.open(artifact("glm-ocr", dtype="bf16"))
    after = Artifact.open(rebuild(before, output=tmp_path / "again"))
    for name, program in before.manifest.programs.items():
        assert after.manifest.programs[name].fused == program.fused
        assert list(after.manifest.programs[name].pairs()) == list(program.pairs())
        assert all(after.kernel(step.kernel, 89) for step in program.fused if isinstance(step, LaunchKernel))
