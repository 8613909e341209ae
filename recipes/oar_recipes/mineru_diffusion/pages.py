"""MinerU's two steps, without what only MinerU2.5 was trained to do."""

import math
from dataclasses import replace

from oar_runtime.documents import Listing, ModelLayout, Region

from ..mineru import layout, regions


def read(answer: str, size: tuple[int, int]) -> Listing:
    """MinerU's regions, with each box rounded outwards to whole pixels."""
    found, unusable = layout.read(answer, size)
    return Listing([_outwards(region) for region in found], unusable)


def _outwards(region: Region) -> Region:
    left, top, right, bottom = region.box
    return replace(region, box=(math.floor(left), math.floor(top), math.ceil(right), math.ceil(bottom)))


class MinerUDiffusionReader(regions.RegionReader):
    """Reads the regions that the model lists, and keeps notes out of the Markdown."""

    layout = ModelLayout("layout", read)
    left_out = regions.MARGINS | regions.NOTES


READER = MinerUDiffusionReader()
