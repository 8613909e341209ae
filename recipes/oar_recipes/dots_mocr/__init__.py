"""dots.mocr, which reads a whole page as a list of layout records."""

from oar_runtime.recipe import Recipe

from .. import random_weights
from .prompts import GROUNDING, TASKS

__all__ = ["GROUNDING", "RECIPE", "RECIPES", "TASKS"]

RECIPE = Recipe(
    name="dots.mocr",
    repo="rednote-hilab/dots.mocr",
    revision="e539fbb52280393adc081b289ec597430a0f9031",
    aliases=("dots-mocr", "dots-studio/dots.mocr"),
    model_type="dots_ocr",
    network=f"{__name__}.network:load",
    processor=f"{__name__}.processor:DotsProcessor",
    tasks=TASKS,
    speculation=("lookup",),
    licence="dots.mocr License Agreement",
    verified=random_weights("a composition of transformers' classes"),
)
RECIPES = (RECIPE,)
