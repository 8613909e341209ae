"""jina-ocr-v1: SAM and then CLIP over a global view and tiles, a decoder with experts, and FastMTP."""

import numpy as np

from oar_builder.checkpoint import Checkpoint
from oar_builder.graph.tensor import Tensor, concat
from oar_builder.graph.weight import join
from oar_builder.nn import Layer, LayerNorm, Linear
from oar_builder.nn.decoder import Decoder, DecoderLayer, TextConfig, is_tied
from oar_builder.nn.experts import Experts
from oar_builder.nn.tower import Tower
from oar_builder.nn.vit import Mlp, VitLayer, quick_gelu
from oar_builder.programs.model import Limits, VisionLanguageModel
from oar_builder.programs.mtp import Mtp
from oar_runtime.artifact.program import Spec
from oar_runtime.config import Config

from .grids import derived, pick, resampled, side_of
from .sam import MLP_RATIO, Sam
from .views import CELL, Views

CLIP_EPSILON = 1e-5
MTP = "mtp_module.heads.0"


def clip_layer(checkpoint: Checkpoint, name: str, width: int, heads: int) -> VitLayer:
    mlp, sizes = (f"{name}.mlp.fc1", f"{name}.mlp.fc2"), (width, MLP_RATIO * width, width)
    return VitLayer(
        heads,
        norm1=LayerNorm(checkpoint, f"{name}.layer_norm1", width, CLIP_EPSILON),
        qkv=Linear.load(checkpoint, f"{name}.self_attn.qkv_proj", width, 3 * width, bias=True),
        out=Linear.load(checkpoint, f"{name}.self_attn.out_proj", width, width, bias=True),
        norm2=LayerNorm(checkpoint, f"{name}.layer_norm2", width, CLIP_EPSILON),
        mlp=Mlp.load(checkpoint, mlp, sizes, quick_gelu),
    )


