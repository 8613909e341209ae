"""HunyuanOCR: a tower that adds its own line ends, and a decoder with four position axes and head norms."""

import logging

import numpy as np

from oar_builder.checkpoint import Checkpoint
from oar_builder.graph.tensor import Tensor, concat
from oar_builder.nn import LayerNorm, Linear, RmsNorm, Rotary, frequencies
from oar_builder.nn.decoder import Decoder, DecoderLayer, TextConfig, is_tied, text_section
from oar_builder.nn.tower import Tower
from oar_builder.nn.vit import (
    Mlp,
    PatchEmbedding,
    VitLayer,
    patch_inputs,
    resized_table,
    separate_qkv,
    table_inputs,
)
from oar_builder.programs.dflash import DFlash
from oar_builder.programs.model import Limits, VisionLanguageModel
from oar_runtime.artifact.program import Spec
from oar_runtime.config import Config

log = logging.getLogger("oar")

MERGER = "vit.perceive"
LIMITS = Limits(max_context=20480, max_image_tokens=9216)  # an A4 page at 300 dpi, on an 8 GB GPU


def vision_layer(checkpoint: Checkpoint, name: str, config: Config) -> VitLayer:
    width, epsilon = config.size("hidden_size"), config.number("rms_norm_eps")
    mlp = (f"{name}.mlp.dense_h_to_4h", f"{name}.mlp.dense_4h_to_h")
    return VitLayer(
        config.size("num_attention_heads"),
        norm1=LayerNorm(checkpoint, f"{name}.input_layernorm", width, epsilon),
        qkv=separate_qkv(checkpoint, f"{name}.self_attn", width),
        out=Linear.load(checkpoint, f"{name}.self_attn.o_proj", width, width, bias=True),
        norm2=LayerNorm(checkpoint, f"{name}.post_attention_layernorm", width, epsilon),
        mlp=Mlp.load(checkpoint, mlp, (width, config.size("intermediate_size"), width), Tensor.gelu),
    )


class HunyuanTower(Tower):
    """HunyuanOCR's tower. An item is the group of patches that becomes one token.

    Only the position table tells patches apart, so listing them by group and not by row changes nothing.
    """

    rows_per_item = 1

    def __init__(self, checkpoint: Checkpoint, config: Config, out: int) -> None:
        config.expect("hidden_act", "gelu")
        config.expect("interpolate_mode", "bilinear")
        width, epsilon = config.size("hidden_size"), config.number("rms_norm_eps")
        patch, merge = config.size("patch_size"), config.size("spatial_merge_size")
        self.inputs = {"pixels": patch_inputs(patch, merge)["pixels"], **table_inputs(merge)}
        self.row_inputs = {"order": Spec("int32", ())}  # into: begin, end, newline, and then the items

        def convolution(name: str, inputs: int, outputs: int, size: int) -> Linear:
            kernel = checkpoint.take(f"{name}.weight", outputs, inputs, size, size).permute(0, 2, 3, 1)
            return Linear(kernel.flatten(), checkpoint.take(f"{name}.bias", outputs))

        self.patch_embedding = PatchEmbedding.load(
            checkpoint, "vit.embeddings.patch_embedding", width, patch, bias=True
        )
        side = config.size("max_image_size") // patch
        self.table = checkpoint.take("vit.embeddings.position_embedding.weight", 1 + side**2, width)
        self.layers = [
            vision_layer(checkpoint, f"vit.layers.{i}", config)
            for i in range(config.size("num_hidden_layers"))
        ]

        self.before_rms = RmsNorm(checkpoint, f"{MERGER}.before_rms", width, epsilon)
        self.proj = Mlp(
            convolution(f"{MERGER}.proj.0", width, 2 * width, merge),
            Tensor.gelu,
            convolution(f"{MERGER}.proj.2", 2 * width, 4 * width, 1),
        )
        self.newline = checkpoint.take(f"{MERGER}.image_newline", 4 * width)
        self.mlp = Linear.load(checkpoint, f"{MERGER}.mlp", 4 * width, out, bias=True)
        self.ends = [checkpoint.take(f"{MERGER}.image_{end}", out) for end in ("begin", "end")]
        self.after_rms = RmsNorm(checkpoint, f"{MERGER}.after_rms", out, epsilon)
        checkpoint.ignore(rf"{MERGER}\.image_sep")

    def __call__(self, *inputs: Tensor) -> Tensor:
        pixels, corners, shares, order = inputs
        x = self.patch_embedding(pixels) + resized_table(self.table, corners + 1, shares)  # row 0 is unused
        for layer in self.layers:
            x = layer(x)
        x = self.proj(self.before_rms(x).reshape(-1, self.proj.up.weight.shape[1]))
        x = self.mlp(concat([x.lift(self.newline), x], 0))
        return self.after_rms(concat([*map(x.lift, self.ends), x], 0).take(order))


