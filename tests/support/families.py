"""What the shared suites need to know of each model family. A module in this folder defines each."""

import importlib
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from .oracle import reference_trace


@dataclass(frozen=True)
class Family:
    name: str  # one published config layout
    recipe: str
    write: Callable  # (folder, small=True) writes a random checkpoint
    reference_inputs: Callable  # (folder, images, text) gives the oracle's inputs, by transformers' processor
    layers: int  # at the published size
    reference_options: dict = field(default_factory=dict)  # for the oracle, to match the recipe's defaults
    oracle: Callable = reference_trace  # (folder, inputs, tokens, **options) gives a Trace
    quick: bool = True  # whether `make test` covers it; one layout of each architecture must be
    causal: bool = True  # whether each step's logits follow from the tokens before it
    options: dict = field(
        default_factory=dict
    )  # for our requests, where the defaults are too slow to simulate
    max_images: int = 2  # in one prompt
    flags: dict = field(default_factory=dict)  # for its small builds, where the usual limits do not suit

    def expected(self, folder, images, text, tokens):
        inputs = self.reference_inputs(folder, images, text)
        return self.oracle(folder, inputs, tokens, **self.reference_options)


FAMILIES = {
    family.name: family
    for path in sorted(Path(__file__).parent.glob("*.py"))
    if "\ndef families(" in path.read_text("utf-8")
    for family in importlib.import_module(f"{__package__}.{path.stem}").families(Family)
}
