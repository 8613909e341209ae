"""granite-docling's page rules. Every task answers in DocTags, and a whole page needs no detector."""

from dataclasses import replace

from oar_recipes.granite_docling.doctags import read_doctags
from oar_runtime.documents import Block, PageReader, blocks
from oar_runtime.documents.page import join_blocks

from ..common.labels import HEADING_LEVELS, MARGINS, WORDS, kind_of, region_task

_TASKS = {
    "algorithm": "code",
    "chart": "chart",
    **dict.fromkeys(["image", "header_image", "footer_image", "seal"]),  # kept as pictures
}


class GraniteDoclingReader(PageReader):
    """Reads DocTags, from a whole page or from a detector's regions."""

    def task(self, label: str) -> str | None:
        return _TASKS.get(label, region_task(label))

    def read(self, raw_text: str, task: str, label: str | None) -> list[Block]:
        found = _read(raw_text, task)
        if label is None:
            # A lone line is often taken for a running header, which would leave the Markdown empty.
            return (
                found if any(block.markdown for block in found) else [_as(block, "text") for block in found]
            )
        if label == "chart" and not any(block.type == "picture" for block in found):
            found.insert(0, blocks.picture())
        return [_as(block, label) for block in found]


READER = GraniteDoclingReader()


def finish(task: str, raw_text: str) -> str:
    """An HTML table, LaTeX or code for those tasks, and Markdown for the others."""
    found = READER.read(raw_text, task, None)
    wanted = "table" if task == "chart" else task
    if wanted not in ("table", "formula", "code"):
        return join_blocks(found)
    parts = [block.content if block.type == wanted else block.markdown for block in found if block.content]
    return "\n\n".join(filter(None, parts))


def _read(raw_text: str, task: str) -> list[Block]:
    found = read_doctags(raw_text)
    if task in ("formula", "code") and len(found) == 1 and found[0].content == raw_text.strip():  # no tags
        return [blocks.formula(raw_text) if task == "formula" else blocks.code(raw_text)]
    return found


def _as(block: Block, label: str) -> Block:
    """The detector saw the whole page and the model only a crop, so the detector says what words are for."""
    if block.type not in WORDS or block.type == "list_item":
        return block
    if (kind := kind_of(label)) in HEADING_LEVELS:
        new = blocks.heading(block.content, HEADING_LEVELS[kind])
    elif kind in MARGINS:
        new = Block(kind, block.content, "")
    else:
        new = blocks.paragraph(block.content, kind if kind in ("caption", "footnote") else "text")
    return replace(block, type=new.type, markdown=new.markdown)
