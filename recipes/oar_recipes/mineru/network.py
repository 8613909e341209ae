"""MinerU2.5: Qwen2-VL's tower on a small Qwen2 decoder."""

from dataclasses import replace

from oar_builder.checkpoint import Checkpoint
from oar_builder.nn.decoder import Decoder, TextConfig, is_tied, text_section
from oar_builder.programs.model import Limits, VisionLanguageModel
from oar_recipes.common.networks.qwen2_vl import Qwen2VlTower


def load(checkpoint: Checkpoint) -> VisionLanguageModel:
    # 2509 is flat. Pro-2605 keeps the flat keys too, but there `text_config` is the one that counts.
    root = checkpoint.config
    text = text_section(root)
    # Qwen2 always has biases, on q, k and v.
    config = replace(TextConfig.read(text, axes=3), attention_bias=True)
    decoder = Decoder.load(checkpoint, "model", config, tied=is_tied(root, text))
    tower = Qwen2VlTower(
        checkpoint, root.section("vision_config"), "visual", "visual.merger", config.hidden_size
    )
    return VisionLanguageModel(tower, decoder, Limits(16384, 2048))
