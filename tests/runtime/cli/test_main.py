"""`oar-run`'s top level, which loads a command only when it is asked for."""

from oar_runtime.cli.main import COMMANDS, main
from tests.support.commands import python


def test_help_lists_each_commands_own_summary_and_imports_nothing_heavy():
    assert {name: main.get_command(None, name).help.splitlines()[0] for name in COMMANDS} == COMMANDS
    finished = python("-X", "importtime", "-m", "oar_runtime", "--help")
    assert all(name in finished.stdout for name in COMMANDS)
    imported = {line.rpartition("|")[2].strip() for line in finished.stderr.splitlines()}
    assert "click" in imported and not imported & {"numpy", "PIL", "rich", "cuda", "tokenizers"}
