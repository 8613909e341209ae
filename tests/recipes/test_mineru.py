"""MinerU2.5's config layouts, pixels and decoding defaults, and its two steps on a real engine."""

import json
import shutil

import numpy as np
import pytest
from click.testing import CliRunner
from PIL import Image

from oar_builder.build import Settings, build
from oar_builder.checkpoint import Checkpoint
from oar_builder.checkpoint.source import locate
from oar_recipes.mineru import PRO_2605, TASKS, V2509
from oar_recipes.mineru.network import load
from oar_recipes.mineru.processor import MinerUProcessor
from oar_runtime import Engine
from oar_runtime.cli.main import main
from oar_runtime.errors import InputError
from oar_runtime.recipe import find_recipe
from tests.support import mineru
from tests.support.checkpoints import random_tensor
from tests.support.documents import Boxes
from tests.support.mineru import assert_same_pixels, edited
from tests.support.oracle import assert_close, forced_trace, noise_image, reference_trace

IDS = mineru.token_ids(small=True)


@pytest.fixture
def folders(checkpoint):
    return {"Pro-2605": checkpoint("mineru"), "2509": checkpoint("mineru-2509", mineru.write_2509)}


@pytest.fixture
def processor(checkpoint):
    return MinerUProcessor(checkpoint("mineru"))


def test_the_flat_layout_gives_the_same_logits_and_greedy_ids(artifact, folders, device):
    images, folder = [noise_image(100, 60)], folders["2509"]
    theirs = reference_trace(folder, mineru.reference_inputs(folder, images, TASKS["table"]), 6)
    with Engine.load(artifact("mineru-2509", mineru.write_2509, recipe="MinerU2.5-2509"), device) as engine:
        ours = forced_trace(engine, images, TASKS["table"], theirs.token_ids)
    assert (ours.prompt_ids, ours.token_ids) == (theirs.prompt_ids, theirs.token_ids)
    assert_close(ours.logits, theirs.logits, 2e-5)


def test_names():
    assert find_recipe("mineru2.5") is find_recipe("MinerU2.5-2509") is V2509
    assert find_recipe("MinerU2.5-Pro-2605") is find_recipe("opendatalab/MinerU2.5-Pro-2605-1.2B") is PRO_2605


@pytest.mark.parametrize("release", ["2509", "Pro-2605"])
def test_a_stock_model_type_is_never_guessed(folders, tmp_path, release):
    with pytest.raises(InputError, match=r"--recipe: .*MinerU2\.5-2509-1\.2B, MinerU2\.5-Pro-2605-1\.2B"):
        build(Settings(str(folders[release]), output=tmp_path / "engine"))
    assert release in locate(str(folders[release]), f"MinerU2.5-{release}", "huggingface", None).recipe.name


@pytest.mark.parametrize(("release", "context"), [("2509", 16384), ("Pro-2605", 8192)])
def test_the_head_is_tied_and_the_context_is_the_decoders(folders, release, context):
    model = load(Checkpoint(folders[release], V2509.files))
    assert model.decoder.lm_head.weight is model.decoder.embed_tokens
    limits = model.limits(None, None, None)
    assert (limits.max_context, limits.max_image_tokens) == (context, 2048)


@pytest.mark.parametrize(
    ("section", "values", "message"),
    [
        ("text_config", {"tie_word_embeddings": False}, "no tensor lm_head.weight"),
        ("text_config", {"use_sliding_window": True}, "text_config.use_sliding_window"),
        ("text_config", {"rope_scaling": None}, "mrope_section"),
        ("vision_config", {"hidden_act": "gelu"}, "quick_gelu"),
    ],
)
def test_another_architecture_is_refused(folders, tmp_path, section, values, message):
    folder = edited(folders["Pro-2605"], tmp_path, "config.json", lambda file: file[section].update(values))
    with pytest.raises(InputError, match=message):
        load(Checkpoint(folder, V2509.files))


@pytest.mark.parametrize("release", ["2509", "Pro-2605"])
@pytest.mark.parametrize("size", [(350, 294), (30, 40), (9, 700), (1500, 1300)], ids=str)  # 12.5 x 10.5 cells
def test_pixels(folders, release, size):
    assert_same_pixels(MinerUProcessor(folders[release]), folders[release], noise_image(*size), 2048)


def test_the_pixel_keys_win_over_size_which_stands_in_for_them(folders, tmp_path):
    def edit(file):
        file["size"] = {"shortest_edge": file.pop("min_pixels"), "longest_edge": 12845056}

    folder = edited(folders["2509"], tmp_path, "preprocessor_config.json", edit)
    assert MinerUProcessor(folder).pixel_limits == (3136, 1605632)


def test_the_layout_task_stretches_the_page(processor):
    page = noise_image(300, 90)
    (picture,) = processor.for_request("layout", False).prompt([page], "", 2048).pictures
    stretched = processor.picture(page.resize((1036, 1036), Image.Resampling.BICUBIC), 2048)
    assert picture.tokens == 1369
    np.testing.assert_array_equal(picture.inputs["pixels"], stretched.inputs["pixels"])


