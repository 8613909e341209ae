"""The image tower of dots.ocr, which MonkeyOCRv2 takes with its rotary angles in another order."""

import numpy as np

from oar_builder.checkpoint import Checkpoint
from oar_builder.graph.tensor import Tensor
from oar_builder.nn import LayerNorm, Linear, RmsNorm, Rotary, SwiGlu, frequencies
from oar_builder.nn.tower import Tower
from oar_builder.nn.vit import Mlp, PatchEmbedding, VitLayer, grid_rotary, patch_inputs, timm_layer
from oar_runtime.config import Config
from oar_runtime.processor.patches import LONGEST_SIDE

NAME = "vision_tower"
MERGER_EPSILON = 1e-6  # not the config's, which is for the RMS norms


def alternating_rotary(head_dim: int, merge: int) -> Rotary:
    """2D RoPE in which each frequency comes twice in a row: for a patch's row, then for its column."""
    per_axis = frequencies(head_dim // 2, 10000)
    return Rotary("vision.rotary", np.repeat(per_axis, 2), [0, 1] * len(per_axis), LONGEST_SIDE * merge)


def _block(checkpoint: Checkpoint, name: str, width: int, inner: int, heads: int, epsilon: float) -> VitLayer:
    mlp = SwiGlu(
        gate=Linear.load(checkpoint, f"{name}.mlp.fc1", width, inner),
        up=Linear.load(checkpoint, f"{name}.mlp.fc3", width, inner),
        down=Linear.load(checkpoint, f"{name}.mlp.fc2", inner, width),
    )
    return timm_layer(checkpoint, name, width, heads, mlp, norm=RmsNorm, epsilon=epsilon, bias=False)


class DotsTower(Tower):
    """dots.ocr's tower. An item is the patches of one token, and they attend over the whole image."""

    rows_per_item = 1

    def __init__(self, checkpoint: Checkpoint, config: Config, *, alternating_angles: bool) -> None:
        """Neither the config nor the weights tell the order of the angles."""
        for key, value in (("use_bias", False), ("post_norm", True), ("is_causal", False)):
            config.expect(key, value)
        config.expect("temporal_patch_size", 1)
        width, heads = config.size("embed_dim"), config.size("num_attention_heads")
        if width % (4 * heads):
            raise config.wrong("embed_dim", f"a multiple of {4 * heads}, for {heads} heads with two axes")
        inner, epsilon = config.size("intermediate_size"), config.number("rms_norm_eps", 1e-5)
        patch, merge = config.size("patch_size", 14), config.size("spatial_merge_size", 2)
        self.inputs = patch_inputs(patch, merge)

        patchifier = f"{NAME}.patch_embed.patchifier"
        # It has a bias whatever `use_bias` says.
        self.patch_embed = PatchEmbedding.load(checkpoint, f"{patchifier}.proj", width, patch, bias=True)
        self.patch_norm = RmsNorm(checkpoint, f"{patchifier}.norm", width, epsilon)
        self.rotary = (alternating_rotary if alternating_angles else grid_rotary)(width // heads, merge)
        self.blocks = [
            _block(checkpoint, f"{NAME}.blocks.{i}", width, inner, heads, epsilon)
            for i in range(config.size("num_hidden_layers"))
        ]
        self.post_trunk_norm = RmsNorm(checkpoint, f"{NAME}.post_trunk_norm", width, epsilon)
        self.ln_q = LayerNorm(checkpoint, f"{NAME}.merger.ln_q", width, MERGER_EPSILON)
        self.group = group = width * merge**2
        linears = (f"{NAME}.merger.mlp.0", f"{NAME}.merger.mlp.2")
        self.merger = Mlp.load(checkpoint, linears, (group, group, config.size("hidden_size")), Tensor.gelu)

    def __call__(self, *inputs: Tensor) -> Tensor:
        pixels, positions = inputs
        x = self.patch_norm(self.patch_embed(pixels))
        rotate = self.rotary(positions.reshape(-1, 2))
        for block in self.blocks:
            x = block(x, rotate)
        return self.merger(self.ln_q(self.post_trunk_norm(x)).reshape(-1, self.group))
