"""Renders a checkpoint's chat template. It is code that someone else wrote, so it runs in a sandbox."""

from collections.abc import Mapping, Sequence


def render_chat(template: str, messages: Sequence[Mapping[str, object]], **settings: object) -> str:
    """The prompt, as transformers would render it. A template can raise any exception."""
    from jinja2.sandbox import ImmutableSandboxedEnvironment

    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    return environment.from_string(template).render(messages=messages, add_generation_prompt=True, **settings)
