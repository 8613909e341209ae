"""The engine cache under $OAR_HOME/engines: listing and removing entries. What it does not recognise, it leaves."""

import re
import shutil
import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock, Timeout

from oar_runtime.artifact import MANIFEST, Artifact
from oar_runtime.errors import ArtifactError
from oar_runtime.home import beside, engines_folder, packs_folder, runtime_cache_folder

LITTER = "litter"
_ENGINE = r"[\w-]+-[0-9a-f]{16}"
_PACK = r"[0-9a-f]{16}|[0-9a-f]{64}"
_WRITING_SECONDS = 3600  # a runtime cache is written with no lock, so only age shows that its writer died


@dataclass(frozen=True)
class Entry:
    """A folder or file in the engine cache. `litter` is what an interrupted build left."""

    kind: str  # engine, pack, runtime cache or litter
    path: Path
    size: int  # bytes
    used: float  # seconds since the epoch
    description: str
    owner: Path | None  # the folder whose lock guards it

    def remove(self) -> bool:
        """Deletes the entry. Returns False if a build or an unpacking is at work on it."""
        if self.owner is None:
            self.path.unlink(missing_ok=True)
            return True
        try:
            with FileLock(beside(self.owner, "lock"), timeout=0):
                doomed = self.path
                if self.kind != LITTER and doomed.exists():  # so that nobody finds half an artifact
                    shutil.rmtree(beside(self.owner, "old"), ignore_errors=True)
                    doomed = doomed.rename(beside(self.owner, "old"))
                    beside(self.owner, "checked").unlink(missing_ok=True)
                with suppress(FileNotFoundError):
                    shutil.rmtree(doomed)
        except Timeout:
            return False
        return True


def entries() -> list[Entry]:
    """Lists the engine cache, least recently used first."""
    found = [*_folders(engines_folder(), "engine", _ENGINE), *_folders(packs_folder(), "pack", _PACK)]
    return sorted([*found, *_runtime_caches()], key=lambda entry: entry.used)


def _folders(parent: Path, kind: str, pattern: str) -> Iterator[Entry]:
    for path in _children(parent):
        with suppress(FileNotFoundError):  # another process has just moved it
            if re.fullmatch(pattern, path.name) and (path / MANIFEST).is_file():
                yield Entry(kind, path, _size(path), path.stat().st_mtime, _describe(path), path)
            elif path.is_dir() and (match := re.fullmatch(rf"\.({pattern})\.(partial|old)", path.name)):
                owner = parent / match[1]
                if not _is_locked(owner):
                    yield Entry(LITTER, path, _size(path), path.stat().st_mtime, "never finished", owner)


def _runtime_caches() -> Iterator[Entry]:
    for path in filter(Path.is_file, _children(runtime_cache_folder())):
        with suppress(FileNotFoundError):
            stat = path.stat()
            if match := re.fullmatch(r"[0-9a-f]{16}-(\w*)-\d+(\.json)?", path.name):
                used = max(stat.st_atime, stat.st_mtime)
                what = "choice of kernels" if match[2] else "model" if match[1] == "openvino" else "kernels"
                yield Entry("runtime cache", path, stat.st_size, used, f"{what} for {match[1]}", None)
            elif path.suffix == ".partial" and time.time() - stat.st_mtime > _WRITING_SECONDS:
                yield Entry(LITTER, path, stat.st_size, stat.st_mtime, "never finished", None)


def _children(folder: Path) -> list[Path]:
    return [path for path in folder.iterdir() if not path.is_symlink()] if folder.is_dir() else []


def _size(folder: Path) -> int:
    return sum(path.lstat().st_size for path in folder.rglob("*") if not path.is_dir())


def _is_locked(owner: Path) -> bool:
    try:
        with FileLock(beside(owner, "lock"), timeout=0):
            return False
    except OSError:  # held, or in a cache that we may not change
        return True


def _describe(folder: Path) -> str:
    try:
        manifest = Artifact.open(folder).manifest
    except ArtifactError:
        return "unreadable"
    targets = " ".join(f"sm{target}" for target in manifest.targets) or "default"
    return f"{manifest.recipe}, {manifest.quantize or manifest.dtype}, {manifest.backend['name']}, {targets}"
