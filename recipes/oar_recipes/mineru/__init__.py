"""MinerU2.5, which first lists a page's regions and then reads each crop."""

from oar_runtime.recipe import Recipe

from .. import random_weights

TASKS = {
    "text": "\nText Recognition:",
    "table": "\nTable Recognition:",
    "formula": "\nFormula Recognition:",
    "layout": "\nLayout Detection:",
    "image": "\nImage Analysis:",
    "page": "\nText Recognition:",
}


def _recipe(release: str, revision: str, licence: str, *aliases: str) -> Recipe:
    return Recipe(
        name=f"MinerU2.5-{release}-1.2B",
        repo=f"opendatalab/MinerU2.5-{release}-1.2B",
        revision=revision,
        modelscope_repo=f"OpenDataLab/MinerU2.5-{release}-1.2B",
        aliases=(f"MinerU2.5-{release}", *aliases),
        model_type="qwen2_vl",  # stock, and the same for both releases: a folder needs --recipe
        network=f"{__name__}.network:load",
        processor=f"{__name__}.processor:MinerUProcessor",
        tasks=TASKS,
        speculation=("lookup",),
        licence=licence,
        verified=random_weights(),
    )


V2509 = _recipe("2509", "879e58bdd9566632b27a8a81f0e2961873311f67", "AGPL-3.0", "MinerU2.5")
PRO_2605 = _recipe("Pro-2605", "bff20d4ae2bf202df9f45284b4d43681555a97ed", "Apache-2.0", "MinerU2.5-Pro")
RECIPES = (V2509, PRO_2605)
