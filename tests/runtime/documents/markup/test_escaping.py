import pytest
from hypothesis import given

from oar_runtime.documents import blocks
from oar_runtime.documents.markup.escaping import escape_paragraph, printable, sanitize_latex
from oar_runtime.documents.markup.markdown import read_markdown
from oar_runtime.documents.page import join_blocks
from tests.support.documents import Rendered, seeded, soup


@seeded
@given(soup())
def test_plain_text_renders_as_itself(text):
    text = text.replace("$", "")  # maths is passed through for a maths renderer
    for block in (blocks.paragraph(text), blocks.heading(text, 2), blocks.list_item(text, "- ")):
        assert Rendered(block.markdown).words == printable(text).split()


@seeded
@given(soup(), soup())
def test_code_stays_in_its_fence(text, language):
    rendered = Rendered(blocks.code(text, language).markdown)
    assert rendered.tags == ["pre", "code"]
    assert rendered.words == printable(text).split()


@seeded
@given(soup())
def test_a_formula_cannot_reach_the_blocks_after_it(latex):
    rendered = Rendered(join_blocks([blocks.formula(latex), blocks.code("<script>")]))
    assert rendered.tags[-2:] == ["pre", "code"]
    assert rendered.text.endswith("\n<script>\n\n") or rendered.text == "<script>\n\n"


@seeded
@given(
    soup("<table><tr><td>", "</table>", "<td onclick=x>", "<sup>", "</sup>", "\n```\n", "\n$$", "$ ", " $")
)
def test_any_markdown_comes_out_inert(text):
    markdown = join_blocks(read_markdown(text + " END"))
    assert "\x1b" not in markdown
    assert not {"a", "img", "script"} & set(Rendered(markdown).tags)


@pytest.mark.parametrize(
    "text",
    [
        "R&D spent $5 or $6, p<0.05 and a < b > c.",
        "snake_case [1] -5 °C",
        "CO$_{2}$ and $a_i * b_j$",
        "3.14 is π",
    ],
)
def test_ordinary_text_is_not_cluttered(text):
    assert escape_paragraph(text) == text


def test_latex_changes_only_by_spaces_and_loses_web_commands():
    assert sanitize_latex(r"a<b \in [0,1](x)") == r"a< b \in [0,1] (x)"
    assert sanitize_latex(r"\href{javascript:x}{y}") == r"\backslash href{javascript:x}{y}"


def test_a_models_markdown_keeps_its_meaning():
    text = "## Use `<b>` or `x`\nA **bold** m<sup>2</sup> of $ x_1 $ and <b>\n| a | b |\n|---|---|\n| 1 | 2 |"
    heading, line, table = read_markdown(text)
    assert (heading.type, heading.markdown) == ("heading", "## Use <code>&lt;b&gt;</code> or `x`")
    assert line.markdown == "A **bold** m<sup>2</sup> of $x_1$ and &lt;b>"
    assert Rendered(table.markdown).rows == [[[1, 1], [1, 1]]] * 2


@pytest.mark.parametrize(
    ("text", "kind", "content"),
    [
        ("```html\n<p>\n  <b>", "code", "<p>\n  <b>"),
        ("$$\n\\frac{a}{", "formula", "\\frac{a}{"),
        ("<table><tr><td>a</td><td>b</t", "table", "<table><tr><td>a</td><td>b&lt;/t</td></tr></table>"),
    ],
)
def test_a_cut_off_block_survives(text, kind, content):
    (block,) = read_markdown(text)
    assert (block.type, block.content, block.flags) == (kind, content, ["unclosed"])


@pytest.mark.parametrize("text", ["Use <table> for data.", "$$ is the price range", "[1]: Smith (2020)"])
def test_text_that_only_looks_like_markup_is_shown(text):
    assert Rendered(join_blocks(read_markdown(text))).words == text.split()


@pytest.mark.parametrize("words", ["Total due on Friday", "Hello", "合计金额", "python is slow"])
def test_words_after_an_opening_fence_are_kept(words):
    (block,) = read_markdown(f"```{words}\nx = 1\n```")
    assert block.markdown == f"```\n{words}\nx = 1\n```"


@pytest.mark.parametrize(
    ("language", "shown"), [("Python", "python"), (" c++", "c++"), ("mermaid", "text"), ("MATH", "text")]
)
def test_a_fence_names_only_a_language_that_is_highlighted(language, shown):
    (block,) = read_markdown(f"~~~{language}\n  a\n~~~")
    assert block.markdown == blocks.code("  a", language).markdown == f"```{shown}\n  a\n```"


def test_an_unknown_language_is_not_passed_on():
    assert blocks.code("a", "dataviewjs").markdown == "```\na\n```"
