"""Writing a document's output files."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from PIL import Image

from oar_runtime.errors import OarError
from oar_runtime.files import open_atomically


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Turns an OSError into an OarError. Not an InputError, which costs one file: a full disk ends the job."""
    try:
        yield
    except OSError as error:
        reason = error.strerror or error
        raise OarError(f"Cannot write {path}: {reason}. Free some space or choose another folder.") from None


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """Writes an output file atomically."""
    with writing(path), open_atomically(path, sole_writer=True) as file:
        yield file


def write_png(path: Path, image: Image.Image) -> None:
    """Saves an image atomically, with light compression."""
    with replacing(path) as file:
        image.save(file, "PNG", compress_level=3)


def to_json(value: object) -> str:
    """One line of JSON, with non-ASCII characters as they are."""
    return json.dumps(value, ensure_ascii=False)


def utf8(text: str) -> bytes:
    """Encodes text. The lone surrogates of a file name that is not UTF-8 become escapes, which JSON reads back."""
    return text.encode("utf-8", "backslashreplace")
