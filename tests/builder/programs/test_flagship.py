"""What GLM-OCR's programs launch, read and hold at the published size, as TensorRT really compiles them.

The figures are those in docs/performance.md. Change both together.
"""

import functools
import math

import pytest

from tests.support.glm_ocr import glm_config, glm_shapes
from tests.support.published import inspect_published

pytestmark = pytest.mark.xdist_group("flagship")

LAYERS, BLOCKS = 16, 24  # of the decoder and of the tower
STEPS = ("decode", "verify_4", "verify", "lanes")
SCHEMES = ["int8", pytest.param("fp8", marks=pytest.mark.slow)]
# Launches and weight bytes in bf16, and then with 8-bit weights.
PROGRAMS = {
    "vision": ((249, 869_397_504), (249, 869_397_504)),
    "prefill": ((164, 985_336_832), (180, 696_454_144)),
    "head": ((5, 182_452_224), (6, 91_463_680)),
    "decode": ((136, 1_164_130_304), (136, 582_932_480)),
    "verify_4": ((136, 1_164_164_096), (136, 582_966_272)),
    "verify": ((136, 1_164_299_264), (136, 583_101_440)),
    "lanes": ((135, 1_164_299_264), (135, 583_101_440)),
    "draft_fill": ((9, 25_699_328), (9, 14_700_544)),
    "draft": ((19, 253_309_952), (19, 126_967_808)),
    "draft_next": ((17, 253_256_192), (17, 126_914_048)),
}


@pytest.fixture(scope="module")
def inspected(tmp_path_factory):
    return functools.cache(
        lambda **flags: inspect_published("glm-ocr", tmp_path_factory.mktemp("glm"), **flags)
    )


def costs(summary):
    return {name: (each["launches"], each["weight_bytes"]) for name, each in summary["programs"].items()}


def count(program, *words):
    """TensorRT names a kernel after the layers that it fused."""
    return sum(n for kernel, n in program["kernels"].items() if any(word in kernel for word in words))


def test_each_programs_launches_and_bytes(inspected):
    assert costs(inspected()) == {name: wide for name, (wide, _) in PROGRAMS.items()}


def test_each_programs_launches_and_bytes_in_int8(inspected):
    assert costs(inspected(quantize="int8")) == {name: narrow for name, (_, narrow) in PROGRAMS.items()} | {
        "self_test": (1, 4352)
    }


def test_a_step_reads_the_checkpoints_decoder_once_and_one_row_of_each_table(inspected):
    used = ("lm_head.", "model.language_model.norm.")
    used += tuple(f"model.language_model.layers.{i}." for i in range(LAYERS))
    shapes = glm_shapes(glm_config(small=False))
    matrices = 2 * sum(math.prod(shape) for name, shape in shapes.items() if name.startswith(used))
    embedding, rotary = 2 * 1536, LAYERS * 4 * 128
    assert inspected()["programs"]["decode"]["weight_bytes"] == matrices + embedding + rotary


@pytest.mark.parametrize("scheme", SCHEMES)
def test_8_bits_nearly_halve_a_steps_bytes_and_add_no_launch(inspected, scheme):
    wide, narrow = inspected()["programs"], inspected(quantize=scheme)["programs"]
    for name in (*STEPS, "draft", "draft_next"):
        assert narrow[name]["weight_bytes"] <= 0.55 * wide[name]["weight_bytes"], name
        assert narrow[name]["launches"] <= wide[name]["launches"], name
    for name in STEPS:  # every product widens its weight itself, so none is copied first
        assert count(narrow[name], "CastMulCastFc") == 4 * LAYERS + 1, name
        assert count(narrow[name], "gemm") == 0, name


@pytest.mark.parametrize("flags", [{}, {"quantize": "int8"}])
def test_a_fused_step_has_five_launches_a_layer_and_needs_little_memory(inspected, flags):
    summary = inspected(**flags)
    assert [summary["programs"][name]["fused_launches"] for name in STEPS] == [
        5 * LAYERS + n for n in (8, 8, 8, 7)
    ]
    assert summary["device_memory"]["buffers"] <= 30e6 + 5e6  # TensorRT's steps alone need 30 MB


def test_a_step_copies_nothing(inspected):
    for name in STEPS:
        assert count(inspected()["programs"][name], "copy", "Move", "Tran", "Conc", "Slic") == 0, name


def test_attention_is_fused_and_prefill_makes_no_logits(inspected):
    programs = inspected()["programs"]
    assert (count(programs["vision"], "mha"), count(programs["prefill"], "mha")) == (BLOCKS, LAYERS)
    assert count(programs["prefill"], "gemm", "Fc") == (5 + 1) * LAYERS  # five products and attention


def test_device_memory_with_the_default_limits(inspected):
    """Without the detector. Sixteen lanes share this cache, so they add nothing."""
    summary = inspected()
    memory = dict(summary["device_memory"])
    assert (summary["limits"]["max_context"], summary["limits"]["max_image_tokens"]) == (16384, 6144)
    assert memory.pop("total") == sum(memory.values()) <= 4.6e9
    assert memory["cache"] == 16384 * (LAYERS + 1) * 2 * 8 * 128 * 2  # the draft has a layer too
    assert memory["image_rows"] == 6144 * 1536 * 2
    stored = 2 * sum(map(math.prod, glm_shapes(glm_config(small=False)).values()))
    assert 0 <= memory["weights"] - stored < 0.005 * stored  # each is held once, beside the rotary tables


def test_device_memory_in_int8(inspected):
    assert inspected(quantize="int8")["device_memory"]["total"] <= 3.75e9


@pytest.mark.slow
def test_device_memory_with_lower_limits_and_what_the_detector_adds(inspected):
    """The limit is for the model with one lane. The detector is a part of its own, loaded by `parse`."""
    summary = inspected(detector=True, max_image_tokens=4096, max_context=8192)
    memory = summary["device_memory"]
    assert memory["total"] - memory["layout"] <= 3.8e9
    assert memory["layout"] == summary["layout"]["device_memory"]["total"] <= 0.27e9
    assert costs(summary)["layout"] == (345, 128_947_540)
    # The tower's scratch follows the number of patches, and not its square.
    assert memory["scratch"] == pytest.approx(inspected()["device_memory"]["scratch"] * 4096 / 6144, rel=0.01)
