"""The choice between the fused steps and TensorRT's networks, which OpenVINO compiles."""

import platform

from ...artifact import Artifact
from ...errors import InputError, install_command
from ..base import Kernels


def choose_kernels(artifact: Artifact, wanted: str) -> Kernels:
    """Chooses the fused steps or OpenVINO's. `auto` takes the fused steps wherever they can run."""
    if wanted == "tensorrt":
        return Kernels("openvino", "TensorRT's networks were asked for")
    if not (obstacle := _obstacle(artifact)):
        return Kernels("fused", "the artifact has them, and LLVM compiles them for this processor")
    if wanted == "fused":
        raise InputError(f"The fused steps cannot run: {obstacle}. Use --kernels auto.")
    return Kernels("openvino", obstacle)


def _obstacle(artifact: Artifact) -> str | None:
    if artifact.manifest.unfused:
        return f"the artifact has no fused steps ({artifact.manifest.unfused})"
    if (platform.system(), platform.machine()) != ("Linux", "x86_64"):
        return "the fused steps need x86-64 Linux"
    try:
        from .fused import jit
    except (ImportError, OSError):
        return f"the fused steps need llvmlite, which {install_command('cpu')} installs"
    return None if jit.is_supported() else "the fused steps need a processor with AVX2"
