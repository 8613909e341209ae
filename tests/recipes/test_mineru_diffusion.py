"""MinerU-Diffusion's config, prompt, pixels and pages. Its decoding has a file of its own."""

import json
import shutil
from functools import partial

import numpy as np
import pytest
from click.testing import CliRunner
from PIL import Image

from oar_builder.checkpoint import Checkpoint
from oar_builder.checkpoint.prompt_check import template_warning
from oar_builder.checkpoint.source import locate
from oar_recipes.mineru_diffusion import TASKS, V1
from oar_recipes.mineru_diffusion.network import load
from oar_recipes.mineru_diffusion.pages import READER
from oar_recipes.mineru_diffusion.processor import MinerUDiffusionProcessor
from oar_runtime.cli.main import main
from oar_runtime.documents import parse_document
from oar_runtime.errors import InputError
from oar_runtime.recipe import find_recipe
from tests.support import mineru_diffusion
from tests.support.documents import Boxes, Script, answer
from tests.support.mineru import assert_same_pixels, edited
from tests.support.oracle import noise_image
from tests.support.published import inspect_published

NAME = "mineru-diffusion"
PAGE = noise_image(200, 100)


@pytest.fixture
def folder(checkpoint):
    return checkpoint(NAME)


@pytest.fixture
def processor(folder):
    return MinerUDiffusionProcessor(folder)


def loaded(folder):
    checkpoint = Checkpoint(folder, V1.files)
    model = load(checkpoint)
    checkpoint.check_all_used()
    return model


def test_names_and_recognition(folder):
    assert find_recipe("mineru-diffusion") is locate(str(folder), None, "huggingface", None).recipe is V1


def test_the_head_is_its_own_and_the_mask_is_the_tokenizers(folder):
    model = loaded(folder)
    assert model.decoder.lm_head.weight is not model.decoder.embed_tokens
    assert (model.block, model.mask_token) == (32, mineru_diffusion.SMALL_IDS["<|MASK|>"])


def test_a_tokenizer_with_no_mask_is_refused(folder, checkpoint, tmp_path):
    shutil.copy(checkpoint("mineru") / "tokenizer.json", shutil.copytree(folder, tmp_path / "copy"))
    with pytest.raises(InputError, match=r"no token <\|MASK\|>"):
        loaded(tmp_path / "copy")


def test_the_configs_parts_may_have_their_other_names(folder, tmp_path):
    def rename(file):
        file.update(
            language_model_config=file.pop("text_config"), vision_model_config=file.pop("vision_config")
        )

    other = edited(folder, tmp_path, "config.json", rename)
    assert loaded(other).decoder.config == loaded(folder).decoder.config
    assert MinerUDiffusionProcessor(other).cell == 28  # the root's patch_size of 16 is not the tower's


def test_the_stock_merger_may_be_stored_unused(checkpoint):
    write = partial(mineru_diffusion.write, extra={"vision_model.merger.ln_q.weight": (160,)})
    assert loaded(checkpoint("diffusion-merger", write)).tower.ln_q.weight.name.startswith(
        "vision_abstractor"
    )


@pytest.mark.parametrize(
    ("section", "key", "value"),
    [
        (None, "vision_projector_type", "patch_merger4x"),
        ("text_config", "use_sliding_window", True),
        ("text_config", "attention_bias", True),
        ("text_config", "rope_scaling", {"mrope_section": [8, 12, 12]}),
        ("vision_config", "model_type", "qwen2_5_vl"),
    ],
)
def test_another_architecture_is_refused(folder, tmp_path, section, key, value):
    changed = edited(
        folder, tmp_path, "config.json", lambda file: file.get(section, file).update({key: value})
    )
    with pytest.raises(InputError, match=key):
        loaded(changed)


@pytest.mark.parametrize("size", [(350, 294), (30, 40), (1500, 1300)], ids=str)
def test_pixels_where_the_pixel_keys_win_over_size(processor, folder, size):
    assert_same_pixels(processor, folder, noise_image(*size), 99_999)
    assert processor.image_tokens(noise_image(*size)) <= 2048


def test_the_prompt_has_no_newlines_of_its_own_and_one_position_axis(processor):
    prompt = processor.prompt([noise_image(56, 56)], TASKS["table"], 4)
    assert processor.decode(prompt.ids).count("\n") == 1
    np.testing.assert_array_equal(prompt.positions, np.arange(len(prompt.ids))[:, None])


TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n"
    "{% for c in ([{'text': m.content}] if m.content is string else m.content) %}"
    "{{ '<|vision_start|><|image_pad|><|vision_end|>' if c.type == 'image' else c.text }}{% endfor %}<|im_end|>\n"
    "{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def with_template(folder, tmp_path, name, template):
    text = template if name.endswith("jinja") else json.dumps({"chat_template": template})
    (shutil.copytree(folder, tmp_path / "copy") / name).write_text(text)
    return MinerUDiffusionProcessor(tmp_path / "copy")


