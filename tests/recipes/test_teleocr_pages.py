import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from oar_recipes.teleocr import TASKS, layout
from oar_recipes.teleocr.pages import READER
from oar_recipes.teleocr.processor import TeleOcrProcessor
from oar_runtime.documents import parse_document
from tests.support.documents import Boxes, Rendered, Script, answer, seeded, soup
from tests.support.oracle import noise_image

PAGE = noise_image(200, 100)


def entry(label, numbers, tag="up"):
    return f"<box:{numbers}><label:{label}><{tag}>\n"


def two_steps(*answers):
    """The page, and the requests that followed the layout's."""
    script = Script(*answers)
    (page,) = parse_document(PAGE, READER, script, READER.layout)
    assert page.error is None and not script.answers
    return page, [request for call in script.calls[1:] for request in call]


def codes(page):
    return [note.code for note in page.diagnostics]


def test_a_page_in_two_steps():
    regions = {
        "header": "Journal",
        "TITLE": "Results\nso far",
        "table": "<fcel>A<lcel><nl><fcel>$$x$$<ecel><nl>",
        "equation": r"\[x\]",
        "code": "<_Python_>pass",
        "char": "<fcel>y<nl><fcel>1<nl>",
        "seal": "ACME",
        "page_footnote": "Funded.",
        "image": None,
    }
    listing = "".join(entry(label, f"0 {100 * i} 500 {100 * i + 80}") for i, label in enumerate(regions))
    page, requests = two_steps(listing, *filter(None, regions.values()))
    asked = [request.task for request in requests]
    assert asked == ["text", "text", "table", "formula", "code", "chart", "seal", "text"]
    assert set(asked) <= set(TASKS) and requests[1].image == PAGE.crop((0, 10, 100, 18))
    assert page.markdown.split("\n\n") == [
        "## Results so far",
        '<table><tr><td colspan="2">A</td></tr><tr><td>$x$</td><td></td></tr></table>',
        "$$\nx\n$$",
        "```python\npass\n```",
        "<!-- picture -->",
        "| y |\n| --- |\n| 1 |",
        "<!-- picture -->",
        "ACME",
        "<!-- picture -->",
    ]
    hidden = [(block.type, block.content) for block in page.blocks if not block.markdown]
    assert hidden == [("page_header", "Journal"), ("footnote", "Funded.")] and not page.diagnostics


@pytest.mark.parametrize(("tag", "quarters"), [("up", 0), ("right", 1), ("rotate_down", 2), ("left", 3)])
def test_a_polygon_is_black_outside_and_turned_anticlockwise(tag, quarters):
    page, (request,) = two_steps(entry("text", "100 100 400 100 100 700", tag), "words")
    seen, whole = np.rot90(np.asarray(request.image), -quarters), np.asarray(PAGE)[10:70, 20:80]
    diagonal = np.indices((60, 60)).sum(0)
    np.testing.assert_array_equal(seen[diagonal <= 60], whole[diagonal <= 60])
    assert not seen[diagonal > 60].any() and page.blocks[0].pixel_box == (20, 10, 80, 70)


def test_a_picture_is_cut_from_the_untouched_page():
    page, _ = two_steps(entry("char", "0 0 1000 0 0 1000") + entry("unknown", "0 0 500 500"), "")
    assert [block.picture for block in page.blocks] == [PAGE, PAGE.crop((0, 0, 100, 50))]


def test_slanted_lines_with_nearly_one_box_are_both_read_and_a_repeat_is_not():
    first, second = entry("text", "0 0 900 900 900 920 0 20"), entry("text", "0 20 900 920 900 940 0 40")
    assert len(layout.read(first + second + first, PAGE.size).regions) == 2


@pytest.mark.parametrize(
    ("outer", "inner", "kept"),
    [
        ("list", "text", ["text"]),
        ("list", "image", ["list", "image"]),
        ("equation_block", "image", ["equation", "image"]),
        ("table", "text", ["table", "text"]),  # a bent table's box may cover what its polygon does not
        ("text", "new_kind", ["text", "new_kind"]),
    ],
)
def test_nested_regions(outer, inner, kept):
    listing = layout.read(entry(outer, "0 0 500 500") + entry(inner, "100 100 300 300"), (10, 10))
    assert [region.label for region in listing.regions] == kept


GOOD = entry("text", "500 1000 0 0")


