"""The text around a prompt's image and task. It has no second source, so the checkpoint's template decides."""

import re
from pathlib import Path

from oar_runtime.config import Config, read_text
from oar_runtime.errors import InputError
from oar_runtime.processor.chat_template import render_chat

TEMPLATE_FILES = ("chat_template.jinja", "chat_template.json", "tokenizer_config.json")
_TASK = "\nText Recognition:"


def frame(folder: Path, system: str, image: str) -> tuple[str, str, str]:
    """What comes before the images, between them and the task, and after the task."""
    for name in TEMPLATE_FILES:
        if template := _read(folder / name):
            prompt = _render(name, template, system)
            if parts := re.fullmatch(f"(.*?){re.escape(image)}(.*?){_TASK}(.*)", prompt, re.DOTALL):
                return parts[1], parts[2], parts[3]
            raise _unusable(name, f"it gives {prompt[:200]!r}, which lacks the image or the task")
    return f"<|im_start|>system{system}<|im_end|><|im_start|>user", "", "<|im_end|><|im_start|>assistant"


def _read(path: Path) -> object:
    if not path.is_file():
        return None
    return read_text(path) if path.suffix == ".jinja" else Config.read(path).get("chat_template", None)


def _render(name: str, template: object, system: str) -> str:
    messages = [
        {"role": "system", "content": [{"type": "text", "text": system}]},
        {"role": "user", "content": [{"type": "image"}, {"type": "text", "text": _TASK}]},
    ]
    if not isinstance(template, str):
        raise _unusable(name, "it is not text")
    try:
        return render_chat(template, messages)
    except Exception as error:  # a template can fail in any way
        raise _unusable(name, str(error)) from error


def _unusable(name: str, reason: str) -> InputError:
    return InputError(f"The chat template in {name} cannot be used: {reason}. Restore the published file.")
