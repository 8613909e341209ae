"""Joining a paragraph that runs on across blocks, as from one column to the next."""

from collections.abc import Callable, Iterable

from oar_runtime.documents import Block
from oar_runtime.documents.markup.markdown import read_markdown
from oar_runtime.documents.page import join_blocks


def continued_runs(
    blocks: Iterable[Block], continues: Callable[[Block, Block], bool], *, by_label: bool = False
) -> list[list[Block]]:
    """Each run of two or more blocks in which `continues(previous, block)` holds.

    With `by_label`, the previous block is the latest with the same label, so others may come between.
    """
    runs: list[list[Block]] = []
    latest: dict[str, list[Block]] = {}
    for block in blocks:
        key = block.label if by_label else ""
        if key not in latest or not continues(latest[key][-1], block):
            latest[key] = []
            runs.append(latest[key])
        latest[key].append(block)
    return [run for run in runs if len(run) > 1]


def join_paragraph(run: list[Block], separator: Callable[[Block], str] = lambda block: " ") -> None:
    """Gives the first block the whole paragraph's Markdown. Each block keeps its box and content."""
    first, *rest = run
    text = first.content + "".join(separator(block) + block.content for block in rest)
    first.markdown = join_blocks(read_markdown(text))  # escaped afresh, because a joint may be markup
    for block in rest:
        block.markdown = ""
