"""The detectors' settings. The published configs leave many out, so the defaults are the published sizes."""

from dataclasses import dataclass

from oar_runtime.config import Config

from . import LABELS

STRIDES = [8, 16, 32]  # of the levels, the maps that the neck and the decoder work on

_FIXED = {
    "activation_function": "silu",
    "encoder_activation_function": "gelu",
    "decoder_activation_function": "relu",
    "batch_norm_eps": 1e-5,
    "feat_strides": STRIDES,
    "feature_strides": STRIDES,  # V3's spelling
    "num_feature_levels": len(STRIDES),
    "encode_proj_layers": [2],
    "hidden_expansion": 1,
    "normalize_before": False,
    "learn_initial_query": False,
    "eval_size": None,
    "anchor_image_size": None,
}


@dataclass(frozen=True)
class Transformer:
    """The sizes of the encoder or the decoder."""

    width: int
    inner: int
    heads: int
    layers: int
    epsilon: float


@dataclass(frozen=True)
class DetectorConfig:
    """The settings of config.json that both versions share."""

    encoder: Transformer
    decoder: Transformer
    temperature: float
    queries: int
    points: int  # that each head samples on each level

    @classmethod
    def read(cls, config: Config) -> "DetectorConfig":
        for key, value in _FIXED.items():
            config.expect(key, value)
        if len(config.section("id2label").values) != len(LABELS):
            raise config.wrong("id2label", f"PP-DocLayout's {len(LABELS)} classes")

        def transformer(part: str, width_key: str, layers: int) -> Transformer:
            width = config.size(width_key, 256)
            return Transformer(
                width=width,
                inner=config.size(f"{part}_ffn_dim", 1024),
                heads=read_heads(config, f"{part}_attention_heads", width),
                layers=config.size(f"{part}_layers", layers),
                epsilon=config.number("layer_norm_eps", 1e-5),
            )

        return cls(
            encoder=transformer("encoder", "encoder_hidden_dim", 1),
            decoder=transformer("decoder", "d_model", 6),
            temperature=config.number("positional_encoding_temperature", 10000),
            queries=config.size("num_queries", 300),
            points=config.size("decoder_n_points", 4),
        )


def read_heads(config: Config, key: str, width: int) -> int:
    """A number of attention heads, which must divide `width`."""
    if width % (heads := config.size(key, 8)):
        raise config.wrong(key, f"a divisor of {width}")
    return heads


def read_sizes(config: Config, key: str, default: list[int]) -> list[int]:
    """A list of positive sizes, as long as its default."""
    if len(sizes := config.integers(key, default)) != len(default) or 0 in sizes:
        raise config.wrong(key, f"a list of {len(default)} positive whole numbers")
    return sizes


def read_page_size(preprocessor: Config) -> tuple[int, int]:
    """The height and width that every page is stretched to."""
    preprocessor.expect("resample", 3)  # bicubic
    size = preprocessor.section("size")
    for side in ("height", "width"):
        if size.size(side) % STRIDES[-1]:
            raise size.wrong(side, f"a multiple of {STRIDES[-1]}")
    return size.size("height"), size.size("width")
