"""The layout detectors PP-DocLayoutV2 and V3, and their labels."""

from oar_runtime.recipe import Recipe

from .. import random_weights

# The classes, by id. The published config gives several ids the same name; these are distinct.
LABELS = (
    "abstract",
    "algorithm",
    "aside_text",
    "chart",
    "content",
    "display_formula",
    "doc_title",
    "figure_title",
    "footer",
    "footer_image",
    "footnote",
    "formula_number",
    "header",
    "header_image",
    "image",
    "inline_formula",
    "number",
    "paragraph_title",
    "reference",
    "reference_content",
    "seal",
    "table",
    "text",
    "vertical_text",
    "vision_footnote",
)


def _recipe(version: int, revision: str) -> Recipe:
    return Recipe(
        name=f"PP-DocLayoutV{version}",
        repo=f"PaddlePaddle/PP-DocLayoutV{version}_safetensors",
        revision=revision,
        model_type=f"pp_doclayout_v{version}",
        network=f"{__name__}.network:DocLayoutV{version}",
        processor=f"{__name__}.processor:V{version}Processor",
        tasks={"layout": ""},
        is_detector=True,
        labels=LABELS,
        files=("config.json", "preprocessor_config.json"),
        optional_files=(),
        licence="Apache-2.0",
        verified=random_weights(),
    )


V2 = _recipe(2, "880e8971b88938518611c54fc0f59ad57849c9d4")
V3 = _recipe(3, "97d101e6db2642e162a1d05392d1b0231c91033e")
RECIPES = (V2, V3)
