"""Reads packs. A pack is a tar file, plain or compressed, of an artifact with its manifest first."""

import hashlib
import lzma
import os
import shutil
import tarfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock

from ..errors import ArtifactError
from ..home import beside, mark_used, packs_folder
from . import MANIFEST, Artifact, Manifest, stays_inside

SUFFIX = ".oar"
MAX_MANIFEST_BYTES = 2**26
BLOCK = 2**20  # bytes
_MALFORMED = (tarfile.TarError, lzma.LZMAError, zlib.error, EOFError)


class Pack:
    """One pass over a pack. Nothing in the archive chooses a path, mode or link: the manifest lists files."""

    def __init__(self, archive: tarfile.TarFile, title: str) -> None:
        self._archive, self._title = archive, title
        first = archive.next()
        if not (first and first.name == MANIFEST and first.isreg() and first.size <= MAX_MANIFEST_BYTES):
            raise _not_a_pack(title)
        self._manifest_bytes = b"".join(self._blocks(first))
        self.manifest = Manifest.parse(self._manifest_bytes, f"{title}: {MANIFEST}")
        self.digest = hashlib.sha256(self._manifest_bytes).hexdigest()  # and so of every file

    def check(self) -> None:
        self._read(lambda name: Path(os.devnull))

    def extract(self, folder: Path) -> None:
        needed = sum(file["bytes"] for file in self.manifest.files.values())
        if (free := shutil.disk_usage(folder).free) < needed:
            raise ArtifactError(
                f"Unpacking {self._title} needs {needed / 1e9:.2f} GB, and {folder.parent} has "
                f"{free / 1e9:.2f} GB free. Run `oar-build cache prune`, or set OAR_HOME to another disk."
            )

        def place(name: str) -> Path:
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            return folder / name

        self._read(place)
        (folder / MANIFEST).write_bytes(self._manifest_bytes)
        sync_files(folder)  # later loads do not read the weights through again

    def _read(self, place: Callable[[str], Path]) -> None:
        waiting = dict(self.manifest.files)
        while member := self._archive.next():
            name = member.name
            if not stays_inside(name):
                raise self._damaged(f"{name!r} leads outside its folder")
            if not member.isreg():
                raise self._damaged(f"{name!r} is not a plain file")
            if (expected := waiting.pop(name, None)) is None:
                raise self._damaged(f"{name!r} is not in its manifest, or comes twice")
            if member.size != expected["bytes"]:
                raise self._damaged(f"{name} has {member.size} bytes, not {expected['bytes']}")
            digest = hashlib.sha256()
            with place(name).open("wb") as file:
                for block in self._blocks(member):
                    digest.update(block)
                    file.write(block)
            if digest.hexdigest() != expected["sha256"]:
                raise self._damaged(f"{name} has the wrong checksum")
        if waiting:
            raise self._damaged(f"{next(iter(waiting))} is missing")

    def _blocks(self, member: tarfile.TarInfo) -> Iterator[bytes]:
        file = self._archive.extractfile(member)
        assert file is not None
        try:
            while block := file.read(BLOCK):
                yield block
        except _MALFORMED as error:
            raise self._damaged(f"{member.name} cannot be read ({error})") from error

    def _damaged(self, fault: str) -> ArtifactError:
        return ArtifactError(f"{self._title} is damaged: {fault}. Copy or pack it again.")


def _not_a_pack(title: str) -> ArtifactError:
    return ArtifactError(
        f"{title} is not a pack, or its start is damaged. Make one with `oar-build pack DIR --output FILE`."
    )


@contextmanager
def reading(file: Path, title: str | None = None) -> Iterator[Pack]:
    """Opens a pack, and turns the faults of reading it into ArtifactErrors."""
    title, pack = title or str(file), None
    try:
        with tarfile.open(file) as archive:
            yield (pack := Pack(archive, title))
    except _MALFORMED as error:
        if pack is None:
            raise _not_a_pack(title) from error
        raise ArtifactError(f"{title} is damaged ({error}). Copy or pack it again.") from error
    except OSError as error:
        raise ArtifactError(
            f"Cannot unpack {title}: {error}. Check that it can be read, and that OAR_HOME can be written."
        ) from error


def unpacked(file: Path) -> Path:
    """Unpacks into the engine cache, once. Each file is checked as it is written, and again if the pack changes."""
    with reading(file) as pack:
        folder, stat = packs_folder() / pack.digest[:16], file.stat()
        stamp = f"{stat.st_dev} {stat.st_ino} {stat.st_size} {stat.st_ctime_ns}"
        checked = beside(folder, "checked")
        if not fill_once(folder, pack.extract) and not (checked.is_file() and checked.read_text() == stamp):
            pack.check()
        with suppress(OSError):  # in a read-only cache, the pack is checked every time
            checked.write_text(stamp)
    return folder


def fill_once(folder: Path, write: Callable[[Path], None]) -> bool:
    """Has `write` fill a folder of the engine cache, unless it is whole already. Says whether it did."""
    if not whole_artifact(folder):
        folder.parent.mkdir(parents=True, exist_ok=True)
        staging = beside(folder, "partial")
        with FileLock(beside(folder, "lock")):
            if not whole_artifact(folder):
                shutil.rmtree(staging, ignore_errors=True)  # under the lock, only a dead process's
                try:
                    staging.mkdir()
                    write(staging)
                    shutil.rmtree(folder, ignore_errors=True)
                    staging.rename(folder)
                finally:
                    shutil.rmtree(staging, ignore_errors=True)
                return True
    mark_used(folder)
    return False


def whole_artifact(folder: Path) -> Artifact | None:
    """The artifact in a folder, unless it is missing or damaged."""
    try:
        (artifact := Artifact.open(folder)).check(weights=False)
    except (ArtifactError, OSError):
        return None
    return artifact


def sync_files(folder: Path) -> None:
    """Flushes a folder's files to disk, so that a power cut after its rename cannot leave them empty."""
    for path in filter(Path.is_file, folder.rglob("*")):
        with path.open("r+b") as file:
            os.fsync(file.fileno())