@pytest.mark.parametrize(
    ("listed", "code"),
    [
        (answer(GOOD + "<box:500 0 10", "length"), "layout_cut_short"),
        (answer(GOOD * 30, "repetition"), "layout_cut_short"),
        (answer(GOOD.removesuffix("p>\n"), "length"), "layout_cut_short"),
        *(
            (entry("text", numbers) + GOOD, "layout_malformed")
            for numbers in (
                "1 2",
                "1 2 3 4 5",
                "0 0 9 1001",
                "5 0 5 9 5 7",
                "-1 0 9 9",
                "0 0 9 " + "9" * 5000,
            )
        ),
        (GOOD + "stray words", "layout_malformed"),
    ],
    ids=lambda value: "",
)
def test_what_a_faulty_layout_leaves_out_is_flagged_and_still_read(listed, code):
    page, (_, rest) = two_steps(listed, "left", "right")
    assert (page.markdown, codes(page), rest.task) == ("left\n\nright", [code], "page")
    np.testing.assert_array_equal(np.asarray(rest.image)[:, 100:], np.asarray(PAGE)[:, 100:])


def test_a_faulty_layout_does_not_lose_what_lies_beside_a_polygon():
    _, (_, rest) = two_steps(answer(entry("text", "0 0 1000 0 0 1000"), "length"), "above", "below")
    assert rest.image.getpixel((10, 10)) == (255, 255, 255)
    assert rest.image.crop((150, 60, 200, 100)) == PAGE.crop((150, 60, 200, 100))


@pytest.mark.parametrize(
    ("task", "raw", "text"),
    [
        ("formula", "\\[\nx\n\\]", "x"),
        ("formula", r"$$a$ + $b \$ 5% \% \\%$$", r"a + b \$ 5\% \% \\\%"),
        ("formula", r"\frac{a}{b} tag{1}", r"\frac{a}{b} \tag{1}"),
        ("formula", r"a \tag{1}", r"a \tag{1}"),
        ("formula", r"\[\left( \frac{a}{b", r"\left( \frac{a}{b}\right."),
        ("code", "<_C++_>\n  a<b>c;", "  a<b>c;"),
        ("code", "```\n<_Shell_>echo $$\n```", "echo $$"),
        ("code", "```c\ncut", "cut"),
        ("chart", "<fcel>a<nl><fcel>1", "<table><tr><td>a</td></tr><tr><td>1</td></tr></table>"),
        ("seal", "<b>ACME", "&lt;b>ACME"),
        ("text", "See\n$$x$$", "See\n\n$$\nx\n$$"),
    ],
)
def test_the_text_of_each_task(task, raw, text):
    assert READER.finish(task, raw) == text


def test_maths_within_a_region_of_text_is_inline():
    assert two_steps(GOOD, "$$ x $$ and $y$")[0].markdown == "$x$ and $y$"


def test_the_text_of_a_layout_task(checkpoint):
    listed = TeleOcrProcessor(checkpoint("teleocr")).finish(
        "polygons", entry("seal", "0 0 500 0 0 250", "left")
    )
    (region,) = json.loads(listed)["regions"]
    assert (region["label"], region["box"], region["rotation"]) == ("seal", [0, 0, 0.5, 0.25], 270)
    assert region["polygon"] == [[0, 0], [0.5, 0], [0, 0.25]]


def test_an_outside_detector():
    labels = ["doc_title", "display_formula", "chart", "seal", "number", "algorithm", "image"]
    detector = Boxes(*((label, (0, 10 * i, 50, 10 * i + 8)) for i, label in enumerate(labels)))
    (page,) = parse_document(PAGE, READER, Script("A", "b", "", "D", "5", "F"), detector)
    assert [raw.task for raw in page.raw] == ["text", "formula", "chart", "seal", "text", "text"]
    assert page.markdown.replace("<!-- picture -->", "P") == "# A\n\n$$\nb\n$$\n\nP\n\nP\n\nD\n\nF\n\nP"


@seeded
@given(
    st.sampled_from(["text", "title", "code", "table", "equation", "char", "seal"]),
    soup(r"\[", r"\]", "{", "}", "%", "tag{", "<_", "_>", "<fcel>", "<nl>"),
)
def test_no_answer_gives_markup_that_runs(label, raw):
    Rendered(two_steps(entry(label, "0 0 50 50"), raw)[0].markdown)


@seeded
@given(
    soup(GOOD, entry("table", "0 0 1 1 0 1"), entry("list", "9 9 0 0"), "<box:", "1 ", "><label:", "<left>")
)
def test_any_layout_answer_gives_a_page_with_text(listed):
    def recognize(requests):
        return [answer(listed if request.task == "layout" else "words") for request in requests]

    (page,) = parse_document(PAGE, READER, recognize, READER.layout)
    assert page.error is None and "words" in page.markdown
