import json

import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from oar_recipes.lighton_ocr.dollars import repair_dollars
from oar_recipes.lighton_ocr.processor import GroundedPixtralProcessor, PixtralProcessor
from oar_runtime.documents import parse_document
from tests.support.documents import Boxes, Rendered, Script, answer, seeded, soup

PLAIN, GROUNDED = PixtralProcessor.reader, GroundedPixtralProcessor.reader
TABLE = "<table><tr><td>1</td></tr></table>"
PAGE = f"""![header](0,0,1000,50) Journal

![title](100,50,900,100) ## Method

![text](100,100,500,400) We let \\$x\\$ run

![image](500,100,900,300) A grey square

![caption](500,300,900,320) Figure 1

![text+](500,320,900,400) into the next column.

![formula](100,400,900,450)
$$y = 1$$

![chart](100,450,900,700) {TABLE}

![page_number](490,950,510,980) 3"""


def parse(*answers, reader=GROUNDED, detector=None):
    (page,) = parse_document(Image.new("RGB", (200, 400)), reader, Script(*answers), detector)
    assert page.error is None
    return page


def test_a_grounded_page():
    page = parse(PAGE)
    assert [(block.label, block.type) for block in page.blocks] == [
        *(("header", "page_header"), ("title", "heading"), ("text", "text"), ("image", "picture")),
        *(("caption", "caption"), ("text", "text"), ("formula", "formula")),
        *(("chart", "picture"), ("chart", "table"), ("page_number", "page_footer")),
    ]
    assert page.markdown.split("\n\n") == [
        *("## Method", "We let $x$ run into the next column.", "<!-- picture -->", "Figure 1"),
        *("$$\ny = 1\n$$", "<!-- picture -->", TABLE),
    ]
    picture, continued = page.blocks[3], page.blocks[5]
    assert (picture.pixel_box, picture.picture.size) == ((100, 40, 180, 120), (80, 80))
    assert (picture.content, page.blocks[-1].content) == ("A grey square", "3")
    assert continued.continues and continued.box == (0.5, 0.32, 0.9, 0.4)
    assert not page.diagnostics


@pytest.mark.parametrize(
    ("raw", "markdown"),
    [
        ("no marks", "no marks"),
        ("before ![new-label]( 1, 2 ,3,4 )after", "before\n\nafter"),
        ("![image](9,9,1,1) inside out", "inside out"),
        ("![text](1,2,3) a", "![text]\\(1,2,3) a"),
        ("![text+](1,2,3,4) nothing before", "nothing before"),
        ("![list](1,2,3,4) - a\n![list+](1,2,3,4) - b", "- a\n\n- b"),
        (f"![table](1,2,3,4) {TABLE}![table+](1,2,3,4) {TABLE}", f"{TABLE}\n\n{TABLE}"),
        ("![text](1,2,3,4) a <![text+](1,2,3,4) b", "a < b"),
        ("![formula](1,2,3,4) \\frac{a}{b}", "$$\n\\frac{a}{b}\n$$"),
        ("![code](1,2,3,4) if a:\n  b", "```\nif a:\n  b\n```"),
        ("![code](1,2,3,4)\n```c\na;\n```", "```c\na;\n```"),
    ],
)
def test_odd_answers(raw, markdown):
    assert parse(raw).markdown == markdown


def test_boxes_are_kept_on_the_page():
    page = parse("![text](500,500,1200,99999) a![text](9,9,9,9) b")
    assert [block.box for block in page.blocks] == [(0.5, 0.5, 1, 1), (0, 0, 1, 1)]


def test_cut_short_and_empty_parts_are_flagged():
    page = parse(answer("![text](1,2,3,4)![table](1,2,30,40) <table><tr><td>1</td><td>2", "length"))
    assert "<td>2</td>" in page.markdown
    assert [(note.code, note.block) for note in page.diagnostics] == [("empty", 0), ("length", 1)]


@pytest.mark.parametrize(("reader", "task"), [(PLAIN, "page"), (GROUNDED, "text")])
def test_with_a_detector(reader, task):
    boxes = Boxes(("doc_title", (0, 0, 200, 20)), ("image", (0, 20, 200, 90)), ("table", (0, 90, 200, 200)))
    page = parse("Name", TABLE, reader=reader, detector=boxes)
    assert [entry.task for entry in page.raw] == [task, task]
    assert page.markdown == f"# Name\n\n<!-- picture -->\n\n{TABLE}"


def test_the_tasks_results(checkpoint):
    processor = GroundedPixtralProcessor(checkpoint("lightonocr-3-1b"))
    assert processor.finish("page", PAGE) == parse(PAGE).markdown
    assert processor.finish("text", "# A<|vision_end|>\n\\$x\\$") == "# A\n\n$x$"
    assert json.loads(processor.finish("grounding", "a ![text+](100,200,300,400) \\$x\\$")) == [
        {"label": "", "box": None, "text": "a", "continues": False},
        {"label": "text", "box": [0.1, 0.2, 0.3, 0.4], "text": "$x$", "continues": True},
    ]


@pytest.mark.parametrize("latex", ["x", "2", "a + b", r"\alpha x_{ij}", r"5 \text{ per cent}", "[0, 1)"])
def test_escaped_maths_is_repaired(latex):
    assert repair_dollars(rf"For \$3, \${latex}\$, and $y$.") == rf"For \$3, ${latex}$, and $y$."


@pytest.mark.parametrize(
    "text",
    [
        *(r"\$5 or \$6", r"\$5-\$6", r"US\$5/HK\$", r"\$PATH:\$HOME", r"\$word\$", r"\$two words\$"),
        *(r"\${a\$", r"<td>\$1</td><td>\$</td>", r"`\$x\$`", "```\n\\$x\\$", r"$$ \$x\$ $$", "\\$a\nb\\$"),
    ],
)
def test_other_dollars_are_left(text):
    assert repair_dollars(text) == text


PIECES = soup(
    *(f"![{label}](1,2,30,40)" for label in ("text", "text+", "image", "chart", "formula", "code", "header")),
    *("![text](", "\\$", "<table><tr><td>"),
)


@seeded
@given(PIECES, st.sampled_from([PLAIN, GROUNDED]))
def test_any_answer_is_inert_and_keeps_its_words(raw, reader):
    page = parse(f"Start.\n\n{raw}\nOmega", reader=reader)
    assert Rendered(page.markdown).words[0] == "Start."
    assert any("omega" in (block.content + block.markdown).lower() for block in page.blocks)
