"""Qwen3.5: Qwen3-VL's tower, on a decoder whose layers are gated delta nets or gated attention."""

from abc import abstractmethod
from dataclasses import replace

from oar_builder.checkpoint import Checkpoint
from oar_builder.graph.tensor import Tensor
from oar_builder.graph.weight import Weight
from oar_builder.nn import HeadNorms, Linear, RmsNorm, SwiGlu
from oar_builder.nn.decoder import Attend, Decoder, ResidualBlock, TextConfig, is_tied
from oar_builder.nn.recurrence import GatedDeltaNet, Mixers, RecurrentCache
from oar_builder.programs.model import Limits, VisionLanguageModel
from oar_runtime.config import Config

from .qwen3_vl import Qwen3VlTower

LINEAR, FULL = "linear_attention", "full_attention"


class HybridLayer(ResidualBlock):
    """A block whose token mixer is attention or a delta net."""

    out_proj: Linear

    def __init__(self, checkpoint: Checkpoint, name: str, config: TextConfig) -> None:
        self.name = name
        self.input_layernorm = config.norm(checkpoint, f"{name}.input_layernorm")
        self.post_attention_layernorm = config.norm(checkpoint, f"{name}.post_attention_layernorm")
        self.mlp = SwiGlu.load(checkpoint, f"{name}.mlp", config.hidden_size, config.intermediate_size)

    @abstractmethod
    def mix(self, x: Tensor, mixers: Mixers) -> Tensor:
        """From the normed input to that of `out_proj`."""

    def attention(self, x: Tensor, attend: Attend) -> Tensor:
        assert isinstance(attend, Mixers)
        return self.mix(self.input_layernorm(x), attend)

    def o_proj(self, x: Tensor) -> Tensor:
        return self.out_proj(x)


class DeltaNetLayer(HybridLayer):
    """A linear-attention block."""

    def __init__(self, checkpoint: Checkpoint, name: str, config: TextConfig, text: Config) -> None:
        super().__init__(checkpoint, name, config)
        self.net = GatedDeltaNet(checkpoint, f"{name}.linear_attn", text)
        self.out_proj = self.net.out_proj

    def mix(self, x: Tensor, mixers: Mixers) -> Tensor:
        return mixers.recur(self.net, self.net.in_proj(x))


class GatedAttentionLayer(HybridLayer):
    """A full-attention block, with a sigmoid gate on the attention's output."""

    def __init__(self, checkpoint: Checkpoint, name: str, config: TextConfig) -> None:
        super().__init__(checkpoint, name, config)
        name, width, size = f"{name}.self_attn", config.hidden_size, config.head_dim
        queries, keys = config.num_attention_heads * size, config.num_key_value_heads * size
        both = checkpoint.take(f"{name}.q_proj.weight", 2 * queries, width)
        q_proj, self.gate_proj = (Linear(_half_of_each_head(both, size, half)) for half in (0, 1))
        k_proj, v_proj = (Linear.load(checkpoint, f"{name}.{part}_proj", width, keys) for part in "kv")
        self.qkv_proj = Linear.joined(f"{name}.qkv_proj", [q_proj, k_proj, v_proj])
        settings = (size, config.rms_norm_eps, config.norm_offset)
        q_norm, k_norm = (RmsNorm(checkpoint, f"{name}.{part}_norm", *settings) for part in "qk")
        self.head_norms = HeadNorms(q_norm, k_norm, before_rotary=True)
        self.out_proj = Linear.load(checkpoint, f"{name}.o_proj", queries, width)

    def mix(self, x: Tensor, mixers: Mixers) -> Tensor:
        # The gate's matmul comes after the kernel, so that it takes in the sigmoid and the multiplication.
        return mixers.attend(self.name, self.qkv_proj(x), self.head_norms) * self.gate_proj(x).sigmoid()


def _half_of_each_head(weight: Weight, size: int, half: int) -> Weight:
    """q_proj gives each head's query, and then its gate."""
    rows, width = weight.shape
    heads = weight.reshape(rows // (2 * size), 2, size, width)
    return Weight(
        f"{weight.name}.{half}", (rows // 2, width), lambda: heads.load()[:, half].reshape(-1, width)
    )


def layer_types(text: Config) -> list[str]:
    """Whether each layer has linear or full attention."""
    count, interval = text.size("num_hidden_layers"), text.size("full_attention_interval", 4)
    types = text.get("layer_types", None) or [LINEAR if (i + 1) % interval else FULL for i in range(count)]
    known = isinstance(types, list) and all(kind in (LINEAR, FULL) for kind in types)
    if not known or len(types) != count or FULL not in types:
        raise text.wrong(
            "layer_types", f'{count} of "{LINEAR}" and "{FULL}", with one of the latter at least'
        )
    return types


def load(checkpoint: Checkpoint) -> VisionLanguageModel:
    root, text = checkpoint.config, checkpoint.config.section("text_config")
    text.expect("attention_bias", False)
    text.expect("attn_output_gate", True)
    config = replace(TextConfig.read(text, axes=3), norm_offset=1.0, mrope_interleaved=True)
    types = iter(layer_types(text))

    def layer(checkpoint: Checkpoint, name: str, config: TextConfig) -> HybridLayer:
        if next(types) == LINEAR:
            return DeltaNetLayer(checkpoint, name, config, text)
        return GatedAttentionLayer(checkpoint, name, config)

    checkpoint.ignore(r"(model\.(language_model\.)?)?mtp\..*")
    decoder = Decoder.load(checkpoint, "model.language_model", config, tied=is_tied(root, text), layer=layer)
    vision = root.section("vision_config")
    vision.expect("deepstack_visual_indexes", [])
    tower = Qwen3VlTower(checkpoint, vision, "model.visual")
    return VisionLanguageModel(tower, decoder, Limits(16384, 4096), cache_type=RecurrentCache)
