"""PDF pages as pictures with their text layer. The only module that imports pypdfium2."""

import math
import os
import re
import sys
import threading
from contextlib import closing
from pathlib import Path
from typing import Any

from PIL import Image

from oar_runtime.documents.inputs.text_layer import TextLayer, Word
from oar_runtime.errors import InputError, install_command
from oar_runtime.images import check_size, describe

# pdfium is not thread-safe, even across documents. Every handle is closed by hand under this lock,
# or the garbage collector would close it from whichever thread it runs on.
_PDFIUM = threading.RLock()

_PAGES_PER_OPEN = 16  # pdfium keeps each scan and font it has read until the document closes
_MAX_HINT_CHARACTERS = 50_000  # more than a model can write for one page
_HYPHEN_AT_LINE_END = dict.fromkeys([0x02, 0xFFFE])  # pdfium's marks; a model writes the word whole


class Pdf:
    """An open PDF, whose pages any thread may render."""

    def __init__(self, source: str | os.PathLike[str] | bytes, password: str | None) -> None:
        self._name = describe(source)
        try:
            import pypdfium2
        except ImportError:
            raise InputError(
                f"{self._name} is a PDF, which needs pypdfium2. Run {install_command()}."
            ) from None
        self._pdfium = pypdfium2
        self._source = source if isinstance(source, bytes) else Path(source).absolute()
        self._password = password
        self._rendered = 0
        with _PDFIUM:
            self._document = self._open()
            self.count: int = len(self._document)

    def close(self) -> None:
        with _PDFIUM:
            self._document.close()

    def render(
        self, number: int, dpi: float, max_side: int | None, rotate: int
    ) -> tuple[Image.Image, TextLayer]:
        name = f"Page {number} of {self._name}"
        with _PDFIUM:
            self._rendered += 1
            if self._rendered % _PAGES_PER_OPEN == 0:
                fresh = self._open()
                self._document.close()
                self._document = fresh
            try:
                with closing(self._document[number - 1]) as page:
                    scale = _scale(page.get_size(), dpi, max_side, name)
                    with closing(page.render(scale=scale, rotation=rotate)) as bitmap:
                        # pdfium draws BGR, so Pillow copies the pixels and the bitmap may close.
                        return bitmap.to_pil(), self._text_layer(page, bitmap.get_posconv(page))
            except self._pdfium.PdfiumError as error:
                raise InputError(f"{name} is damaged ({error}). Copy or export the PDF again.") from None

    def _open(self) -> Any:
        try:
            document = self._pdfium.PdfDocument(self._source, password=self._password)
        except (self._pdfium.PdfiumError, OSError) as error:
            if getattr(error, "err_code", None) != self._pdfium.raw.FPDF_ERR_PASSWORD:
                problem = "is damaged or has no pages. Copy or export it again."
            elif self._password:
                problem = "does not open with that password. Check --password."
            else:
                problem = "is encrypted. Give its password with --password."
            raise InputError(f"{self._name} {problem}") from None
        document.init_forms()  # or what was typed into a form is not drawn
        return document

    def _text_layer(self, page: Any, position: Any) -> TextLayer:
        try:
            with closing(page.get_textpage()) as layer:
                count = min(layer.count_chars(), _MAX_HINT_CHARACTERS)
                codes = (self._pdfium.raw.FPDFText_GetUnicode(layer.raw, index) for index in range(count))
                characters = "".join(chr(min(code, sys.maxunicode)) for code in codes)
                words = []
                for word in re.finditer(r"[^\s\0]+", characters):
                    left, bottom, right, top = layer.get_charbox((word.start() + word.end()) // 2)
                    x, y = position.to_bitmap((left + right) / 2, (bottom + top) / 2)
                    words.append(Word(_spelling(word[0]), x, y))
                return TextLayer(words)
        except self._pdfium.PdfiumError:  # the page reads the same without a hint
            return TextLayer()


def _scale(points: tuple[float, float], dpi: float, max_side: int | None, name: str) -> float:
    """Pixels a point, checked against the pixel limit before anything is drawn."""
    scale = dpi / 72
    if max_side is not None and max(points) * scale > max_side:
        scale = (max_side - 0.5) / max(points)  # sides are rounded up
    check_size(math.ceil(points[0] * scale), math.ceil(points[1] * scale), name, "Lower --dpi.")
    return scale


def _spelling(word: str) -> str:
    """pdfium gives UTF-16 code units: join the pairs and drop the strays, which no tokenizer accepts."""
    units = word.translate(_HYPHEN_AT_LINE_END).encode("utf-16-le", "surrogatepass")
    return units.decode("utf-16-le", "ignore")
