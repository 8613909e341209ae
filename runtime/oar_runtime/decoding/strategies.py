"""Which way of decoding a model needs."""

from ..devices.base import Device
from ..processor import Processor
from .diffusion import DiffusionSequence
from .forking import ForkingSequence
from .sequence import Sequence


def sequence_type(device: Device, processor: Processor) -> type[Sequence]:
    """Block diffusion, fork decoding or plain autoregression."""
    if device.capabilities.unmask:
        return DiffusionSequence
    return ForkingSequence if processor.fork_tokens else Sequence
