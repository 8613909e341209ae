"""The first of MinerU's two steps: from the answer to the layout prompt to a page's regions."""

import re
from collections.abc import Collection, Sequence

from oar_runtime.documents import Listing, Region
from oar_runtime.documents.layout.boxes import share_inside

from .listing import INSIDE, SCALE, TURNS, distinct, resolve_frames, scan

_ENTRY = re.compile(
    r"<\|box_start\|>\s*+(?P<box>[0-9]{1,9}+(?:\s++[0-9]{1,9}+){3})\s*+<\|box_end\|>\s*+"
    r"<\|ref_start\|>(?P<label>\w{1,40}+)<\|ref_end\|>"
    r"(?P<marks>(?:\s*+(?:<\|(?!box_|ref_)\w++\|>|txt_contd_tgt))*+)"
)

# Regions that are read, or shown, as part of one of these.
_PART_OF = {
    "text": ("table",),
    "equation": ("table",),
    "equation_block": ("table",),
    "image_caption": ("image", "chart", "image_block"),
    "image": ("image_block",),
    "chart": ("image_block",),
}


def read(answer: str, size: tuple[int, int]) -> Listing:
    """The regions to read, without repeats and those that are part of another."""
    listed, unusable = entries(answer, size)
    regions = distinct(listed)
    regions = [region for region in regions if not _held(region, regions, _PART_OF.get(region.label, ()))]
    return Listing(resolve_frames(regions), unusable)


def entries(answer: str, size: tuple[int, int] = (1, 1)) -> Listing:
    """Every entry as listed."""
    return scan(answer, _ENTRY, lambda entry: _region(entry, size))


def _region(entry: re.Match[str], size: tuple[int, int]) -> Region | None:
    x0, y0, x1, y1 = corners = [int(number) for number in entry["box"].split()]
    if max(corners) > SCALE or x0 == x1 or y0 == y1:
        return None
    left, right = sorted(x / SCALE * size[0] for x in (x0, x1))
    top, bottom = sorted(y / SCALE * size[1] for y in (y0, y1))
    label, marks = entry["label"].lower(), entry["marks"]
    return Region(
        "image" if label == "unknown" else label,
        1.0,
        (left, top, right, bottom),
        rotation=next((turn for way, turn in TURNS.items() if f"<|rotate_{way}|>" in marks), 0),
        continues=label == "text" and "txt_contd_tgt" in marks,
    )


def _held(region: Region, regions: Sequence[Region], labels: Collection[str]) -> bool:
    return any(other.label in labels and share_inside(region.box, other.box) >= INSIDE for other in regions)
