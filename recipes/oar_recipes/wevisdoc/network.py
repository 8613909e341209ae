"""WeVisDoc: Qwen3-VL, whose tower also feeds the first layers of a Qwen3 decoder."""

from dataclasses import replace

from oar_builder.checkpoint import Checkpoint
from oar_builder.nn.decoder import Decoder, QkNormLayer, TextConfig, is_tied
from oar_builder.programs.model import Limits, VisionLanguageModel
from oar_recipes.common.networks.qwen3_vl import Qwen3VlTower

LIMITS = Limits(18432, 9216)  # A4 at 300 dpi, the system message, and the publisher's 8,192 new tokens


def load(checkpoint: Checkpoint) -> VisionLanguageModel:
    root = checkpoint.config
    text = root.section("text_config")
    # transformers interleaves whatever the config says.
    config = replace(TextConfig.read(text, axes=3), mrope_interleaved=True)
    # The 4B is an untied fine-tune of a tied model, and may say so in only one of the two places.
    tied = is_tied(root, text, rule=all)
    decoder = Decoder.load(checkpoint, "model.language_model", config, tied=tied, layer=QkNormLayer)
    tower = Qwen3VlTower(checkpoint, root.section("vision_config"), "model.visual")
    return VisionLanguageModel(tower, decoder, LIMITS)
