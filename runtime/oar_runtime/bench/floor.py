"""The bytes that a plain decode step cannot avoid reading: its weights and the live KV cache."""

import functools
from dataclasses import dataclass

from ..artifact import Artifact
from ..artifact.capabilities import Capabilities
from ..artifact.program import LaunchKernel, RunEngine

_GROWTH = {"bf16": 2, "fp16": 2, "int8": 4, "fp8": 4}  # the cpu device holds these as float32


@dataclass(frozen=True)
class StepBytes:
    weights: int
    cache_per_token: int

    @classmethod
    def of(cls, artifact: Artifact, *, on_cpu: bool, dtype: str | None = None) -> "StepBytes":
        """`on_cpu` is for the `cpu` device, which widens weights. `dtype` is the type that a device computes in."""
        programs, specs = artifact.manifest.programs, artifact.specs
        program = programs[Capabilities.of(programs).plain_step]
        lookups = functools.cache(lambda engine: artifact.network(engine).lookups())
        weights, cache = program.weight_bytes - program.copied_bytes, 0
        for step in program.steps:
            if isinstance(step, LaunchKernel):
                for param, view in zip(step.plugin.params, step.args, strict=True):
                    spec = specs[view.buffer]
                    widened = on_cpu and _GROWTH.get(spec.dtype) == 2  # a twin takes codes as they are
                    if param.name in ("keys", "values"):
                        cache += spec.row_bytes * (
                            _GROWTH.get(spec.dtype, 1) if on_cpu or dtype == "fp32" else 1
                        )
                    elif widened and view.buffer in artifact.weights and not param.lookup:
                        weights += round(spec.nbytes * param.share)
            elif isinstance(step, RunEngine) and on_cpu:
                read = [view.buffer for i, view in enumerate(step.inputs) if i not in lookups(step.engine)]
                stored = [specs[name] for name in read if name in artifact.weights]
                weights += sum(spec.nbytes * (_GROWTH.get(spec.dtype, 1) - 1) for spec in stored)
        return cls(weights, cache)

    def mean(self, prompt_tokens: int, tokens: int) -> float:
        """The mean bytes a step over a request, whose KV cache grows by a row for each token."""
        return self.weights + self.cache_per_token * (prompt_tokens + tokens / 2)
