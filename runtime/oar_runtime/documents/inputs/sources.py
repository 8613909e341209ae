"""Any input as a stream of page pictures."""

import os
from collections.abc import Generator, Iterable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np
from PIL import Image

from oar_runtime import images
from oar_runtime.documents.inputs.folders import expand_folders
from oar_runtime.documents.inputs.pdf import Pdf
from oar_runtime.documents.inputs.ranges import Pages, select_pages
from oar_runtime.documents.inputs.text_layer import TextLayer
from oar_runtime.errors import InputError
from oar_runtime.images import ImageSource

DEFAULT_DPI = 144


@dataclass(frozen=True)
class InputOptions:
    """Which pages of an input to read, and how to render them.

    Attributes:
        pages: Page numbers from 1, or ranges such as `"1-3,7,10-"`. None is every page.
        dpi: The resolution of PDF pages. None leaves it to the model, or else is 144.
        password: The password of an encrypted PDF.
        rotate: Degrees clockwise (0, 90, 180 or 270), applied after the file's own orientation.
    """

    pages: Pages = None
    dpi: float | None = None
    password: str | None = field(default=None, repr=False)
    rotate: int = 0

    def __post_init__(self) -> None:
        images.check_rotation(self.rotate)
        if self.dpi is not None and not 1 <= self.dpi <= 10_000:
            raise InputError(f"Cannot draw pages at {self.dpi} dpi. Use 1 to 10,000; 144 to 300 is usual.")
        if isinstance(self.pages, Iterator):  # it is read again for each file
            object.__setattr__(self, "pages", list(self.pages))


@dataclass(frozen=True)
class SourcePage:
    """One page of an input as an image, or else the reason that it could not be rendered.

    Attributes:
        source: The input's path, or `<bytes>` or `<image>`.
        number: The page number, from 1. A file that did not open gives one page numbered 0.
        count: The number of pages in the file.
        image: The upright RGB page, or None if there is an error.
        text_layer: The words that a PDF page holds as text.
        error: Why there is no image.
    """

    source: str
    number: int
    count: int = 0
    image: Image.Image | None = None
    text_layer: TextLayer = field(default_factory=TextLayer)
    error: str | None = None


def read_inputs(
    paths: Iterable[str | os.PathLike[str]], options: InputOptions, *, max_side: int | None = None
) -> Generator[SourcePage, None, None]:
    """Yields the pages of files and folders as images. `max_side` caps a PDF page, in pixels.

    Nothing is raised: what cannot be read comes with an `error`.
    """
    for path in expand_folders(paths):
        try:
            yield from _read_file(path, options, max_side)
        except InputError as error:
            yield SourcePage(str(path), 0, error=str(error))


def read_pages(
    source: ImageSource, options: InputOptions, *, max_side: int | None = None
) -> Generator[SourcePage, None, None]:
    """The pages of one source, which raises if it does not open. `max_side` caps a PDF page, in pixels."""
    if isinstance(source, (Image.Image, np.ndarray)):
        name = images.describe(source)
        select_pages(options.pages, 1, name)
        yield SourcePage(name, 1, 1, images.load_image(source, rotate=options.rotate))
    elif _is_folder(source):
        yield from read_inputs([images.describe(source)], options, max_side=max_side)
    else:
        yield from _read_file(source, options, max_side)


def page_numbers(path: Path, options: InputOptions) -> list[int]:
    """The pages of a file that would be read, without decoding any."""
    with _opened(path, options.password) as file:
        return select_pages(options.pages, file.count, str(path))


def read_page(path: Path, number: int, options: InputOptions, max_side: int | None = None) -> SourcePage:
    """One page of a file, with an `error` if it cannot be read."""
    (page,) = read_inputs([path], replace(options, pages=number), max_side=max_side)
    return page


class _Frames:
    """A picture file, with the methods of Pdf."""

    def __init__(self, picture: Image.Image, name: str) -> None:
        self._picture, self._name = picture, name
        self._frames = images.page_frames(picture, name)
        self.count = len(self._frames)

    def render(
        self, number: int, dpi: float, max_side: int | None, rotate: int
    ) -> tuple[Image.Image, TextLayer]:
        name = f"Page {number} of {self._name}" if self.count > 1 else self._name
        return images.decode(self._picture, name, rotate, self._frames[number - 1]), TextLayer()


def _read_file(
    source: str | os.PathLike[str] | bytes, options: InputOptions, max_side: int | None
) -> Iterator[SourcePage]:
    name = images.describe(source)
    with _opened(source, options.password) as file:
        for number in select_pages(options.pages, file.count, name):
            try:
                image, text_layer = file.render(number, options.dpi or DEFAULT_DPI, max_side, options.rotate)
            except InputError as error:
                yield SourcePage(name, number, file.count, error=str(error))
            else:
                yield SourcePage(name, number, file.count, image, text_layer)


@contextmanager
def _opened(source: str | os.PathLike[str] | bytes, password: str | None) -> Iterator[Pdf | _Frames]:
    name = images.describe(source)
    if _is_folder(source):
        raise InputError(f"The folder {name} holds no PDF or picture that can be read. Check the path.")
    if images.is_pdf(source):
        with closing(Pdf(source, password)) as pdf:
            yield pdf
    else:
        with images.open_picture(source) as picture:
            yield _Frames(picture, name)


def _is_folder(source: object) -> bool:
    return isinstance(source, (str, os.PathLike)) and os.path.isdir(source)  # noqa: PTH112 (never raises)
