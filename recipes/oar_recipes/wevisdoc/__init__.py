"""WeVisDoc, which is built on Qwen3-VL and reads a whole page as Markdown."""

from oar_runtime.recipe import Recipe

from .. import random_weights


def _recipe(size: str, revision: str) -> Recipe:
    return Recipe(
        name=f"WeVisDoc-{size}",
        repo=f"tencent/WeVisDoc-{size}",
        revision=revision,
        model_type="qwen3_vl",  # stock, and the same for both sizes: a folder needs --recipe
        network=f"{__name__}.network:load",
        processor=f"{__name__}.processor:WeVisDocProcessor",
        tasks={"page": "Convert this document image to Markdown."},
        speculation=("lookup",),
        licence="Apache-2.0" if size == "4B" else "not checked",
        verified=random_weights(),
    )


RECIPES = (
    _recipe("2B", "86ecb7330566296b695d4f91aea807a260cc84a7"),
    _recipe("4B", "1754bfa79ba1a6e24aacc001da2e7bb39b9fbc34"),
)
