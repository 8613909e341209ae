"""Writes an artifact as one file. The runtime's pack.py reads it."""

import os
import tarfile
from pathlib import Path
from typing import Literal

from filelock import FileLock

from oar_runtime.artifact import MANIFEST, Artifact
from oar_runtime.artifact.pack import reading
from oar_runtime.errors import ArtifactError, InputError
from oar_runtime.files import open_atomically
from oar_runtime.home import beside

from .publish import disk_errors

XZ_MAGIC = b"\xfd7zXZ\0"


def write_pack(artifact: Artifact, file: Path, *, compress: bool = False, force: bool = False) -> None:
    """Writes an artifact as a tar file. It always gives the same bytes: no time, owner or mode goes in."""
    check_output(file, artifact, force)
    artifact.check(weights=True)
    file = Path(os.path.realpath(file))
    mode: Literal["w:xz", "w:"] = "w:xz" if compress else "w:"
    with disk_errors(file):
        file.parent.mkdir(parents=True, exist_ok=True)
        with (
            FileLock(beside(file, "lock")),
            open_atomically(file, sole_writer=True) as stream,
            tarfile.open(fileobj=stream, mode=mode) as archive,
        ):
            for name in (MANIFEST, *sorted(artifact.manifest.files)):
                member = tarfile.TarInfo(name)
                member.size = (artifact.path / name).stat().st_size
                with (artifact.path / name).open("rb") as content:
                    archive.addfile(member, content)


def check_output(file: Path, artifact: Artifact, force: bool) -> None:
    """Raises unless `file` may be written. Only a pack is replaced, and one of another build only with `force`."""
    if file.resolve().is_relative_to(artifact.path.resolve()):
        raise InputError(f"{file} is inside the artifact, which never changes. Choose another --output.")
    if not file.exists():
        return
    try:
        with reading(file) as pack:
            key = pack.manifest.key
    except ArtifactError as error:
        raise InputError(
            f"{file} exists and is not a readable pack. Remove it, or choose another --output."
        ) from error
    if key != artifact.manifest.key and not force:
        raise InputError(f"{file} holds a different build. Pass --force, or choose another --output.")


def is_compressed(file: Path) -> bool:
    """Whether a pack is compressed with xz."""
    with file.open("rb") as stream:
        return stream.read(len(XZ_MAGIC)) == XZ_MAGIC
