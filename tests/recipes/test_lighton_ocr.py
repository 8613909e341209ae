"""LightOnOCR's layouts, prompts, pixels and decoding defaults."""

import json
import math
import pkgutil
import shutil

import numpy as np
import pytest
from PIL import Image

from oar_builder.checkpoint import Checkpoint
from oar_builder.checkpoint.prompt_check import template_warning
from oar_recipes.lighton_ocr.network import load
from oar_runtime import Engine
from oar_runtime.documents import parse_document
from oar_runtime.errors import InputError
from oar_runtime.recipe import find_recipe
from tests.support import lighton_ocr
from tests.support.documents import Boxes, Script, make_pdf
from tests.support.oracle import noise_image


@pytest.fixture
def processor(checkpoint):
    def make(version):
        recipe = find_recipe(f"LightOnOCR-{version}")
        return pkgutil.resolve_name(recipe.processor)(checkpoint(recipe.name.lower()))

    return make


def loaded(folder):
    checkpoint = Checkpoint(folder, ["config.json"])
    model = load(checkpoint)
    checkpoint.check_all_used()
    return model


@pytest.mark.parametrize(
    ("version", "prefix"), [("2", "model.language_model"), ("3", "language_model.model")]
)
def test_each_version_names_its_decoder_in_its_own_way(checkpoint, version, prefix):
    model = loaded(checkpoint(f"lightonocr-{version}-1b"))
    assert model.decoder.lm_head.weight.name == f"{prefix}.embed_tokens.weight"
    assert model.default_limits.max_image_tokens == 55 * 55


@pytest.mark.parametrize(
    ("section", "values", "message"),
    [
        ("text_config", {"model_type": "mistral"}, "text_config.model_type"),
        ("text_config", {"use_sliding_window": True}, "use_sliding_window"),
        ("text_config", {"tie_word_embeddings": False}, "lm_head.weight"),
        ("vision_config", {"model_type": "qwen3_5"}, "vision_config.model_type"),
        ("vision_config", {"hidden_act": "gelu"}, "hidden_act"),
        (None, {"vision_feature_layer": -2}, "vision_feature_layer"),
        (None, {"projector_hidden_act": "silu"}, "projector_hidden_act"),
    ],
)
def test_another_architecture_is_refused_by_name(checkpoint, tmp_path, section, values, message):
    path = shutil.copytree(checkpoint("lightonocr-3-1b"), tmp_path / "changed") / "config.json"
    root = json.loads(path.read_text())
    root.get(section, root).update(values)
    path.write_text(json.dumps(root))
    with pytest.raises(InputError, match=message):
        loaded(path.parent)


@pytest.mark.parametrize("size", [(1, 1), (29, 29), (56, 28), (1541, 90), (113, 3081), (1654, 2339)])
def test_pixels_are_transformers_own(checkpoint, processor, size):
    image = noise_image(*size)
    theirs = lighton_ocr.pixtral_inputs(checkpoint("lightonocr-3-1b"), [image], "")["pixel_values"][0].numpy()
    mean, deviation = (np.array(processor("3-1B").preprocessor.get(f"image_{x}")) for x in ("mean", "std"))
    picture = processor("3-1B").picture(image, 3025)
    patches = picture.inputs["pixels"].reshape(*picture.grid, 2, 2, 3, 14, 14)
    ours = patches.transpose(0, 2, 5, 1, 3, 6, 4).reshape(*picture.size[::-1], 3)
    np.testing.assert_array_equal(ours, np.rint((theirs.transpose(1, 2, 0) * deviation + mean) * 255))


def test_the_larger_models_shrink_a_page_as_the_publishers_client_does(processor):
    qwen, image = processor("3-4B"), noise_image(3000, 101)
    assert qwen.prepared(image).tobytes() == image.resize((2048, 69), Image.Resampling.LANCZOS).tobytes()
    assert qwen.prepared(noise_image(2048, 50)).size == (2048, 50)


def test_a_request_may_set_the_area(processor):
    pixtral, qwen, page = processor("2-1B"), processor("3-0.8B"), Image.new("RGB", (3200, 1600))
    assert (pixtral.image_tokens(page), qwen.image_tokens(page)) == (55 * 28, 64 * 32)
    assert 90 <= pixtral.with_pixels(None, 100 * 28**2).image_tokens(page) <= 100
    assert qwen.with_pixels(None, math.prod(page.size)).image_tokens(page) == 100 * 50
    assert qwen.with_pixels(4096, None).image_tokens(page) == qwen.image_tokens(page) == 64 * 32


def test_prompts(processor, tmp_path):
    opening, ending = (
        "<|im_start|>system<|im_end|>\n<|im_start|>user\n",
        "<|im_end|>\n<|im_start|>assistant\n",
    )
    assert processor("2-1B").chat("[image]", "") == f"{opening}[image]{ending}"
    assert processor("3-1B").chat("[image]", "grounding") == f"{opening}[image]grounding\n{ending}"
    thoughtless = f"<|im_start|>user\n[image]grounding{ending}<think>\n\n</think>\n\n"
    assert processor("3-0.8B").chat("[image]", "grounding") == thoughtless
    (tmp_path / "chat_template.jinja").write_text(lighton_ocr.PIXTRAL_TEMPLATE)
    assert template_warning(processor("3-1B"), tmp_path, "") is None


@pytest.mark.parametrize(("version", "top_p"), [("2-1B", 0.9), ("3-1B", 0.9), ("3-0.8B", 1), ("3-4B", 1)])
def test_defaults_and_stops(processor, version, top_p):
    made = processor(version)
    assert made.defaults("page") == {"temperature": 0.2, "top_p": top_p, "seed": 0}
    assert set(map(made.tokenizer.id_to_token, made.stop_tokens)) == {"<|im_end|>", "<|endoftext|>"}
    assert ("grounding" in find_recipe(f"LightOnOCR-{version}").tasks) == version.startswith("3")


def test_a_task_is_sampled_and_yet_repeats(artifact):
    with Engine.load(artifact("lightonocr-3-1b"), "cpu") as engine:
        first, again, reseeded, greedy = (
            engine.generate(noise_image(90, 60), max_new_tokens=24, **options).token_ids
            for options in ({}, {}, {"seed": 1}, {"temperature": 0})
        )
    assert first == again and first not in (reseeded, greedy)


def test_a_page_is_grounded_and_a_crop_is_not(artifact):
    image, box = noise_image(160, 120), (0, 0, 90, 60)
    with Engine.load(artifact("lightonocr-3-1b"), "cpu") as engine:
        options = {"max_new_tokens": 6, "temperature": 0}
        (whole,), (cropped,) = (
            engine.parse(image, layout=way, **options) for way in ("auto", Boxes(("text", box)))
        )
        assert whole.raw[0].text == engine.generate(image, prompt="grounding", **options).raw_text
        assert cropped.raw[0].text == engine.generate(image.crop(box), prompt="", **options).raw_text


@pytest.mark.parametrize(("version", "side"), [("2-1B", 1540), ("3-1B", 1540), ("3-4B", 2048)])
def test_a_pdf_is_drawn_at_the_size_that_the_model_was_trained_on(processor, version, side):
    for points in ((298, 420), (1684, 1191)):
        (page,) = parse_document(make_pdf(["a"], points), processor(version).reader, Script("a"))
        assert max(page.width, page.height) == side
