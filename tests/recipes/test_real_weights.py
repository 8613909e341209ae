"""granite-docling's real weights, against what transformers made of the same pages."""

import hashlib
import json
import re
from pathlib import Path

import jsonschema
import pytest
from PIL import Image

from oar_builder.build import Settings, build
from oar_recipes.granite_docling.pages import finish
from oar_runtime import DeviceError, Engine
from oar_runtime.devices.openvino import library
from tests.support.commands import ROOT, oar_run
from tests.support.exports import csv_rows, find, is_inside
from tests.support.schemas import TEN_FIELDS

CASES = ROOT / "tests" / "cases" / "granite-docling"
PAGES = {
    Path(page["image"]).stem: page | {"prompt": case["prompt"], "max_new_tokens": case["max_new_tokens"]}
    for case in (json.loads(path.read_text("utf-8")) for path in sorted(CASES.glob("*.json")))
    for page in case["pages"]
}
pytestmark = [pytest.mark.real_weights, pytest.mark.xdist_group("real weights")]


@pytest.fixture(scope="module")
def folder():
    return build(Settings("granite-docling"))


@pytest.fixture(scope="module")
def engine(folder):
    with Engine.load(folder, "cpu") as engine:
        yield engine


def markdown(raw_text):
    return finish("page", raw_text)


def read(engine, name, **options):
    page = PAGES[name]
    defaults = dict(prompt=page["prompt"], max_new_tokens=page["max_new_tokens"], loop_guard=False)
    return engine.generate(CASES / page["image"], **defaults | options)


@pytest.mark.parametrize("name", PAGES)
def test_tiles_and_prompt_ids_are_the_stored_ones(engine, name):
    prompt = engine.prepare(CASES / PAGES[name]["image"], prompt=PAGES[name]["prompt"]).prompt
    tiles = prompt.pictures[0].inputs["pixels"].transpose(0, 3, 1, 2)
    assert hashlib.sha256(tiles.tobytes()).hexdigest() == PAGES[name]["tiles_sha256"]
    assert prompt.ids.tolist() == PAGES[name]["prompt_token_ids"]


@pytest.mark.slow
@pytest.mark.parametrize("name", PAGES)
def test_token_ids_are_the_stored_ones(engine, name):
    result = read(engine, name, speculation="off")
    assert (result.token_ids, result.finish_reason) == (PAGES[name]["token_ids"], PAGES[name]["finish"])


@pytest.mark.parametrize("name", ["paragraph", pytest.param("two_pages.page1", marks=pytest.mark.slow)])
def test_the_true_text_gives_three_tokens_a_pass_and_a_misleading_one_changes_nothing(engine, name):
    page = PAGES[name]
    result = read(engine, name, speculation="lookup", hint=page["true_text"])
    assert result.token_ids == page["token_ids"]
    assert len(result.token_ids) - 1 >= 3 * result.stats.target_passes

    words = page["true_text"].split()
    misleading = " ".join("never" if i % 4 == 3 else word for i, word in enumerate(words))
    misled = read(engine, name, speculation="lookup", hint=misleading, max_new_tokens=48)
    assert misled.token_ids == page["token_ids"][:48] and misled.stats.drafted > 2 * misled.stats.accepted


@pytest.mark.slow
def test_the_rounding_mode_catches_the_overflow_in_fp16(folder):
    """One tile is enough, as the overflow is in the decoder."""
    fp16 = build(Settings("granite-docling", dtype="fp16", max_image_tokens=64, target=("sm89",)))
    with (
        Engine.load(fp16, "cpu", rounding=True) as engine,
        pytest.raises(DeviceError, match=r"fp16.*--dtype bf16"),
    ):
        read(engine, "paragraph")


@pytest.mark.slow
def test_bf16_rounding_still_reads_the_text(folder):
    with Engine.load(folder, "cpu", rounding=True) as engine:
        assert " ".join(PAGES["paragraph"]["true_text"].split()) in read(engine, "paragraph").raw_text


@pytest.mark.slow
def test_the_fused_steps_give_the_stored_ids_in_bf16(folder, cuda):
    with Engine.load(folder, "cuda", kernels="fused", lanes=1) as engine:
        result = read(engine, "strip", max_new_tokens=12, speculation="off")
    assert result.token_ids == PAGES["strip"]["token_ids"][:12]
    assert cuda.launched["mma_attention"] >= 11 * 30 and not cuda.launched["attention"]


@pytest.mark.slow
def test_the_loop_guard_stops_the_real_loop(engine):
    assert read(engine, "strip", loop_guard=True, max_new_tokens=2000).finish_reason == "repetition"


@pytest.mark.slow
@pytest.mark.parametrize("bf16", [True, False])
@pytest.mark.parametrize("name", PAGES)
def test_openvino_gives_the_stored_markdown(folder, name, bf16, monkeypatch):
    """In float32 it gives the very ids. In bf16 a box's corner may move, and with it `strip`'s loop."""
    if bf16 and not library.has_bf16():
        pytest.skip("this processor has no bf16")
    monkeypatch.setattr(library, "has_bf16", lambda: bf16)
    with Engine.load(folder, "openvino") as engine:
        result = read(engine, name)
    ours, stored = markdown(result.raw_text), markdown(PAGES[name]["text"].removesuffix("<|end_of_text|>"))
    if bf16 and name == "two_pages.page2" and ours != stored:
        header, first_row = "| Part | Shelf | Count |", "| Copper frame | A2 | 44 |\n"
        assert ours == stored.replace(first_row, "").replace(header, "| Copper frame | A2 | Count |")
        pytest.xfail("in float32 two tokens of this page have 49% and 48%, and rounding picks the other")
    assert ours == stored
    assert bf16 or result.token_ids == PAGES[name]["token_ids"]


