"""Compiles checkpoints to artifacts. docs/architecture.md shows the way around."""

from oar_runtime.compat import keep, moved

keep(
    {
        **moved("oar_builder", "oar_builder.checkpoint", "source prompt_check"),
        **moved("oar_builder", "oar_builder.trt", "backend build_log readback replay segment"),
        **moved("oar_builder", "oar_builder.graph", "tensor weight program blueprint quantize"),
        **moved("oar_builder", "oar_builder.nn", "decoder vit tower experts recurrence spatial"),
        "oar_builder.cache": "oar_builder.nn.kv_cache",
        "oar_builder.nn.kv_cache:Cache": "oar_builder.nn.kv_cache:KvCache",
        "oar_builder.nn.decoder:Qwen3Layer": "oar_builder.nn.decoder:QkNormLayer",
        "oar_builder.nn.tower:MOST_SCORES": "oar_builder.nn.tower:MAX_SCORES",
        "oar_builder.programs.dflash:LARGEST_BLOCK": "oar_builder.programs.dflash:MAX_BLOCK_SIZE",
        "oar_builder.programs.model:LEAST_RING": "oar_builder.programs.model:MIN_RING",
        **moved("oar_builder", "oar_builder.programs", "model sequences mtp dflash draft_head diffusion"),
        **moved("oar_builder", "oar_builder.artifact", "compile publish pack rebuild summary"),
        "oar_builder.housekeeping": "oar_builder.artifact.engine_cache",
        **moved("oar_builder", "oar_builder.verify", "comparison reference"),
        **moved(
            "oar_builder", "oar_recipes.common.networks", "qwen2_vl qwen2_5_vl qwen3_vl qwen3_5 dots_vit"
        ),
    }
)
