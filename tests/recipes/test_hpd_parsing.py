"""HPD-Parsing's tiles, prompt and refusals. tests/runtime/test_forking.py has its way of decoding."""

import json
import math
import shutil

import numpy as np
import pytest
from PIL import Image

from oar_builder.checkpoint import Checkpoint
from oar_recipes.hpd_parsing import RECIPES
from oar_recipes.hpd_parsing.network import IMAGENET, load
from oar_recipes.hpd_parsing.processor import HpdParsingProcessor, closest_grid, tile_grids
from oar_runtime.errors import InputError
from tests.support.hpd_parsing import CHILD, FORK, STOP, SYSTEM, hpd_config, hpd_shapes, reference_pixels
from tests.support.oracle import noise_image


@pytest.fixture(scope="module")
def processor(checkpoint):
    return HpdParsingProcessor(checkpoint("hpd-parsing"))


@pytest.fixture
def edited(checkpoint, tmp_path):
    def edit(section=None, **changes):
        folder = shutil.copytree(checkpoint("hpd-parsing"), tmp_path / "edited")
        config = json.loads((folder / "config.json").read_text())
        (config[section] if section else config).update(changes)
        (folder / "config.json").write_text(json.dumps(config))
        return folder

    return edit


@pytest.mark.parametrize(
    ("size", "grid"),
    [
        ((514, 64), (8, 1)),
        ((760, 865), (2, 2)),
        ((248, 193), (5, 4)),
        ((720, 1150), (2, 3)),
        ((1087, 3602), (2, 10)),
        ((1654, 2339), (4, 6)),  # A4 at 200 dpi
        ((2240, 2240), (5, 5)),  # one more than max_dynamic_patch
    ],
)
def test_the_publishers_grids(processor, size, grid):
    assert closest_grid(*size, 448, processor.grids) == grid


def test_the_order_of_equal_sizes_matters():
    ordered = sorted(tile_grids(1, 25), key=lambda grid: (grid[0] * grid[1], grid))
    assert closest_grid(1087, 3602, 448, ordered) == (2, 9)


@pytest.mark.parametrize("size", [(56, 56), (211, 157), (20, 301), (1, 1), (900, 7)])
def test_pixels_equal_transformers(processor, size):
    image = noise_image(*size)
    picture = processor.picture(image, 400)
    mean, deviation = (IMAGENET.numbers(key, 3) for key in ("image_mean", "image_std"))
    theirs = reference_pixels(image, 56).permute(0, 2, 3, 1).numpy()
    np.testing.assert_allclose((picture.inputs["pixels"] / 255 - mean) / deviation, theirs, atol=1e-5)
    assert picture.tokens == processor.image_tokens(image) == 4 * len(theirs)


def test_a_small_budget_takes_fewer_tiles_and_says_so(processor):
    prompt = processor.prompt([noise_image(224, 336)], "", 30)
    assert (prompt.pictures[0].grid, prompt.pictures[0].tokens) == ((3, 2), 28)
    assert "28 tokens, not 100" in prompt.warnings[0]


def test_the_prompt_and_its_ids(processor):
    prompt = processor.prompt([Image.new("RGB", (56, 56))], RECIPES[0].tasks["page"], 400)
    assert processor.decode(prompt.ids.tolist()) == (
        f"<|im_start|>system\n{SYSTEM}<|im_end|>\n<|im_start|>user\n<img>{'<IMG_CONTEXT>' * 4}</img>\n"
        "document parsing with fork.<|im_end|>\n<|im_start|>assistant\n"
    )
    assert (processor.fork_tokens, processor.stop_tokens) == ((FORK, CHILD), [STOP])
    assert processor.decode([CHILD]) == "<CHILD>"  # the page rules need it


def test_the_fixture_has_the_published_files_size():
    """model.safetensors has 2,143,907,448 bytes. With a tied head, or Qwen3's vocabulary, it could not."""
    shapes = hpd_shapes(hpd_config(small=False))
    header = 2_143_907_448 - 2 * sum(map(math.prod, shapes.values()))
    assert 100 < header / len(shapes) < 150


def test_the_second_copy_of_the_draft_head_is_not_read(edited):
    folder = edited()
    (folder / "P-MTP").mkdir()
    (folder / "P-MTP" / "model.safetensors").write_bytes(b"never opened")
    checkpoint = Checkpoint(folder, RECIPES[0].files)
    assert load(checkpoint).draft
    checkpoint.check_all_used()


@pytest.mark.parametrize(
    ("section", "key", "value"),
    [
        (None, "ps_version", "v1"),
        (None, "downsample_ratio", 0.25),
        (None, "select_layer", -4),
        (None, "force_image_size", 112),
        (None, "fork_token_id", None),  # any other InternVL
        (None, "child_token_id", 9999),
        (None, "max_dynamic_patch", 10**6),
        ("vision_config", "norm_type", "rms_norm"),
        ("vision_config", "qk_normalization", True),
        ("llm_config", "model_type", "qwen2"),
    ],
)
def test_other_layouts_are_refused_by_name(edited, section, key, value):
    folder = edited(section, **{key: value})
    with pytest.raises(InputError, match=key):
        HpdParsingProcessor(folder)
        load(Checkpoint(folder, ()))
