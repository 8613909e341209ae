import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from oar_recipes.paddleocr_vl.pages import READER, finish
from oar_recipes.pp_doclayout import LABELS
from oar_runtime.documents import Crop, Page, parse_document
from oar_runtime.documents.layout.crops import paint_over
from tests.support.documents import Boxes, Rendered, Script, answer, make_pdf, seeded, soup
from tests.support.oracle import noise_image

PAGE = noise_image(400, 400)


def parse(found, *answers, source=PAGE):
    """The page, and the requests that the model got."""
    script = Script(*answers)
    (page,) = parse_document(source, READER, script, Boxes(*found))
    assert page.error is None
    assert not script.answers
    return page, script.calls[0] if script.calls else []


def region(label, raw):
    return parse([(label, (0, 0, 50, 50))], raw)[0]


@pytest.mark.parametrize(
    ("label", "raw", "markdown"),
    [
        ("doc_title", "An-\nnual\nReport", "# Annual Report"),
        ("paragraph_title", "Scope...", "## Scope..."),
        ("paragraph_title", r"1.2 The \( L_2 \) norm", "### 1.2 The $L_2$ norm"),
        ("figure_title", "Figure 1: a sun-\nset", "Figure 1: a sunset"),
        ("abstract", "ABSTRACT We show", "## ABSTRACT\n\nWe show"),
        ("abstract", "Abstractions leak", "Abstractions leak"),
        ("text", "one\ntwo\n\n# three", "one\n\ntwo\n\n\\# three"),
        ("text", r"if \(a<b\) pay $5", "if $a< b$ pay $5"),
        ("text", r"so \[ x \\[2pt] y \] holds", "so\n\n$$\nx \\\\[2pt] y\n$$\n\nholds"),
        ("text", r"cut \(x", r"cut \\(x"),
        ("text", "a<|LOC_3|><|end_of_sentence|>", "a"),
        ("display_formula", r"\[\[ E = mc^2 \]\]", "$$\nE = mc^2\n$$"),
        ("display_formula", "\\[a\\]\n\\[b\\]", "$$\na\n$$\n\n$$\nb\n$$"),
        ("display_formula", r"\[ \frac{a}{", "$$\n\\frac{a}{\n$$"),
        ("inline_formula", r"\(a\) + \(b\)", "$$\na + b\n$$"),
        ("table", r"<fcel>A<fcel>\(x\)<nl><fcel>1<ecel><nl>", "| A | $x$ |\n| --- | --- |\n| 1 |  |"),
        ("table", "no table <here>", "no table &lt;here>"),
        ("a label of the user's", "words", "words"),
    ],
)
def test_regions(label, raw, markdown):
    assert region(label, raw).markdown == markdown


@pytest.mark.parametrize(
    ("otsl", "rows"),
    [
        ("<fcel>A<lcel><nl><fcel>1<ecel><nl>", ['<td colspan="2">A</td>', "<td>1</td><td></td>"]),
        ("<fcel>a<nl><fcel>b<ecel><ecel><nl><fcel>c<nl>", ["<td>a</td>", "<td>b</td>", "<td>c</td>"]),
        ("<fcel>a<nl><fcel>b<lcel><nl>", ["<td>a</td>", "<td>b</td>"]),  # the narrower wins a tie
        ("<fcel>a<nl><ecel><ecel>b<nl>", ["<td>a</td><td></td>", "<td></td><td>b</td>"]),
        ("<fcel>a<fcel>b<nl><ucel><fcel>", ['<td rowspan="2">a</td><td>b</td>', "<td></td>"]),
        (r"<fcel>\(a<fcel><i>\)", [r"<td>\(a</td><td>&lt;i&gt;\)</td>"]),
    ],
)
def test_ragged_tables_take_the_width_that_changes_least(otsl, rows):
    assert finish("table", otsl) == f"<table><tr>{'</tr><tr>'.join(rows)}</tr></table>"


@pytest.mark.parametrize(
    ("task", "raw", "text"),
    [
        ("formula", r"\[ x^2 \]", "x^2"),
        ("chart", "Year | Sales\n2024 | 5", "| Year | Sales |\n| --- | --- |\n| 2024 | 5 |"),
        ("chart", "| a | b |\n|---|---|\n| - | - |", "| a | b |\n| --- | --- |\n| - | - |"),
        ("chart", "no data", "no data"),
        ("seal", "PAID\nIN FULL", "PAID\n\nIN FULL"),
        ("table", "<b>", "&lt;b>"),
    ],
)
def test_tasks(task, raw, text):
    assert finish(task, raw) == text