class Clip:
    """CLIP's tower, with SAM's features in place of its own patch embedding, and no final norm."""

    def __init__(self, checkpoint: Checkpoint, name: str, config: Config) -> None:
        self.width = width = config.size("width")
        places = 1 + (config.size("image_size") // config.size("patch_size")) ** 2
        checkpoint.ignore(rf"{name}\.embeddings\.patch_embedding\.weight")
        self.class_embedding = checkpoint.take(f"{name}.embeddings.class_embedding", width)
        self.positions = checkpoint.take(f"{name}.embeddings.position_embedding.weight", places, width)
        self.pre_layrnorm = LayerNorm(checkpoint, f"{name}.pre_layrnorm", width, CLIP_EPSILON)
        self.layers = [
            clip_layer(checkpoint, f"{name}.transformer.layers.{i}", width, config.size("heads"))
            for i in range(config.size("layers"))
        ]

    def __call__(self, features: Tensor) -> Tensor:
        side, count = side_of(features), features.shape[1]

        def with_class_token(table: np.ndarray) -> np.ndarray:
            first = table[:1] + self.class_embedding.load().astype(np.float32)
            return np.concatenate([first, resampled(table[1:], side)])

        table = derived(self.positions, side, (1 + count, self.width), with_class_token)
        x = pick(features, np.arange(-1, count)).cast("fp32") + table
        x = self.pre_layrnorm(x).cast(features.dtype).reshape(-1, self.width)
        for layer in self.layers:
            x = layer(x, span=1 + count)
        return x.reshape(-1, 1 + count, self.width).narrow(1, 1, count)


class Encoder:
    """Views of one size to their features, row by row."""

    def __init__(self, checkpoint: Checkpoint, out: int) -> None:
        vision = checkpoint.config.section("vision_config")
        sam, clip = (vision.section("width").section(key) for key in ("sam_vit_b", "clip-l-14-224"))
        checkpoint.config.section("projector_config").expect("projector_type", "linear")
        for key in ("image_mean", "image_std"):
            checkpoint.preprocessor.expect(key, [0.5] * 3)
        self.sam = Sam(checkpoint, "model.sam_model", sam, vision.size("image_size"))
        clip.expect("width", self.sam.width)
        self.clip = Clip(checkpoint, "model.vision_model", clip)
        self.projector = Linear.load(checkpoint, "model.projector.layers", 2 * self.sam.width, out, bias=True)

    def __call__(self, pixels: Tensor) -> Tensor:
        features = self.sam((pixels.cast("fp32") / 127.5 - 1).cast(pixels.program.dtype))
        return self.projector(concat([self.clip(features), features], -1).reshape(-1, 2 * self.sam.width))


class TileTower(Tower):
    """Encodes tiles, one an item. The prompt takes their rows in mosaic order, with the global view's line end."""

    items_per_run = 6  # an upright page's

    def __init__(self, encoder: Encoder, views: Views) -> None:
        self.encoder, self.rows_per_item = encoder, (views.tile // CELL) ** 2
        self.inputs = {"pixels": Spec("uint8", (views.tile, views.tile, 3))}

    def __call__(self, *inputs: Tensor) -> Tensor:
        return self.encoder(inputs[0])


class GlobalTower(Tower):
    """Encodes the whole image as one item. Each line of features gets a line end, and the last a separator."""

    items_per_run = 1

    def __init__(self, checkpoint: Checkpoint, out: int) -> None:
        views, self.encoder = Views.read(checkpoint.preprocessor), Encoder(checkpoint, out)
        self.side, self.rows_per_item = views.whole // CELL, views.whole_rows
        self.inputs = {"pixels": Spec("uint8", (views.whole, views.whole, 3))}
        self.companions = {"tiles": TileTower(self.encoder, views)}
        marks = [checkpoint.take(f"model.{name}", out) for name in ("image_newline", "view_seperator")]
        self.marks = join("model.image_marks", marks).reshape(2, out)

    def __call__(self, *inputs: Tensor) -> Tensor:
        program, count, out = inputs[0].program, self.side**2, self.marks.shape[1]
        lines = np.pad(np.arange(count).reshape(self.side, -1), [(0, 0), (0, 1)], constant_values=-1)
        places = np.append(lines, -1)
        which = np.append(np.zeros_like(lines), 1).astype(np.int32)
        marks = program.weight(self.marks).take(program.constant(which)) * (places < 0)[:, None]
        return (pick(self.encoder(inputs[0]).reshape(-1, count, out), places) + marks).reshape(-1, out)


class ExpertLayer(DecoderLayer):
    """A layer whose MLP is a mixture of experts."""

    def load_mlp(self, checkpoint: Checkpoint, name: str, config: TextConfig) -> Layer:
        return Experts(checkpoint, name, checkpoint.config)


def decoder_layer(checkpoint: Checkpoint, name: str, config: TextConfig) -> DecoderLayer:
    is_dense = int(name.rpartition(".")[2]) < checkpoint.config.integers("first_k_dense_replace")[0]
    return (DecoderLayer if is_dense else ExpertLayer)(checkpoint, name, config)


def load_mtp(checkpoint: Checkpoint, decoder: Decoder) -> Mtp | None:
    """One dense layer, between the decoder's own embeddings and its own final norm and head."""
    if not any(f"{MTP}.{part}.weight" in checkpoint for part in ("enorm", "eh_proj")):
        return None
    for key in ("mtp_share_embedding_weights", "mtp_share_lm_head", "mtp_share_norm", "mtp_recursive"):
        checkpoint.config.expect(key, True)
    checkpoint.config.expect("mtp_moe", False)
    config = decoder.config
    return Mtp(
        embed_tokens=decoder.embed_tokens,
        enorm=config.norm(checkpoint, f"{MTP}.enorm"),
        hnorm=config.norm(checkpoint, f"{MTP}.hnorm"),
        eh_proj=Linear.load(checkpoint, f"{MTP}.eh_proj", 2 * config.hidden_size, config.hidden_size),
        layer=DecoderLayer(checkpoint, f"{MTP}.mtp_block", config),
        norm=config.norm(checkpoint, "model.norm"),
        head=decoder.lm_head,
        normed_state=True,
    )


def load(checkpoint: Checkpoint) -> VisionLanguageModel:
    """Loads the model. The decoder's settings are at the config's root; `language_config` repeats only some."""
    for key, value in dict(use_mla=False, moe_layer_freq=1, tile_tag="2D", sliding_window=None).items():
        checkpoint.config.expect(key, value)
    config = TextConfig.read(checkpoint.config, axes=1)
    decoder = Decoder.load(checkpoint, "model", config, tied=is_tied(checkpoint.config), layer=decoder_layer)
    tower = GlobalTower(checkpoint, config.hidden_size)
    return VisionLanguageModel(tower, decoder, Limits(8192, 2560), load_mtp(checkpoint, decoder))
