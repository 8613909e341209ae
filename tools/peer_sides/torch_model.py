"""A checkpoint as transformers' `generate` runs it: eagerly, or compiled with a static KV cache."""

import inspect
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
import transformers
from PIL import Image

from . import Answer

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


class TorchModel:
    def __init__(self, folder: Path, device: str, dtype: str, compiler: str | None = None) -> None:
        """`compiler` is a backend of torch.compile, such as inductor."""
        self._image_processor = transformers.AutoImageProcessor.from_pretrained(folder, backend="pil")
        model = transformers.AutoModelForImageTextToText.from_pretrained(folder, dtype=DTYPES[dtype])
        self._model = model.to(device).eval()
        self._model.generation_config = transformers.GenerationConfig()  # none of the checkpoint's penalties
        self._options: dict[str, Any] = {}
        if compiler:
            mode = "reduce-overhead" if compiler == "inductor" else None  # with CUDA graphs
            config = transformers.CompileConfig(backend=compiler, mode=mode)
            config._compile_all_devices = True
            self._options = {"cache_implementation": "static", "compile_config": config}

    def read(
        self,
        image: Image.Image,
        prompt_ids: Sequence[int],
        tokens: int,
        stop_tokens: Sequence[int],
        **options: Any,
    ) -> Answer:
        """Greedy, and timed from the decoded picture to the last token."""
        started, model, ids = time.perf_counter(), self._model, torch.tensor([prompt_ids])
        inputs = {**self._image_processor([image], return_tensors="pt"), "input_ids": ids}
        inputs |= {"attention_mask": torch.ones_like(ids)}
        inputs |= {"mm_token_type_ids": (ids == model.config.image_token_id).int()}
        accepted = inspect.signature(model.forward).parameters
        inputs = {name: value.to(model.device) for name, value in inputs.items() if name in accepted}
        inputs["pixel_values"] = inputs["pixel_values"].to(model.dtype)
        first: list[float] = []

        def note_first_token(ids: Any, scores: Any) -> Any:
            if not first:
                scores[0, 0].item()  # waits for the device
                first.append(time.perf_counter() - started)
            return scores

        with torch.inference_mode(not self._options):  # CUDA graphs cannot update inference tensors later
            output = model.generate(
                **inputs,
                **self._options,
                **options,
                max_new_tokens=tokens,
                use_cache=True,
                eos_token_id=list(stop_tokens),
                pad_token_id=stop_tokens[0],
                logits_processor=[note_first_token],
            )
        token_ids = output[0, len(prompt_ids) :].tolist()
        total = time.perf_counter() - started
        if (
            self._options
            and len(token_ids) > 1
            and not torch._dynamo.utils.counters["stats"]["unique_graphs"]
        ):
            raise RuntimeError("transformers ran this model without compiling it")
        return Answer(len(token_ids), first[0], total, token_ids)

    def peak_device_bytes(self) -> int | None:
        device = self._model.device
        return torch.cuda.max_memory_reserved(device) if device.type == "cuda" else None
