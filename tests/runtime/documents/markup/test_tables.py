import pytest
from hypothesis import given
from hypothesis import strategies as st

from oar_runtime.documents.markup import otsl
from oar_runtime.documents.markup.escaping import printable
from oar_runtime.documents.markup.html_tables import parse_html_table
from oar_runtime.documents.markup.otsl import OTSL_TOKEN, parse_otsl
from oar_runtime.documents.markup.tables import to_html, to_markdown
from tests.support.documents import Rendered, seeded, soup

TOKENS = ["<fcel>", "<ecel>", "<ched>", "<rhed>", "<lcel>", "<ucel>", "<xcel>", "<nl>"]


@pytest.mark.parametrize(
    ("source", "rows"),
    [
        ("<fcel>A<lcel><nl><fcel>1<ecel><nl>", ['<td colspan="2">A</td>', "<td>1</td><td></td>"]),
        ("<ched>A<lcel><nl><ucel><xcel><nl>", ['<th rowspan="2" colspan="2">A</th>', ""]),
        ("<fcel>a<nl><fcel>b<fcel>cut of", ["<td>a</td><td></td>", "<td>b</td><td>cut of</td>"]),
        ("<fcel><fcel> <b>R&D <nl>", ["<td></td><td>&lt;b&gt;R&amp;D</td>"]),
        ("<lcel><ucel>kept<nl>stray", ["<td></td><td>kept</td>", "<td>stray</td><td></td>"]),
        ("<fcel>L<lcel><nl><ucel><fcel>x", ['<td colspan="2">L</td>', "<td></td><td>x</td>"]),
    ],
    ids=["colspan", "both spans", "ragged and cut", "literal tags", "stray tokens", "no rectangle"],
)
def test_otsl(source, rows):
    assert to_html(parse_otsl(source)) == "<table>" + "".join(f"<tr>{row}</tr>" for row in rows) + "</table>"


def test_only_a_table_without_spans_becomes_a_pipe_table():
    assert to_markdown(parse_otsl("<fcel>a|b<fcel>c<nl><fcel>1")) == "| a\\|b | c |\n| --- | --- |\n| 1 |  |"
    assert to_markdown(parse_otsl("<fcel>a<lcel><nl><fcel>1<fcel>2")).startswith("<table>")


def covered_squares(rows):
    """Lay cells out as HTML does, asserting that none overlap."""
    covered = set()
    for y, row in enumerate(rows):
        x = 0
        for rowspan, colspan in row:
            while (y, x) in covered:
                x += 1
            squares = {(y + down, x + across) for down in range(rowspan) for across in range(colspan)}
            assert not squares & covered
            covered |= squares
    return covered


@seeded
@given(st.one_of(soup(*TOKENS), st.lists(st.sampled_from([*TOKENS, "x"]), min_size=10).map("".join)))
def test_any_otsl_gives_a_full_rectangle_with_all_its_text(source):
    source = source.replace("$", "")
    rows = parse_otsl(source)
    words = [word for part in OTSL_TOKEN.split(source)[::2] for word in printable(part.strip()).split()]
    for rendered in (Rendered(to_html(rows)), Rendered(to_markdown(rows))):
        covered = covered_squares(rendered.rows)
        width = sum(colspan for _, colspan in rendered.rows[0]) if rows else 0
        assert covered == {(y, x) for y in range(len(rows)) for x in range(width)}
        assert rendered.words == words


@pytest.mark.parametrize(
    "shape",
    [
        lambda n: "<fcel>a" * n + "<nl><fcel>b" * n,
        lambda n: "<fcel>a" + "<nl><ucel>" * n,
        lambda n: "<fcel>a" + "<lcel>" * n + "<nl>" + "<xcel>" * (n - 1) + "<fcel>b",
        lambda n: ("<xcel>" * 20 + "<nl>") * n,
    ],
    ids=["one wide row", "one tall cell", "a merge that fails late", "merges only"],
)
def test_otsl_work_and_output_grow_linearly(shape, monkeypatch):
    looked_at = []
    check = otsl._continues_above
    monkeypatch.setattr(otsl, "_continues_above", lambda s, w: looked_at.append(len(s) + 1) or check(s, w))
    source = shape(500)
    assert len(to_markdown(parse_otsl(source))) < 5 * len(source)
    assert sum(looked_at) <= 3 * source.count("<")


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ('<tr class="x"><TH colspan=2 onclick="go()">a</TH></tr>', '<tr><th colspan="2">a</th></tr>'),
        ("<tr><td rowspan='9'>a<tr><td>b", '<tr><td rowspan="2">a</td></tr><tr><td>b</td></tr>'),
        (
            "<tr><td>m<sup>2</sup><br/>R&amp;D &copy</td>",
            "<tr><td>m<sup>2</sup><br>R&amp;D &amp;copy</td></tr>",
        ),
        (
            "<tr><td>List<T> <script>x</script>",
            "<tr><td>List&lt;T&gt; &lt;script&gt;x&lt;/script&gt;</td></tr>",
        ),
        ("<tr><td>&lt;b&gt;a&lt;/b&gt;", "<tr><td>&lt;b&gt;a&lt;/b&gt;</td></tr>"),
        (
            "<caption>Sales</caption>\n\n<tr><td>1</td><td colspan=",
            "<tr><td>Sales</td></tr><tr><td>1</td><td></td></tr>",
        ),
    ],
    ids=["attributes", "unclosed", "formatting", "unknown tags", "escaped tags", "caption and cut"],
)
def test_html_tables_are_written_afresh(source, expected):
    assert to_html(parse_html_table(source)) == f"<table>{expected}</table>"


@seeded
@given(soup("<table>", "<tr>", "</tr>", "<td>", "</td>", "<th colspan=2 onclick=x>", "<b>", "</b>", "<br>"))
def test_any_html_gives_one_inert_table(source):
    assert Rendered(to_html(parse_html_table(source))).tags.count("table") == 1
