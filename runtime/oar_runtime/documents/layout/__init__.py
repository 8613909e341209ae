"""What a layout detector gives the page pipeline."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, Protocol, runtime_checkable

from PIL import Image

from oar_runtime.compat import old_names

Box = tuple[float, float, float, float]  # left, top, right, bottom; the origin is the top left corner
THOUSANDTHS: Box = (0, 0, 1000, 1000)  # the image, in the coordinates that most models write


@dataclass(frozen=True)
class Region:
    label: str  # a label that the model does not know is read as text
    score: float  # 0 to 1
    box: Box  # pixels of the image given to the detector; it may overhang the edges
    rotation: int = 0  # degrees anticlockwise, a multiple of 90, that turn its crop upright
    polygon: tuple[tuple[float, float], ...] = ()  # its outline within `box`, if that is not the box itself
    continues: bool = False  # it carries on the paragraph of an earlier region


@runtime_checkable
class Detector(Protocol):
    def detect(self, image: Image.Image) -> list[Region]:
        """The regions of an RGB page, in reading order. The pipeline removes overlaps itself."""
        ...


class Listing(NamedTuple):
    regions: list[Region]  # in reading order, and final: the pipeline does not clean them
    unusable: list[str]  # the parts of the answer that gave no region


@dataclass(frozen=True)
class ModelLayout:
    """The reading model as its own detector: it is given the whole page with `task`, and lists the regions."""

    task: str
    read: Callable[[str, tuple[int, int]], Listing]  # from the answer and the page's size in pixels


__getattr__ = old_names(__name__)
