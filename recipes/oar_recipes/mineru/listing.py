"""A model's own list of a page's regions, whatever its syntax. MinerU's relatives share these rules."""

import json
import re
from collections.abc import Callable, Sequence
from dataclasses import replace

from oar_runtime.documents import Listing, Region
from oar_runtime.documents.layout.boxes import iou, share_inside

SCALE = 1000  # coordinates are thousandths of the page
INSIDE = 0.9  # the share of a box that another must cover to hold it
TURNS = {"right": 90, "down": 180, "left": 270}  # anticlockwise

_UNREAD = ("list", "equation_block", "image_block", "image", "chart", "inline_formula")


def scan(answer: str, entry: re.Pattern[str], parse: Callable[[re.Match[str]], Region | None]) -> Listing:
    """An entry that `parse` refuses is unusable, as is any text between the entries."""
    regions, unusable, done = [], [], 0
    for match in entry.finditer(answer):
        unusable.append(answer[done : match.start()])
        done = match.end()
        if region := parse(match):
            regions.append(region)
        else:
            unusable.append(match[0])
    return Listing(regions, [part.strip() for part in (*unusable, answer[done:]) if part.strip()])


def as_json(listing: Listing) -> str:
    """A listing as JSON, with `<` escaped so that it holds no tag."""
    names = ("label", "box", "rotation", "continues")
    regions = [
        {name: getattr(region, name) for name in names}
        | ({"polygon": region.polygon} if region.polygon else {})
        for region in listing.regions
    ]
    return json.dumps({"regions": regions, "unusable": listing.unusable}).replace("<", "\\u003c")


def same_box(one: Region, other: Region) -> bool:
    """Whether two regions cover nearly the same area."""
    return iou(one.box, other.box) > INSIDE


def distinct(regions: Sequence[Region], same: Callable[[Region, Region], bool] = same_box) -> list[Region]:
    """A model that loops lists the same region again and again."""
    kept: list[Region] = []
    for region in regions:
        if not any(region.label == other.label and same(region, other) for other in kept):
            kept.append(region)
    return kept


def resolve_frames(regions: Sequence[Region]) -> list[Region]:
    """The publishers never read a frame or an inline formula. We do where no other region holds its text."""
    read = [region for region in regions if region.label not in _UNREAD]
    return [kept for region in regions if (kept := _resolved(region, read))]


def _resolved(region: Region, read: Sequence[Region]) -> Region | None:
    if region.label == "inline_formula":
        return None if any(share_inside(region.box, other.box) > 0.5 for other in read) else region
    if region.label not in ("list", "equation_block"):
        return region
    filled = any(share_inside(other.box, region.box) > 0.5 for other in read)
    if region.label == "list":
        return None if filled else region
    return region if filled else replace(region, label="equation")