class HunyuanLayer(DecoderLayer):
    """A layer that norms each query head and key head after rotation."""

    def __init__(self, checkpoint: Checkpoint, name: str, config: TextConfig) -> None:
        super().__init__(checkpoint, name, config)
        names = ("query_layernorm", "key_layernorm")
        self.head_norms = self.load_head_norms(checkpoint, names, config, before_rotary=False)


class HunyuanDecoder(Decoder):
    """A decoder with rotary positions on four axes."""

    def rotary(self, positions: int) -> Rotary:
        """The axes share out the channels, not the frequencies, so the two of a pair follow different axes."""
        config, half = self.config, self.config.head_dim // 2
        axes = np.repeat(range(4), [2 * section for section in config.mrope_section]).tolist()
        table = frequencies(config.head_dim, config.rope_theta)
        return Rotary("rotary", table, axes[:half], positions, partner_axes=axes[half:])


def text_config(text: Config) -> TextConfig:
    """Reads the decoder's config, from any form in which its rotary settings have been published or saved."""
    text.expect("use_qk_norm", True)  # `qk_norm` is a leftover that means nothing
    rope = text.section("rope_parameters" if text.get("rope_parameters", None) else "rope_scaling")
    for key in ("rope_type", "type"):
        if rope.get(key, "xdrope") not in ("xdrope", "dynamic"):
            raise rope.wrong(key, '"xdrope"')
    key, size = "mrope_section" if "mrope_section" in rope.values else "xdrope_section", text.size("head_dim")
    if len(sections := rope.integers(key)) != 4 or 2 * sum(sections) != size or size < 16:
        raise rope.wrong(key, f"four numbers that add up to {size // 2}")
    if (alpha := rope.number("alpha")) <= 0:
        raise rope.wrong("alpha", "a positive number")
    theta = (rope if "rope_theta" in rope.values else text).number("rope_theta")
    plain = {"rope_theta": theta * alpha ** (size / (size - 2)), "mrope_section": sections}  # at every length
    return TextConfig.read(Config(text.values | {"rope_parameters": plain}, "config.json"))


def load(checkpoint: Checkpoint) -> VisionLanguageModel:
    """Loads version 1.5. The repository's root held 1.0 in its first commits."""
    if not checkpoint.config.get("text_config", None):
        log.warning(
            "config.json has the form of HunyuanOCR 1.0. If it is that, pass --recipe HunyuanOCR-1.0."
        )
    return load_either(checkpoint)


def load_either(checkpoint: Checkpoint) -> VisionLanguageModel:
    """Loads version 1.0 or 1.5."""
    root = checkpoint.config
    text = text_section(root)
    config = text_config(text)
    tied = is_tied(text, default=True)
    decoder = HunyuanDecoder.load(checkpoint, "model", config, tied=tied, layer=HunyuanLayer)
    tower = HunyuanTower(checkpoint, root.section("vision_config"), config.hidden_size)
    draft = checkpoint.load_draft(lambda stored: DFlash.load(stored, decoder))
    return VisionLanguageModel(tower, decoder, LIMITS, draft)
