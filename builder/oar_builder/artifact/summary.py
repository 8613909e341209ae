"""What `oar-build inspect` says of an artifact."""

from collections import Counter
from dataclasses import asdict
from typing import Any

from oar_runtime.artifact import FORMAT, Artifact
from oar_runtime.artifact.program import LaunchKernel, RunEngine


def summarize(artifact: Artifact) -> dict[str, Any]:
    """An artifact's limits, targets, device memory and programs, as JSON data."""
    manifest, memory = artifact.manifest, artifact.device_memory
    programs = {}
    for name, program in manifest.programs.items():
        kernels: Counter[str] = Counter()
        for step in program.steps:
            if isinstance(step, RunEngine):
                kernels.update(manifest.engines[step.engine]["kernels"])
            elif isinstance(step, LaunchKernel):
                kernels[step.plugin.name] += 1
        programs[name] = {
            "launches": program.launches,
            "fused_launches": sum(isinstance(step, LaunchKernel) for step in program.fused) or None,
            "unfused": program.unfused,
            "weight_bytes": program.weight_bytes,
            "copied_bytes": program.copied_bytes,
            "graphed": program.static,
            "kernels": dict(kernels),
        }
    layout = summarize(detector) if (detector := artifact.layout) else None
    parts = asdict(memory) | ({"layout": layout["device_memory"]["total"]} if layout else {})
    return {
        "format": FORMAT,
        "key": manifest.key,
        "recipe": manifest.recipe,
        "checkpoint": manifest.checkpoint,
        "dtype": manifest.dtype,
        "quantize": manifest.quantize,
        "limits": manifest.limits,
        "backend": manifest.backend,
        "targets": [f"sm{target}" for target in manifest.targets] or ["default"],
        "kernel_targets": [f"sm{target}" for target in manifest.kernel_targets],
        "device_memory": {**parts, "total": sum(parts.values())},
        "engines": len(manifest.engines),
        "programs": programs | (layout["programs"] if layout else {}),
        "layout": layout and {key: layout[key] for key in ("recipe", "checkpoint", "device_memory")},
    }
