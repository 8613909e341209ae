"""The interface of an image tower (vision encoder), and its `vision` program."""

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping

import numpy as np

from oar_runtime.artifact.program import Spec
from oar_runtime.compat import old_names, renamed
from oar_runtime.config import Config
from oar_runtime.errors import InputError

from ..errors import BuildError
from ..graph.blueprint import Blueprint
from ..graph.program import ProgramBuilder
from ..graph.tensor import Tensor

__getattr__ = old_names(__name__)

MAX_SCORES = 2**31  # 8.6 GB of float32. Unfused attention holds one for each head and pair of patches.


@renamed(most_items="max_items")
class Tower(ABC):
    """A vision encoder. It turns each item (a tile, or a group of patches) into `rows_per_item` decoder inputs."""

    inputs: Mapping[str, Spec]  # one item's, named as the processor's Picture and `__call__` name them
    rows_per_item: int
    items_per_run: int | None = None  # None: items attend to each other, so a run takes a whole image
    # For a tower that adds rows of its own, such as line ends: inputs with an entry for each row made.
    # A run then takes a whole image, and `rows_per_item` is only the minimum that an item gives.
    row_inputs: Mapping[str, Spec] = {}
    deep_stack = 0  # further parts of each row, as wide as the first, to add after the first decoder layers
    # Towers for other sizes of view. Each is the program `vision_<name>`, fed from the Picture's `views`.
    companions: Mapping[str, "Tower"] = {}

    def max_items(self, rows: int) -> int:
        """The maximum of items in one run, for an image of up to `rows` rows."""
        return min(rows // self.rows_per_item, self.items_per_run or rows)

    @abstractmethod
    def __call__(self, *inputs: Tensor) -> Tensor:
        """Takes `inputs` in order, each with the items as its first axis, and then `row_inputs`."""


class Normalize:
    """Converts pixel bytes to the tower's floats. On the device, that keeps the upload a quarter of the size."""

    def __init__(self, preprocessor: Config) -> None:
        for step in ("do_resize", "do_rescale", "do_normalize"):
            preprocessor.expect(step, True)
        self.scale = preprocessor.number("rescale_factor", 1 / 255)
        self.mean, self.deviation = (
            np.array(preprocessor.numbers(key, 3)) for key in ("image_mean", "image_std")
        )

    def __call__(self, pixels: Tensor, channel_axis: int) -> Tensor:
        shape = [3 if axis == channel_axis % pixels.rank else 1 for axis in range(pixels.rank)]
        scaled = pixels.cast("fp32") * self.scale
        return ((scaled - self.mean.reshape(shape)) / self.deviation.reshape(shape)).cast(
            pixels.program.dtype
        )


def define_vision(blueprint: Blueprint, tower: Tower, width: int, max_image_tokens: int) -> None:
    """Defines the `vision` program, and one for each of the tower's companions."""
    _define(blueprint, "vision", tower, width, max_image_tokens)
    for name, companion in tower.companions.items():
        _define(blueprint, f"vision_{name}", companion, width, max_image_tokens)


def _define(blueprint: Blueprint, title: str, tower: Tower, width: int, max_image_tokens: int) -> None:
    storage, name, parts = blueprint.storage, type(tower).__name__, 1 + tower.deep_stack
    if max_image_tokens < tower.rows_per_item:
        raise InputError(
            f"--max-image-tokens must be at least {tower.rows_per_item}, the least that {name} makes."
        )
    items = tower.max_items(max_image_tokens)
    storage.declare("image_rows", storage.dtype, max_image_tokens, parts * width)
    max_rows = max_image_tokens if tower.row_inputs else items * tower.rows_per_item
    counted_by = {}
    for inputs, dim, count in ((tower.inputs, "items", items), (tower.row_inputs, "rows", max_rows)):
        for key, spec in inputs.items():
            storage.declare(f"{title}.{key}", spec.dtype, count, *spec.shape)
            counted_by[f"{title}.{key}"] = dim

    # At a fixed size, TensorRT's shape inference tells what the tower really makes. This is never compiled.
    trial = ProgramBuilder(title, blueprint.backend, storage, {})
    made = tower(*map(trial.read, counted_by))
    if made.rank != 2 or made.shape[1] != parts * width:
        raise BuildError(
            f"The image tower {name} makes rows of width {made.shape[-1] // parts}, "
            f"but the decoder's width is {width}. Check that the vision and text configs belong together."
        )
    if made.shape[0] != max_rows:
        raise BuildError(
            f"The image tower {name} declares {tower.rows_per_item} rows an item, "
            f"but makes {made.shape[0]} from {items} items. Correct its rows_per_item."
        )
    if trial.max_scores > MAX_SCORES:
        fitting = int(max_rows * math.sqrt(MAX_SCORES / trial.max_scores))
        raise InputError(
            f"TensorRT has no fused attention in fp32, so {max_image_tokens} image tokens would hold "
            f"{trial.max_scores * 4 / 1e9:.0f} GB of scores. Use --dtype bf16, or --max-image-tokens {fitting}."
        )

    profile = (1, items if tower.items_per_run else min(items, 1024), items)
    min_rows, opt_rows, _ = (count * tower.rows_per_item for count in profile)
    with blueprint.program(title, items=profile, rows=(min_rows, opt_rows, max_rows)) as program:
        rows = tower(*(program.read(buffer, dim) for buffer, dim in counted_by.items()))
        program.write_unaligned(rows, "image_rows", "rows", start="at")
