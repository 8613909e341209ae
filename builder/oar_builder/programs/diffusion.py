"""A model that writes a block of tokens at a time, by denoising masks, and its programs."""

from dataclasses import dataclass, field, replace

import numpy as np

from oar_plugins import Argmax, Sample
from oar_plugins.diffusion import StageDenoise, Unmask
from oar_runtime.artifact.program import ALIGNMENT, Spec
from oar_runtime.errors import InputError

from ..graph.blueprint import Blueprint
from ..graph.program import ProgramBuilder
from ..graph.tensor import Tensor, concat
from ..graph.weight import Weight
from ..nn.kv_cache import KvCache
from .model import Limits, VisionLanguageModel
from .sequences import declare_sequences, sequences


@dataclass(frozen=True)
class BlockDiffusionModel(VisionLanguageModel):
    """A block diffusion model. Attention is causal between blocks and full within one, in the prompt too.

    Row i predicts token i.
    """

    block: int = field(kw_only=True)
    mask_token: int = field(kw_only=True)

    def limits(
        self, max_context: int | None, max_image_tokens: int | None, prefill_chunk: int | None
    ) -> Limits:
        limits = super().limits(max_context, max_image_tokens, prefill_chunk)
        if limits.max_context < 2 * self.block:
            raise InputError(f"--max-context must be at least {2 * self.block}, which is two blocks.")
        return replace(limits, prefill_chunk=max(1, limits.prefill_chunk // self.block) * self.block)

    def define(self, blueprint: Blueprint, limits: Limits) -> None:
        storage, config = blueprint.storage, self.decoder.config
        # Blocks are counted back from the prompt's end, so a chunk may start at any row of the KV cache.
        if Spec(storage.dtype, (config.num_key_value_heads, config.head_dim)).nbytes % ALIGNMENT:
            raise InputError(
                f"Block diffusion needs a token's keys to take a multiple of {ALIGNMENT} bytes. "
                "Use the config that was published with the model."
            )
        declare_sequences(storage, limits.max_context, 1)
        storage.declare("prefill.visible", "int32", limits.prefill_chunk)
        storage.declare("logits", "fp32", self.block, config.vocab_size)
        cache = self.define_prefill(blueprint, limits, most_past=limits.max_context - 1)
        with blueprint.fusing(), blueprint.program("denoise") as program:
            state, options, history, _ = sequences(program, 1)
            tokens, rows = program.call(StageDenoise(self.block), state, history)
            x, _ = self.decoder(self.decoder.embed(tokens), cache.step(rows))
            logits = self.decoder.logits(x.narrow(0, 0, self.block))
            program.write(logits, "logits")
            chosen = program.call(Argmax(*logits.shape), logits)
            confidences = program.call(Sample(*logits.shape), state, options, logits, *chosen)
            program.call(Unmask(self.block, self.mask_token), *chosen, *confidences, options, state, history)

    def prefill_mask(self, program: ProgramBuilder, cache: KvCache) -> Tensor:
        slots = Weight("slots", (cache.capacity,), lambda: np.arange(cache.capacity), "int32")
        program.weight(slots)
        new = program.read("prefill.positions", "rows").reshape(-1)
        keys = concat([program.read(slots.name, "past"), new], 0)
        return keys.reshape(1, 1, 1, -1) < program.read("prefill.visible", "rows").reshape(1, 1, -1, 1)
