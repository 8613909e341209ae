import math

import pytest

from oar_runtime.documents import Region
from oar_runtime.documents.layout.boxes import clean_regions

BODY = ("text", 0.9, (10, 10, 90, 50))
PAGE = (0, 0, 100, 200)


@pytest.mark.parametrize(
    ("found", "kept"),
    [
        pytest.param([("text", 0.5, (10, 5, 95, 52)), BODY], [1], id="the higher score wins"),
        pytest.param([("table", 0.5, BODY[2]), BODY], [1], id="one box under two labels"),
        pytest.param([("text", 0.5, (10, 40, 90, 90)), BODY], [0, 1], id="a slight overlap"),
        pytest.param([BODY, ("inline_formula", 0.99, (20, 20, 40, 30))], [0], id="inside another"),
        pytest.param([BODY, ("seal", 0.5, (20, 20, 40, 30))], [0, 1], id="a seal inside another"),
        pytest.param([BODY, ("abstract", 0.5, (10, 10, 90, 54))], [1], id="inside each other"),
        pytest.param([("image", 0.9, PAGE), BODY], [1], id="a backdrop"),
        pytest.param([("image", 0.9, PAGE)], [0], id="a photograph"),
        pytest.param([("reference", 0.9, PAGE), BODY], [1], id="a frame"),
        pytest.param([("reference", 0.9, (0, 90, 99, 150)), BODY], [0, 1], id="a frame with no entries"),
        pytest.param([("text", 0.9, (120, 0, 150, 9)), ("text", 0.9, (math.nan,) * 4)], [], id="nowhere"),
    ],
)
def test_cleaning(found, kept):
    regions = [Region(*item) for item in found]
    assert clean_regions(regions, (100, 200)) == [regions[index] for index in kept]


def test_boxes_are_clipped_to_the_page():
    assert clean_regions([Region("text", 1, (-5, -5, math.inf, 20))], (100, 200))[0].box == (0, 0, 100, 20)
