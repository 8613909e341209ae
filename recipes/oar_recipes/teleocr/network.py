"""TeleOCR: Qwen2.5-VL's tower on a Qwen3 decoder, although its config names Qwen2.5-VL for both."""

from oar_builder.checkpoint import Checkpoint
from oar_builder.nn.decoder import Decoder, QkNormLayer, TextConfig, is_tied
from oar_builder.programs.model import Limits, VisionLanguageModel
from oar_recipes.common.networks.qwen2_5_vl import WindowedTower
from oar_runtime.errors import InputError


def load(checkpoint: Checkpoint) -> VisionLanguageModel:
    if "model.layers.0.self_attn.q_norm.weight" not in checkpoint:
        raise InputError(
            f"{checkpoint.folder} has no q_norm tensors, so it is not TeleOCR, and may be a stock Qwen2.5-VL. "
            "Use TeleOCR's weights, or choose another --recipe."
        )
    root = checkpoint.config
    text = root.section("text_config")  # the root repeats its sizes, but not the tying
    text.expect("attention_bias", False)
    config = TextConfig.read(text, axes=3)
    decoder = Decoder.load(checkpoint, "model", config, tied=is_tied(root, text), layer=QkNormLayer)
    tower = WindowedTower(checkpoint, root.section("vision_config"), "visual", config.hidden_size)
    return VisionLanguageModel(tower, decoder, Limits(16384, 5120))  # an A4 page at 200 dpi takes 4,956
