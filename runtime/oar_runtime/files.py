"""Atomic writes: a reader, or a rerun after a crash, finds a whole file or none."""

import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO


@contextmanager
def open_atomically(path: Path, *, sole_writer: bool = False) -> Iterator[BinaryIO]:
    """Opens a temporary file, which replaces `path` if the block ends without an error.

    For a `sole_writer`, such as the holder of a lock, its name is fixed, so a rerun clears what a crash left.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name if sole_writer else uuid.uuid4().hex}.partial")
    try:
        with partial.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        with suppress(OSError):
            partial.unlink()


def write_atomically(path: Path, data: bytes) -> None:
    with open_atomically(path) as file:
        file.write(data)
