"""A request's intermediate values, for comparing it with another implementation."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ..devices.base import Device
from ..options import Options
from ..processor import Prompt
from .lane import Lane


@dataclass(frozen=True)
class Trace:
    """The values of a teacher-forced run."""

    prompt_ids: list[int]
    token_ids: list[int]  # what the model chose at each step
    logits: np.ndarray  # [step, vocabulary]
    image_rows: np.ndarray


def trace(device: Device, prompt: Prompt, forced: Sequence[int]) -> Trace:
    """Runs a prompt with teacher forcing: each step goes on from `forced`, whatever the model chose."""
    logits, chosen = [], []
    with device.active():
        lane = Lane(device, prompt, len(prompt.ids) + len(forced), Options().for_device([]))
        lane.upload(batched=False)
        for stage in (lane.encode_images(), lane.prefill()):
            list(stage)
        taken = prompt.image_rows[prompt.image_rows >= 0]
        image_rows = device.read("image_rows", len(taken))[taken].astype(np.float32)
        for step, token in enumerate(forced):
            device.run("decode" if step else "head")
            logits.append(device.read("logits", 1))
            chosen += lane.collect()
            device.write("history", np.array([token]), at=len(lane.tokens) - 1)
    return Trace(prompt.ids.tolist(), chosen, np.concatenate(logits), image_rows)
