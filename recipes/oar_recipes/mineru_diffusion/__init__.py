"""MinerU-Diffusion, which takes MinerU's two steps and decodes by block diffusion."""

from oar_runtime.recipe import Recipe

from .. import mineru, random_weights
from .template import TEMPLATE_FILES

TASKS = {task: prompt for task, prompt in mineru.TASKS.items() if task != "image"}

V1 = Recipe(
    name="MinerU-Diffusion-V1-0320-2.5B",
    repo="opendatalab/MinerU-Diffusion-V1-0320-2.5B",
    revision=None,
    modelscope_repo="OpenDataLab/MinerU-Diffusion-V1-0320-2.5B",
    aliases=("MinerU-Diffusion", "MinerU-Diffusion-V1", "MinerU-Diffusion-V1-0320"),
    model_type="mineru_diffusion",
    network=f"{__name__}.network:load",
    processor=f"{__name__}.processor:MinerUDiffusionProcessor",
    optional_files=("generation_config.json", *TEMPLATE_FILES),
    tasks=TASKS,
    licence="MIT",
    verified=random_weights("a cache-free denoising loop over transformers' Qwen3 and Qwen2-VL tower"),
)
RECIPES = (V1,)
