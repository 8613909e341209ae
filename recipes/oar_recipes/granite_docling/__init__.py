"""granite-docling, which reads a whole page as DocTags."""

from oar_runtime.recipe import Recipe

RECIPE = Recipe(
    name="granite-docling-258M",
    aliases=("granite-docling",),
    repo="ibm-granite/granite-docling-258M",
    revision="cfc93c2fafd4b19bc7ea2f4206d4579d0ab9de6a",
    model_type="idefics3",
    network=f"{__name__}.network:load",
    processor=f"{__name__}.processor:GraniteDoclingProcessor",
    tasks={
        "page": "Convert this page to docling.",
        "text": "Convert this page to docling.",
        "table": "Convert table to OTSL.",
        "formula": "Convert formula to LaTeX.",
        "code": "Convert code to text.",
        "chart": "Convert chart to table.",
    },
    speculation=("lookup",),
    licence="Apache-2.0",
    verified="real weights against transformers on the CPU; random weights on simulated CUDA",
)
