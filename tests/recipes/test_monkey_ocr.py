"""MonkeyOCRv2's tower, config and pixels, and its two steps on a real engine."""

import json
import shutil

import numpy as np
import pytest

from oar_builder.checkpoint import Checkpoint
from oar_builder.checkpoint.source import locate
from oar_builder.graph.blueprint import Blueprint
from oar_builder.trt.backend import Backend
from oar_recipes.monkey_ocr import BASE, SMALL, TASKS
from oar_recipes.monkey_ocr.network import load
from oar_recipes.monkey_ocr.processor import MonkeyProcessor
from oar_runtime import Engine
from oar_runtime.devices.cpu.interpreter import Interpreter
from oar_runtime.errors import InputError
from oar_runtime.result import Spot
from tests.support import dots_mocr, monkey_ocr
from tests.support.oracle import assert_close, noise_image


@pytest.fixture
def folder(checkpoint):
    return checkpoint("monkeyocrv2-s")


@pytest.fixture
def processor(folder):
    return MonkeyProcessor(folder)


def tower_rows(tower, inputs):
    """The network as TensorRT holds it, computed in NumPy. Nothing is compiled."""
    backend = Backend("rtx", (89,))
    with backend.building():
        blueprint = Blueprint(backend, "fp32")
        for name, spec in tower.inputs.items():
            blueprint.storage.declare(name, spec.dtype, *inputs[name].shape)
        with blueprint.program("vision") as program:
            rows = tower(*map(program.read, tower.inputs))
            blueprint.storage.declare("rows", "fp32", *rows.shape)
            program.write(rows, "rows")
    (engine,) = blueprint.engines.values()
    arrays = {name: weight.load().astype(np.float32) for name, weight in blueprint.storage.weights.items()}
    return Interpreter(engine.network)([(arrays | inputs)[view.buffer] for view in engine.segment.inputs])[0]


def test_the_towers_angles_alternate_between_row_and_column(folder, processor):
    image = noise_image(211, 157)
    ours = tower_rows(load(Checkpoint(folder, SMALL.files)).tower, processor.picture(image, 400).inputs)
    inputs = monkey_ocr.reference_inputs(folder, [image], "")
    right, wrong = (
        dots_mocr.reference_tower(folder, alternating)(inputs["pixel_values"], inputs["image_grid_thw"])
        for alternating in (True, False)
    )
    assert_close(ours, right.pooler_output.numpy(), 1e-5)
    assert np.abs(ours - wrong.pooler_output.numpy()).max() > 0.1


@pytest.mark.parametrize(("size", "recipe"), [("S", SMALL), ("B", BASE)])
def test_a_folder_is_known_by_its_towers_width(folder, tmp_path, size, recipe):
    copy = shutil.copytree(folder, tmp_path / "copy")
    (copy / "config.json").write_text(json.dumps(monkey_ocr.monkey_config(size, small=False)))
    assert locate(str(copy), None, "huggingface", None).recipe is recipe


def test_the_decoder_is_qwen3_with_a_tied_head_and_plain_positions(folder, processor):
    checkpoint = Checkpoint(folder, SMALL.files)
    decoder = load(checkpoint).decoder
    checkpoint.check_all_used()
    assert decoder.lm_head.weight is decoder.embed_tokens
    prompt = processor.prompt([image := noise_image(90, 60)], "a", 400)
    assert prompt.ids.tolist() == monkey_ocr.reference_inputs(folder, [image], "a")["input_ids"][0].tolist()
    assert prompt.positions.tolist() == [[index] for index in range(len(prompt.ids))]
    checkpoint.config.values["rope_scaling"] = {"type": "mrope", "mrope_section": [4, 6, 6]}
    with pytest.raises(InputError, match="rope_scaling"):
        load(checkpoint)


@pytest.mark.parametrize(
    ("task", "in_page", "size", "enlarged"),
    [
        ("layout", True, (210, 297), True),
        ("table", False, (300, 90), True),
        ("table", True, (300, 90), False),
        ("text", True, (1000, 1414), False),
    ],
)
def test_pixels(folder, processor, task, in_page, size, enlarged):
    image = noise_image(*size)
    theirs = monkey_ocr.reference_inputs(folder, [monkey_ocr.to_area(image) if enlarged else image], "")
    prompt = processor.for_request(task, in_page).with_pixels(None, None).prompt([image], "", 1536)
    (picture,) = prompt.pictures
    assert [1, *(2 * side for side in picture.grid)] == theirs["image_grid_thw"][0].tolist()
    mean, deviation = (np.array(dots_mocr.PREPROCESSOR[key])[:, None] for key in ("image_mean", "image_std"))
    ours = (picture.inputs["pixels"] / 255 - mean) / deviation
    assert_close(ours.reshape(-1, 588), theirs["pixel_values"].numpy(), 1e-6)
    assert not prompt.warnings


@pytest.mark.parametrize(
    ("least", "most", "side"), [(None, 280**2, 280), (1120**2, None, 1120), (3136, None, 140)]
)
def test_the_users_pixel_limits_replace_the_area(processor, least, most, side):
    limited = processor.for_request("page", False).with_pixels(least, most)
    assert limited.prompt([noise_image(140, 140)], "", 4000).pictures[0].size == (side, side)


def test_a_very_thin_image_is_padded_and_its_boxes_are_its_own(processor):
    prompt = processor.prompt([noise_image(4000, 2)], "", 1536)
    assert prompt.pictures[0].size == (4004, 28)
    spots = processor.spots("layout", "[{'bbox': [0, 0, 500, 500], 'label': 'Text'}]", prompt)
    assert spots == [Spot("Text", [(0, 0), (2000, 0), (2000, 1), (0, 1)])]


def test_each_task_has_the_publishers_token_limit(processor):
    limits = {task: processor.defaults(task)["max_new_tokens"] for task in TASKS}
    assert limits == {"page": 16384, "layout": 4096, "text": 5000, "formula": 5000, "table": 5000}


@pytest.mark.slow
def test_parse_asks_for_the_layout_unless_told_otherwise(artifact, monkeypatch):
    def tasks(**layout):
        (page,) = engine.parse(noise_image(120, 80), max_new_tokens=1, **layout)
        return [answer.task for answer in page.raw]

    listing = "[{'bbox': [0, 0, 1000, 1000], 'label': 'Table'}]"
    monkeypatch.setattr(MonkeyProcessor, "decode", lambda self, ids: listing)
    with Engine.load(artifact("monkeyocrv2-s"), "cpu") as engine:
        assert tasks() == ["layout", "table"]
        assert tasks(layout="none") == ["page"]
