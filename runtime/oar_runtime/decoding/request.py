"""A prepared request, and the drafters that it may use."""

from dataclasses import dataclass

from ..devices.base import Device
from ..errors import InputError
from ..options import Options
from ..processor import Processor, Prompt
from .lane import Lane, target_programs
from .speculation.draft_models import DFlashDrafter, HeadDrafter, ModelDrafter, MtpDrafter
from .speculation.drafter import Drafter
from .speculation.lookup import HintDrafter, RepeatDrafter


@dataclass(frozen=True)
class Request:
    prompt: Prompt
    task: str | None  # None for a free prompt
    hint: str | None
    options: Options
    preprocess_seconds: float


def draft_model(device: Device) -> type[ModelDrafter | HeadDrafter] | None:
    """Known by their programs: only a head serves lanes, and only an MTP layer has one for the next token."""
    if "draft" not in device.programs:
        return None
    if "lanes_draft" in device.programs:
        return HeadDrafter
    return MtpDrafter if "draft_next" in device.programs else DFlashDrafter


def check_speculation(device: Device, options: Options) -> None:
    model = draft_model(device)
    offered = ["auto", "off", "lookup", *([model.name] if model else [])]
    if options.speculation not in offered:
        raise InputError(
            f"This {device.artifact.manifest.recipe} engine has no {options.speculation} drafter. "
            f"Set speculation to one of {', '.join(offered)}."
        )
    most = max(target_programs(device)) - 1
    if options.draft_tokens and options.draft_tokens > most:
        raise InputError(f"This engine verifies at most {most} drafts at once. Lower draft_tokens.")


def choose_drafters(lane: Lane, processor: Processor, request: Request, alone: bool) -> list[Drafter]:
    """Best first. A hint that matches beats a draft model, which beats the output's own repeats.

    A draft model with a cache follows the target's features, which are kept only for a sequence that runs alone.
    """
    mode, most = request.options.speculation, max(target_programs(lane.device)) - 1
    model = draft_model(lane.device)
    drafters: list[Drafter] = []
    tokens, wary = min(request.options.draft_tokens or HintDrafter.DEFAULT_TOKENS, most), mode == "auto"
    if request.hint and mode in ("auto", "lookup"):
        drafters.append(HintDrafter(lane, tokens, wary, processor, request.hint))
    usable = model and (alone or model.shares_steps)
    if model and usable and (mode == model.name or (wary and processor.draft_model_pays)):
        drafters.append(model(lane, min(request.options.draft_tokens or model.DEFAULT_TOKENS, most), wary))
    elif mode in ("auto", "lookup"):
        drafters.append(RepeatDrafter(lane, tokens, wary))
    return drafters