def test_margins_are_read_and_left_out_of_the_markdown(tmp_path):
    labels = ["header", "header_image", "seal", "chart", "formula_number", "footnote", "aside_text", "number"]
    found = [(label, (0, 20 * row, 50, 20 * row + 10)) for row, label in enumerate(labels)]
    page, requests = parse(found, "top", r"\((3)\)", "note", "side", "7")
    assert [request.task for request in requests] == ["text"] * 5
    assert [block.content for block in page.blocks] == ["top", "", "", "", "(3)", "note", "side", "7"]
    page.save_pictures(tmp_path)
    assert page.markdown == "![Picture](page-0001-picture-2.png)\n\n![Picture](page-0001-picture-3.png)"


@pytest.mark.parametrize(
    ("raw", "kept"),
    [
        ("ab" * 25, "ab"),
        ("It begins " + "and again, " * 12 + "and", "It begins and again, and"),
        ("first\n" + "same line\n" * 10 + "last", "first\nsame line\nlast"),
        ("ab" * 24, None),
        ("same line\n" * 8 + "same line", None),
        (" ".join(map(str, range(40))) + " and again" * 6, None),  # under half of it
    ],
)
def test_a_runaway_keeps_one_copy_and_is_flagged(raw, kept):
    (block,) = region("text", raw).blocks
    assert (block.content, block.flags) == ((kept, ["collapsed"]) if kept else (raw, []))


def test_a_table_may_repeat_its_rows():
    assert region("table", "<fcel>0<fcel>0<nl>" * 50).blocks[0].content.count("<tr>") == 50


def test_empty_and_cut_answers_are_flagged():
    assert region("table", "<nl>").blocks[0].flags == ["empty"]
    assert region("table", answer("<fcel>a<fc", "length")).blocks[0].flags == ["length"]


OUTER, INNER = (0, 0, 200, 100), (10, 10, 60, 40)


@pytest.mark.parametrize(
    ("found", "kept"),
    [
        ([("chart", OUTER), ("text", INNER)], [0]),
        ([("image", OUTER), ("text", INNER)], [0, 1]),
        ([("table", OUTER), ("text", INNER)], [0]),
        ([("table", OUTER), ("image", INNER)], [0, 1]),
        ([("image", INNER), ("image", OUTER)], [1]),
        ([("reference", OUTER), ("reference_content", INNER)], [1]),
        ([("reference", OUTER)], [0]),
        ([("text", OUTER), ("inline_formula", (140, 0, 240, 20))], [0]),
        ([("text", OUTER), ("display_formula", (140, 0, 240, 20))], [0, 1]),
        ([("doc_title", OUTER), ("paragraph_title", (0, 0, 200, 95))], [1]),
        ([("text", (0, 200, 90, 205)), ("text", OUTER)], [1]),
        ([("image", (0, 0, 400, 400)), ("text", OUTER)], [1]),
    ],
)
def test_which_boxes_are_kept(found, kept):
    assert [(r.label, r.box) for r in READER.clean(Boxes(*found).regions, PAGE.size)] == [
        found[i] for i in kept
    ]


def stacked(width, *parts):
    rows = [
        np.pad(PAGE.crop(box), [(0, 0), (x, width - x - box[2] + box[0]), (0, 0)], constant_values=255)
        for box, x in parts
    ]
    return np.concatenate(rows)


def test_text_that_runs_into_the_next_column_is_read_once():
    first, second = (0, 300, 100, 340), (120, 0, 200, 30)
    page, (request,) = parse([("text", first), ("image", (0, 350, 50, 400)), ("text", second)], "both")
    np.testing.assert_array_equal(request.image, stacked(100, (first, 0), (second, 10)))
    assert [(block.content, block.pixel_box) for block in page.blocks[:2]] == [("both", first), ("", second)]
    assert (page.markdown, page.diagnostics) == ("both\n\n<!-- picture -->", [])


@pytest.mark.parametrize(("narrow", "picture", "x"), [((0, 80), (100, 200), 0), ((120, 200), (0, 100), 120)])
def test_text_that_flows_round_a_picture_is_stacked_on_its_shared_edge(narrow, picture, x):
    first, second = (narrow[0], 0, narrow[1], 60), (0, 65, 200, 100)
    texts = [("text", first), ("text", second)]
    _, (request,) = parse([("image", (picture[0], 0, picture[1], 60)), *texts], "both")
    np.testing.assert_array_equal(request.image, stacked(200, (first, x), (second, 0)))
    assert len(parse(texts, "a", "b")[1]) == 2


