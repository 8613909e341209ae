"""Compiled models, kept beside the kernel cache. A file is OpenVINO's export, and then its SHA-256."""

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
def _environment() -> str:
    """A digest of what shapes a compiled model besides the artifact: the lowering, OpenVINO and the processor."""
    sources = [path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py"))]
    processor = [
        core().get_property("CPU", name) for name in ("FULL_DEVICE_NAME", "OPTIMIZATION_CAPABILITIES")
    ]
    limits = [os.environ.get(f"{library}_MAX_CPU_ISA") for library in ("OV_CPU", "ONEDNN", "DNNL")]
    return hashlib.sha256(repr((sources, ov.__version__, processor, limits)).encode()).hexdigest()


def compiled(artifact: Artifact, number: int, lower: Callable[[], Any], config: dict[str, Any]) -> Any:
    """An artifact's model of that number, from the cache, or else compiled from what `lower` builds."""
    shaping = {name: value for name, value in config.items() if "THREAD" not in name}
    inputs = artifact.manifest.key, artifact.manifest.files, shaping, _environment()
    key = hashlib.sha256(repr(inputs).encode()).hexdigest()[:16]
    path = runtime_cache_folder() / f"{key}-openvino-{number}"
    config = config | {"CACHE_MODE": "OPTIMIZE_SIZE"}
    importing = config | {"WEIGHTS_PATH": str(artifact.path / WEIGHTS)}
    with suppress(OSError, RuntimeError):  # it is missing, or OpenVINO refuses it
        stored = path.read_bytes()
        if hashlib.sha256(stored[:-32]).digest() == stored[-32:]:
            return core().import_model(stored[:-32], "CPU", importing)
    data = core().compile_model(lower(), "CPU", config).export_model().getvalue()
    try:
        write_atomically(path, data + hashlib.sha256(data).digest())
    except OSError as error:
        log.warning(
            "Cannot write %s (%s), so each start compiles again. Set OAR_HOME.", path.parent, error.strerror
        )
    return core().import_model(data, "CPU", importing)  # so that a first run computes just what later ones do
