"""MonkeyOCRv2: a small tower of dots.ocr's design on Qwen3-0.6B, with plain positions."""

from oar_builder.checkpoint import Checkpoint
from oar_builder.nn.decoder import Decoder, QkNormLayer, TextConfig, is_tied
from oar_builder.programs.model import Limits, VisionLanguageModel
from oar_recipes.common.networks.dots_vit import DotsTower


def load(checkpoint: Checkpoint) -> VisionLanguageModel:
    root = checkpoint.config
    config = TextConfig.read(root, axes=1)
    decoder = Decoder.load(checkpoint, "model", config, tied=is_tied(root, default=True), layer=QkNormLayer)
    tower = DotsTower(checkpoint, root.section("vision_config"), alternating_angles=True)
    return VisionLanguageModel(tower, decoder, Limits(16384, 1536))  # 1,280 tokens of area, and rounding up
