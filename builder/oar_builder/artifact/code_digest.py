"""A digest of the code that can change an artifact, so that the engine cache never serves a stale one."""

import hashlib
import importlib
from pathlib import Path

from oar_runtime.building import PACKAGES, SOURCES


def source_files(*modules: str) -> list[Path]:
    """Our own sources, and all those of the top-level package of each of `modules`, such as a recipe's."""
    files = []
    for name in dict.fromkeys([*PACKAGES, *(module.partition(".")[0] for module in modules)]):
        top = importlib.import_module(name)
        if folders := getattr(top, "__path__", None):
            paths = [path for folder in folders for path in Path(folder).rglob("*")]
        else:  # a recipe in a single file may import its neighbours
            paths = list(Path(top.__file__ or "").parent.iterdir())
        files += sorted(path for path in paths if path.suffix in SOURCES and path.is_file())
    return files


def code_digest(*modules: str) -> str:
    """The SHA-256 of `source_files`."""
    digest = hashlib.sha256()
    for path in source_files(*modules):
        digest.update(path.read_bytes())
    return digest.hexdigest()
