"""Qwen3-VL's image tower. Qwen3.5 takes it without DeepStack."""

from oar_builder.checkpoint import Checkpoint
from oar_builder.graph.tensor import Tensor, concat
from oar_builder.nn import LayerNorm
from oar_builder.nn.tower import Tower
from oar_builder.nn.vit import (
    Mlp,
    PatchEmbedding,
    VitLayer,
    grid_rotary,
    patch_inputs,
    resized_table,
    table_inputs,
    timm_layer,
)
from oar_runtime.config import Config

from .qwen2_vl import EPSILON


def _mlp_names(name: str) -> tuple[str, str]:
    return f"{name}.linear_fc1", f"{name}.linear_fc2"


def _block(checkpoint: Checkpoint, name: str, width: int, inner: int, heads: int) -> VitLayer:
    mlp = Mlp.load(checkpoint, _mlp_names(f"{name}.mlp"), (width, inner, width), lambda x: x.gelu(tanh=True))
    return timm_layer(checkpoint, name, width, heads, mlp, epsilon=EPSILON)


class Merger:
    """Projects a group of patches to one row. The norm spans `normed` channels: one patch, or the whole group."""

    def __init__(self, checkpoint: Checkpoint, name: str, normed: int, group: int, out: int) -> None:
        self.normed, self.group = normed, group
        self.norm = LayerNorm(checkpoint, f"{name}.norm", normed, EPSILON)
        self.mlp = Mlp.load(checkpoint, _mlp_names(name), (group, group, out), Tensor.gelu)

    def __call__(self, x: Tensor) -> Tensor:
        return self.mlp(self.norm(x.reshape(-1, self.normed)).reshape(-1, self.group))


class Qwen3VlTower(Tower):
    """Qwen3-VL's tower. An item is the patches of one token, and they attend over the whole image."""

    rows_per_item = 1

    def __init__(self, checkpoint: Checkpoint, config: Config, name: str) -> None:
        """`name` is the tower's prefix in the checkpoint."""
        config.expect("hidden_act", "gelu_pytorch_tanh")
        width, heads, depth = config.size("hidden_size"), config.size("num_heads"), config.size("depth")
        inner, out = config.size("intermediate_size"), config.size("out_hidden_size")
        patch, merge = config.size("patch_size"), config.size("spatial_merge_size")
        taps = config.integers("deepstack_visual_indexes", [])
        if taps != sorted(set(taps) & set(range(depth))):
            raise config.wrong("deepstack_visual_indexes", f"rising numbers below {depth}")
        frames = config.size("temporal_patch_size", 2)
        self.inputs = patch_inputs(patch, merge) | table_inputs(merge)

        self.patch_embed = PatchEmbedding.load(
            checkpoint, f"{name}.patch_embed.proj", width, patch, frames, bias=True
        )
        places = config.size("num_position_embeddings")
        self.pos_embed = checkpoint.take(f"{name}.pos_embed.weight", places, width)
        theta = config.section("rope_parameters", {}).number("rope_theta", 10000)
        self.rotary = grid_rotary(width // heads, merge, theta)
        self.blocks = [_block(checkpoint, f"{name}.blocks.{i}", width, inner, heads) for i in range(depth)]
        group = width * merge**2
        self.merger = Merger(checkpoint, f"{name}.merger", width, group, out)
        self.deep_stack = len(taps)
        self.tap_mergers = {
            tap: Merger(checkpoint, f"{name}.deepstack_merger_list.{i}", group, group, out)
            for i, tap in enumerate(taps)
        }

    def __call__(self, *inputs: Tensor) -> Tensor:
        pixels, positions, corners, shares = inputs
        x = self.patch_embed(pixels) + resized_table(self.pos_embed, corners, shares)
        rotate, deeper = self.rotary(positions.reshape(-1, 2)), []
        for i, block in enumerate(self.blocks):
            x = block(x, rotate)
            if i in self.tap_mergers:
                deeper.append(self.tap_mergers[i](x))
        return concat([self.merger(x), *deeper], -1) if deeper else self.merger(x)
