"""Limits on what GLM-OCR's programs launch, read and hold at the published size, as TensorRT really compiles them.

A decode step is bound by the bytes that it reads and by its launches, so each has a ceiling. docs/performance.md
has the measured figures.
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
*DECODER_LAYERS, DRAFT = (f"model.language_model.layers.{i}." for i in range(LAYERS + 1))
BATCH_DRAFTS = 94e6  # bytes: 16 lanes' features, and the logits and workspaces of a step of 64 rows
IMAGE_CACHE = 6144 * 1536 * 2


@pytest.fixture(scope="module")
def inspected(tmp_path_factory):
    return functools.cache(
        lambda **flags: inspect_published("glm-ocr", tmp_path_factory.mktemp("glm"), **flags)
    )


def stored_bytes(*prefixes):
    shapes = glm_shapes(glm_config(small=False))
    return 2 * sum(math.prod(shape) for name, shape in shapes.items() if name.startswith(prefixes))


def count(program, *words):
    """TensorRT names a kernel after the layers that it fused."""
    return sum(n for kernel, n in program["kernels"].items() if any(word in kernel for word in words))


@pytest.mark.parametrize("flags", [{}, {"quantize": "int8"}])
def test_no_layer_gains_a_launch(inspected, flags):
    """There is room for a few more launches around the layers, but not for one more in each."""
    programs = inspected(**flags)["programs"]
    ceilings = dict.fromkeys(STEPS, 8 * LAYERS + 12) | {"vision": 10 * BLOCKS + 12}
    ceilings["prefill"] = (11 if flags else 10) * LAYERS + 8  # with 8 bits, a launch widens `o_proj`
    ceilings |= {"head": 8, "draft_fill": 12, "draft": 22, "draft_next": 20}
    for name, ceiling in ceilings.items():
        assert programs[name]["launches"] <= ceiling, name


def test_no_program_reads_or_copies_more_than_its_part_of_the_checkpoint(inspected):
    """The margin is for the table rows that a run looks up. A second read of the matrices far exceeds it."""
    programs, head = inspected()["programs"], stored_bytes("lm_head.")
    layers, draft_layer = stored_bytes(*DECODER_LAYERS), stored_bytes(DRAFT) - 2 * head
    parts = dict.fromkeys(STEPS, layers + head) | dict.fromkeys(("draft", "draft_next"), draft_layer + head)
    parts |= {"vision": stored_bytes("model.visual."), "prefill": layers, "head": head}
    for name, size in (parts | {"draft_fill": draft_layer / 2}).items():
        assert programs[name]["weight_bytes"] <= 1.01 * size, name
        assert programs[name]["copied_bytes"] == 0, name


def test_a_step_reads_the_checkpoints_decoder_once_and_one_row_of_each_table(inspected):
    matrices = stored_bytes("lm_head.", "model.language_model.norm.", *DECODER_LAYERS)
    embedding, rotary = 2 * 1536, LAYERS * 4 * 128
    assert inspected()["programs"]["decode"]["weight_bytes"] == matrices + embedding + rotary


@pytest.mark.parametrize("scheme", SCHEMES)
def test_8_bits_nearly_halve_a_steps_bytes_and_add_no_launch(inspected, scheme):
    wide, narrow = inspected()["programs"], inspected(quantize=scheme)["programs"]
    for name in (*STEPS, "draft", "draft_next"):
        assert narrow[name]["weight_bytes"] <= 0.55 * wide[name]["weight_bytes"], name
        assert narrow[name]["launches"] <= wide[name]["launches"], name
    for name, share in {"head": 0.55, "draft_fill": 0.6, "prefill": 0.72, "vision": 1}.items():
        assert narrow[name]["weight_bytes"] <= share * wide[name]["weight_bytes"], name
    for name in STEPS:  # every matmul widens its weight itself, so none is copied first
        assert count(narrow[name], "CastMulCastFc") == 4 * LAYERS + 1, name
        assert count(narrow[name], "gemm") == 0, name


@pytest.mark.parametrize("flags", [{}, {"quantize": "int8"}])
def test_a_fused_step_has_five_launches_a_layer_and_needs_little_memory(inspected, flags):
    summary = inspected(**flags)
    for name in STEPS:
        norms = 0 if name in ("decode", "verify_4") else 2 * LAYERS + 1  # faster apart, from five rows on
        assert summary["programs"][name]["fused_launches"] <= 5 * LAYERS + 12 + norms, name
    assert (
        summary["device_memory"]["buffers"] <= 30e6 + 5e6 + BATCH_DRAFTS
    )  # TensorRT's steps alone need 30 MB


def test_a_step_copies_nothing(inspected):
    for name in STEPS:
        assert count(inspected()["programs"][name], "copy", "Move", "Tran", "Conc", "Slic") == 0, name


def test_attention_is_fused_and_prefill_makes_no_logits(inspected):
    programs = inspected()["programs"]
    assert (count(programs["vision"], "mha"), count(programs["prefill"], "mha")) == (BLOCKS, LAYERS)
    assert count(programs["prefill"], "gemm", "Fc") == (5 + 1) * LAYERS  # five matmuls and attention


def test_device_memory_with_the_default_limits(inspected):
    """Without the detector. Sixteen lanes share this KV cache, so they add nothing."""
    summary = inspected()
    memory = dict(summary["device_memory"])
    assert (summary["limits"]["max_context"], summary["limits"]["max_image_tokens"]) == (16384, 6144)
    assert memory.pop("total") == sum(memory.values()) <= 4.6e9
    assert memory["cache"] == 16384 * (LAYERS + 1) * 2 * 8 * 128 * 2  # the draft has a layer too
    assert memory["image_rows"] == 2 * IMAGE_CACHE
    stored = stored_bytes("")
    assert 0 <= memory["weights"] - stored < 0.005 * stored  # each is held once, beside the rotary tables


def test_device_memory_in_int8(inspected):
    assert inspected(quantize="int8")["device_memory"]["total"] - BATCH_DRAFTS - IMAGE_CACHE <= 3.75e9


@pytest.mark.slow
def test_device_memory_with_lower_limits_and_what_the_detector_adds(inspected):
    """The limit is for the model with one lane. The detector is a part of its own, loaded by `parse`."""
    summary = inspected(detector=True, max_image_tokens=4096, max_context=8192)
    memory = summary["device_memory"]
    assert memory["total"] - memory["layout"] <= 3.8e9
    assert memory["layout"] == summary["layout"]["device_memory"]["total"] <= 0.27e9 + 20e6  # its masks
    detector = summary["programs"]["layout"]
    assert detector["launches"] <= 360 and detector["weight_bytes"] <= 0.135e9  # one read of its weights
    # The tower's scratch follows the number of patches, and not its square.
    assert memory["scratch"] == pytest.approx(inspected()["device_memory"]["scratch"] * 4096 / 6144, rel=0.01)