@pytest.mark.parametrize(
    "second",
    [("text", (130, 0, 200, 30)), ("abstract", (120, 0, 200, 30)), ("text", (120, 0, 200, 260))],
    ids=["far", "label", "tall"],
)
def test_other_neighbours_are_read_apart(second):
    assert parse([("text", (0, 300, 100, 340)), second], "a", "b")[0].markdown == "a\n\nb"


def test_a_joined_crop_is_hinted_with_all_of_its_text():
    pdf = make_pdf([[(10, 50, "left"), (110, 50, "right")]])
    _, (request,) = parse([("text", (0, 0, 190, 200)), ("text", (200, 0, 400, 200))], "", source=pdf)
    assert request.hint == "left right"


@pytest.mark.parametrize(
    ("ink", "size"), [((20, 10, 50, 25), (30, 15)), ((20, 10, 50, 12), (80, 40)), ((0, 0, 0, 0), (80, 40))]
)
def test_a_formula_loses_its_margins_even_in_faint_ink(ink, size):
    image = Image.new("L", (80, 40), 250)
    image.paste(230, ink)
    page, (request,) = parse([("display_formula", (0, 0, 80, 40))], "x", source=image)
    assert (request.image.size, page.blocks[0].pixel_box) == (size, (0, 0, 80, 40))


def test_pictures_in_a_table_are_painted_over_and_put_back(tmp_path):
    shown, forgotten, tiny = (30, 30, 130, 90), (150, 30, 200, 90), (220, 30, 244, 90)
    found = [("table", (20, 20, 300, 100)), *(("image", box) for box in (shown, forgotten, tiny))]
    page, (request,) = parse(found, "<fcel>[F2]<fcel>[F4]")
    seen, before = np.array(request.image), np.array(PAGE.crop(found[0][1]))
    for patch in (np.s_[10:70, 10:110], np.s_[10:70, 130:180]):
        assert (seen[patch] == seen[patch][..., :1]).all()  # grey, where the page is in colour
        assert seen[patch].min() < 50 < 200 < seen[patch].mean()
        seen[patch] = before[patch]
    np.testing.assert_array_equal(seen, before)

    table = "<table><tr><td>{}</td><td>[F4]</td></tr></table>"
    assert page.markdown == table.format("<!-- picture 30,30,130,90 -->") + "\n\n<!-- picture -->" * 2
    page.save_pictures(tmp_path, "a b")
    assert page.blocks[0].content == table.format('<img src="a%20b/page-0001-picture-1.png" alt="Picture">')
    assert page.markdown.startswith(page.blocks[0].content + "\n\n![Picture](a%20b/page-0001-picture-2.png)")
    np.testing.assert_array_equal(Image.open(tmp_path / page.blocks[1].image), PAGE.crop(shown))
    assert Page.from_dict(page.to_dict()).markdown == page.markdown


def test_a_model_cannot_write_a_pictures_slot(tmp_path):
    page, _ = parse([("table", OUTER), ("image", INNER)], "<fcel><!-- picture 10,10,60,40 -->")
    page.save_pictures(tmp_path)
    assert "<img" not in page.markdown


@pytest.mark.parametrize("turn", [90, 180, 270])
def test_a_marker_is_upright_once_its_table_is_turned(turn):
    def painted(size, turn):
        table = Crop((0, 0, *size), "table", Image.new("RGB", size))
        paint_over(table, Crop(table.box, None, table.image), "[F2]", turn)
        return table.image.rotate(turn, expand=True)

    np.testing.assert_array_equal(painted((40, 90) if turn % 180 else (90, 40), turn), painted((90, 40), 0))


TOKENS = ("<fcel>", "<ecel>", "<lcel>", "<ucel>", "<xcel>", "<nl>", "\\(", "\\)", "\\[", "\\]", "<|LOC_5|>")


@seeded
@given(st.sampled_from([label for label in LABELS if READER.task(label)]), soup(*TOKENS))
def test_no_answer_makes_markup_that_runs(label, raw):
    Rendered(region(label, raw).markdown)


@seeded
@given(st.sampled_from(["text", "table", "chart", "spotting"]), soup(*TOKENS))
def test_no_task_makes_markup_that_runs(task, raw):
    Rendered(finish(task, raw))


@seeded
@given(st.sampled_from(["text", "table", "formula", "chart", "spotting"]), st.data())
def test_no_word_is_lost(task, data):
    marks = data.draw(st.lists(st.sampled_from([*TOKENS, "\n", "|", ""]), max_size=20))
    text = finish(task, "".join(f"{mark}w{i}x" for i, mark in enumerate(marks)))
    assert all(f"w{i}x" in text for i in range(len(marks)))
