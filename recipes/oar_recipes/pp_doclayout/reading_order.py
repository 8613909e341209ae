"""V2's order network: an encoder over the boxes that pass their threshold, which never sees the page.

Its rows are a start token, those boxes, an end token, and padding up to a fixed length.
"""

import numpy as np

from oar_builder.checkpoint import Checkpoint
from oar_builder.graph.tensor import Tensor, concat
from oar_builder.graph.weight import Weight
from oar_builder.nn import LayerNorm, Linear
from oar_runtime.config import Config

from . import LABELS
from .config import Transformer, read_heads
from .layers import FeedForward, Pointer, attend, count, linear

ORDER = "reading_order"
GRID = 1000  # corners run from 0 to this
START, PAD, END, BOX = range(4)  # tokens. Positions count on from PAD, which is also the padding's position

_FIXED = {
    "hidden_act": "gelu",
    "has_spatial_attention_bias": True,
    "has_relative_attention_bias": False,
    "start_token_id": START,
    "pad_token_id": PAD,
    "end_token_id": END,
    "pred_token_id": BOX,
    "max_2d_position_embeddings": 1024,
}


class Embeddings:
    def __init__(self, checkpoint: Checkpoint, config: Config, sizes: Transformer) -> None:
        name, width = f"{ORDER}.embeddings", sizes.width
        corner, side = config.size("coordinate_size", 171), config.size("shape_size", 170)

        def table(part: str, rows: int, columns: int) -> Weight:
            return checkpoint.take(f"{name}.{part}_embeddings.weight", rows, columns)

        self.word = table("word", config.size("vocab_size", 4), width)
        self.token_type = table("token_type", 1, width)
        self.position = table("position", config.size("max_position_embeddings", 514), width)
        self.x, self.y = (table(f"{axis}_position", 1024, corner) for axis in "xy")
        self.h, self.w = (table(f"{axis}_position", 1024, side) for axis in "hw")
        self.spatial_proj = linear(checkpoint, f"{name}.spatial_proj", 4 * corner + 2 * side, width)
        self.label = checkpoint.take(
            f"{ORDER}.label_embeddings.weight", config.size("num_classes", 20), width
        )
        self.label_proj = linear(checkpoint, f"{ORDER}.label_features_projection", width, width)
        self.norm = LayerNorm(checkpoint, f"{name}.norm", width, sizes.epsilon)

    def __call__(self, tokens: Tensor, positions: Tensor, corners: Tensor, kinds: Tensor) -> Tensor:
        left, top, right, bottom = (side.reshape(-1) for side in corners.cast("int32").split([1] * 4))
        tables = (self.x, self.y, self.x, self.y, self.h, self.w)
        values = (left, top, right, bottom, bottom - top, right - left)
        geometry = concat([_look_up(table, rows) for table, rows in zip(tables, values, strict=True)], 1)
        x = _look_up(self.word, tokens) + self.token_type + _look_up(self.position, positions)
        labels = _framed(self.label_proj(_look_up(self.label, kinds)))
        return self.norm(x + self.spatial_proj(geometry) + labels)


