"""Qwen2.5-VL's image tower, most of whose blocks attend only within windows."""

import itertools

from oar_builder.checkpoint import Checkpoint
from oar_builder.graph.tensor import Tensor
from oar_builder.nn import RmsNorm, SwiGlu
from oar_builder.nn.tower import Tower
from oar_builder.nn.vit import Mlp, PatchEmbedding, VitLayer, grid_rotary, patch_inputs, timm_layer
from oar_recipes.common.windows import max_packs, window_side
from oar_runtime.artifact.program import Spec
from oar_runtime.config import Config

from .qwen2_vl import EPSILON


def vision_block(checkpoint: Checkpoint, name: str, width: int, inner: int, heads: int) -> VitLayer:
    """A block with RMSNorm and SwiGLU."""
    mlp = SwiGlu.load(checkpoint, f"{name}.mlp", width, inner, bias=True)
    return timm_layer(checkpoint, name, width, heads, mlp, norm=RmsNorm, epsilon=EPSILON)


class WindowedTower(Tower):
    """Qwen2.5-VL's tower. An item is a pack of windows, as `common.windows` lays them out; a row is one token.

    The windowed blocks attend over a batch of packs, so their memory follows the number of patches.
    """

    rows_per_item = 1

    def __init__(self, checkpoint: Checkpoint, config: Config, name: str, out: int) -> None:
        config.expect("hidden_act", "silu")
        width, heads, depth = config.size("hidden_size"), config.size("num_heads"), config.size("depth")
        patch, merge = config.size("patch_size", 14), config.size("spatial_merge_size", 2)
        frames, self.side = config.size("temporal_patch_size", 2), window_side(config)
        self.span = (self.side * merge) ** 2  # patches in a pack
        self.inputs = {name: Spec("int32", (self.span,)) for name in ("members", "windows")}
        self.row_inputs = patch_inputs(patch, merge) | {"places": Spec("int32", (merge**2,))}

        self.patch_embed = PatchEmbedding.load(checkpoint, f"{name}.patch_embed.proj", width, patch, frames)
        theta = config.section("rope_parameters", {}).number("rope_theta", 10000)
        self.rotary = grid_rotary(width // heads, merge, theta)
        inner, full = config.size("intermediate_size"), config.integers("fullatt_block_indexes")
        blocks = [vision_block(checkpoint, f"{name}.blocks.{i}", width, inner, heads) for i in range(depth)]
        self.runs = [  # of blocks that all see the whole image, or all do not
            (is_full, [blocks[i] for i in run])
            for is_full, run in itertools.groupby(range(depth), lambda i: i in full)
        ]
        if all(is_full for is_full, _ in self.runs):
            raise config.wrong("fullatt_block_indexes", "a list that leaves some blocks windowed")
        self.ln_q = RmsNorm(checkpoint, f"{name}.merger.ln_q", width, EPSILON)
        self.group = group = width * merge**2
        linears = (f"{name}.merger.mlp.0", f"{name}.merger.mlp.2")
        self.merger = Mlp.load(checkpoint, linears, (group, group, out), Tensor.gelu)

    def max_items(self, rows: int) -> int:
        return max_packs(rows, self.side)

    def __call__(self, *inputs: Tensor) -> Tensor:
        members, windows, pixels, positions, places = inputs
        members, places, positions = members.reshape(-1), places.reshape(-1), positions.reshape(-1, 2)
        x = self.patch_embed(pixels)

        rotate, rotate_packed = self.rotary(positions), self.rotary(positions.take(members))
        same_window = windows.reshape(0, 1, self.span, 1).combine(
            "EQUAL", windows.reshape(0, 1, 1, self.span)
        )
        for is_full, blocks in self.runs:
            if is_full:
                for block in blocks:
                    x = block(x, rotate)
            else:
                packed = x.take(members)  # [packs * span, width]
                for block in blocks:
                    packed = block(packed, rotate_packed, span=self.span, mask=same_window)
                x = packed.take(places)
        return self.merger(self.ln_q(x).reshape(-1, self.group))
