"""MinerU-Diffusion: Qwen2-VL's tower on a Qwen3 decoder that denoises a block of tokens at a time."""

from oar_builder.checkpoint import Checkpoint
from oar_builder.nn.decoder import Decoder, QkNormLayer, TextConfig, is_tied
from oar_builder.programs.diffusion import BlockDiffusionModel
from oar_builder.programs.model import Limits
from oar_recipes.common.networks.qwen2_vl import Qwen2VlTower

from .config import text_config, vision_config
from .processor import MASK, MinerUDiffusionProcessor

BLOCK = 32  # tokens; the publisher's scripts set it, and the config does not


def load(checkpoint: Checkpoint) -> BlockDiffusionModel:
    root = checkpoint.config
    text, vision = text_config(root), vision_config(root)
    text.expect("attention_bias", False)
    text.expect("rope_scaling", None)
    config = TextConfig.read(text)
    decoder = Decoder.load(
        checkpoint,
        "language_model.model",
        config,
        tied=is_tied(root, text),
        layer=QkNormLayer,
        head_name="language_model.lm_head",
    )

    vision.expect("model_type", "qwen2_vl")
    merge = vision.size("spatial_merge_size", 2)
    if root.get("vision_projector_type", "patch_merger2x") not in (f"patch_merger{merge}x", f"pm{merge}x"):
        raise root.wrong("vision_projector_type", f'"patch_merger{merge}x"')
    checkpoint.ignore(r"vision_model\.merger\..*")  # the projector takes the stock merger's place
    tower = Qwen2VlTower(
        checkpoint, vision, "vision_model", "vision_abstractor.projection", config.hidden_size
    )

    (mask_token,) = MinerUDiffusionProcessor(checkpoint.folder).encode(MASK)
    return BlockDiffusionModel(tower, decoder, Limits(8192, 2048), block=BLOCK, mask_token=mask_token)
