"""SAM's image encoder, and the two convolutions that shrink its grid to a quarter of the side."""

from functools import partial

import numpy as np

from oar_builder.checkpoint import Checkpoint
from oar_builder.graph.tensor import Tensor, attention
from oar_builder.nn import LayerNorm, Linear
from oar_builder.nn.vit import Mlp, square_blocks, tile_embedding
from oar_runtime.config import Config

from .grids import Conv, derived, pick, resampled, squares
from .views import PATCH

# The config states none of these. Its mlp_ratio is not the one that the weights have.
WINDOW, NECK, MLP_RATIO, EPSILON = 14, 256, 4, 1e-6


class SamBlock:
    """A block with relative position bias. It attends within windows, unless trained on a grid of `whole_side`."""

    def __init__(self, checkpoint: Checkpoint, name: str, config: Config, whole_side: int | None) -> None:
        width, self.heads, self.windowed = config.size("width"), config.size("heads"), whole_side is None
        self.norm1, self.norm2 = (LayerNorm(checkpoint, f"{name}.norm{i}", width, EPSILON) for i in (1, 2))
        self.qkv = Linear.load(checkpoint, f"{name}.attn.qkv", width, 3 * width, bias=True)
        self.proj = Linear.load(checkpoint, f"{name}.attn.proj", width, width, bias=True)
        table = (2 * (whole_side or WINDOW) - 1, width // self.heads)
        self.rel_pos = [checkpoint.take(f"{name}.attn.rel_pos_{axis}", *table) for axis in "hw"]
        names, sizes = (f"{name}.mlp.lin1", f"{name}.mlp.lin2"), (width, MLP_RATIO * width, width)
        self.mlp = Mlp.load(checkpoint, names, sizes, Tensor.gelu)

    def __call__(self, x: Tensor, side: int) -> Tensor:
        """`x` is [view * row * column, channel]."""
        normed = self.norm1(x)
        x = x + self.proj(self._in_windows(normed, side) if self.windowed else self._attend(normed, side))
        return x + self.mlp(self.norm2(x))

    def _in_windows(self, x: Tensor, side: int) -> Tensor:
        """The last windows are filled with zeros, which are attended to like any other patch."""
        width, places = x.shape[1], squares(side, WINDOW, WINDOW, (0, -side % WINDOW)).reshape(-1)
        attended = self._attend(pick(x.reshape(-1, side * side, width), places).reshape(-1, width), WINDOW)
        back = np.argsort(places)[-side * side :]
        return pick(attended.reshape(-1, len(places), width), back).reshape(-1, width)

    def _attend(self, x: Tensor, side: int) -> Tensor:
        size = x.shape[1] // self.heads
        queries, keys, values = (
            self.qkv(x).reshape(-1, side * side, 3 * self.heads, size).split([self.heads] * 3, 2)
        )
        scaled = (queries.cast("fp32") * size**-0.5).cast(x.dtype)
        return attention(scaled, keys, values, mask=self._bias(queries, side)).reshape(-1, x.shape[1])

    def _bias(self, queries: Tensor, side: int) -> Tensor:
        """[grid, head, query, key]: the unscaled query, times a vector for the key's offset along each axis."""
        heads, size = queries.shape[2:]
        grid = queries.reshape(-1, side, side, heads, size)
        terms = []
        for table, order in zip(self.rel_pos, [(1, 0, 3, 2, 4), (2, 0, 3, 1, 4)], strict=True):
            offsets = derived(table, side, (side, side, size), partial(_by_offset, side=side))
            lines = grid.permute(*order).reshape(side, -1, size)
            term = lines.matmul(grid.program.weight(offsets).cast(grid.dtype), transposed=True)
            terms.append(term.reshape(side, -1, side, side))  # [this axis, grid * head, the other, key's]
        by_row = terms[0].permute(1, 0, 2, 3).reshape(-1, heads, side * side, side, 1)
        by_column = terms[1].permute(1, 2, 0, 3).reshape(-1, heads, side * side, 1, side)
        return (by_row + by_column).reshape(-1, heads, side * side, side * side)


def _by_offset(table: np.ndarray, side: int) -> np.ndarray:
    """[query, key, channel], from a table of offsets that is first stretched linearly to suit `side`."""
    count, along = 2 * side - 1, np.arange(side)
    centres = (np.arange(count) + 0.5) * len(table) / count - 0.5
    stretched = np.stack([np.interp(centres, np.arange(len(table)), channel) for channel in table.T], 1)
    return stretched[along[:, None] - along + side - 1]


class Sam:
    """SAM's ViT and its convolutional neck."""

    def __init__(self, checkpoint: Checkpoint, name: str, config: Config, image_size: int) -> None:
        width, side = config.size("width"), image_size // PATCH
        self.patch_embed = tile_embedding(checkpoint, f"{name}.patch_embed.proj", width, PATCH)
        self.pos_embed = checkpoint.take(f"{name}.pos_embed", 1, side, side, width).reshape(side**2, width)
        whole = config.integers("global_attn_indexes")
        self.blocks = [
            SamBlock(checkpoint, f"{name}.blocks.{i}", config, side if i in whole else None)
            for i in range(config.size("layers"))
        ]
        middle, self.width = map(int, config.numbers("downsample_channels", 2))
        self.neck: list[Conv | LayerNorm] = [
            Conv.load(checkpoint, f"{name}.neck.0", width, NECK, 1),
            LayerNorm(checkpoint, f"{name}.neck.1", NECK, EPSILON),
            Conv.load(checkpoint, f"{name}.neck.2", NECK, NECK, 3),
            LayerNorm(checkpoint, f"{name}.neck.3", NECK, EPSILON),
            Conv.load(checkpoint, f"{name}.net_2", NECK, middle, 3, stride=2),
            Conv.load(checkpoint, f"{name}.net_3", middle, self.width, 3, stride=2),
        ]

    def __call__(self, pixels: Tensor) -> Tensor:
        """[view, y, x, RGB] to a grid of features."""
        side, width = pixels.shape[1] // PATCH, self.pos_embed.shape[1]
        x = self.patch_embed(square_blocks(pixels, side, PATCH, 3)).reshape(-1, side * side, width)
        table = derived(self.pos_embed, side, x.shape[1:], partial(resampled, side=side))
        x = (x.cast("fp32") + table).cast(x.dtype).reshape(-1, width)
        for block in self.blocks:
            x = block(x, side)
        x = x.reshape(-1, side * side, width)
        for layer in self.neck:
            x = layer(x)
        return x
