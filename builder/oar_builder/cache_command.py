"""`oar-build cache`: what oar-trt keeps under $OAR_HOME."""

import json
import time
from datetime import UTC, datetime

import click

from oar_runtime.cli.console import say
from oar_runtime.documents.markup.escaping import printable
from oar_runtime.errors import InputError
from oar_runtime.home import engines_folder

from .artifact.engine_cache import LITTER, Entry, entries

DAY = 86400  # seconds


@click.group()
def cache() -> None:
    """List or prune built engines, unpacked packs and runtime caches."""


@cache.command("list")
@click.option("--json", "as_json", is_flag=True, help="Print JSON.")
def list_entries(as_json: bool) -> None:
    """Show each entry, the longest unused first."""
    found = entries()
    if as_json:
        click.echo(json.dumps(list(map(_to_json, found)), indent=2))
        return
    for entry in found:
        click.echo(_line(entry))
    say(f"{_total(found)} in {engines_folder()}")


@cache.command()
@click.argument("names", metavar="[NAME...]", nargs=-1)
@click.option("--older-than", type=click.FloatRange(min=0), metavar="DAYS", help="Entries unused this long.")
@click.option("--all", "everything", is_flag=True, help="Every entry.")
@click.option("--dry-run", is_flag=True, help="Only show what would go.")
def prune(names: tuple[str, ...], older_than: float | None, everything: bool, dry_run: bool) -> None:
    """Remove what dead builds left behind, and the entries that are named or chosen."""
    found = entries()
    if unknown := sorted(set(names) - {entry.path.name for entry in found}):
        raise InputError(
            f"The engine cache has no entry {unknown[0]!r}. `oar-build cache list` shows the names."
        )
    removed = []
    for entry in found:
        stale = older_than is not None and time.time() - entry.used >= older_than * DAY
        if not (everything or stale or entry.kind == LITTER or entry.path.name in names):
            continue
        if dry_run or entry.remove():
            removed.append(entry)
            click.echo(_line(entry))
        else:
            say(f"warning: {entry.path.name} is being written, and stays", "yellow")
    say(f"{'Would remove' if dry_run else 'Removed'} {_total(removed)}")


def _to_json(entry: Entry) -> dict[str, object]:
    return {
        "name": entry.path.name,
        "kind": entry.kind,
        "path": str(entry.path),
        "bytes": entry.size,
        "used": datetime.fromtimestamp(entry.used, UTC).isoformat(timespec="seconds"),
        "description": entry.description,
    }


def _line(entry: Entry) -> str:
    used = time.strftime("%Y-%m-%d", time.localtime(entry.used))
    return printable(
        f"{entry.kind:14}{entry.size / 1e6:7,.0f} MB  {used}  {entry.path.name}  ({entry.description})"
    )


def _total(chosen: list[Entry]) -> str:
    size = sum(entry.size for entry in chosen)
    return f"{len(chosen)} {'entry' if len(chosen) == 1 else 'entries'}, {size / 1e6:,.0f} MB"
