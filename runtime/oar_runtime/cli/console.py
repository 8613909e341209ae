"""How both commands talk: results to standard output, all else to standard error, errors in one line."""

import logging
from typing import Any

import click
from rich.console import Console

from .. import __version__
from ..artifact.building import BuildFailedError
from ..documents.markup.escaping import printable
from ..errors import OarError

stderr = Console(stderr=True, markup=False, emoji=False, highlight=False, soft_wrap=True)


def say(message: object, style: str | None = None) -> None:
    """File names and model output are text, and never commands to the terminal."""
    stderr.print(printable(str(message)), style=style)


class _Warnings(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        say(f"warning: {record.getMessage()}", "yellow")


class Group(click.Group):
    """A command with `--version`, which prints warnings and errors in one line each."""

    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        super().__init__(*arguments, **keywords)
        click.version_option(__version__, message="oar-trt %(version)s")(self)

    def invoke(self, ctx: click.Context) -> Any:
        log, handler = logging.getLogger("oar"), _Warnings(logging.WARNING)
        log.addHandler(handler)
        try:
            return super().invoke(ctx)
        except BuildFailedError:
            ctx.exit(1)
        except (OarError, OSError) as error:
            if isinstance(error, BrokenPipeError):  # click ends quietly
                raise
            say(f"error: {error}", "red")
            ctx.exit(1)
        finally:
            log.removeHandler(handler)
