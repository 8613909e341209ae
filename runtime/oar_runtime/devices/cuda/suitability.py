"""Refuses, before anything is loaded, an artifact that does not suit this GPU, driver or TensorRT."""

from collections.abc import Sequence

from ...artifact import Artifact
from ...errors import ArtifactError, DeviceError, install_command
from .driver import MIN_DRIVER, GpuInfo, OutOfMemoryError, cuda_version

RTX_TARGETS = (80, 86, 89, 120, 121)
MIN_ARCHITECTURE = 80
MIN_FP8 = 89


def best_cubin(targets: Sequence[int], gpu: GpuInfo) -> int | None:
    """The newest target that the GPU runs: a cubin suits its own and later architectures of its major number."""
    return max((sm for sm in targets if gpu.architecture // 10 * 10 <= sm <= gpu.architecture), default=None)


def command_for(artifact: Artifact, gpu: GpuInfo) -> str:
    """The advice for an artifact that was built for other GPUs."""
    if artifact.manifest.backend["name"] == "rtx" and gpu.architecture in RTX_TARGETS:
        return f"Run {artifact.rebuild_advice('--target', f'sm{gpu.architecture}')}."
    advice = artifact.rebuild_advice("--backend", "tensorrt")
    return f"On this machine, run {install_command('tensorrt')} and {advice}."


def check_gpu(artifact: Artifact, gpu: GpuInfo) -> None:
    """Raises unless the GPU and its driver can run the artifact."""
    manifest = artifact.manifest
    if gpu.architecture < MIN_ARCHITECTURE:
        raise DeviceError(
            f"{gpu} is too old: oar-trt needs sm{MIN_ARCHITECTURE} (Ampere) or later. "
            "Use another GPU, or --device cpu."
        )
    if gpu.driver < MIN_DRIVER:
        raise DeviceError(
            f"The driver supports CUDA {cuda_version(gpu.driver)}, and this artifact needs "
            f"{cuda_version(MIN_DRIVER)}. Install NVIDIA driver 580 or later, or use --device cpu."
        )
    if manifest.quantize == "fp8" and gpu.architecture < MIN_FP8:
        command = artifact.build_command(quantize="int8", target=f"sm{gpu.architecture}")
        raise ArtifactError(
            f"{artifact.title} has fp8 weights, which need sm{MIN_FP8} (Ada) or later, "
            f"and this GPU is {gpu}. Run `{command}`."
        )
    if manifest.targets and gpu.architecture not in manifest.targets:
        built = ", ".join(f"sm{target}" for target in manifest.targets)
        raise ArtifactError(
            f"{artifact.title} was built for {built}, and this GPU is {gpu}. {command_for(artifact, gpu)}"
        )
    if best_cubin(manifest.kernel_targets, gpu) is None and gpu.driver < manifest.cuda:
        raise ArtifactError(
            f"{artifact.title} has no kernels for {gpu}, and their PTX is CUDA {cuda_version(manifest.cuda)}, "
            f"newer than the driver's {cuda_version(gpu.driver)}. {command_for(artifact, gpu)}"
        )


def check_version(artifact: Artifact, library: str, installed: str) -> None:
    """Raises unless the installed TensorRT is the version that built the artifact."""
    if (built := artifact.manifest.backend["version"]) != installed:
        raise ArtifactError(
            f"{artifact.title} was built with {library} {built}, and {installed} is installed. "
            f"Install {built}, or run {artifact.rebuild_advice()}."
        )


def check_memory(artifact: Artifact, gpu: GpuInfo, free: int) -> None:
    """Raises unless the artifact, with one lane, fits in `free` bytes."""
    if (needed := artifact.device_memory.total) > free:
        raise OutOfMemoryError(
            f"{artifact.title} needs {needed / 1e9:.2f} GB of GPU memory, and {gpu} has {free / 1e9:.2f} GB "
            "free"
        )
