"""Which way of decoding a model needs."""

from ..devices.base import Device
from ..processor import Processor
from .diffusion import DiffusionJob
from .forking import ForkingJob
from .sequence import Job


def job_type(device: Device, processor: Processor) -> type[Job]:
    if "denoise" in device.programs:
        return DiffusionJob
    return ForkingJob if processor.fork_tokens else Job
