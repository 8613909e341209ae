"""Cutting an image into square tiles. Each family chooses the grid by a rule of its own."""

import numpy as np
from PIL import Image


def cut_tiles(image: Image.Image, side: int) -> np.ndarray:
    """An image of whole tiles as [tile, y, x, RGB], row by row."""
    grid = np.asarray(image).reshape(image.height // side, side, image.width // side, side, 3)
    return grid.swapaxes(1, 2).reshape(-1, side, side, 3)
