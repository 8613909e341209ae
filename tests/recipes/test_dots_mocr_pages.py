import json
from dataclasses import replace
from xml.etree import ElementTree

import pytest
from hypothesis import given
from hypothesis import strategies as st

from oar_recipes.dots_mocr.answers import scene_text, whole_svg
from oar_recipes.dots_mocr.pages import READER
from oar_runtime.documents import parse_document
from oar_runtime.result import Spot
from tests.support.documents import Boxes, Rendered, Script, answer, seeded, soup
from tests.support.oracle import noise_image

PAGE = noise_image(200, 100)
RESIZED = (400, 400)  # another scale on each axis
CATEGORIES = ["Caption", "Formula", "List-item", "Picture", "Section-header", "Table", "Text", "Title"]


def listing(*elements):
    """(category, text) pairs, one below the other."""
    return json.dumps(
        [
            {"bbox": [20, 40 * i, 380, 40 * i + 32], "category": category} | ({"text": text} if text else {})
            for i, (category, text) in enumerate(elements)
        ]
    )


def parse(*texts, detector=None, finish_reason="stop"):
    script = Script(*(replace(answer(text, finish_reason), resized=[RESIZED]) for text in texts))
    (page,) = parse_document(PAGE, READER, script, detector)
    assert page.error is None and not script.answers
    assert {request.task for call in script.calls for request in call} == {"page"}
    return page


def codes(page):
    return [note.code for note in page.diagnostics]


def test_a_page():
    page = parse(
        listing(
            ("Page-header", "Journal"),
            ("Title", "# Results"),
            ("Section-header", "### One"),
            ("Section-header", "Two"),
            ("List-item", "* a *b*"),
            ("List-item", "• c"),
            ("Picture", None),
            ("Caption", "Figure 1"),
            ("Formula", "$$x^2$$"),
            ("Table", '<table onclick="x"><tr><td colspan="2">A</td></tr></table>'),
        )
    )
    assert page.markdown.split("\n\n") == [
        *("# Results", "### One", "## Two", "* a *b*\n- c", "<!-- picture -->", "Figure 1", "$$\nx^2\n$$"),
        '<table><tr><td colspan="2">A</td></tr></table>',
    ]
    header, *_, caption, _, _ = page.blocks
    assert (header.type, header.label, header.content) == ("page_header", "Page-header", "Journal")
    assert caption.type == "caption" and not page.diagnostics


def test_boxes_are_pixels_of_the_resized_image():
    _, picture = parse(listing(("Text", "a"), ("Picture", None))).blocks
    assert picture.pixel_box == (10, 10, 190, 18)
    assert picture.picture == PAGE.crop((10, 10, 190, 18))


@pytest.mark.parametrize(
    ("category", "text", "markdown"),
    [
        ("Formula", r"\[x\]", "$$\nx\n$$"),
        ("Formula", r"`\frac12`", "$$\n\\frac12\n$$"),
        ("Formula", r"\documentclass[12pt]{a}\usepackage{b}\begin{document}$$x$$\end{document}", "$$\nx\n$$"),
        ("Formula", "$$x$$\n$$y$$ (1)", "$$\nx\n$$\n\n$$\ny\n$$\n\n(1)"),
        ("Formula", "so $x$ holds", "so $x$ holds"),
        ("Text", "`$x$`", "$x$"),
        ("Table", "<tr><td>1</td></tr>", "<table><tr><td>1</td></tr></table>"),
        ("Button", "Send", "Send"),
    ],
)
def test_an_elements_text(category, text, markdown):
    assert parse(listing((category, text))).markdown == markdown


def test_a_list_that_is_cut_short_keeps_the_last_words():
    page = parse(listing(("Text", "one"), ("Text", "two three"))[:-7], finish_reason="length")
    assert [(block.content, block.flags) for block in page.blocks] == [("one", []), ("two t", ["length"])]
    assert page.blocks[1].pixel_box == (10, 10, 190, 18)


@pytest.mark.parametrize(
    "text", ["plain words", '[{"bbox": [1, 2], "category": "Text", "text": "plain words"}]']
)
def test_text_with_no_box_is_kept_and_flagged(text):
    page = parse(text)
    assert (page.markdown, codes(page)) == ("plain words", ["malformed"])


def test_a_record_that_loops_is_kept_once():
    page = parse(json.dumps(json.loads(listing(("Text", "a"), ("Text", "a"))) * 50))
    assert (page.markdown, codes(page)) == ("a\n\na", ["collapsed"] * 2)


def test_with_a_detector_each_crop_is_read_as_a_page():
    boxes = Boxes(("header", (0, 0, 200, 10)), ("image", (0, 20, 50, 40)), ("text", (100, 50, 200, 100)))
    page = parse(listing(("Title", "Journal")), listing(("Text", "a"), ("Formula", "x")), detector=boxes)
    assert page.markdown == "<!-- picture -->\n\na\n\n$$\nx\n$$"
    assert page.blocks[-1].pixel_box == (105, 55, 195, 59)


def test_a_crop_that_the_model_takes_for_a_margin_stays_in_the_markdown():
    raw = listing(("Page-header", "Dear reader"))
    assert parse(raw, detector=Boxes(("text", (0, 50, 200, 60)))).markdown == "Dear reader"
    assert (parse(raw).markdown, READER.finish("page", raw)) == ("", "Dear reader")


@seeded
@given(
    st.lists(st.tuples(st.sampled_from(CATEGORIES), soup("<table>", "<tr>", "<td>")), max_size=3),
    st.integers(0, 30),
)
def test_no_answer_carries_markup(elements, cut):
    text = listing(*elements)
    for task in ("page", "layout", "text"):
        Rendered(READER.finish(task, text[: len(text) - cut]))


def test_scene_text():
    raw = "so (0, 0), (200, 0), (200,100), (0, 999) Exit (1, 2)\n(0,0),(4,0),(4,4),(0,4) No"
    assert scene_text(raw, (0, 0, 400, 400), (200, 100)) == [
        Spot("so", []),
        Spot("Exit (1, 2)", [(0, 0), (100, 0), (100, 25), (0, 100)]),
        Spot("No", [(0, 0), (2, 0), (2, 1), (0, 1)]),
    ]


def test_an_svg_cut_anywhere_is_well_formed():
    svg = '<svg viewBox="0 0 9 9"><g><path d="M0 0"/><svg><text>hi</text></svg></g></svg>'
    assert whole_svg(f"svg: {svg} There.") == svg
    for end in range(svg.index("<g>"), len(svg)):
        assert ElementTree.fromstring(whole_svg(svg[:end])).tag == "svg"
