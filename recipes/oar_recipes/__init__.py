"""A folder for each model family: network.py builds it, and processor.py and pages.py run it."""

from oar_runtime.compat import keep, moved

keep({**moved("oar_recipes", "oar_recipes.common", "bracketed chatml qwen3_vl tiles")})
keep({"oar_recipes.common.windows:most_packs": "oar_recipes.common.windows:max_packs"})


def random_weights(oracle: str = "transformers") -> str:
    """The `verified` of a recipe that has not run with its real weights."""
    return f"random weights against {oracle}, on the CPU and simulated CUDA"
