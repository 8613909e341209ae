"""PaddleOCR-VL: a SigLIP tower over the whole image, a projector, and ERNIE 4.5 as a plain decoder."""

from oar_builder.checkpoint import Checkpoint
from oar_builder.graph.tensor import Tensor
from oar_builder.nn import LayerNorm
from oar_builder.nn.decoder import Decoder, TextConfig, text_section
from oar_builder.nn.tower import Tower
from oar_builder.nn.vit import (
    Mlp,
    PatchEmbedding,
    grid_rotary,
    patch_inputs,
    resized_table,
    siglip_layer,
    table_inputs,
)
from oar_builder.programs.model import Limits, VisionLanguageModel
from oar_runtime.config import Config

from .processor import SPOTTING_PIXELS, pixel_limits

VISION = "visual.vision_model"


class PaddleOcrTower(Tower):
    """SigLIP and the projector. An item is the group of patches that becomes one token.

    Upstream keeps patches in row order and groups them in the projector. Every patch sees every other
    and carries its own position, so grouping them first gives the same rows.
    """

    rows_per_item = 1

    def __init__(self, checkpoint: Checkpoint, config: Config, out: int) -> None:
        config.expect("hidden_act", "gelu_pytorch_tanh")
        width, heads = config.size("hidden_size"), config.size("num_attention_heads")
        inner, epsilon = config.size("intermediate_size"), config.number("layer_norm_eps")
        patch, merge = config.size("patch_size"), config.size("spatial_merge_size")
        self.cell = patch * merge  # pixels a side of one item
        self.inputs = patch_inputs(patch, merge) | table_inputs(merge)

        # The config's temporal_patch_size says 2, but the kernel has no time axis.
        self.patch_embedding = PatchEmbedding.load(
            checkpoint, f"{VISION}.embeddings.patch_embedding", width, patch, bias=True
        )
        side = config.size("image_size") // patch
        self.position_table = checkpoint.take(
            f"{VISION}.embeddings.position_embedding.weight", side**2, width
        )
        self.rotary = grid_rotary(width // heads, merge)
        self.layers = [
            siglip_layer(checkpoint, f"{VISION}.encoder.layers.{i}", width, inner, heads, epsilon)
            for i in range(config.size("num_hidden_layers"))
        ]
        self.post_layernorm = LayerNorm(checkpoint, f"{VISION}.post_layernorm", width, epsilon)

        # Unlike the layers above, the projector has an epsilon of its own and the exact GELU.
        self.pre_norm = LayerNorm(checkpoint, "mlp_AR.pre_norm", width, 1e-5)
        self.group_width = width * merge**2
        sizes = (self.group_width, self.group_width, out)
        self.projector = Mlp.load(checkpoint, ("mlp_AR.linear_1", "mlp_AR.linear_2"), sizes, Tensor.gelu)

        # SigLIP's pooling head and a second position table are stored, and never used.
        checkpoint.ignore(rf"{VISION}\.(head\..+|embeddings\.packing_position_embedding\.weight)")

    def __call__(self, *inputs: Tensor) -> Tensor:
        pixels, positions, corners, shares = inputs
        x = self.patch_embedding(pixels) + resized_table(self.position_table, corners, shares)
        rotate = self.rotary(positions.reshape(-1, 2))
        for layer in self.layers:
            x = layer(x, rotate)
        return self.projector(self.pre_norm(self.post_layernorm(x)).reshape(-1, self.group_width))


def load(checkpoint: Checkpoint) -> VisionLanguageModel:
    # The published config is flat. transformers saves it with a text_config.
    root = checkpoint.config
    text = text_section(root)
    text.expect("use_bias", False)
    config = TextConfig.read(text, axes=3)
    # transformers ties the head whatever the config says, and saves that flag. The published head is not
    # tied, so a checkpoint without one has lost it.
    decoder = Decoder.load(checkpoint, "model", config, tied=False)
    tower = PaddleOcrTower(checkpoint, root.section("vision_config"), config.hidden_size)
    max_pixels = max(pixel_limits(checkpoint.preprocessor)[1], SPOTTING_PIXELS[1])
    return VisionLanguageModel(tower, decoder, Limits(16384, max_pixels // tower.cell**2))
