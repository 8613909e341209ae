"""The example in release 0.1.0's docs/adding-a-model.md, under that release's imports. Never update it."""

from dataclasses import replace

from oar_builder.decoder import Decoder, TextConfig, is_tied, text_section
from oar_builder.model import Limits, VisionLanguageModel
from oar_builder.qwen2_vl import Qwen2VlTower

from oar_builder.checkpoint import Checkpoint


def load(checkpoint: Checkpoint) -> VisionLanguageModel:
    root = checkpoint.config
    text = text_section(root)
    config = replace(TextConfig.read(text, axes=3), attention_bias=True)
    decoder = Decoder.load(checkpoint, "model", config, tied=is_tied(root, text))
    vision = root.section("vision_config")
    tower = Qwen2VlTower(checkpoint, vision, "visual", "visual.merger", config.hidden_size)
    return VisionLanguageModel(tower, decoder, Limits(16384, 2048))