@pytest.mark.slow
def test_a_regex_that_allows_the_answer_changes_nothing(engine):
    pattern = r"<doctag>(<[a-z_0-9]+>(<loc_[0-9]+>){4}[^<]+</[a-z_0-9]+>\n)+</doctag>"
    assert re.fullmatch(pattern, PAGES["paragraph"]["text"].removesuffix("<|end_of_text|>"))
    assert read(engine, "paragraph", regex=pattern).token_ids == PAGES["paragraph"]["token_ids"]


@pytest.mark.slow
def test_ten_short_fields_take_few_passes_with_a_real_tokenizer(engine):
    result = read(engine, "paragraph", json_schema=TEN_FIELDS, prompt="Give the fields as JSON.")
    jsonschema.validate(json.loads(result.text), TEN_FIELDS)
    print(f"{result.stats.target_passes} passes for {len(result.token_ids)} tokens")
    assert result.stats.target_passes <= 0.6 * len(result.token_ids)


def test_the_readmes_first_example(folder):
    result = oar_run("parse", "--model", "granite-docling", ROOT / "examples" / "page.png")
    assert result.exit_code == 0
    assert result.stdout == (ROOT / "examples" / "page.md").read_text("utf-8")
    assert result.stdout in (ROOT / "README.md").read_text("utf-8")
    assert "# Greenhouse Water Report" in result.stdout and "| Fern | 4,820 | 3,960 |" in result.stdout


@pytest.mark.slow
def test_a_pdf_is_read_with_its_text_layer_as_the_hint_and_its_repeat_flagged(engine):
    pages = list(
        engine.parse(CASES / "two_pages.pdf", dpi=json.loads((CASES / "two_pages.json").read_text())["dpi"])
    )
    stored = [PAGES[f"two_pages.page{n}"]["text"].removesuffix("<|end_of_text|>") for n in (1, 2)]
    assert [page.raw[0].text for page in pages] == stored
    assert [[note.code for note in page.diagnostics] for page in pages] == [["duplicate"], []]


@pytest.mark.slow
@pytest.mark.parametrize("name", PAGES)
def test_rotate_auto_gives_the_stored_tokens_from_all_four_turns(engine, name):
    """Equal tiles give equal tokens, so one turn is decoded for all."""
    page, upright = PAGES[name], Image.open(CASES / PAGES[name]["image"])
    options = dict(prompt=page["prompt"], max_new_tokens=page["max_new_tokens"], loop_guard=False)
    for turn in (0, 90, 180, 270):
        request = engine.prepare(upright.rotate(turn, expand=True), rotate="auto", **options)
        tiles = request.prompt.pictures[0].inputs["pixels"].transpose(0, 3, 1, 2)
        assert hashlib.sha256(tiles.tobytes()).hexdigest() == page["tiles_sha256"]
    assert engine.run(request).token_ids == page["token_ids"]


@pytest.mark.slow
def test_scans_give_their_cells_chunks_and_searchable_phrases(folder, tmp_path):
    from docling_core.transforms.chunker import HierarchicalChunker
    from docling_core.types.doc import DoclingDocument

    first, second = (Image.open(CASES / f"two_pages.page{number}.png") for number in (1, 2))
    first.save(scan := tmp_path / "two_pages.tiff", save_all=True, append_images=[second])
    flags = ["--engine", folder, "--device=cpu", "--output", out := tmp_path / "out", "--format=pdf"]
    assert oar_run("parse", CASES / "table.png", scan, *flags).exit_code == 0
    assert (
        oar_run("export", out, "--format=csv").exit_code
        == oar_run("export", out, "--format=docling").exit_code
        == 0
    )

    for name, phrase, chunked in (
        ("table", "Mill field", "2,105"),
        ("two_pages", "Glass pane", "Count = 168"),
    ):
        drawn = json.loads((CASES / f"{name}.json").read_text())["render"]["pages"][-1][-1]["rows"]
        filled = [list(row) for row in drawn]  # in which < and ^ continue the cell to the left and above
        for y, row in enumerate(filled):
            for x, text in enumerate(row):
                row[x] = {"<": row[x - 1], "^": filled[y - 1][x]}.get(text, text)
        pages = json.loads((out / f"{name}.json").read_text())["pages"]
        (table,) = (block for block in pages[-1]["blocks"] if block["type"] == "table")
        assert [(cell["row"], cell["column"], cell["text"]) for cell in table["cells"]] == [
            (y, x, text) for y, row in enumerate(drawn) for x, text in enumerate(row) if text not in "<^"
        ]
        assert [csv_rows(path) for path in out.glob(f"{name}.tables/*.csv")] == [filled]
        *_, chunk = HierarchicalChunker().chunk(DoclingDocument.load_from_json(out / f"{name}.docling.json"))
        assert chunked in chunk.text and chunk.meta.doc_items[0].prov[0].page_no == len(pages)
        assert is_inside(find(out / f"{name}.searchable.pdf", phrase, len(pages)), table["box"])

    (block,) = (block for block in pages[0]["blocks"] if "twenty minutes" in block["content"])
    assert is_inside(find(out / "two_pages.searchable.pdf", "cool for twenty minutes"), block["box"])
