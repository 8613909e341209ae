"""Documents in, Markdown and JSON out. The model is reached only through a callable."""

from oar_runtime.documents.inputs.sources import InputOptions, SourcePage, read_inputs
from oar_runtime.documents.layout import Detector, Listing, ModelLayout, Region
from oar_runtime.documents.layout.crops import Crop
from oar_runtime.documents.overlay import draw_overlay
from oar_runtime.documents.page import Block, Page
from oar_runtime.documents.pipeline import Request, parse_document
from oar_runtime.documents.reader import PageReader

__all__ = [
    "Block",
    "Crop",
    "Detector",
    "InputOptions",
    "Listing",
    "ModelLayout",
    "Page",
    "PageReader",
    "Region",
    "Request",
    "SourcePage",
    "draw_overlay",
    "parse_document",
    "read_inputs",
]
