"""A detector's boxes, cleaned so that nothing is read twice."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import replace

from oar_runtime.documents.layout import Box, Region
from oar_runtime.documents.page import PixelBox

_SAME_LABEL_IOU = 0.6
_OTHER_LABEL_IOU = 0.98
_INSIDE = 0.8  # the share of a box that another must cover to hold it
_ALWAYS_KEPT = ("image", "seal", "chart")


def clean_regions(regions: Sequence[Region], size: tuple[int, int]) -> list[Region]:
    """Drop duplicates, a backdrop and boxes inside others. Reading order is kept."""
    return _without_nested(distinct_regions(regions, size))


def distinct_regions(regions: Sequence[Region], size: tuple[int, int]) -> list[Region]:
    """Drop duplicates and a backdrop only, for a family with its own rules for nested boxes."""
    return _without_backdrop(_without_duplicates(_clipped(regions, size)), size)


def to_pixels(box: Box, size: tuple[int, int]) -> PixelBox:
    """The nearest box of whole pixels that lies on the page and holds at least one."""
    left, top = min(max(round(box[0]), 0), size[0] - 1), min(max(round(box[1]), 0), size[1] - 1)
    return left, top, min(max(round(box[2]), left + 1), size[0]), min(max(round(box[3]), top + 1), size[1])


def iou(a: Box, b: Box) -> float:
    """The intersection over union of two boxes."""
    shared = _shared_area(a, b)
    return shared / (_area(a) + _area(b) - shared) if shared else 0.0


def share_inside(inner: Box, outer: Box) -> float:
    """The part of one box's area that the other covers."""
    shared = _shared_area(inner, outer)
    return shared / _area(inner) if shared else 0.0


def _area(box: Box) -> float:
    return max(0, box[2] - box[0]) * max(0, box[3] - box[1])


def _shared_area(a: Box, b: Box) -> float:
    return _area((max(a[0], b[0]), max(a[1], b[1]), min(a[2], b[2]), min(a[3], b[3])))


def _is_inside(inner: Region, outer: Region) -> bool:
    return inner is not outer and _shared_area(inner.box, outer.box) >= _INSIDE * _area(inner.box)


def _clipped(regions: Sequence[Region], size: tuple[int, int]) -> list[Region]:
    kept = []
    for region in regions:
        left, top, right, bottom = map(float, region.box)  # a detector may give NumPy scalars
        box = max(left, 0), max(top, 0), min(right, size[0]), min(bottom, size[1])
        if math.isfinite(region.score) and box[2] - box[0] >= 1 and box[3] - box[1] >= 1:  # NaN fails too
            kept.append(replace(region, score=float(region.score), box=box))
    return kept


def _without_duplicates(regions: list[Region]) -> list[Region]:
    kept: list[Region] = []
    for region in sorted(regions, key=lambda region: -region.score):
        if all(
            iou(region.box, other.box)
            < (_SAME_LABEL_IOU if region.label == other.label else _OTHER_LABEL_IOU)
            for other in kept
        ):
            kept.append(region)
    return _in_order(kept, regions)


def _without_backdrop(regions: list[Region], size: tuple[int, int]) -> list[Region]:
    """A scan is often also detected as one picture, which would swallow everything on it."""
    largest = (0.82 if size[0] > size[1] else 0.93) * size[0] * size[1]
    return [
        region for region in regions if region.label != "image" or _area(region.box) <= largest
    ] or regions


def _without_nested(regions: list[Region]) -> list[Region]:
    # `reference` is a frame around entries that have boxes of their own, so here the outer box goes.
    regions = [
        region
        for region in regions
        if region.label != "reference" or not any(_is_inside(other, region) for other in regions)
    ] or regions
    kept: list[Region] = []
    # Largest first, so that of two boxes inside each other one survives.
    for region in sorted(regions, key=lambda region: -_area(region.box)):
        if region.label in _ALWAYS_KEPT or not any(_is_inside(region, other) for other in kept):
            kept.append(region)
    return _in_order(kept, regions)


def _in_order(kept: list[Region], regions: list[Region]) -> list[Region]:
    identities = set(map(id, kept))
    return [region for region in regions if id(region) in identities]


def within(corners: Sequence[float], frame: Box) -> Box | None:
    """Two opposite corners as fractions of `frame`, in order. None if they enclose nothing of it."""
    (left, right), (top, bottom) = (
        sorted(min(max((at - start) / (end - start), 0.0), 1.0) for at in corners[axis::2])
        for axis, (start, end) in enumerate((frame[::2], frame[1::2]))
    )
    return (left, top, right, bottom) if left < right and top < bottom else None


def from_thousandths(digits: Iterable[str]) -> Box | None:
    """Left, top, right and bottom as fractions. None if that has no area, or is inside out."""
    left, top, right, bottom = (min(int(number) / 1000, 1.0) for number in digits)
    return (left, top, right, bottom) if left < right and top < bottom else None
