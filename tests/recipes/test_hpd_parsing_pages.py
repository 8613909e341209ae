import pytest
from hypothesis import given
from PIL import Image

from oar_recipes.hpd_parsing.pages import READER
from oar_runtime.documents import parse_document
from tests.support.documents import Boxes, Rendered, Script, answer, seeded, soup

SHEET = Image.new("RGB", (500, 1000))
PAGE = (
    "<BLOCK>header [100, 10, 900, 30]<CHILD>Orchard News"
    "<BLOCK>doc_title [100, 50, 900, 90]<CHILD>Harvest"
    "<BLOCK>title [100, 100, 900, 120]<CHILD>Pears"
    "<BLOCK>text [100, 130, 900, 200]<CHILD>The yield \\( y_1 \\) rose."
    "<BLOCK>image [100, 210, 500, 400]"
    "<BLOCK>image_caption [100, 410, 500, 430]<CHILD>Figure 1"
    "<BLOCK>list [100, 440, 900, 460]"
    "<BLOCK>table [100, 470, 900, 600]<CHILD><table><tr><td colspan=2>Crates</td></tr></table>"
    "<BLOCK>equation [100, 610, 900, 650]<CHILD>\\[y = 2x\\]"
    "<BLOCK>code [100, 660, 900, 700]<CHILD>if a < b:\n  go()"
    "<BLOCK>text [100, 710, 900, 720]<CHILD>[Non-Text]"
    "<BLOCK>table_footnote [100, 730, 900, 740]<CHILD>Estimated."
    "<BLOCK>marginalia [0,750,90,760]<CHILD>See over"
    "<BLOCK>page_number [480, 970, 520, 990]<CHILD>7"
)


def parse(*answers, detector=None):
    (page,) = parse_document(SHEET, READER, Script(*answers), detector)
    assert page.error is None
    return page


def test_a_page():
    page = parse(PAGE)
    assert page.markdown == READER.finish("page", PAGE)
    assert page.markdown.split("\n\n") == [
        *("# Harvest", "## Pears", "The yield $y_1$ rose.", "<!-- picture -->", "Figure 1"),
        '<table><tr><td colspan="2">Crates</td></tr></table>',
        *("$$\ny = 2x\n$$", "```\nif a < b:\n  go()\n```", "Estimated.", "See over"),
    ]
    assert " ".join(block.type for block in page.blocks) == (
        "page_header title heading text picture caption table formula code footnote text page_footer"
    )
    assert (page.blocks[4].pixel_box, page.blocks[4].picture.size) == ((50, 210, 250, 400), (200, 190))
    assert page.blocks[-2].label == "marginalia" and page.diagnostics == []


@pytest.mark.parametrize(
    ("raw", "text"),
    [
        ("No marks at all", "No marks at all"),
        ("Before<BLOCK>text [1, 2, 3, 4]<CHILD>after", "Before\n\nafter"),
        ("<BLOCK>text [1, 2, 3]<CHILD>Three corners", "Three corners"),
        ("<BLOCK>text [1, 2<CHILD>No bracket", "No bracket"),
        ("<BLOCK>text<CHILD>No box", "No box"),
        ("<BLOCK>text [1, 2, 3, 4]No child", "No child"),
        ("<BLOCK>Just some words", "Just some words"),
        ("<BLOCK>text [1, 2, 3, 4]<CHILD>a<FORK>b<BLOCK>text [5, 6", "a\n\nb"),
        ("<BLOCK>image [5, 5, 5, 9]", ""),
        ("<BLOCK>text [1, 2, 3, 4]<CHILD>The image is too blurry to recognize any text content.", ""),
        ("<BLOCK>table [1, 2, 3, 4]<CHILD><tr><td>a", "<table><tr><td>a</td></tr></table>"),
        ("<BLOCK>formula [1, 2, 3, 4]<CHILD>\\[a\\\\[2pt] b\\] (3)", "$$\na\\\\[2pt] b\n$$\n\n(3)"),
        ("<BLOCK>header [1, 2, 3, 4]<CHILD>A lone line", "A lone line"),
    ],
)
def test_malformed_answers_lose_no_text(raw, text):
    assert READER.finish("page", raw) == text


def test_a_box_is_clipped_and_its_corners_ordered():
    assert parse("<BLOCK>image [1200, 500, -3, 100]").blocks[0].box == (0, 0.1, 1, 0.5)


def test_an_unclosed_table_does_not_swallow_the_next_block():
    table = "<BLOCK>table [0, 0, 9, 9]<CHILD><table><tr><td>1"
    page = parse(answer(table + "<BLOCK>text [0, 9, 9, 19]<CHILD>And th", "length"))
    assert [(block.type, block.flags) for block in page.blocks] == [
        ("table", ["unclosed"]),
        ("text", ["length"]),
    ]


def test_with_a_detector_crops_are_pages_and_its_labels_decide():
    labels = ["header", "paragraph_title", "text", "image", "chart"]
    detector = Boxes(*((label, (0, 20 * row, 100, 20 * row + 10)) for row, label in enumerate(labels)))
    crops = [("text", "Top"), ("text", "Plums"), ("header", "Body"), ("text", "42")]
    page = parse(
        *(f"<BLOCK>{label} [0, 0, 900, 900]<CHILD>{text}" for label, text in crops), detector=detector
    )
    assert {answer.task for answer in page.raw} == {"page"}
    assert page.markdown == "## Plums\n\nBody\n\n<!-- picture -->\n\n<!-- picture -->\n\n42"


LABELS = ["title", "text", "table", "formula", "code", "chart", "header"]
HEADINGS = [f"<BLOCK>{label} [1, 2, 30, 40]<CHILD>" for label in LABELS]


@seeded
@given(soup(*HEADINGS, "<BLOCK>", "<CHILD>", "<FORK>", "<table><tr>", "<td>", "\\(", "\\)", "\\[", "\\]"))
def test_any_answer_is_inert(raw):
    Rendered(READER.finish("page", raw))


@pytest.mark.parametrize("unit", ["\\(", "\\[", "<BLOCK>a [", "[1", " "])
def test_a_long_run_of_openings_is_read(unit):
    """Work that grew with the square of the length would not end."""
    for label in ("text", "formula"):
        assert "end" in READER.finish("page", f"<BLOCK>{label} [1, 2, 3, 4]<CHILD>{unit * 20000}<CHILD>end")
