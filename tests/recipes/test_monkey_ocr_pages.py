import pytest
from hypothesis import given
from hypothesis import strategies as st

from oar_recipes.monkey_ocr.pages import READER
from oar_runtime.documents import parse_document
from tests.support.documents import Boxes, Rendered, Script, answer, seeded, soup
from tests.support.oracle import noise_image

PAGE = noise_image(200, 100)
ELEMENTS = [
    ("Page-header", "Journal"),
    ("Title", "Res\ufffdults\nso far"),
    ("Section-header", "One"),
    ("Picture", ""),
    ("Formula", r"$$\beta$$"),
    ("Table", "<fcel>A<lcel><nl><fcel>1<ecel><nl>"),
    ("Footnote", "It's so."),
]
MARKDOWN = [
    *("# Results so far", "## One", "<!-- picture -->", "$$\n\\beta\n$$"),
    '<table><tr><td colspan="2">A</td></tr><tr><td>1</td><td></td></tr></table>',
    "It's so.",
]


def listing(elements, content=False):
    """As a Python literal, with the elements one below the other."""
    return repr(
        [
            {"bbox": [50, 100 * i, 950, 100 * i + 80], "label": label}
            | ({"content": text} if content else {})
            for i, (label, text) in enumerate(elements)
        ]
    )


def parse(*answers, detector=READER.layout):
    script = Script(*answers)
    (page,) = parse_document(PAGE, READER, script, detector)
    assert page.error is None and not script.answers
    return page, [request for call in script.calls for request in call]


def test_a_page_in_two_steps():
    page, requests = parse(listing(ELEMENTS), *(text for _, text in ELEMENTS if text))
    assert [request.task for request in requests] == ["layout", *["text"] * 3, "formula", "table", "text"]
    assert requests[2].image == PAGE.crop((10, 10, 190, 18))
    assert page.markdown.split("\n\n") == MARKDOWN and not page.diagnostics


def test_a_page_in_one_answer():
    page, (request,) = parse(listing(ELEMENTS, content=True), detector=None)
    assert (request.task, page.markdown.split("\n\n")) == ("page", MARKDOWN)
    assert page.blocks[3].picture == PAGE.crop((10, 30, 190, 38))
    assert [page.blocks[at].type for at in (0, -1)] == ["page_header", "footnote"] and not page.diagnostics


def test_a_detectors_labels_choose_the_tasks():
    labels = ["paragraph_title", "image", "display_formula", "table", "abstract"]
    boxes = Boxes(*((label, (0, 20 * i, 90, 20 * i + 15)) for i, label in enumerate(labels)))
    page, requests = parse("a", "b", "<fcel>c", "d", detector=boxes)
    assert [request.task for request in requests] == ["text", "formula", "table", "text"]
    assert [block.type for block in page.blocks] == ["heading", "picture", "formula", "table", "text"]


@pytest.mark.parametrize(
    ("layout", "code"),
    [
        (answer(listing([("Text", ""), ("Table", "")])[:-5], "length"), "layout_cut_short"),
        (listing([("Text", ""), ("Table", "")]).replace("950, 180", "950"), "layout_malformed"),
    ],
)
def test_what_a_faulty_layout_leaves_out_is_read_end_to_end(layout, code):
    page, requests = parse(layout, "one", listing([("Text", "two")], content=True))
    assert [request.task for request in requests] == ["layout", "text", "page"]
    assert (page.markdown, [note.code for note in page.diagnostics]) == ("one\n\ntwo", [code])


def test_a_box_that_is_reversed_or_listed_twice_is_read_once():
    _, (_, request) = parse(repr([{"bbox": [500, 1200, 100, 500], "label": "Text"}] * 3), "a")
    assert request.image == PAGE.crop((20, 50, 100, 100))


@pytest.mark.parametrize(
    ("raw", "latex"),
    [
        ("$x$", "x"),
        ("a" + r"\quad " * 6 + "b" + r"\qquad " * 4 + "c", r"a\quad b" + r"\qquad " * 4 + "c"),
        (r"$$x \qquad (2.1a)$$", r"x \tag{2.1a}"),
        (r"\begin{aligned}x \eqno (3) \end{aligned}", r"\begin{aligned}x \end{aligned}\tag{3}"),
        (r"x \quad (x > 0)", r"x \quad (x > 0)"),
        (r"x \tag{1} \quad (a)", r"x \tag{1} \quad (a)"),
    ],
)
def test_formulas(raw, latex):
    assert READER.finish("formula", raw) == latex


@pytest.mark.parametrize("one_answer", [False, True])
def test_a_picture_in_a_cell_is_cut_from_the_table(tmp_path, one_answer):
    table = "<fcel>a<fcel>b<nl><fcel>[img][500, 0,1000,500][/img]<fcel>[img][1,1,1,1][/img]<nl>"
    layout = listing([("Table", table)], content=one_answer)
    page, _ = parse(layout, detector=None) if one_answer else parse(layout, table)
    page.save_pictures(tmp_path)
    assert page.blocks[1].picture == PAGE.crop((100, 0, 190, 4))
    assert page.markdown.endswith(
        '| <img src="page-0001-picture-1.png" alt="Picture"> | [img][1,1,1,1][/img] |'
    )
    assert READER.finish("table", table).startswith("<table><tr><td>a</td>")


@seeded
@given(
    st.sampled_from(ELEMENTS), soup("<fcel>", "<lcel>", "<nl>", r"\quad (1)", "'}", "[img][0,0,9,9][/img]")
)
def test_no_answer_carries_markup(element, text):
    Rendered(READER.finish("page", listing([(element[0], text)], content=True)))
    Rendered(READER.finish("page", text) + "\n\n" + READER.finish("text", text))
