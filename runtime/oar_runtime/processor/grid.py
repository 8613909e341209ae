"""The processor for towers that take an image at close to its own size, as a grid of patches."""

import math
from collections.abc import Sequence

import numpy as np
from PIL import Image

from ..images import MAX_ASPECT, pad_to_aspect
from . import Picture, Processor
from .patches import grid_positions, grouped_patches, table_corners, token_grid, within_budget


class GridProcessor(Processor):
    """A processor for dynamic-resolution towers. A subclass sets the first three fields, and writes the prompt."""

    patch: int  # pixels a side
    merge: int  # patches a side in one token
    pixel_limits: tuple[float, float]  # the minimum and maximum area
    multimodal_rope = True  # positions have time, row and column axes (M-RoPE), and not one axis
    position_table_side = 0  # of the tower's learned position table, if it is resized to each image
    align_corners = False  # in that resizing

    @property
    def cell(self) -> int:
        """The side of one token, in pixels."""
        return self.patch * self.merge

    def grid(self, width: int, height: int) -> tuple[int, int]:
        """Rows and columns of tokens, by the publisher's rule."""
        return token_grid(width, height, self.cell, *self.pixel_limits)

    def prepared(self, image: Image.Image) -> Image.Image:
        """The image before it is fitted to its grid."""
        return pad_to_aspect(image, MAX_ASPECT)

    def image_tokens(self, image: Image.Image) -> int:
        return math.prod(self.grid(*self.prepared(image).size))

    def picture(self, image: Image.Image, budget: int) -> Picture:
        image = self.prepared(image)
        rows, columns = within_budget(self.grid(*image.size), budget)
        image = image.resize((columns * self.cell, rows * self.cell), Image.Resampling.BICUBIC)
        inputs = grouped_patches(np.asarray(image), self.patch, self.merge)
        if side := self.position_table_side:
            patches = rows * self.merge, columns * self.merge
            inputs |= table_corners(*patches, side, self.merge, aligned=self.align_corners)
        return Picture(inputs, rows * columns, (rows, columns), image.size)

    def positions(self, is_image: np.ndarray, pictures: Sequence[Picture]) -> np.ndarray:
        return (grid_positions if self.multimodal_rope else super().positions)(is_image, pictures)
