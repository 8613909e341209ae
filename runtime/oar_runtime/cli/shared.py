"""The flags that every `oar-run` command shares: which engine, on which device, generating how."""

import functools
from collections.abc import Callable
from dataclasses import Field, dataclass, fields
from pathlib import Path
from typing import Any

import click

from ..building import built
from ..config import read_text
from ..devices import DEVICE_NAMES
from ..devices.base import KERNEL_CHOICES
from ..engine import Engine
from ..errors import InputError
from ..options import SPECULATION, Options
from ..structured_output.schemas import MAX_TEXT, parse_schema


@dataclass(frozen=True)
class Setup:
    """The values of those flags."""

    engine: str | Path | None  # a string may be a URL or a repository
    model: str | None
    recipe: str | None
    device: str
    graph: bool
    rounding: bool
    options: dict[str, Any]  # only those that were given, so that the recipe's defaults hold
    lanes: int | None = None
    kernels: str = "auto"
    threads: int | None = None

    def request(self, task: str | None, prompt: str | None) -> dict[str, Any]:
        if task is not None and prompt is not None:
            raise click.UsageError("A task stands for a prompt. Give --task or --prompt, not both.")
        return {"task": task, "prompt": prompt, **self.options}

    def load(self, *, image_cache: bool = True) -> Engine:
        path = self.engine or built(self.model or "", self.recipe)
        return Engine.load(
            path,
            self.device,
            graph=self.graph,
            rounding=self.rounding,
            lanes=self.lanes,
            kernels=self.kernels,
            threads=self.threads,
            image_cache=image_cache,
        )


def _token_ids(context: click.Context, parameter: click.Parameter, text: str | None) -> list[int] | None:
    try:
        return None if text is None else [int(token) for token in text.replace(",", " ").split()]
    except ValueError:
        raise click.BadParameter(f"{text!r} is not a list of token ids. Write it as 5,17,204.") from None


def schema_file(
    context: click.Context, parameter: click.Parameter, path: str | None
) -> dict[str, Any] | None:
    """The JSON schema in a flag's file."""
    try:
        return None if path is None else parse_schema(read_text(Path(path), MAX_TEXT), path)
    except InputError as error:
        raise click.BadParameter(str(error)) from None


def _generation_flag(option: Field[Any]) -> Callable[..., Any]:
    """An option's flag, whose value is None unless it is given."""
    flag, kind = option.name.replace("_", "-"), option.metadata["rule"].type
    turns_off = option.default is True
    forms: dict[type, dict[str, Any]] = {
        bool: {"flag_value": not turns_off, "default": None},
        list: {"metavar": "ID,ID", "callback": _token_ids},
        tuple: {"metavar": "TEXT", "multiple": True, "callback": lambda _, __, texts: texts or None},
        dict: {"metavar": "FILE", "callback": schema_file},
        str: {"type": click.Choice(SPECULATION) if option.name == "speculation" else str},
    }
    spelling = f"--no-{flag}" if turns_off else f"--{flag}"
    return click.option(
        spelling, option.name, help=option.metadata["help"], **forms.get(kind, {"type": kind})
    )


_FLAGS = [
    click.option("--engine", metavar="DIR|PACK|REPO|URL", help="A compiled artifact."),
    click.option("--model", metavar="NAME|REPO|DIR", help="A model to build once and keep in the cache."),
    click.option("--recipe", metavar="NAME", help="For a --model folder whose config does not identify it."),
    click.option("--device", default="auto", show_default=True, metavar=DEVICE_NAMES),
    click.option("--threads", type=int, help="For a CPU device.  [default: the cores that it may use]"),
    click.option(
        "--lanes", type=int, help="Requests that share a step.  [default: as many as fit, up to 16]"
    ),
    click.option(
        "--kernels",
        type=click.Choice(KERNEL_CHOICES),
        default="auto",
        show_default=True,
        help="Which steps decode. auto checks and times both once for each GPU, and takes fused on openvino.",
    ),
    click.option("--no-graph", is_flag=True, help="Launch CUDA steps one by one."),
    click.option(
        "--rounding", is_flag=True, help="On the CPU, round to the artifact's dtype as a GPU would."
    ),
    *map(_generation_flag, fields(Options)),
]


def engine_options(command: Callable[..., Any]) -> Callable[..., Any]:
    """Adds the flags, and passes them as one keyword argument, `setup: Setup`."""

    @functools.wraps(command)
    def wrapper(**given: Any) -> Any:
        engine, model = given.pop("engine"), given.pop("model")
        if bool(engine) == bool(model):  # an empty one is often a shell variable that was not set
            raise click.UsageError(
                "Give either --model NAME or --engine DIR. `oar-build models` lists the names."
            )
        if engine and given["recipe"]:
            raise click.UsageError("A compiled engine knows its recipe. Leave out --recipe.")
        options = {
            field.name: value for field in fields(Options) if (value := given.pop(field.name)) is not None
        }
        setup = Setup(
            engine or None,
            model,
            given.pop("recipe"),
            given.pop("device"),
            not given.pop("no_graph"),
            given.pop("rounding"),
            options,
            given.pop("lanes"),
            given.pop("kernels"),
            given.pop("threads"),
        )
        return command(setup=setup, **given)

    return functools.reduce(lambda decorated, flag: flag(decorated), reversed(_FLAGS), wrapper)
