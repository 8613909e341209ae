"""How both commands talk: results to standard output, all else to standard error, errors in one line."""

from rich.console import Console

from ..documents.markup.escaping import printable

stderr = Console(stderr=True, markup=False, emoji=False, highlight=False, soft_wrap=True)


def say(message: object, style: str | None = None) -> None:
    """File names and model output are text, and never commands to the terminal."""
    stderr.print(printable(str(message)), style=style)
