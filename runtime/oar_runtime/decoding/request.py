"""A prepared request, and the drafters that it may use."""

from dataclasses import dataclass

from ..artifact.capabilities import DraftModel
from ..devices.base import Device
from ..errors import InputError
from ..options import Options
from ..processor import Processor, Prompt
from .lane import Lane
from .speculation.draft_models import DFlashDrafter, HeadDrafter, ModelDrafter, MtpDrafter
from .speculation.drafter import Drafter
from .speculation.lookup import HintDrafter, RepeatDrafter

DRAFT_MODELS: dict[DraftModel | None, type[ModelDrafter | HeadDrafter]] = {
    "mtp": MtpDrafter,
    "dflash": DFlashDrafter,
    "head": HeadDrafter,
}


@dataclass(frozen=True)
class Request:
    """A tokenized prompt with its preprocessed images and checked options, from `Engine.prepare`."""

    prompt: Prompt
    text: str  # of the task or the free prompt, before the chat template
    task: str | None  # None for a free prompt
    hint: str | None
    options: Options
    preprocess_seconds: float


def check_speculation(device: Device, options: Options) -> None:
    """Refuses a drafter or a number of drafts that the artifact does not have."""
    model = DRAFT_MODELS.get(device.capabilities.draft_model)
    offered = ["auto", "off", "lookup", *([model.name] if model else [])]
    if options.speculation not in offered:
        raise InputError(
            f"This {device.artifact.manifest.recipe} engine has no {options.speculation} drafter. "
            f"Set speculation to one of {', '.join(offered)}."
        )
    max_drafts = device.capabilities.max_drafts
    if options.draft_tokens and options.draft_tokens > max_drafts:
        raise InputError(f"This engine verifies at most {max_drafts} drafts at once. Lower draft_tokens.")


def choose_drafters(lane: Lane, processor: Processor, request: Request, alone: bool) -> list[Drafter]:
    """The request's drafters, best first: a hint, then a draft model or else the output's own repeats.

    A draft model with a KV cache follows the target's features, which are kept only for a sequence that runs alone.
    """
    mode, max_drafts = request.options.speculation, lane.device.capabilities.max_drafts
    model = DRAFT_MODELS.get(lane.device.capabilities.draft_model)
    drafters: list[Drafter] = []
    tokens, conservative = (
        min(request.options.draft_tokens or HintDrafter.DEFAULT_TOKENS, max_drafts),
        mode == "auto",
    )
    if request.hint and mode in ("auto", "lookup"):
        drafters.append(HintDrafter(lane, tokens, conservative, processor, request.hint))
    usable = model and (alone or model.batchable)
    if model and usable and (mode == model.name or (conservative and processor.draft_model_pays)):
        drafters.append(
            model(lane, min(request.options.draft_tokens or model.DEFAULT_TOKENS, max_drafts), conservative)
        )
    elif mode in ("auto", "lookup"):
        drafters.append(RepeatDrafter(lane, tokens, conservative))
    return drafters
