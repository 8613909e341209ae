"""Runs compiled document-OCR models: `Engine.load(path).generate(image)`."""

import importlib
from typing import TYPE_CHECKING, Any

from . import compat  # noqa: F401  (it keeps released import paths working)
from .errors import ArtifactError, DeviceError, InputError, OarError

if TYPE_CHECKING:
    from .corpus.batch import BatchParser
    from .decoding.stream import TextStream
    from .documents import Block, Detector, Page, Region
    from .engine import Engine
    from .result import Result, Spot

__version__ = "0.1.0"
__all__ = [
    "ArtifactError",
    "BatchParser",
    "Block",
    "Detector",
    "DeviceError",
    "Engine",
    "InputError",
    "OarError",
    "Page",
    "Region",
    "Result",
    "Spot",
    "TextStream",
]
_MODULES = {
    "BatchParser": "corpus.batch",
    "Engine": "engine",
    "Result": "result",
    "Spot": "result",
    "TextStream": "decoding.stream",
}


def __getattr__(name: str) -> Any:
    """NumPy, Pillow and CUDA are imported with the first name that needs them."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_MODULES.get(name, 'documents')}"), name)