class GeometryBias:
    """What each head adds to its scores for the distance between two boxes and the ratio of their sizes."""

    def __init__(self, checkpoint: Checkpoint, config: Config, heads: int) -> None:
        name = f"{ORDER}.encoder.rel_bias_module.pos_proj"
        waves = config.size("relation_bias_embed_dim", 16)
        self.scale = config.number("relation_bias_scale", 100)
        exponents = np.arange(0, waves, 2) / (waves // 2)  # up to 2, unlike a rotary table's
        self.frequencies = config.number("relation_bias_theta", 10000) ** -exponents
        kernel = checkpoint.take(f"{name}.weight", heads, 4 * waves, 1, 1)
        self.pos_proj = Linear(kernel.flatten(), checkpoint.take(f"{name}.bias", heads))

    def __call__(self, corners: Tensor) -> Tensor:
        rows = corners.shape[0]
        low, high = corners.split([2, 2])
        centre, size = (low + high) * 0.5, (high - low).maximum(1e-3) + 1e-5
        own_centre, own_size = centre.reshape(rows, 1, 2), size.reshape(rows, 1, 2)
        ratios = concat([(own_centre - centre).unary("ABS") / own_size + 1, own_size / size], 2)
        angles = (ratios.unary("LOG") * self.scale).reshape(rows * rows, 4, 1) * self.frequencies
        waves = concat([angles.unary("SIN"), angles.unary("COS")], 2).reshape(rows * rows, -1)
        return self.pos_proj(waves).reshape(rows, rows, -1).permute(2, 0, 1)


class OrderLayer:
    def __init__(self, checkpoint: Checkpoint, name: str, sizes: Transformer) -> None:
        self.heads, width = sizes.heads, sizes.width
        self.query, self.key, self.value, self.output = (
            linear(checkpoint, f"{name}.attention.{part}", width, width)
            for part in ("self.query", "self.key", "self.value", "output.dense")
        )
        self.norm = LayerNorm(checkpoint, f"{name}.attention.output.norm", width, sizes.epsilon)
        parts = ("intermediate.dense", "output.dense", "output.norm")
        self.feed_forward = FeedForward.load(checkpoint, name, sizes, Tensor.gelu, parts)

    def __call__(self, x: Tensor, bias: Tensor) -> Tensor:
        mixed = attend(self.query(x), self.key(x), self.value(x), self.heads, bias)
        return self.feed_forward(self.norm(x + self.output(mixed)))


class ReadingOrder:
    def __init__(self, checkpoint: Checkpoint, queries: int) -> None:
        config = checkpoint.config.section("reading_order_config", {})
        for key, value in _FIXED.items():
            config.expect(key, value)
        width = config.size("hidden_size", 512)
        sizes = Transformer(
            width=width,
            inner=config.size("intermediate_size", 2048),
            heads=read_heads(config, "num_attention_heads", width),
            layers=config.size("num_hidden_layers", 6),
            epsilon=config.number("layer_norm_eps", 1e-5),
        )
        self.embeddings = Embeddings(checkpoint, config, sizes)
        self.bias = GeometryBias(checkpoint, config, sizes.heads)
        self.layers = [
            OrderLayer(checkpoint, f"{ORDER}.encoder.layer.{i}", sizes) for i in range(sizes.layers)
        ]
        self.pointer = Pointer(
            checkpoint, f"{ORDER}.relative_head", width, config.size("global_pointer_head_size", 64)
        )
        checkpoint.ignore(rf"{ORDER}\.encoder\.rel_pos_[xy]_bias\.weight")

        # A GPU reads past the end of a table in silence, so both lookups are bounded here.
        self.class_order, kinds = checkpoint.config.integers("class_order"), self.embeddings.label.shape[0]
        if len(self.class_order) != len(LABELS) or max(self.class_order) >= kinds:
            raise checkpoint.config.wrong("class_order", f"{len(LABELS)} numbers below {kinds}")
        if queries > (most := self.embeddings.position.shape[0] - PAD - 3):
            raise checkpoint.config.wrong("num_queries", f"at most {most}")

    def __call__(self, corners: Tensor, classes: Tensor, kept: Tensor) -> Tensor:
        """Each box's votes. `kept` is 1 for the boxes to order, which come first, and 0 for the rest."""
        queries, constant = kept.shape[0], kept.program.constant
        corners = _framed((corners * GRID).maximum(0).minimum(GRID) * kept.reshape(-1, 1))
        kinds = constant(np.array(self.class_order, np.int32)).take(classes * kept.cast("int32"))

        rows, end = count(kept, queries + 2), kept.reduce("SUM") + 1
        padding = rows > end
        tokens = rows.lift(START).where(rows < 1, rows.lift(BOX).where(rows < end, END))
        tokens = rows.lift(PAD).where(padding, tokens)
        positions = rows.lift(PAD).where(padding, rows + (PAD + 1))

        x = self.embeddings(tokens, positions, corners, kinds)
        bias = self.bias(corners) + rows.lift(-1e30).where(padding, 0)
        for layer in self.layers:
            x = layer(x, bias)
        return self.pointer(x.narrow(0, 1, queries))


def _look_up(table: Weight, rows: Tensor) -> Tensor:
    return rows.program.weight(table).take(rows.cast("int32"))


def _framed(x: Tensor) -> Tensor:
    """With a row of zeros before and after, to make room for the start and end tokens."""
    zeros = x.lift(np.zeros(x.shape[1]))
    return concat([zeros, x, zeros], 0)
