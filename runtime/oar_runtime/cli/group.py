"""The top level of both commands. It imports little, so that `--help` and `--version` answer at once."""

import logging
from typing import Any

import click

from .. import __version__
from ..errors import BuildFailedError, OarError


def _say(message: str, style: str) -> None:
    from .console import say

    say(message, style)


class _Warnings(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        _say(f"warning: {record.getMessage()}", "yellow")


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
            _say(f"error: {error}", "red")
            ctx.exit(1)
        finally:
            log.removeHandler(handler)
