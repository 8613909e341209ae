import json

import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from oar_recipes.common.element_reader import ElementReader
from oar_runtime.documents import parse_document
from oar_runtime.documents.markup.records import Record, image_frame, read_records
from oar_runtime.images import pad_to_aspect
from tests.support.documents import Boxes, Script, seeded, soup

# Not backspace and form feed: before a letter, their escapes are taken for LaTeX.
TEXTS = st.one_of(st.text(), soup('"', "'", "}", '"}, {"bbox": ', "', 'label': '", "\\n", "😀")).map(
    lambda text: text.replace("\b", "").replace("\f", "")
)
RECORDS = st.lists(
    st.builds(Record, st.tuples(*[st.integers(-5, 9999)] * 4), st.sampled_from(["Text", "Table"]), TEXTS),
    max_size=4,
)
WRITERS = st.sampled_from([json.dumps, repr, ascii, lambda x: json.dumps(x, ensure_ascii=False, indent=2)])
BOX = (1, 2, 3, 4)
FIRST = '{"bbox": [1, 2, 3, 4], "category": "Text", "text": '


def written(records, write):
    return write([{"bbox": list(r.box), "category": r.label, "text": r.text} for r in records])


@seeded
@given(RECORDS, WRITERS)
def test_what_json_or_python_writes_is_read_back(records, write):
    assert read_records(written(records, write)) == records


@pytest.mark.parametrize("write", [json.dumps, repr])
def test_a_list_cut_anywhere_keeps_its_whole_records_and_the_text_so_far(write):
    records = [Record(BOX, "Text", "one two"), Record((5, 6, 70, 80), "Table", "three four")]
    source = written(records, write)
    start = source.index("three")
    for end in range(source.index("}"), len(source)):
        first, *rest = read_records(source[:end])
        assert first == records[0]
        assert "".join(record.text for record in rest) == source[start:end][:10]
        assert all(record.box in (None, records[1].box) for record in rest)


@pytest.mark.parametrize(
    ("source", "texts"),
    [
        (f'```json\n[{FIRST}"a"}}]\n```', ["a"]),
        (f'{FIRST}"a"}}{FIRST}"b"}}', ["a", "b"]),
        (f'[{FIRST}"a", {FIRST}"b",}},]', ["a", "b"]),
        (f'[{FIRST}"a}}, {FIRST}"b"}}]', ["a", "b"]),
        (f'[{FIRST}"he said "no", twice"}}]', ['he said "no", twice']),
        (f'[{FIRST}"one\ntwo"}}]', ["one\ntwo"]),
        (rf'[{FIRST}"\frac{{\alpha}}{{\beta}} \ud800 \u12"}}]', ["\\frac{\\alpha}{\\beta} \ufffd \\u12"]),
        ("[{'label': 'Text', 'content': 'it's', 'bbox': (1.0, 2, '3', 4)}]", ["it's"]),
        (f"[{FIRST}12.5}}, {FIRST}null}}]", ["12.5", ""]),
    ],
)
def test_slips_in_the_syntax_lose_nothing(source, texts):
    assert [(r.box, r.label, r.text) for r in read_records(source)] == [(BOX, "Text", text) for text in texts]


@pytest.mark.parametrize("box", ["[1, 2, 3]", "[1, 2, 3, 4, 5]", "null", f"[1, 2, 3, {'9' * 99}]"])
def test_a_bad_box_leaves_the_text(box):
    assert read_records(f'[{{"bbox": {box}, "text": "a"}}]') == [Record(text="a")]


def test_what_is_no_field_is_kept_as_text():
    assert [r.text for r in read_records(f'Here: [{FIRST}"a"}}] and more')] == ["Here:", "a", "and more"]
    for prose in ('Set "text": "on" in it.', '"Yes"', "[1] Smith"):
        assert read_records(prose) == [Record(text=prose)]
    assert read_records(" [] ") == read_records("") == []


def test_an_expression_is_only_text():
    assert "1 + 1" in "".join(
        record.text for record in read_records("[{'label': 'Text', 'content': (1 + 1)}]")
    )


@pytest.mark.parametrize(
    "unit", ["[", "{", "[{", '"', '" ', "} ", " ", "\\", '"bbox": [', '"text": "', '"text"']
)
@pytest.mark.parametrize("opening", ["", '"'])
def test_deep_or_endless_answers_end(unit, opening):
    """With quadratic work these would take hours."""
    records = read_records(f'[{FIRST}"a"}}, {FIRST}{opening}' + unit * (100_000 // len(unit)) + "x")
    assert records[0] == Record(BOX, "Text", "a")


def test_a_box_is_ordered_and_clipped():
    assert Record((150, 40, 50, -7)).within((0, 0, 100, 80)) == (0.5, 0, 1, 0.5)
    assert Record((150, 0, 170, 9)).within((0, 0, 100, 80)) is None


def test_the_frame_leaves_out_the_padding_of_a_thin_image():
    assert image_frame((300, 90), (308, 84)) == (0, 0, 308, 84)
    padded = pad_to_aspect(Image.new("RGB", (2000, 3), "white"), 200, "black")
    assert image_frame((2000, 3), (4000, 20)) == tuple(2 * edge for edge in padded.getbbox())


def test_the_element_reader_reads_each_crop_with_the_page_prompt():
    labels = ["header", "doc_title", "image", "text"]
    boxes = Boxes(*((label, (0, 20 * i, 90, 20 * i + 15)) for i, label in enumerate(labels)))
    script = Script("Journal", "### Results", "a <script>\n$$x$$")
    (page,) = parse_document(Image.new("RGB", (100, 100)), ElementReader(), script, boxes)
    assert [request.task for request in script.calls[0]] == ["page"] * 3
    assert page.markdown == "# Results\n\n<!-- picture -->\n\na &lt;script>\n\n$$\nx\n$$"