@pytest.mark.parametrize("name", ["chat_template.jinja", "chat_template.json", "tokenizer_config.json"])
def test_the_checkpoints_template_decides_the_prompt(folder, tmp_path, name):
    processor = with_template(folder, tmp_path, name, TEMPLATE)
    assert processor.chat("I", "T") == mineru_diffusion.mineru.CHAT.format("IT")
    assert name in V1.optional_files and template_warning(processor, tmp_path / "copy", "T") is None


@pytest.mark.parametrize("template", ["{% if", "no image", ["a list"], "{{ messages.pop() }}"], ids=str)
def test_a_template_that_cannot_be_used_is_refused(folder, tmp_path, template):
    with pytest.raises(InputError, match=r"chat template in chat_template\.json cannot be used"):
        with_template(folder, tmp_path, "chat_template.json", template)


def test_the_publishers_lengths_and_no_penalties(processor):
    lengths = {task: processor.defaults(task) for task in TASKS}
    assert lengths.pop("page") == {}
    expected = {"text": 1024, "table": 2048, "formula": 1024, "layout": 2048}
    assert lengths == {task: {"max_new_tokens": most} for task, most in expected.items()}


def test_the_page_is_stretched_for_layout_and_a_small_crop_is_enlarged(processor):
    def pixels(task, image):
        return processor.for_request(task, True).prompt([image], "", 2048).pictures[0].inputs["pixels"]

    for task, image, size in (("layout", PAGE, (1036, 1036)), ("text", noise_image(100, 9), (311, 28))):
        np.testing.assert_array_equal(
            pixels(task, image), pixels(None, image.resize(size, Image.Resampling.BICUBIC))
        )


def entry(label, box, way="up"):
    return f"<|box_start|>{box}<|box_end|><|ref_start|>{label}<|ref_end|><|rotate_{way}|>\n"


def test_a_page_in_two_steps():
    listing = (
        entry("title", "902 204 104 106", "right")  # reversed corners, which go outwards to whole pixels
        + entry("table", "0 300 500 600")
        + entry("image", "0 300 100 400")
        + entry("equation", "500 300 1000 600")
        + entry("aside_text", "0 700 100 800")
        + entry("page_footnote", "0 900 500 1000")
    )
    script = Script(listing, "Results", "<fcel>a<b<nl><fcel>1<nl>", "x", "arXiv", "Funded.")
    (page,) = parse_document(PAGE, READER, script, READER.layout)
    requests = script.calls[1]
    assert [request.task for request in requests] == ["text", "table", "formula", "text", "text"]
    assert requests[0].image == PAGE.crop((20, 10, 181, 21)).rotate(90, expand=True)
    assert requests[1].image == PAGE.crop((0, 30, 100, 60))  # it knows no markers for pictures
    assert page.markdown == "## Results\n\n| a&lt;b |\n| --- |\n| 1 |\n\n<!-- picture -->\n\n$$\nx\n$$"
    assert [block.content for block in page.blocks[-2:]] == ["arXiv", "Funded."] and not page.diagnostics


@pytest.mark.parametrize(
    ("rest", "reason", "code"),
    [
        ("<|box_start|>5", "length", "layout_cut_short"),
        (entry("text", "5 <|MASK|> 9 9"), "stop", "layout_malformed"),
    ],
)
def test_what_a_faulty_layout_leaves_out_is_still_read(rest, reason, code):
    script = Script(answer(entry("text", "0 0 500 1000") + rest, reason), "left", "right")
    (page,) = parse_document(PAGE, READER, script, READER.layout)
    assert (page.markdown, [note.code for note in page.diagnostics]) == ("left\n\nright", [code])


def test_an_outside_detector():
    detector = Boxes(("doc_title", (0, 0, 50, 10)), ("display_formula", (0, 20, 50, 30)))
    (page,) = parse_document(PAGE, READER, Script("A", "b"), detector)
    assert page.markdown == "# A\n\n$$\nb\n$$"


@pytest.mark.parametrize(("flags", "tasks"), [([], ["layout", "page"]), (["--layout=none"], ["page"])])
def test_the_parse_command_takes_two_steps_or_one(artifact, tmp_path, flags, tasks):
    PAGE.save(tmp_path / "page.png")
    command = [
        "parse",
        str(tmp_path / "page.png"),
        f"--engine={artifact(NAME)}",
        "--device=cpu",
        "--format=json",
    ]
    options = ["--max-new-tokens=2", "--denoising-steps=2", "--confidence-threshold=0.5"]
    result = CliRunner().invoke(main, [*command, *options, *flags])
    assert result.exit_code == 0, result.output
    assert [answer["task"] for answer in json.loads(result.stdout)["raw"]] == tasks


@pytest.mark.slow
def test_it_builds_at_its_published_size(tmp_path):
    assert inspect_published(NAME, tmp_path)["programs"]["denoise"]["launches"] <= 9 * 28 + 16
