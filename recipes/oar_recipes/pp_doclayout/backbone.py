"""HGNetV2: a stem and four stages of convolutions, giving maps at strides 4, 8, 16 and 32."""

from oar_builder.checkpoint import Checkpoint
from oar_builder.graph.tensor import Tensor, concat
from oar_builder.nn.spatial import Convolution, max_pool

from .config import read_sizes
from .layers import LONG, conv_norm

BACKBONE = "model.backbone.model"

_FIXED = {
    "hidden_act": "relu",
    "use_learnable_affine_block": False,
    "stem_strides": [2, 1, 1, 2, 1],
    "stage_downsample": [False, True, True, True],
    "stage_downsample_strides": [2, 2, 2, 2],
    "stage_light_block": [False, False, True, True],
    "stage_kernel_size": [3, 3, 5, 5],
}


class Stem:
    def __init__(self, checkpoint: Checkpoint, name: str, inner: int, outputs: int) -> None:
        self.stem1 = conv_norm(checkpoint, f"{name}.stem1", LONG, 3, inner, 3, stride=2)
        self.stem2a = conv_norm(checkpoint, f"{name}.stem2a", LONG, inner, inner // 2, 2)
        self.stem2b = conv_norm(checkpoint, f"{name}.stem2b", LONG, inner // 2, inner, 2)
        self.stem3 = conv_norm(checkpoint, f"{name}.stem3", LONG, 2 * inner, inner, 3, stride=2)
        self.stem4 = conv_norm(checkpoint, f"{name}.stem4", LONG, inner, outputs)

    def __call__(self, x: Tensor) -> Tensor:
        x = self.stem1(x).relu()
        x = concat([max_pool(x, 2), self.stem2b(self.stem2a(x).relu()).relu()], 1)
        return self.stem4(self.stem3(x).relu()).relu()


class LightConvolution:
    """Mixes the channels, then filters each by itself."""

    def __init__(self, checkpoint: Checkpoint, name: str, inputs: int, outputs: int) -> None:
        self.conv1 = conv_norm(checkpoint, f"{name}.conv1", LONG, inputs, outputs)
        self.conv2 = conv_norm(checkpoint, f"{name}.conv2", LONG, outputs, outputs, 5, groups=outputs)

    def __call__(self, x: Tensor) -> Tensor:
        return self.conv2(self.conv1(x))


class Block:
    """A chain of convolutions, whose every step is kept and then mixed down."""

    def __init__(
        self, checkpoint: Checkpoint, name: str, widths: list[int], outputs: int, *, light: bool
    ) -> None:
        """`widths` has the input's channels, then each step's."""

        def layer(i: int) -> Convolution | LightConvolution:
            if light:
                return LightConvolution(checkpoint, f"{name}.layers.{i}", widths[i], widths[i + 1])
            return conv_norm(checkpoint, f"{name}.layers.{i}", LONG, widths[i], widths[i + 1], 3)

        self.layers = [layer(i) for i in range(len(widths) - 1)]
        self.squeeze = conv_norm(checkpoint, f"{name}.aggregation.0", LONG, sum(widths), outputs // 2)
        self.excite = conv_norm(checkpoint, f"{name}.aggregation.1", LONG, outputs // 2, outputs)

    def __call__(self, x: Tensor) -> Tensor:
        steps = [x]
        for layer in self.layers:
            steps.append(layer(steps[-1]).relu())
        return self.excite(self.squeeze(concat(steps, 1)).relu()).relu()


class Stage:
    def __init__(
        self, checkpoint: Checkpoint, index: int, inputs: int, steps: list[int], outputs: int, blocks: int
    ) -> None:
        name = f"{BACKBONE}.encoder.stages.{index}"
        self.downsample = (
            conv_norm(checkpoint, f"{name}.downsample", LONG, inputs, inputs, 3, stride=2, groups=inputs)
            if index
            else None
        )
        self.blocks = [
            Block(checkpoint, f"{name}.blocks.{i}", [width, *steps], outputs, light=index >= 2)
            for i, width in enumerate([inputs] + [outputs] * (blocks - 1))
        ]

    def __call__(self, x: Tensor) -> Tensor:
        x = self.blocks[0](self.downsample(x) if self.downsample else x)
        for block in self.blocks[1:]:
            x = x + block(x)
        return x


class Backbone:
    def __init__(self, checkpoint: Checkpoint) -> None:
        config = checkpoint.config.section("backbone_config", {})
        for key, value in _FIXED.items():
            config.expect(key, value)
        # The published configs only name the size "L", which is these defaults.
        _, inner, stem = read_sizes(config, "stem_channels", [3, 32, 48])
        middle = read_sizes(config, "stage_mid_channels", [48, 96, 192, 384])
        layers = read_sizes(config, "stage_numb_of_layers", [6, 6, 6, 6])
        blocks = read_sizes(config, "stage_num_blocks", [1, 1, 3, 1])
        self.widths = read_sizes(config, "stage_out_channels", [128, 512, 1024, 2048])

        self.stem = Stem(checkpoint, f"{BACKBONE}.embedder", inner, stem)
        self.stages = [
            Stage(checkpoint, i, inputs, [middle[i]] * layers[i], self.widths[i], blocks[i])
            for i, inputs in enumerate([stem, *self.widths[:-1]])
        ]

    def __call__(self, image: Tensor) -> list[Tensor]:
        maps = [self.stem(image)]
        for stage in self.stages:
            maps.append(stage(maps[-1]))
        return maps[1:]
