import pytest
from hypothesis import given
from PIL import Image

from oar_recipes.wevisdoc.pages import READER
from oar_runtime.documents import parse_document
from tests.support.documents import Rendered, Script, answer, seeded, soup


def parse(raw):
    (page,) = parse_document(Image.new("RGB", (200, 400)), READER, Script(raw))
    assert page.error is None
    return page


def test_a_whole_page():
    raw = "# Title\n\nSee \\( x^2 \\).\n\n\\[\ny = 1\n\\]\n\n<table><tr><td>\\( z \\)</td></tr></table>"
    page = parse(raw)
    assert [block.type for block in page.blocks] == ["title", "text", "formula", "table"]
    assert page.markdown == "# Title\n\nSee $x^2$.\n\n$$\ny = 1\n$$\n\n<table><tr><td>$z$</td></tr></table>"
    assert page.markdown == READER.finish("page", raw) and not page.diagnostics


@pytest.mark.parametrize(
    ("raw", "markdown"),
    [
        (r"\[ a \\[2pt] b \]", "$$\na \\\\[2pt] b\n$$"),
        (r"\[ a \] (1)", "$$\na\n$$\n\n(1)"),
        (r"so \[ a \] holds", "so $a$ holds"),
        ("\\( a\n+ b \\)", "$a + b$"),
        (r"\( open, then \( a \)", r"\( open, then $a$"),
        (r"\[1\] Smith, and \[2,3\]", r"\[1\] Smith, and \[2,3\]"),
        ("`\\(a\\)`\n```\n\\[ b \\]\n```", "`\\(a\\)`\n\n```\n\\[ b \\]\n```"),
        ("a<|vision_pad|><|im_start|>b", "ab"),
        ("<script>x</script>", "&lt;script>x&lt;/script>"),
    ],
)
def test_odd_answers(raw, markdown):
    assert parse(raw).markdown == markdown


def test_cut_short_and_empty_pages_are_flagged():
    page = parse(answer("Intro\n\\[ \\frac{a}{", "length"))
    assert (page.blocks[1].type, page.blocks[1].content) == ("formula", "\\frac{a}{")
    assert [note.code for note in page.diagnostics] == ["length"]
    assert [note.code for note in parse(" \n").diagnostics] == ["empty"]


@seeded
@given(soup("\\(", "\\)", "\\[", "\\]", "\n\\[", "<table><tr><td>", "<|im_start|>"))
def test_any_answer_is_inert_and_keeps_its_words(raw):
    page = parse(f"Start.\n\n{raw}\nOmega")
    assert Rendered(page.markdown).words[0] == "Start."
    assert "omega" in page.markdown.lower()
