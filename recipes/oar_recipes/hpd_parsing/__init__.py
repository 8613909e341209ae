"""HPD-Parsing, which lists a page's blocks and decodes their contents in parallel branches."""

from oar_runtime.recipe import Recipe

from .. import random_weights

RECIPES = (
    Recipe(
        name="HPD-Parsing",
        repo="PaddlePaddle/HPD-Parsing",
        revision="91de80054c23ab4238e3d7073fa2b83c2a7e301e",
        model_type="internvl_chat",
        network=f"{__name__}.network:load",
        processor=f"{__name__}.processor:HpdParsingProcessor",
        tasks={"page": "document parsing with fork.", "sequential": "document parsing."},
        speculation=("mtp", "lookup"),
        licence="Apache-2.0",
        verified=random_weights("transformers' Qianfan-OCR classes"),
        files=("config.json", "tokenizer.json"),
    ),
)
