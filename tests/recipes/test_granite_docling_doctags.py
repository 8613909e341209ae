import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from oar_recipes.granite_docling.doctags import read_doctags
from oar_runtime.documents.page import join_blocks
from tests.support.documents import HOSTILE, Rendered, recorded, seeded, soup

AT = "<loc_50><loc_100><loc_250><loc_500>"
NAMES = ["doctag", "text", "title", "section_header_level_2", "list_item", "ordered_list", "unordered_list"]
NAMES += [
    "otsl",
    "caption",
    "picture",
    "chart",
    "code",
    "formula",
    "page_header",
    "key_1",
    "checkbox_selected",
]
TOKENS = [tag for name in NAMES for tag in (f"<{name}>", f"<{name}>{AT}", f"</{name}>")]
TOKENS += ["<fcel>", "<lcel>", "<ucel>", "<nl>", "<loc_999>", "<loc_", "<_C_>", "<logo>"]


def element(name, text):
    return f"<{name}>{AT}{text}</{name}>"


def markdown(text):
    return join_blocks(read_doctags(text))


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (element("title", "C #") + element("section_header_level_2", "1. Use"), "# C \\#\n\n### 1. Use"),
        (element("formula", "x ^ 2"), "$$\nx ^ 2\n$$"),
        (element("code", "<_Python_>if a:\n    b('```')"), "````python\nif a:\n    b('```')\n````"),
        (element("code", "<_unknown_><title>a</title>"), "```\n<title>a</title>\n```"),
        (element("code", "<code>a</code> b"), "```\n<code>a</code> b\n```"),
        (element("text", "a <form> & <T> </otsl> b"), "a &lt;form> & &lt;T> &lt;/otsl> b"),
        (element("page_header", "3") + element("text", "body"), "body"),
        (element("picture", "<logo>" + element("caption", "Fig. 1")), "<!-- picture -->\n\nFig. 1"),
        (
            element("otsl", "<fcel>a<nl>" + element("caption", "Table 1")),
            "Table 1\n\n<table><tr><td>a</td></tr></table>",
        ),
        (
            element("chart", "<bar_chart><otsl><ched>x<nl><fcel>1<nl></otsl>"),
            "<!-- picture -->\n\n| x |\n| --- |\n| 1 |",
        ),
        (element("checkbox_selected", "Yes") + element("checkbox_unselected", "No"), "- [x] Yes\n- [ ] No"),
        (
            element("key_value_region", element("key_0", "Name<link_1>") + element("value_1", "Ada")),
            "Name\n\nAda",
        ),
        (f"<text>{AT}no end<text>{AT}wrong end</paragraph></doctag>", "no end\n\nwrong end"),
        ("bare words", "bare words"),
        ("<doctag>\n</doctag>", ""),
    ],
)
def test_elements(text, expected):
    assert markdown(text) == expected


def test_nested_lists():
    inner = f"<unordered_list>{element('list_item', 'b')}</unordered_list>"
    text = f"<ordered_list>{element('list_item', 'a')}{inner}{element('list_item', 'c')}</ordered_list>"
    assert markdown(text) == "1. a\n   - b\n2. c"
    assert Rendered(markdown(text)).tags == ["ol", "li", "ul", "li", "li"]


def test_boxes_are_fractions_put_in_order_and_clipped():
    first, second = read_doctags(element("text", "a") + "<text><loc_900><loc_5><loc_100><loc_0>b</text>")
    assert (first.box, second.box) == ((0.1, 0.2, 0.5, 1.0), (0.2, 0.0, 1.0, 0.01))


def test_a_real_page_cut_off_anywhere_keeps_every_finished_word():
    text = recorded("page")
    for end in range(0, len(text), 7):
        written = re.sub("<[^>]*(>|$)", " ", text[:end]).split()[:-1]
        assert Rendered(markdown(text[:end])).words[: len(written)] == written
    assert read_doctags(text[: text.index("Cactus")])[-1].flags == ["unclosed"]


@seeded
@given(soup(*TOKENS))
def test_any_string_gives_inert_well_formed_markdown(text):
    found = read_doctags(text)
    Rendered(join_blocks(found))
    for block in found:
        assert 0 <= block.box[0] <= block.box[2] <= 1 and 0 <= block.box[1] <= block.box[3] <= 1


@seeded
@given(st.lists(st.one_of(st.sampled_from(TOKENS), st.sampled_from(HOSTILE)), min_size=4, max_size=30))
def test_no_word_is_lost_or_doubled_among_any_tags(pieces):
    found = read_doctags("".join(f"{piece} w{index}w " for index, piece in enumerate(pieces)))
    shown = Rendered(join_blocks(found)).text
    margins = " ".join(block.content for block in found if block.type in ("page_header", "page_footer"))
    assert sorted(map(int, re.findall(r"w(\d+)w", shown + margins))) == list(range(len(pieces)))


@pytest.mark.parametrize(
    "unit",
    [f"<ordered_list><list_item>{AT}a</list_item>", f"<picture>{AT}<otsl>{AT}<caption>{AT}a", "<text>a"],
)
def test_nesting_costs_neither_stack_nor_more_than_linear_output(unit):
    output = markdown(unit * 2000)
    assert output.count("a") == 2000
    assert len(output) < 2 * len(unit) * 2000
