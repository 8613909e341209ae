"""Picks the likeliest pixels as queries, and refines each one's box layer by layer.

A box here is (x, y, width, height) about its centre, in fractions of the page.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from oar_builder.checkpoint import Checkpoint
from oar_builder.graph.tensor import Tensor, concat
from oar_builder.nn import LayerNorm
from oar_builder.nn.spatial import grid_sample, to_rows

from . import LABELS
from .config import STRIDES, DetectorConfig
from .layers import NUMBERED, FeedForward, Mlp, SelfAttention, conv_norm, linear, logit


@dataclass(frozen=True)
class Memory:
    """The encoder's feature maps, flattened for the decoder to attend to."""

    rows: Tensor  # [pixel, channel], level after level
    sizes: list[tuple[int, ...]]  # each level's rows and columns

    def anchors(self) -> tuple[np.ndarray, np.ndarray]:
        """The logits of a box around each pixel, and whether that pixel is clear of the page's edge."""
        levels = []
        for level, (rows, columns) in enumerate(self.sizes):
            y, x = np.indices((rows, columns), np.float32).reshape(2, -1) + 0.5
            side = np.full_like(x, 0.05 * 2**level)
            levels.append(np.stack([x / columns, y / rows, side, side], 1))
        # Compared in float32, as in training: on a map of 50 pixels, the outermost centres lie on the limit.
        boxes = np.concatenate(levels)
        inside = (boxes.min(1, keepdims=True) > 0.01) & (boxes.max(1, keepdims=True) < 0.99)
        return np.where(inside, np.log(boxes / (1 - boxes)), 1e4), inside  # 1e4 saturates the sigmoid


class DeformableAttention:
    """Each head mixes a few samples from each level, at places that it chooses around the query's box."""

    def __init__(self, checkpoint: Checkpoint, name: str, config: DetectorConfig) -> None:
        width, self.heads, self.points = config.decoder.width, config.decoder.heads, config.points
        samples = self.heads * len(STRIDES) * self.points
        self.sampling_offsets = linear(checkpoint, f"{name}.sampling_offsets", width, 2 * samples)
        self.attention_weights = linear(checkpoint, f"{name}.attention_weights", width, samples)
        self.value_proj = linear(checkpoint, f"{name}.value_proj", width, width)
        self.output_proj = linear(checkpoint, f"{name}.output_proj", width, width)

    def __call__(self, x: Tensor, boxes: Tensor, memory: Memory) -> Tensor:
        (queries, width), heads = x.shape, self.heads
        centre, size = boxes.reshape(1, queries, 1, 4).split([2, 2])
        offsets = self.sampling_offsets(x).reshape(queries, heads, -1, 2).permute(1, 0, 2, 3)
        places = centre + offsets * size * (0.5 / self.points)  # [head, query, sample, 2]
        grids = (places * 2 - 1).split([self.points] * len(memory.sizes), 2)
        levels = self.value_proj(memory.rows).split([rows * columns for rows, columns in memory.sizes], 0)
        samples = [  # each [head, channel, query, point]
            grid_sample(values.permute(1, 0).reshape(heads, width // heads, *level_size), grid)
            for values, level_size, grid in zip(levels, memory.sizes, grids, strict=True)
        ]
        shares = self.attention_weights(x).reshape(queries, heads, 1, -1).softmax().permute(1, 2, 0, 3)
        mixed = (concat(samples, 3) * shares).reduce("SUM", keep=False)
        return self.output_proj(mixed.reshape(width, queries).permute(1, 0))


class DecoderLayer:
    def __init__(self, checkpoint: Checkpoint, name: str, config: DetectorConfig) -> None:
        sizes = config.decoder
        self.self_attn = SelfAttention(checkpoint, name, sizes)
        self.encoder_attn = DeformableAttention(checkpoint, f"{name}.encoder_attn", config)
        self.norm = LayerNorm(checkpoint, f"{name}.encoder_attn_layer_norm", sizes.width, sizes.epsilon)
        self.feed_forward = FeedForward.load(checkpoint, name, sizes, Tensor.relu)

    def __call__(self, x: Tensor, positions: Tensor, boxes: Tensor, memory: Memory) -> Tensor:
        x = self.self_attn(x, positions)
        x = self.norm(x + self.encoder_attn(x + positions, boxes, memory))
        return self.feed_forward(x)


class Decoder:
    def __init__(self, checkpoint: Checkpoint, config: DetectorConfig) -> None:
        self.queries, width = config.queries, config.decoder.width
        self.input_proj = [
            conv_norm(checkpoint, f"model.decoder_input_proj.{i}", NUMBERED, config.encoder.width, width)
            for i in range(len(STRIDES))
        ]
        self.enc_output = linear(checkpoint, "model.enc_output.0", width, width)
        self.enc_norm = LayerNorm(checkpoint, "model.enc_output.1", width, config.decoder.epsilon)
        self.enc_score_head = linear(checkpoint, "model.enc_score_head", width, len(LABELS))
        self.enc_bbox_head = Mlp(checkpoint, "model.enc_bbox_head", width, width, width, 4)
        self.query_pos_head = Mlp(checkpoint, "model.decoder.query_pos_head", 4, 2 * width, width)
        self.layers = [
            DecoderLayer(checkpoint, f"model.decoder.layers.{i}", config)
            for i in range(config.decoder.layers)
        ]

    def flatten_levels(self, levels: Sequence[Tensor]) -> Memory:
        rows = [to_rows(project(level)) for project, level in zip(self.input_proj, levels, strict=True)]
        return Memory(concat(rows, 0), [level.shape[2:] for level in levels])

    def select(self, memory: Memory) -> tuple[Tensor, Tensor]:
        """The queries, best first, and the pixel that each came from."""
        _, inside = memory.anchors()
        candidates = self.enc_norm(self.enc_output(memory.rows * inside))
        _, pixels = self.enc_score_head.logits(candidates).reduce("MAX").reshape(1, -1).top_k(self.queries)
        pixels = pixels.reshape(-1)
        return candidates.take(pixels), pixels

    def refine(
        self, x: Tensor, boxes: Tensor, memory: Memory, box_heads: Sequence[Mlp]
    ) -> tuple[Tensor, Tensor]:
        for layer, box_head in zip(self.layers, box_heads, strict=True):
            x = layer(x, self.query_pos_head(boxes), boxes, memory)
            boxes = (box_head(x) + logit(boxes)).sigmoid()
        return x, boxes
