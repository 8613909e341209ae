"""The public surface as lines of text. `python -m tests.compatibility.surface` adds the new ones to released.txt."""

import ast
import dataclasses
import importlib
import inspect
from pathlib import Path
from unittest import mock

import click

RELEASED = Path(__file__).with_name("released.txt")
EXPORTING = ("oar_runtime", "oar_runtime.documents", "oar_plugins")


def parameters(function):
    """As `(a, b=, *, c=, **)`: the names, their order, and which have defaults."""
    words = []
    for parameter in inspect.signature(function).parameters.values():
        if parameter.kind == parameter.KEYWORD_ONLY and not {"*", "*args"} & set(words):
            words.append("*")
        starred = {parameter.VAR_POSITIONAL: "*args", parameter.VAR_KEYWORD: "**"}
        words.append(
            starred.get(parameter.kind, parameter.name + "=" * (parameter.default is not parameter.empty))
        )
    return f"({', '.join(words)})"


def members(cls):
    """The public attributes that a class defines itself."""
    names = [*vars(cls), *inspect.get_annotations(cls)]
    return [name for name in dict.fromkeys(names) if not name.startswith("_") or name == "__call__"]


def describe(module, name):
    """A line for the object, and one for each member of a class."""
    value = getattr(importlib.import_module(module), name)
    if not (inspect.isclass(value) and value.__module__.startswith("oar_")):
        return [f"{module}:{name}{parameters(value) if inspect.isfunction(value) else ''}"]
    constructed = dataclasses.is_dataclass(value) or hasattr(value, "_fields") or "__init__" in vars(value)
    lines = [f"{module}:{name}{parameters(value) if constructed else ''}"]
    for member in members(value):
        found = getattr(value, member, None)
        is_method = inspect.isfunction(found) or inspect.ismethod(found)
        lines.append(f"{module}:{name}.{member}{parameters(found) if is_method else ''}")
    return lines


def defined_names(module):
    nodes = ast.parse(inspect.getsource(importlib.import_module(module))).body
    names = [node.name for node in nodes if isinstance(node, (ast.FunctionDef, ast.ClassDef))]
    targets = (t for node in nodes for t in getattr(node, "targets", [getattr(node, "target", None)]))
    names += [target.id for target in targets if isinstance(target, ast.Name)]
    return [name for name in names if not name.startswith("_") and name != "log"]


def exports():
    names = ((module, name) for module in EXPORTING for name in importlib.import_module(module).__all__)
    return [line for module, name in names for line in describe(module, name)]


def flags():
    from oar_builder.cli import main as oar_build
    from oar_runtime.cli.main import main as oar_run

    def walk(words, command):
        yield words
        for option in (each for each in command.params if isinstance(each, click.Option)):
            for flag in option.opts + option.secondary_opts:
                yield f"{words} {flag}"
                yield from (f"{words} {flag} {choice}" for choice in getattr(option.type, "choices", ()))
        for name in getattr(command, "commands", ()):
            yield from walk(f"{words} {name}", command.get_command(None, name))

    return [*walk("oar-build", oar_build), *walk("oar-run", oar_run)]


def routes():
    from oar_runtime.server.app import create_app

    app = create_app(mock.MagicMock(), loopback=True)
    return [f"{method} {route.path}" for route in app.routes for method in route.methods]


def released():
    return RELEASED.read_text("utf-8").splitlines()


if __name__ == "__main__":
    RELEASED.write_text(
        "".join(f"{line}\n" for line in sorted({*released(), *exports(), *flags(), *routes()}))
    )
