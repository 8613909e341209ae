"""granite-docling: SigLIP over square tiles, a pixel-shuffle connector, and a Llama decoder."""

from oar_builder.checkpoint import Checkpoint
from oar_builder.graph.tensor import Tensor
from oar_builder.nn import LayerNorm, Linear
from oar_builder.nn.decoder import Decoder, TextConfig, is_tied
from oar_builder.nn.tower import Normalize, Tower
from oar_builder.nn.vit import siglip_layer, square_blocks, tile_embedding
from oar_builder.programs.model import Limits, VisionLanguageModel
from oar_runtime.artifact.program import Spec
from oar_runtime.config import Config

VISION = "model.vision_model"


class TileTower(Tower):
    """SigLIP and the connector. An item is one tile."""

    items_per_run = 5

    def __init__(self, checkpoint: Checkpoint, config: Config, out: int) -> None:
        config.expect("hidden_act", "gelu_pytorch_tanh")
        width, tile = config.size("hidden_size"), config.size("image_size")
        self.patch, self.shuffle = config.size("patch_size"), checkpoint.config.size("scale_factor")
        self.side = tile // self.patch
        self.inputs = {"pixels": Spec("uint8", (tile, tile, 3))}
        self.rows_per_item = (self.side // self.shuffle) ** 2
        self.normalize = Normalize(checkpoint.preprocessor)

        name = f"{VISION}.embeddings"
        self.patch_embedding = tile_embedding(checkpoint, f"{name}.patch_embedding", width, self.patch)
        self.position_embedding = checkpoint.take(f"{name}.position_embedding.weight", self.side**2, width)
        epsilon = config.number("layer_norm_eps")
        sizes = (width, config.size("intermediate_size"), config.size("num_attention_heads"))
        self.layers = [
            siglip_layer(checkpoint, f"{VISION}.encoder.layers.{i}", *sizes, epsilon)
            for i in range(config.size("num_hidden_layers"))
        ]
        self.post_layernorm = LayerNorm(checkpoint, f"{VISION}.post_layernorm", width, epsilon)
        self.proj = Linear.load(
            checkpoint, "model.connector.modality_projection.proj", width * self.shuffle**2, out
        )

    def __call__(self, *inputs: Tensor) -> Tensor:
        patches, width = self.position_embedding.shape
        x = self.patch_embedding(square_blocks(self.normalize(inputs[0], -1), self.side, self.patch, 3))
        x = (x.reshape(-1, patches, width) + self.position_embedding).reshape(-1, width)
        for layer in self.layers:
            x = layer(x, span=patches)
        return self.proj(
            square_blocks(self.post_layernorm(x), self.side // self.shuffle, self.shuffle, width)
        )


def load(checkpoint: Checkpoint) -> VisionLanguageModel:
    text = TextConfig.read(checkpoint.config.section("text_config"), axes=1)
    decoder = Decoder.load(checkpoint, "model.text_model", text, tied=is_tied(checkpoint.config))
    tower = TileTower(checkpoint, checkpoint.config.section("vision_config"), text.hidden_size)
    return VisionLanguageModel(tower, decoder, Limits(8192, 4 * 17 * 64))  # four pages of the most tiles
