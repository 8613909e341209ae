import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from oar_recipes.jina_ocr.pages import READER
from oar_recipes.pp_doclayout import LABELS
from oar_runtime import Engine
from oar_runtime.documents import parse_document
from tests.support.documents import Boxes, Rendered, Script, answer, seeded, soup
from tests.support.jina_ocr import BOS, EOS, PAD
from tests.support.oracle import noise_image


def parse(*answers, labels=()):
    boxes = Boxes(*((label, (0, 20 * row, 200, 20 * row + 18)) for row, label in enumerate(labels)))
    (page,) = parse_document(
        Image.new("RGB", (200, 400)), READER, Script(*answers), boxes if labels else None
    )
    assert page.error is None
    return page


def grounded(label, boxes="[[100, 200, 600, 450]]"):
    return f"<|ref|>{label}<|/ref|><|det|>{boxes}<|/det|>"


def test_a_whole_page_keeps_its_cell_tags_and_loses_its_control_tokens():
    raw = f"{BOS}# Title\n\nSee $x$.<image>\n\n$$ y $$\n\n<table><tr><td>1</td><td>2</td></tr></table>{PAD}{EOS} "
    page = parse(raw)
    assert [block.type for block in page.blocks] == ["title", "text", "formula", "table"]
    assert page.markdown == "# Title\n\nSee $x$.\n\n$$\ny\n$$\n\n<table><tr><td>1</td><td>2</td></tr></table>"
    assert page.markdown == READER.finish("page", raw) and not page.diagnostics


def test_labels_and_boxes_place_their_blocks():
    page = parse(f"{grounded('sub_title', '[[0, 0, 500, 100]]')}\n## Name\n\n{grounded('image')}\n")
    assert [(block.type, block.pixel_box) for block in page.blocks] == [
        ("heading", (0, 0, 100, 40)),
        ("picture", (20, 80, 120, 180)),
    ]


@pytest.mark.parametrize(
    ("raw", "markdown"),
    [
        (grounded("Total: 12") + " due", "Total: 12 due"),  # not a label, so it is what the page says
        (grounded("image", "[[0,0,9,9],[9,9,1200,90]]"), "<!-- picture -->\n\n<!-- picture -->"),
        (grounded("text", "[[9, 9, 1, 1]]") + "inside out", "inside out"),
        ("<|ref|>cut<|/ref|><|det|>[[1,", "&lt;|ref|>cut&lt;|/ref|>&lt;|det|>[[1,"),
        ("<script>x</script>", "&lt;script>x&lt;/script>"),
    ],
)
def test_odd_answers(raw, markdown):
    assert parse(raw).markdown == markdown


def test_a_page_that_is_cut_short_keeps_its_table():
    page = parse(answer("Intro\n<table><tr><td>1</td><td>2", "length"))
    assert "<td>2</td>" in page.markdown and [note.code for note in page.diagnostics] == ["length"]


def test_parse_reads_a_page_whole_or_each_crop_with_the_page_prompt(artifact):
    boxes = Boxes(("table", (0, 0, 60, 30)), ("image", (0, 40, 60, 70)), ("text", (70, 0, 110, 70)))
    with Engine.load(artifact("jina-ocr"), "cpu") as engine:
        for layout, reads in (({}, 1), ({"layout": boxes}, 2)):
            (page,) = engine.parse(noise_image(120, 80), max_new_tokens=2, **layout)
            assert page.error is None and [entry.task for entry in page.raw] == ["page"] * reads


PIECES = soup(
    "<|ref|>", "<|/ref|><|det|>", "[[1, 2, 30, 40]]", "<|/det|>", grounded("image"), grounded("text"), EOS
)


@seeded
@given(PIECES, st.sampled_from([None, *LABELS]))
def test_any_answer_is_inert(raw, label):
    page = parse("Start.", raw, labels=["text", label]) if label else parse(f"Start.\n\n{raw}")
    assert Rendered(page.markdown).words[0] == "Start."
