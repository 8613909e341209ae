"""Our folders under $OAR_HOME. Its other folders belong to other programs."""

import os
from contextlib import suppress
from pathlib import Path


def engines_folder() -> Path:
    """The engine cache, which holds built artifacts."""
    return Path(os.environ.get("OAR_HOME") or "~/.oar").expanduser().absolute() / "engines"


def runtime_cache_folder() -> Path:
    """The kernel cache: what TensorRT-RTX compiled at load, and each GPU's choice of kernels."""
    return engines_folder() / ".runtime-cache"


def packs_folder() -> Path:
    """The part of the engine cache that holds unpacked packs."""
    return engines_folder() / ".packs"


def beside(entry: Path, role: str) -> Path:
    """The hidden neighbour that serves a folder: its `lock`, or its `partial` or `old` form."""
    return entry.with_name(f".{entry.name}.{role}")


def is_cached(folder: Path) -> bool:
    """Whether a folder is an entry of the engine cache."""
    ours = (os.path.realpath(parent) for parent in (engines_folder(), packs_folder()))
    return os.path.realpath(folder.parent) in ours


def mark_used(folder: Path) -> None:
    """Updates a cached folder's modification time, by which pruning goes."""
    if is_cached(folder):
        with suppress(OSError):  # a cache may be read-only
            os.utime(folder)
