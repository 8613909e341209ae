"""How one server is set up."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Settings:
    name: str | None = None  # what /v1/models lists; by default the model's own
    api_key: str | None = field(default=None, repr=False)
    max_body: int = 32 * 2**20  # bytes
    max_queue: int = 256  # requests beyond one for each lane; publishers' pipelines send up to 200 at once
    upload_timeout: float = 60.0  # seconds that a body may stall while it holds a place in the queue
    drain_timeout: int = 120  # seconds
    layout: str = "auto"
    options: Mapping[str, Any] = field(default_factory=dict)  # for requests that do not set their own
