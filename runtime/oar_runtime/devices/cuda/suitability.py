"""Refuses, before anything is loaded, an artifact that does not suit this card, driver or TensorRT."""

from collections.abc import Sequence

from ...artifact import Artifact
from ...errors import ArtifactError, DeviceError
from .driver import MIN_DRIVER, Card, OutOfMemoryError, cuda_version

RTX_TARGETS = (80, 86, 89, 120, 121)
MIN_ARCHITECTURE = 80
MIN_FP8 = 89


def runs_on(built_for: int, card: int) -> bool:
    """Machine code runs on its own architecture and on later ones of the same major number."""
    return built_for // 10 == card // 10 and built_for <= card


def best_cubin(targets: Sequence[int], card: Card) -> int | None:
    return max((target for target in targets if runs_on(target, card.architecture)), default=None)


def command_for(artifact: Artifact, card: Card) -> str:
    """The advice for an artifact that was built for other cards."""
    if artifact.manifest.backend["name"] == "rtx" and card.architecture in RTX_TARGETS:
        return f"Run {artifact.rebuild_advice('--target', f'sm{card.architecture}')}."
    advice = artifact.rebuild_advice("--backend", "tensorrt")
    return f"On this machine, install oar-trt's `tensorrt` extra and run {advice}."


def check_card(artifact: Artifact, card: Card) -> None:
    manifest = artifact.manifest
    if card.architecture < MIN_ARCHITECTURE:
        raise DeviceError(
            f"{card} is too old: oar-trt needs sm{MIN_ARCHITECTURE} (Ampere) or later. "
            "Use another card, or --device cpu."
        )
    if card.driver < MIN_DRIVER:
        raise DeviceError(
            f"The driver supports CUDA {cuda_version(card.driver)}, and this artifact needs "
            f"{cuda_version(MIN_DRIVER)}. Install NVIDIA driver 580 or later, or use --device cpu."
        )
    if manifest.quantize == "fp8" and card.architecture < MIN_FP8:
        command = artifact.build_command(quantize="int8", target=f"sm{card.architecture}")
        raise ArtifactError(
            f"{artifact.title} has fp8 weights, which need sm{MIN_FP8} (Ada) or later, "
            f"and this card is {card}. Run `{command}`."
        )
    if manifest.targets and card.architecture not in manifest.targets:
        built = ", ".join(f"sm{target}" for target in manifest.targets)
        raise ArtifactError(
            f"{artifact.title} was built for {built}, and this card is {card}. {command_for(artifact, card)}"
        )
    if best_cubin(manifest.kernel_targets, card) is None and card.driver < manifest.cuda:
        raise ArtifactError(
            f"{artifact.title} has no kernels for {card}, and their PTX is CUDA {cuda_version(manifest.cuda)}, "
            f"newer than the driver's {cuda_version(card.driver)}. {command_for(artifact, card)}"
        )


def check_version(artifact: Artifact, library: str, installed: str) -> None:
    if (built := artifact.manifest.backend["version"]) != installed:
        raise ArtifactError(
            f"{artifact.title} was built with {library} {built}, and {installed} is installed. "
            f"Install {built}, or run {artifact.rebuild_advice()}."
        )


def check_memory(artifact: Artifact, card: Card, free: int) -> None:
    if (needed := artifact.device_memory.total) > free:
        raise OutOfMemoryError(
            f"{artifact.title} needs {needed / 1e9:.2f} GB of GPU memory, and {card} has {free / 1e9:.2f} GB "
            "free"
        )
