"""The stages of tools/gpu_check.py. They use the same inputs and oracles as the tests."""

import json
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any


class SkippedError(Exception):
    """This machine lacks what the stage needs."""


@dataclass
class Bench:
    """One stage's settings and findings. Findings are saved as they come, so they outlive a crash."""

    work: Path
    stage: str
    backend: str
    small: bool
    bundle: Path | None = None  # with one, torch stands in for TensorRT
    figures: dict[str, Any] = field(default_factory=dict)
    failures: list[str] = field(default_factory=list)

    def note(self, name: str, value: Any) -> None:
        self.figures[name] = float(f"{value:.4g}") if isinstance(value, float) else value
        print(f"{name}: {self.figures[name]}")
        self._save()

    @contextmanager
    def part(self, name: str) -> Iterator[None]:
        """A failure in here fails the stage, but its other parts still run."""
        try:
            yield
        except Exception as error:
            traceback.print_exc()
            self.failures.append(name)
            self.note(name, f"FAILED, {type(error).__name__}: {' '.join(str(error).split())[:400]}")

    def finish(self, status: str, reason: str) -> None:
        self._save(status=status, reason=reason)

    def _save(self, **outcome: str) -> None:
        (self.work / f"{self.stage}.json").write_text(json.dumps({**outcome, "figures": self.figures}))
