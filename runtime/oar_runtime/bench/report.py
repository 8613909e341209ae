"""A benchmark's figures. `oar-run bench --json` prints these records as they are."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Run:
    """One image alone, under one speculation setting. The times are those of the median repeat."""

    file: str
    speculation: str
    prompt_tokens: int
    image_tokens: int
    tokens: int
    finish_reason: str
    fingerprint: str
    repeatable: bool  # every repeat gave the same tokens
    seconds: dict[str, float]  # each stage, then first_token and total
    tokens_per_second: float | None  # None, here and below, when nothing followed the first token
    tokens_per_pass: float | None
    floor_fraction: float | None
    drafted: int
    accepted: int
    error_rate: float | None  # None without a true text
    warnings: list[str]


@dataclass(frozen=True)
class Together:
    """All the images at once, sharing lanes, beside the sum of their runs alone."""

    speculation: str
    lanes: int
    tokens: int
    seconds: float
    seconds_alone: float
    decode_steps: int
    decode_steps_alone: int
    same_tokens: bool


@dataclass(frozen=True)
class Report:
    recipe: str
    dtype: str
    device: str
    compute_dtype: str
    hardware: str
    kernels: str  # fused, tensorrt, openvino or numpy
    kernels_reason: str
    repeats: int
    load_seconds: float
    first_request_seconds: float  # the warm-up, which is in no other figure
    peak_host_bytes: int | None
    peak_device_bytes: int | None
    copy_bytes_per_second: float
    step_weight_bytes: int
    cache_bytes_per_token: int
    error_rates: dict[str, float]  # over all the images, for each speculation setting
    runs: list[Run]
    together: list[Together]
