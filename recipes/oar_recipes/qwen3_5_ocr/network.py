"""The two stock Qwen3.5 models, each with limits that hold its largest image and its longest answer."""

from dataclasses import replace

from oar_builder.checkpoint import Checkpoint
from oar_builder.programs.model import Limits, VisionLanguageModel
from oar_recipes.common.networks import qwen3_5


def load_ovis(checkpoint: Checkpoint) -> VisionLanguageModel:
    return replace(qwen3_5.load(checkpoint), default_limits=Limits(25600, 8100))


def load_xiaomi(checkpoint: Checkpoint) -> VisionLanguageModel:
    return replace(qwen3_5.load(checkpoint), default_limits=Limits(21504, 4096))
