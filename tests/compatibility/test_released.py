"""Programs written against a release keep working. released.txt lists what they may use, and may only grow."""

import importlib
import inspect
import re

import pytest

from tests.compatibility import surface
from tests.support.commands import python

LINE = re.compile(r"(oar_[\w.]+)(?::([\w.]+)(\(.*\))?)?")


def accepts(now, before):
    """Whether every call that suited the parameters `before` suits those of `now`, with the same meaning."""

    def split(text):
        words = re.findall(r"[\w*]+=?", text)
        cut = next((i for i, word in enumerate(words) if word.startswith("*")), len(words))
        return [word.rstrip("=") for word in words[:cut]], set(words) - {"*"}

    (old_order, old), (new_order, new) = split(before), split(now)
    kept = all(
        word in new or f"{word}=" in new or (word not in ("*args", "**") and "**" in new) for word in old
    )
    required = {word for word in new if not word.endswith("=") and not word.startswith("*")}
    return kept and required <= old and new_order[: len(old_order)] == old_order


def fault(line):
    module, path, before = LINE.fullmatch(line).groups()
    value = importlib.import_module(module)
    for name in path.split(".") if path else ():
        if not hasattr(value, name):
            declared = any(name in inspect.get_annotations(base) for base in getattr(value, "__mro__", ()))
            return None if declared else f"{line} is gone"
        value = getattr(value, name)
    if before and not accepts(now := surface.parameters(value), before):
        return f"{line} now takes {now}"
    return None


def test_every_released_module_name_and_signature_still_works():
    lines = [line for line in surface.released() if LINE.fullmatch(line)]
    assert len(lines) > 1000 and not list(filter(None, map(fault, lines)))


def test_every_released_command_flag_and_route_is_still_there():
    lines = {line for line in surface.released() if not LINE.fullmatch(line)}
    assert {"POST /v1/chat/completions", "oar-run parse --layout"} < lines
    assert not lines - {*surface.flags(), *surface.routes()}


def test_whatever_is_exported_is_on_the_list():
    new = {*surface.exports(), *surface.flags(), *surface.routes()} - set(surface.released())
    assert not new, "If these are meant to be public, run `python -m tests.compatibility.surface`."


@pytest.mark.parametrize(
    ("now", "fits"),
    [
        ("(a, b=, *, c=)", True),
        ("(a=, b=, d=, *, c=, e=)", True),
        ("(a, b=, **)", True),
        ("(a, b=)", False),
        ("(a, b, *, c=)", False),
        ("(b, a=, *, c=)", False),
        ("(a, *, b=, c=)", False),
        ("(a, b=, *, c=, d)", False),
    ],
)
def test_which_changes_of_signature_are_breaks(now, fits):
    assert accepts(now, "(a, b=, *, c=)") == fits


def test_a_released_path_works_as_a_programs_first_import():
    script = "from oar_builder.vit import Mlp; import oar_runtime.windows; from oar_runtime.documents import markdown"
    finished = python("-c", f"{script}; import oar_recipes.chatml; oar_recipes.chatml.ChatMlProcessor")
    assert (finished.returncode, finished.stderr) == (0, "")
