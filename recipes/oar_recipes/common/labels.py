"""What a region's label means. A family lists only the names that it uses otherwise."""

from oar_runtime.documents.page import BlockType

_LABELS: dict[BlockType, tuple[str, ...]] = {  # PP-DocLayout's names, then DocLayNet's and other common ones
    "title": ("doc_title", "title"),
    "heading": ("paragraph_title", "section-header"),
    "list_item": ("list-item",),
    "caption": ("figure_title", "caption"),
    "footnote": ("footnote", "vision_footnote"),
    "page_header": ("header", "page-header"),
    "page_footer": ("footer", "number", "page-footer", "page_number"),
    "table": ("table",),
    "formula": ("display_formula", "inline_formula", "formula", "equation"),
    "code": ("code",),
    "picture": ("image", "chart", "header_image", "footer_image", "picture"),
}
_KINDS = {label: kind for kind, labels in _LABELS.items() for label in labels}

HEADING_LEVELS: dict[BlockType, int] = {"title": 1, "heading": 2}
MARGINS: tuple[BlockType, ...] = ("page_header", "page_footer")  # these are left out of the Markdown
WORDS: tuple[BlockType, ...] = (*HEADING_LEVELS, "text", "list_item", "caption", "footnote", *MARGINS)


def kind_of(label: str) -> BlockType:
    """The block type for a label, which is text if the label is unknown."""
    return _KINDS.get(label.lower(), "text")


def region_task(label: str) -> str:
    """The task for a label, for a model that has a prompt for each of text, tables and formulas."""
    return kind if (kind := kind_of(label)) in ("table", "formula") else "text"
