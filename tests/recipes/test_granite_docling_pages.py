import pytest
from PIL import Image

from oar_recipes.granite_docling.pages import READER, finish
from oar_runtime.documents import parse_document
from tests.support.documents import CASES, Boxes, Script, answer, recorded

PAGE = """\
## Greenhouse Water Report

Water use fell in all three houses after the drip lines were replaced in April. The fern house still needs \
the most, because its misters run twice a day. Readings were taken every Monday before the vents were opened.

| House | March (litres) | May (litres) |
| --- | --- | --- |
| Fern | 4,820 | 3,960 |
| Cactus | 610 | 455 |
| Citrus | 2,375 | 1,990 |

The next inspection will cover the roof gutters and the rain tank."""


def test_a_real_page():
    (page,) = parse_document(CASES / "page.png", READER, Script(recorded("page")))
    assert page.markdown == finish("page", recorded("page")) == PAGE
    assert [block.type for block in page.blocks] == ["heading", "text", "table", "text"]
    assert page.blocks[2].pixel_box == (68, 213, 673, 335)
    assert page.diagnostics == []


def test_the_paragraph_that_the_model_repeats_is_kept_and_flagged():
    script = Script(recorded("two_pages", 0), recorded("two_pages", 1))
    first, second = parse_document(CASES / "two_pages.pdf", READER, script)
    assert first.markdown.count("Keep the lamp oil") == 2
    assert [(note.code, note.block) for note in first.diagnostics] == [("duplicate", 4)]
    assert second.diagnostics == [] and second.markdown.endswith("| Cotton wick | C1 | 27 |")
    assert script.calls[1][0].hint.startswith("Parts in Stock The stock is counted")


def test_the_same_words_elsewhere_on_the_page_are_no_duplicate():
    text = "".join(
        f"<text><loc_0><loc_{y}><loc_500><loc_{y + 9}>Sign here and add the date.</text>" for y in (0, 99)
    )
    (page,) = parse_document(CASES / "strip.png", READER, Script(text))
    assert (len(page.blocks), page.diagnostics) == (2, [])


def test_a_real_answer_cut_short_keeps_its_last_words():
    (page,) = parse_document(CASES / "strip.png", READER, Script(answer(recorded("strip"), "length")))
    assert "6 oak panels and 2 tins\n\n> **Warning:**" in page.markdown
    assert [note.code for note in page.diagnostics] == ["length"]


def test_a_real_table_keeps_its_spans():
    assert finish("table", recorded("table")).startswith(
        '<table><tr><th rowspan="2">Orchard</th><th colspan="2">Harvest (kg)</th><th rowspan="2">Trees</th>'
        "</tr><tr><th>Apples</th><th>Pears</th></tr><tr><td>North slope</td>"
    )


@pytest.mark.parametrize(
    ("task", "raw", "text"),
    [
        ("formula", recorded("formula"), recorded("formula").split(">")[-2].removesuffix("</formula")),
        ("formula", r"\frac{a_1}{2}", r"\frac{a_1}{2}"),
        (
            "code",
            "<code><loc_0><loc_0><loc_9><loc_9><_C_>#include <a.h>\n  x;</code>",
            "#include <a.h>\n  x;",
        ),
        ("code", "a *= 2\nb = 1", "a *= 2\nb = 1"),
        ("chart", "<chart><pie_chart><fcel>a<nl></chart>", "<table><tr><td>a</td></tr></table>"),
        ("table", "<text>No table <here></text>", "No table &lt;here>"),
        ("text", "<doctag><page_header>Only line</page_header></doctag>", "Only line"),
        ("page", "", ""),
    ],
)
def test_finish(task, raw, text):
    assert finish(task, raw) == text


def test_with_a_detector_its_labels_choose_the_task_and_the_role():
    labels = ["header", "doc_title", "text", "display_formula", "algorithm", "chart", "image", "table"]
    detector = Boxes(*((label, (0, 20 * row, 100, 20 * row + 10)) for row, label in enumerate(labels)))
    script = Script(
        "<text>Running head</text>",
        "<text><loc_9><loc_9><loc_99><loc_99>Title</text>",
        "<page_header><loc_0><loc_0><loc_250><loc_500>One</page_header><title><loc_250><loc_0><loc_500><loc_500>Two",
        "<formula>x</formula>",
        "<code>y</code>",
        "<otsl><fcel>1</otsl>",
        "<otsl><fcel>2</otsl>",
    )
    (page,) = parse_document(Image.new("RGB", (100, 200)), READER, script, detector)
    assert [request.task for request in script.calls[0]] == [
        *["text"] * 3,
        "formula",
        "code",
        "chart",
        "table",
    ]
    assert page.markdown.startswith("# Title\n\nOne\n\nTwo\n\n$$\nx\n$$\n\n```\ny\n```")
    assert [block.type for block in page.blocks[-4:]] == ["picture", "table", "picture", "table"]
    assert [block.pixel_box for block in page.blocks[1:4]] == [
        (0, 20, 100, 30),
        (0, 40, 50, 50),
        (50, 40, 100, 50),
    ]
