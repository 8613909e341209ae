"""The hybrid encoder: attention over the coarsest map, then a pass down the levels and a pass back up."""

import numpy as np

from oar_builder.checkpoint import Checkpoint
from oar_builder.graph.tensor import Tensor, concat
from oar_builder.graph.weight import Weight
from oar_builder.nn.spatial import to_rows, upsample

from .config import DetectorConfig
from .layers import NUMBERED, SHORT, FeedForward, SelfAttention, conv_norm

NECK = "model.encoder"


class MapAttention:
    def __init__(self, checkpoint: Checkpoint, config: DetectorConfig) -> None:
        self.temperature, sizes = config.temperature, config.encoder
        names = [f"{NECK}.encoder.0.layers.{i}" for i in range(sizes.layers)]
        self.layers = [
            (SelfAttention(checkpoint, name, sizes), FeedForward.load(checkpoint, name, sizes, Tensor.gelu))
            for name in names
        ]

    def __call__(self, level: Tensor) -> Tensor:
        x, positions = to_rows(level), self._positions(*level.shape[1:])
        for attention, feed_forward in self.layers:
            x = feed_forward(attention(x, positions))
        return x.permute(1, 0).reshape(*level.shape)

    def _positions(self, width: int, rows: int, columns: int) -> Weight:
        """Each pixel's row as sines and cosines, then its column."""
        frequencies = self.temperature ** -np.linspace(0, 1, width // 4, endpoint=False)
        angles = np.indices((rows, columns)).reshape(2, -1, 1) * frequencies
        table = np.hstack([wave(axis) for axis in angles for wave in (np.sin, np.cos)])
        return Weight(f"{NECK}.positions", table.shape, lambda: table)


class Fusion:
    """Merges two maps of one size, by a deep branch and a shallow one."""

    def __init__(self, checkpoint: Checkpoint, name: str, width: int) -> None:
        self.conv1 = conv_norm(checkpoint, f"{name}.conv1", SHORT, 2 * width, width)
        self.conv2 = conv_norm(checkpoint, f"{name}.conv2", SHORT, 2 * width, width)
        self.bottlenecks = []
        for block in (f"{name}.bottlenecks.{i}" for i in range(3)):
            wide = conv_norm(checkpoint, f"{block}.conv1", SHORT, width, width, 3)
            self.bottlenecks.append(wide.plus(conv_norm(checkpoint, f"{block}.conv2", SHORT, width, width)))

    def __call__(self, moved: Tensor, level: Tensor) -> Tensor:
        both = concat([moved, level], 1)
        x = self.conv1(both).silu()
        for bottleneck in self.bottlenecks:
            x = bottleneck(x).silu()
        return x + self.conv2(both).silu()


class Neck:
    def __init__(self, checkpoint: Checkpoint, config: DetectorConfig, inputs: list[int]) -> None:
        width, steps = config.encoder.width, range(len(inputs) - 1)
        self.input_proj = [
            conv_norm(checkpoint, f"model.encoder_input_proj.{i}", NUMBERED, channels, width)
            for i, channels in enumerate(inputs)
        ]
        self.attention = MapAttention(checkpoint, config)
        self.lateral_convs = [
            conv_norm(checkpoint, f"{NECK}.lateral_convs.{i}", SHORT, width, width) for i in steps
        ]
        self.fpn_blocks = [Fusion(checkpoint, f"{NECK}.fpn_blocks.{i}", width) for i in steps]
        self.downsample_convs = [
            conv_norm(checkpoint, f"{NECK}.downsample_convs.{i}", SHORT, width, width, 3, stride=2)
            for i in steps
        ]
        self.pan_blocks = [Fusion(checkpoint, f"{NECK}.pan_blocks.{i}", width) for i in steps]

    def __call__(self, maps: list[Tensor]) -> list[Tensor]:
        """Both lists have the finest level first."""
        finer = [project(x) for project, x in zip(self.input_proj, maps, strict=True)]
        x, coarser = self.attention(finer.pop()), []
        for lateral, fuse in zip(self.lateral_convs, self.fpn_blocks, strict=True):
            coarser.append(lateral(x).silu())
            x = fuse(upsample(coarser[-1]), finer.pop())
        levels = [x]
        for downsample, fuse in zip(self.downsample_convs, self.pan_blocks, strict=True):
            levels.append(fuse(downsample(levels[-1]).silu(), coarser.pop()))
        return levels
