"""LightOnOCR 2 and 3, which read a whole page as Markdown."""

from collections.abc import Mapping

from oar_runtime.recipe import Recipe

from .. import random_weights

PLAIN = {"page": ""}  # the image alone
GROUNDED = {"text": "", "page": "grounding", "grounding": "grounding"}

# Both model types are other publishers', and shared between versions: a folder needs --recipe.
_NETWORKS = {"mistral3": f"{__name__}.network:load", "qwen3_5": "oar_recipes.common.networks.qwen3_5:load"}


def _recipe(version: str, revision: str, model_type: str, processor: str, tasks: Mapping[str, str]) -> Recipe:
    return Recipe(
        name=f"LightOnOCR-{version}",
        repo=f"lightonai/LightOnOCR-{version}",
        revision=revision,
        model_type=model_type,
        network=_NETWORKS[model_type],
        processor=f"{__name__}.processor:{processor}",
        tasks=tasks,
        speculation=("lookup",),
        licence="Apache-2.0",
        verified=random_weights(),
        files=("config.json", "tokenizer.json"),
        optional_files=(
            *("preprocessor_config.json", "processor_config.json"),  # either holds the image settings
            *("generation_config.json", "chat_template.jinja"),
        ),
    )


RECIPES = (
    _recipe("2-1B", "c97bd377f04481830395218fa8951df9deaba756", "mistral3", "PixtralProcessor", PLAIN),
    _recipe(
        "3-1B", "23d544085c886bbdace647bcfab91203299417e2", "mistral3", "GroundedPixtralProcessor", GROUNDED
    ),
    _recipe("3-0.8B", "36d8636925327c671bd8e479c517a004f7566bd9", "qwen3_5", "QwenProcessor", GROUNDED),
    _recipe("3-4B", "b71010f095dc3735de7ee6b9969bff8f8f50b39a", "qwen3_5", "QwenProcessor", GROUNDED),
)
