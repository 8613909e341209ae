"""A page's boxes and reading order, drawn on its picture."""

from PIL import Image, ImageDraw, ImageFont

from oar_runtime.documents.page import Page

_TEXT = "#1f6feb"
_FLAGGED = "#d1242f"
_COLOURS = {
    "title": "#8250df",
    "heading": "#8250df",
    "table": "#1a7f37",
    "formula": "#bf3989",
    "code": "#0e7490",
    "picture": "#bc4c00",
    "page_header": "#6e7781",
    "page_footer": "#6e7781",
    "skipped": "#6e7781",
}


def draw_overlay(page: Page, image: Image.Image) -> Image.Image:
    """A copy of `image`, the page at any size, with the blocks' boxes and order drawn on. Flagged ones are red."""
    canvas = image.convert("RGB")
    draw = ImageDraw.Draw(canvas)
    size = max(10, max(canvas.size) // 90)
    font = ImageFont.load_default(size)
    for block in page.blocks:
        colour = _FLAGGED if block.flags else _COLOURS.get(block.type, _TEXT)
        box = [round(value * side) for value, side in zip(block.box, canvas.size * 2, strict=True)]
        draw.rectangle(box, outline=colour, width=size // 6)
        caption = " ".join([str(block.order), block.type, *block.flags])
        left, top = box[0], max(0, box[1] - size - 2)
        draw.rectangle((left, top, left + draw.textlength(caption, font) + 4, top + size + 2), fill=colour)
        draw.text((left + 2, top), caption, "white", font)
    return canvas
