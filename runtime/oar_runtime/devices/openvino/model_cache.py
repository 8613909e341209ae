"""Compiled models and kernels, kept beside a GPU's kernel cache. A file ends with its contents' SHA-256."""

import functools
import hashlib
import logging
import os
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from ...artifact import WEIGHTS, Artifact
from ...files import write_atomically
from ...home import runtime_cache_folder
from .library import core, ov

log = logging.getLogger("oar")


@functools.cache
def sources() -> str:
    """A digest of this device's source files, which shape its models and its kernels."""
    files = sorted(Path(__file__).parent.rglob("*.py"))
    return hashlib.sha256(repr([path.read_bytes() for path in files]).encode()).hexdigest()


@functools.cache
def _environment() -> str:
    """A digest of what shapes a compiled model besides the artifact: the lowering, OpenVINO and the processor."""
    processor = [
        core().get_property("CPU", name) for name in ("FULL_DEVICE_NAME", "OPTIMIZATION_CAPABILITIES")
    ]
    limits = [os.environ.get(f"{library}_MAX_CPU_ISA") for library in ("OV_CPU", "ONEDNN", "DNNL")]
    return hashlib.sha256(repr((sources(), ov.__version__, processor, limits)).encode()).hexdigest()


def compiled(
    artifact: Artifact, programs: list[str], number: int, lower: Callable[[], Any], config: dict[str, Any]
) -> Any:
    """The model of that number for these programs, from the cache, or else compiled from what `lower` builds."""
    shaping = {name: value for name, value in config.items() if "THREAD" not in name}
    inputs = artifact.manifest.key, artifact.manifest.files, programs, shaping, _environment()
    path, config = path_for(inputs, f"openvino-{number}"), config | {"CACHE_MODE": "OPTIMIZE_SIZE"}
    importing = config | {"WEIGHTS_PATH": str(artifact.path / WEIGHTS)}
    if (data := read(path)) is not None:
        with suppress(RuntimeError):  # OpenVINO refuses it
            return core().import_model(data, "CPU", importing)
    write(path, data := core().compile_model(lower(), "CPU", config).export_model().getvalue())
    return core().import_model(data, "CPU", importing)  # so that a first run computes just what later ones do


def path_for(inputs: object, kind: str) -> Path:
    """The file for what is compiled from some inputs."""
    return runtime_cache_folder() / f"{hashlib.sha256(repr(inputs).encode()).hexdigest()[:16]}-{kind}"


def read(path: Path) -> bytes | None:
    """A file's contents, unless it is missing or damaged."""
    with suppress(OSError):
        stored = path.read_bytes()
        if hashlib.sha256(stored[:-32]).digest() == stored[-32:]:
            return stored[:-32]
    return None


def write(path: Path, data: bytes) -> None:
    try:
        write_atomically(path, data + hashlib.sha256(data).digest())
    except OSError as error:
        _warn(path.parent, error.strerror)


@functools.cache
def _warn(folder: Path, cause: str | None) -> None:
    log.warning("Cannot write %s (%s), so each start compiles again. Set OAR_HOME.", folder, cause)
