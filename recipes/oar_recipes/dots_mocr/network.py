"""dots.mocr: a 42-block tower on a Qwen2 decoder with plain positions."""

from dataclasses import replace

from oar_builder.checkpoint import Checkpoint
from oar_builder.nn.decoder import Decoder, TextConfig, is_tied
from oar_builder.programs.model import Limits, VisionLanguageModel
from oar_recipes.common.networks.dots_vit import DotsTower


def load(checkpoint: Checkpoint) -> VisionLanguageModel:
    root = checkpoint.config
    # Qwen2 always has biases, on q, k and v.
    config = replace(TextConfig.read(root, axes=1), attention_bias=True)
    decoder = Decoder.load(checkpoint, "model", config, tied=is_tied(root))
    tower = DotsTower(checkpoint, root.section("vision_config"), alternating_angles=False)
    return VisionLanguageModel(tower, decoder, Limits(32768, 8192))