def test_a_thin_crop_is_centred_on_white_and_enlarged(folders):
    processor, padded = MinerUProcessor(folders["2509"]), Image.new("RGB", (700, 14), "white")
    padded.paste("black", (0, 5, 700, 9))
    (picture,) = processor.for_request("text", True).prompt([Image.new("RGB", (700, 4))], "", 2048).pictures
    expected = processor.picture(padded.resize((1400, 28), Image.Resampling.BICUBIC), 2048)
    np.testing.assert_array_equal(picture.inputs["pixels"], expected.inputs["pixels"])


def test_every_task_starts_on_a_new_line_after_the_image(processor):
    for text in TASKS.values():
        prompt = processor.decode(processor.prompt([noise_image(40, 40)], text, 4).ids)
        assert prompt.endswith(f"<|vision_end|>\n{text.strip()}<|im_end|>\n<|im_start|>assistant\n")


def test_both_stop_tokens_hold_without_a_generation_config(folders, tmp_path):
    folder = shutil.copytree(folders["2509"], tmp_path / "copy")
    (folder / "generation_config.json").unlink()
    assert MinerUProcessor(folder).stop_tokens == [IDS["<|endoftext|>"], IDS["<|im_end|>"]]


def test_boxes_and_cells_survive_decoding_and_rows_without_a_token_are_skipped(processor):
    assert processor.decode([IDS["<|box_start|>"], 346, IDS["<fcel>"]]) == "<|box_start|><fcel>"


@pytest.mark.parametrize(("task", "frequency"), [("text", 0.05), ("formula", 0.05), ("table", 0.005)])
def test_recognition_is_penalised_by_default(artifact, task, frequency):
    def read(**options):
        return engine.generate(noise_image(40, 40), task=task, max_new_tokens=16, **options)

    with Engine.load(artifact("mineru"), "cpu") as engine:
        default, plain = read(), read(presence_penalty=0, frequency_penalty=0)
        assert default.logprobs == read(presence_penalty=1, frequency_penalty=frequency).logprobs
        assert default.logprobs != read(frequency_penalty=0).logprobs
    assert default.token_ids != plain.token_ids


def test_layout_has_no_penalties_and_every_task_bans_long_repeats(processor):
    assert processor.defaults("layout") == {"no_repeat_ngram_size": 100}
    assert {processor.defaults(task)["no_repeat_ngram_size"] for task in TASKS} == {100}


def write_stutterer(folder):
    """With no layer adding anything, the tied head picks the token that it has just read, for ever."""

    def tensor(name, shape):
        return random_tensor(name, shape) * (not name.endswith(("o_proj.weight", "down_proj.weight")))

    return mineru.write(folder, tensor=tensor)


def test_the_default_bans_the_token_that_would_repeat_100(artifact, checkpoint, device):
    folder = checkpoint("mineru-stutterer", write_stutterer)
    theirs = reference_trace(folder, mineru.reference_inputs(folder, [], "a"), 102, no_repeat_ngram_size=100)
    with Engine.load(artifact("mineru-stutterer", recipe="MinerU2.5-Pro"), device) as engine:
        default = engine.generate(prompt="a", max_new_tokens=102, speculation="lookup")
        free = engine.generate(prompt="a", max_new_tokens=102, speculation="lookup", no_repeat_ngram_size=0)
    stuck = free.token_ids[0]  # the prompt's last token, so the prompt supplies one of the 100
    assert free.token_ids == [stuck] * 102
    assert default.token_ids[:99] == [stuck] * 99 and default.token_ids[99] != stuck
    assert default.token_ids == theirs.token_ids
    assert default.stats.accepted > 50  # the ban also holds within a verified draft


def test_parse_asks_the_model_for_the_layout_unless_told_otherwise(artifact):
    def tasks(**layout):
        (page,) = engine.parse(noise_image(120, 80), max_new_tokens=2, **layout)
        return [answer.task for answer in page.raw], {note.code for note in page.diagnostics}

    with Engine.load(artifact("mineru"), "cpu") as engine:
        asked, codes = tasks()
        assert asked == ["layout", "page"]
        assert codes >= {"layout_cut_short", "no_layout", "warning"}  # this engine has 400 image tokens
        assert tasks(layout="none")[0] == tasks(layout=None)[0] == ["page"]
        assert tasks(layout=Boxes(("display_formula", (0, 0, 60, 40))))[0] == ["formula"]
        with pytest.raises(InputError, match="Name one with --layout"):
            engine.parse(noise_image(120, 80), layout_threshold=0.5)


@pytest.mark.parametrize(("flags", "tasks"), [([], ["layout", "page"]), (["--layout=none"], ["page"])])
def test_the_parse_command(artifact, tmp_path, flags, tasks):
    noise_image(120, 80).save(tmp_path / "page.png")
    command = ["parse", str(tmp_path / "page.png"), f"--engine={artifact('mineru')}", "--device=cpu"]
    result = CliRunner().invoke(main, [*command, "--format=json", "--max-new-tokens=2", *flags])
    assert result.exit_code == 0, result.output
    assert [answer["task"] for answer in json.loads(result.stdout)["raw"]] == tasks
