"""HPD-Parsing: InternViT over square tiles, a pixel-shuffle projector, a Qwen3 decoder and its draft head."""

from dataclasses import dataclass

from oar_builder.checkpoint import Checkpoint
from oar_builder.graph.tensor import Tensor, concat
from oar_builder.graph.weight import Weight
from oar_builder.nn import LayerNorm, Linear, SwiGlu
from oar_builder.nn.decoder import Decoder, QkNormLayer, TextConfig, is_tied
from oar_builder.nn.tower import Normalize, Tower
from oar_builder.nn.vit import Mlp, VitLayer, square_blocks, tile_embedding
from oar_builder.programs.draft_head import DraftHead
from oar_builder.programs.model import Limits, VisionLanguageModel
from oar_runtime.artifact.program import Spec
from oar_runtime.config import Config

IMAGENET = Config({"image_mean": [0.485, 0.456, 0.406], "image_std": [0.229, 0.224, 0.225]}, __name__)


@dataclass(frozen=True, kw_only=True)
class ScaledLinear(Linear):
    """The end of a residual branch, with a learned scale for each channel."""

    scale: Weight

    def __call__(self, x: Tensor) -> Tensor:
        return super().__call__(x) * self.scale


def intern_layer(checkpoint: Checkpoint, name: str, config: Config) -> VitLayer:
    width, inner = config.size("hidden_size"), config.size("intermediate_size")
    epsilon = config.number("layer_norm_eps", 1e-6)

    def scaled(part: str, inputs: int, scale: str) -> Linear:
        linear = Linear.load(checkpoint, f"{name}.{part}", inputs, width, bias=True)
        return ScaledLinear(linear.weight, linear.bias, scale=checkpoint.take(f"{name}.{scale}", width))

    up = Linear.load(checkpoint, f"{name}.mlp.fc1", width, inner, bias=True)
    return VitLayer(
        config.size("num_attention_heads"),
        norm1=LayerNorm(checkpoint, f"{name}.norm1", width, epsilon),
        qkv=Linear.load(checkpoint, f"{name}.attn.qkv", width, 3 * width, bias=config.get("qkv_bias", False)),
        out=scaled("attn.proj", width, "ls1"),
        norm2=LayerNorm(checkpoint, f"{name}.norm2", width, epsilon),
        mlp=Mlp(up, Tensor.gelu, scaled("mlp.fc2", inner, "ls2")),
    )


class InternTower(Tower):
    """InternViT. An item is one tile. Its class token takes part in attention, and is then dropped."""

    items_per_run = 5

    def __init__(self, checkpoint: Checkpoint, config: Config, out: int) -> None:
        width, tile = config.size("hidden_size"), config.size("image_size")
        root = {"force_image_size": tile, "downsample_ratio": 0.5, "ps_version": "v2", "select_layer": -1}
        for key, value in root.items():
            checkpoint.config.expect(key, value)
        config.expect("hidden_act", "gelu")
        config.expect("norm_type", "layer_norm")
        config.expect("qk_normalization", False)
        self.patch = config.size("patch_size")
        if tile % (2 * self.patch):
            raise config.wrong("image_size", "an even number of patches")
        self.side = tile // self.patch
        self.inputs = {"pixels": Spec("uint8", (tile, tile, 3))}
        self.rows_per_item = self.side**2 // 4
        self.normalize = Normalize(IMAGENET)

        name = "vision_model.embeddings"
        self.patch_embedding = tile_embedding(checkpoint, f"{name}.patch_embedding", width, self.patch)
        self.class_embedding = checkpoint.take(f"{name}.class_embedding", 1, 1, width)
        self.position_embedding = checkpoint.take(f"{name}.position_embedding", 1, self.side**2 + 1, width)
        self.layers = [
            intern_layer(checkpoint, f"vision_model.encoder.layers.{i}", config)
            for i in range(config.size("num_hidden_layers"))
        ]
        self.norm = LayerNorm(checkpoint, "mlp1.0", 4 * width, 1e-5)
        self.projector = Mlp.load(checkpoint, ("mlp1.1", "mlp1.3"), (4 * width, out, out), Tensor.gelu)

    def __call__(self, *inputs: Tensor) -> Tensor:
        _, span, width = self.position_embedding.shape
        x = self.patch_embedding(square_blocks(self.normalize(inputs[0], -1), self.side, self.patch, 3))
        x = x.reshape(-1, span - 1, width)
        classes = x.narrow(1, 0, 1) * 0 + self.class_embedding  # one for each tile, however many there are
        x = (concat([classes, x], 1) + self.position_embedding).reshape(-1, width)
        for layer in self.layers:
            x = layer(x, span=span)
        patches = x.reshape(-1, span, width).narrow(1, 1, span - 1)
        return self.projector(self.norm(square_blocks(patches, self.side // 2, 2, width)))


def load_draft_head(checkpoint: Checkpoint, decoder: Decoder) -> DraftHead:
    name, config = "language_model.mtp", decoder.config
    return DraftHead(
        decoder,
        config.norm(checkpoint, f"{name}.pre_fc_norm_hidden"),
        config.norm(checkpoint, f"{name}.pre_fc_norm_embedding"),
        Linear.load(checkpoint, f"{name}.fc", 2 * config.hidden_size, config.hidden_size),
        SwiGlu.load(checkpoint, f"{name}.layers.0.mlp", config.hidden_size, config.intermediate_size),
        config.norm(checkpoint, f"{name}.norm"),
    )


def load(checkpoint: Checkpoint) -> VisionLanguageModel:
    text = checkpoint.config.section("llm_config")
    text.expect("model_type", "qwen3")
    decoder = Decoder.load(
        checkpoint,
        "language_model.model",
        TextConfig.read(text, axes=1),
        tied=is_tied(text),
        layer=QkNormLayer,
        head_name="language_model.lm_head",
    )
    tower = InternTower(checkpoint, checkpoint.config.section("vision_config"), decoder.config.hidden_size)
    limits = Limits(16384, 26 * 256)  # 25 tiles and the thumbnail
    return VisionLanguageModel(tower, decoder, limits, load_draft_head(checkpoint, decoder), lane_rows=64)
