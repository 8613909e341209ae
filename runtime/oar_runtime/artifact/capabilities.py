"""What an artifact can do, read once from its programs."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

from oar_plugins.diffusion import Unmask

from .program import LaunchKernel, Program

DraftModel = Literal["mtp", "dflash", "head"]


@dataclass(frozen=True)
class Capabilities:
    """The ways of decoding that an artifact's programs allow. Format 1 fixes the programs' names."""

    step_programs: Mapping[int, str]  # `decode` and the verify programs, by the rows that they take
    batch_rows: int  # of the step that lanes share; 0 without continuous batching
    draft_model: DraftModel | None
    draft_rows: int  # that one pass of the draft model takes
    unmask: Unmask | None  # the kernel that ends a pass of block diffusion

    @classmethod
    def of(cls, programs: Mapping[str, Program]) -> "Capabilities":
        kernels = {
            name: [step.plugin for step in program.steps if isinstance(step, LaunchKernel)]
            for name, program in programs.items()
        }

        def rows(name: str) -> int:
            return kernels[name][0].rows if name in kernels else 0

        marks: dict[str, DraftModel] = {"lanes_draft": "head", "draft_next": "mtp", "draft": "dflash"}
        return cls(
            {rows(name): name for name in programs if name.startswith(("decode", "verify"))},
            rows("lanes"),
            next((kind for name, kind in marks.items() if name in programs), None),
            rows("draft"),
            next((kernel for kernel in kernels.get("denoise", ()) if isinstance(kernel, Unmask)), None),
        )

    @property
    def max_drafts(self) -> int:
        """The most drafts that one step verifies."""
        return max(self.step_programs) - 1

    @property
    def plain_step(self) -> str:
        """The program that a request with no drafts spends its time in."""
        return "denoise" if self.unmask else self.step_programs[1]
