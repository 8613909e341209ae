"""Reaches the builder by running it, so that the runtime never imports it or holds its memory."""

import os
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

from ..errors import ArtifactError


class BuildFailedError(ArtifactError):
    """The build failed, and the builder has already printed why."""


def built(model: str, recipe: str | None = None, backend: str = "rtx", targets: Sequence[int] = ()) -> Path:
    """The cached artifact for a name, repository or checkpoint folder, built first if need be."""
    command = [sys.executable, "-P", "-m", "oar_builder", "engine", f"--model={model}"]
    command += [f"--recipe={recipe}"] if recipe else []
    command += [f"--backend={backend}", *(f"--target=sm{target}" for target in targets)]
    finished = subprocess.run(command, stdout=subprocess.PIPE, stdin=subprocess.DEVNULL, check=False)
    if finished.returncode == 1:
        raise BuildFailedError(
            f"`oar-build engine --model {model}` failed. Its message is on standard error."
        )
    if finished.returncode:
        raise ArtifactError(
            f"Building {model} ended with status {finished.returncode}. Check free memory, and try again."
        )
    return Path(os.fsdecode(finished.stdout.splitlines()[-1]))
