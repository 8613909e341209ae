"""Qwen2-VL's image tower, which several families take unchanged."""

from oar_builder.checkpoint import Checkpoint
from oar_builder.graph.tensor import Tensor
from oar_builder.nn import LayerNorm
from oar_builder.nn.tower import Tower
from oar_builder.nn.vit import (
    Mlp,
    PatchEmbedding,
    VitLayer,
    grid_rotary,
    patch_inputs,
    quick_gelu,
    timm_layer,
)
from oar_runtime.config import Config

EPSILON = 1e-6  # of every norm; the config does not state it


def vision_block(checkpoint: Checkpoint, name: str, width: int, inner: int, heads: int) -> VitLayer:
    """A block with LayerNorm and QuickGELU."""
    mlp = Mlp.load(checkpoint, (f"{name}.mlp.fc1", f"{name}.mlp.fc2"), (width, inner, width), quick_gelu)
    return timm_layer(checkpoint, name, width, heads, mlp, epsilon=EPSILON)


class Qwen2VlTower(Tower):
    """Qwen2-VL's tower. An item is the patches of one token, and they attend over the whole image."""

    rows_per_item = 1

    def __init__(self, checkpoint: Checkpoint, config: Config, name: str, merger: str, out: int) -> None:
        """`name` and `merger` are prefixes in the checkpoint, and `out` is the width of the rows made."""
        config.expect("hidden_act", "quick_gelu")
        width, heads = config.size("embed_dim", 1280), config.size("num_heads", 16)
        inner = int(width * config.number("mlp_ratio", 4))
        patch, merge = config.size("patch_size", 14), config.size("spatial_merge_size", 2)
        frames = config.size("temporal_patch_size", 2)
        self.inputs = patch_inputs(patch, merge)

        self.patch_embed = PatchEmbedding.load(checkpoint, f"{name}.patch_embed.proj", width, patch, frames)
        theta = config.section("rope_parameters", {}).number("rope_theta", 10000)
        self.rotary = grid_rotary(width // heads, merge, theta)
        self.blocks = [
            vision_block(checkpoint, f"{name}.blocks.{i}", width, inner, heads)
            for i in range(config.size("depth", 32))
        ]
        self.ln_q = LayerNorm(checkpoint, f"{merger}.ln_q", width, EPSILON)
        self.group = group = width * merge**2
        linears = (f"{merger}.mlp.0", f"{merger}.mlp.2")
        self.merger = Mlp.load(checkpoint, linears, (group, group, out), Tensor.gelu)

    def __call__(self, *inputs: Tensor) -> Tensor:
        pixels, positions = inputs
        x = self.patch_embed(pixels)
        rotate = self.rotary(positions.reshape(-1, 2))
        for block in self.blocks:
            x = block(x, rotate)
        return self.merger(self.ln_q(x).reshape(-1, self.group))
