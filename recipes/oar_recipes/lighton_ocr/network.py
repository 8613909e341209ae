"""LightOnOCR's 1B models: Pixtral's tower and Mistral 3's projector on a Qwen3 decoder."""

import math

import numpy as np

from oar_builder.checkpoint import Checkpoint
from oar_builder.graph.tensor import Tensor
from oar_builder.nn import Linear, RmsNorm, Rotary, SwiGlu, frequencies
from oar_builder.nn.decoder import Decoder, QkNormLayer, TextConfig, is_tied
from oar_builder.nn.tower import Tower
from oar_builder.nn.vit import Mlp, PatchEmbedding, VitLayer, patch_inputs
from oar_builder.programs.model import Limits, VisionLanguageModel
from oar_runtime.processor.patches import LONGEST_SIDE

ENCODER, PROJECTION = "model.vision_encoder", "model.vision_projection"
EPSILON = 1e-5  # of the encoder's norms; the config does not state it


def pixtral_layer(checkpoint: Checkpoint, name: str, width: int, inner: int, heads: int) -> VitLayer:
    return VitLayer(
        heads,
        norm1=RmsNorm(checkpoint, f"{name}.attention_norm", width, EPSILON),
        qkv=Linear.load_qkv(checkpoint, f"{name}.attention", width, width, width),
        out=Linear.load(checkpoint, f"{name}.attention.o_proj", width, width),
        norm2=RmsNorm(checkpoint, f"{name}.ffn_norm", width, EPSILON),
        mlp=SwiGlu.load(checkpoint, f"{name}.feed_forward", width, inner),
    )


def pixtral_rotary(head_dim: int, merge: int, theta: float) -> Rotary:
    """Of the whole head's frequencies, the even ones follow a patch's row and the odd ones its column."""
    table = frequencies(head_dim, theta)
    axes = [0] * (head_dim // 4) + [1] * (head_dim // 4)
    return Rotary("vision.rotary", np.concatenate([table[::2], table[1::2]]), axes, LONGEST_SIDE * merge)


class PixtralTower(Tower):
    """Pixtral's tower. An item is the patches of one token, and they attend over the whole image."""

    rows_per_item = 1

    def __init__(self, checkpoint: Checkpoint, text: TextConfig) -> None:
        root, config = checkpoint.config, checkpoint.config.section("vision_config")
        root.expect("projector_hidden_act", "gelu")
        root.expect("vision_feature_layer", -1)
        config.expect("hidden_act", "silu")
        width, heads = config.size("hidden_size"), config.size("num_attention_heads")
        inner, out = config.size("intermediate_size"), text.hidden_size
        patch, merge = config.size("patch_size"), root.size("spatial_merge_size", 2)
        self.cell, self.group = patch * merge, width * merge**2
        self.inputs = patch_inputs(patch, merge)

        self.patch_conv = PatchEmbedding.load(checkpoint, f"{ENCODER}.patch_conv", width, patch)
        self.ln_pre = RmsNorm(checkpoint, f"{ENCODER}.ln_pre", width, EPSILON)
        theta = config.section("rope_parameters", {}).number("rope_theta", config.number("rope_theta", 10000))
        self.rotary = pixtral_rotary(width // heads, merge, theta)
        self.layers = [
            pixtral_layer(checkpoint, f"{ENCODER}.transformer.layers.{i}", width, inner, heads)
            for i in range(config.size("num_hidden_layers"))
        ]

        self.norm = RmsNorm(checkpoint, f"{PROJECTION}.norm", width, text.rms_norm_eps)
        # Its columns are stored channel by channel, and a group reaches it patch by patch.
        merging = checkpoint.take(f"{PROJECTION}.patch_merger.merging_layer.weight", width, self.group)
        self.patch_merger = Linear(merging.reshape(width, width, merge**2).permute(0, 2, 1).flatten())
        self.projector = Mlp(
            Linear.load(checkpoint, f"{PROJECTION}.linear_1", width, out),
            Tensor.gelu,
            Linear.load(checkpoint, f"{PROJECTION}.linear_2", out, out),
        )

    def __call__(self, *inputs: Tensor) -> Tensor:
        pixels, positions = inputs
        x = self.ln_pre(self.patch_conv(pixels))
        rotate = self.rotary(positions.reshape(-1, 2))
        for layer in self.layers:
            x = layer(x, rotate)
        return self.projector(self.patch_merger(self.norm(x).reshape(-1, self.group)))


def load(checkpoint: Checkpoint) -> VisionLanguageModel:
    # The root's model_type is Mistral 3's, so these two are what tell the architecture.
    root = checkpoint.config
    text = root.section("text_config")
    text.expect("model_type", "qwen3")
    root.section("vision_config").expect("model_type", "pixtral")
    config = TextConfig.read(text, axes=1)
    tied = is_tied(root, text, default=True, rule=all)
    if "language_model.model.embed_tokens.weight" in checkpoint:  # version 3 keeps Mistral 3's names here
        name, head = "language_model.model", "language_model.lm_head"
    else:
        name, head = "model.language_model", "lm_head"
    decoder = Decoder.load(checkpoint, name, config, tied=tied, layer=QkNormLayer, head_name=head)
    tower = PixtralTower(checkpoint, config)
    side = math.ceil(checkpoint.preprocessor.section("size").size("longest_edge") / tower.cell)
    return VisionLanguageModel(tower, decoder, Limits(16384, side**2))
