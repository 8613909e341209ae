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
    """An area of a page that a layout detector found.

    Attributes:
        label: Its class, such as `text` or `table`. One that the model's rules do not know is read as text.
        score: The detector's confidence, from 0 to 1.
        box: Left, top, right and bottom, in pixels of the image given to the detector. It may overhang the edges.
        rotation: The degrees anticlockwise, a multiple of 90, that turn its crop upright.
        polygon: Its outline within `box`, if that is not the box itself.
        continues: Whether it carries on the paragraph of an earlier region.
    """

    label: str
    score: float
    box: Box
    rotation: int = 0
    polygon: tuple[tuple[float, float], ...] = ()
    continues: bool = False


@runtime_checkable
class Detector(Protocol):
    """A layout detector. Any object with this method can be given to `Engine.parse` as `layout`."""

    def detect(self, image: Image.Image) -> list[Region]:
        """The regions of an RGB page, in reading order. The pipeline removes overlaps itself."""
        ...


class Listing(NamedTuple):
    """The regions parsed from a model's answer to its layout task.

    Attributes:
        regions: The regions in reading order. They are final: the pipeline does not clean them.
        unusable: The parts of the answer that gave no region.
    """

    regions: list[Region]
    unusable: list[str]


@dataclass(frozen=True)
class ModelLayout:
    """Layout detection by the OCR model itself, which is given the whole page and lists its regions.

    Attributes:
        task: The task that asks for the list.
        read: Parses the answer, given the page's width and height in pixels.
    """

    task: str
    read: Callable[[str, tuple[int, int]], Listing]


__getattr__ = old_names(__name__)
