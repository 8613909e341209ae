"""The documents in a folder."""

import os
import re
from collections.abc import Iterable
from pathlib import Path

from oar_runtime.errors import InputError
from oar_runtime.images import is_readable

JOB_FILE = "oar-job.json"  # marks a folder of our own output, whose crops and overlays are not input

_SUFFIXES = {".pdf", ".png", ".jpg", ".jpeg", ".webp", ".bmp", ".gif", ".tif", ".tiff", ".heic", ".avif"}


def expand_folders(paths: Iterable[str | os.PathLike[str]]) -> list[Path]:
    """Replace each folder with the documents under it. One with none stays, to be reported in its turn."""
    files = []
    for path in map(Path, paths):
        files += (_documents_under(path) if os.path.isdir(path) else []) or [path]  # noqa: PTH112 (never raises)
    return files


def _documents_under(folder: Path) -> list[Path]:
    found: list[Path] = []
    errors: list[OSError] = []
    for parent, subfolders, names in os.walk(folder, onerror=errors.append):
        subfolders[:] = [name for name in subfolders if not name.startswith(".")]
        if JOB_FILE not in names:
            paths = (Path(parent, name) for name in names if not name.startswith("."))
            found += filter(_is_document, paths)
    found += (Path(error.filename) for error in errors)
    return sorted(found, key=_natural_order)


def _is_document(path: Path) -> bool:
    """By content, but also by name, so that a broken scan is reported and not passed over."""
    try:
        return path.suffix.lower() in _SUFFIXES or is_readable(path)
    except InputError:
        return False


def _natural_order(path: Path) -> tuple[list[str], str]:
    """scan-2 comes before scan-10."""
    return [re.sub(r"[0-9]+", lambda n: n[0].zfill(20), part.casefold()) for part in path.parts], str(path)
