"""A model family's rules for pages. The pipeline itself names no model."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence

from oar_runtime.documents import blocks
from oar_runtime.documents.inputs.sources import DEFAULT_DPI
from oar_runtime.documents.layout import ModelLayout, Region
from oar_runtime.documents.layout.boxes import clean_regions
from oar_runtime.documents.layout.crops import Crop
from oar_runtime.documents.page import Block


class PageReader(ABC):
    """A model family's rules for pages: which regions it reads, and how its answers become blocks.

    The methods are listed in the order in which a page meets them.

    Attributes:
        dpi: The resolution of PDF pages, unless the user gives one.
        max_side: The longest side of a PDF page in pixels, unless the user gives a resolution.
        layout: The default layout detection, for a model that can find a page's regions itself.
        named_layouts: Its other ways to do so, which `--layout` may name.
    """

    dpi: float = DEFAULT_DPI
    max_side: int | None = None
    layout: ModelLayout | None = None
    named_layouts: Mapping[str, ModelLayout] = {}

    def clean(self, regions: Sequence[Region], size: tuple[int, int]) -> list[Region]:
        """The detector's regions without those that would be read twice. `size` is the page's, in pixels."""
        return clean_regions(regions, size)

    @abstractmethod
    def task(self, label: str) -> str | None:
        """The task for a region, or None if the model is not to read it. A whole page's task is `page`."""

    def prepare(self, crops: list[Crop]) -> list[Crop]:
        """Alter, join or reorder the regions' crops before they are read. A whole page does not come here."""
        return crops

    def unread(self, label: str) -> Block:
        """The block for a region that has no task."""
        return blocks.picture()

    def for_image(self, size: tuple[int, int], resized: tuple[int, int]) -> "PageReader":
        """The reader of one answer, where its boxes depend on how the image was resized for the model.

        Threads share a reader, so return another one and do not change this one.
        """
        return self

    @abstractmethod
    def read(self, raw_text: str, task: str, label: str | None) -> list[Block]:
        """An answer as blocks, with any boxes as fractions of the crop. A whole page has no label."""

    def join(self, page: list[Block]) -> list[Block]:
        """Apply the rules that span regions. Boxes are now those on the page."""
        return page
