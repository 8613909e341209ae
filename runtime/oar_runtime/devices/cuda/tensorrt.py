"""TensorRT's runtime. No other module of the runtime imports TensorRT."""

import importlib
import logging
import os
import re
from collections import deque
from collections.abc import Sequence
from functools import cache
from typing import Any

from ...artifact import Artifact
from ...errors import ArtifactError, DeviceError, InputError, install_command
from ...files import write_atomically
from ...home import runtime_cache_folder
from . import suitability
from .driver import GpuInfo, OutOfMemoryError, cuda_version

log = logging.getLogger("oar")

LIBRARIES = {"rtx": ("tensorrt_rtx", "TensorRT-RTX"), "tensorrt": ("tensorrt", "TensorRT")}
# TensorRT's calls return only None or False, so its log is all that tells a lack of memory from the rest.
_NO_MEMORY = re.compile(r"out.?of.?memory|FAILED_ALLOCATION|INSUFFICIENT_GPU_MEMORY|CUDA error 2\b", re.I)


def import_library(backend: str) -> Any:
    """Imports a backend's TensorRT module, or raises a DeviceError that says how to install it."""
    module, title = LIBRARIES[backend]
    try:
        return importlib.import_module(module)
    except (ImportError, OSError) as error:
        remedy = install_command() if backend == "rtx" else install_command("tensorrt")
        raise DeviceError(f"{title} cannot be imported ({error}). Install it with {remedy}.") from error


@cache
def shared_logger(interface: Any) -> Any:
    """The one logger of building and running, since TensorRT keeps the first that it is given."""

    class Logger(interface):
        def __init__(self) -> None:
            super().__init__()
            self.errors: deque[str] = deque(maxlen=4)
            self.listener: Any = None

        def log(self, severity: Any, message: str) -> None:
            if self.listener:
                self.listener(severity, message)
            elif int(severity) <= int(interface.ERROR):
                self.errors.append(message)
            elif severity == interface.WARNING:
                log.warning("TensorRT: %s", message)

    return Logger()


def _reason(logger: Any, failure: str, diagnostics: str = "") -> str:
    """Why a call has just failed; raises if it was for memory. The cause is often not the last error logged."""
    errors, logger.errors = logger.errors, deque(maxlen=logger.errors.maxlen)
    reason = diagnostics or "; ".join(dict.fromkeys(errors)) or "no reason given"
    if _NO_MEMORY.search(reason):
        raise OutOfMemoryError(f"{failure}: {reason}")
    return reason


def _failure(logger: Any, action: str) -> DeviceError:
    failure = f"TensorRT could not {action}"
    return DeviceError(f"{failure}: {_reason(logger, failure)}. Run `oar-run doctor` on this machine.")


class Plans:
    """An artifact's engines on one GPU. Needs the GPU's context to be current.

    No local variable holds one of TensorRT's objects: an error's traceback would keep it past `close`.
    """

    def __init__(self, artifact: Artifact, gpu: GpuInfo) -> None:
        self._artifact, self._gpu = artifact, gpu
        backend = artifact.manifest.backend["name"]
        self._rtx, self._title = backend == "rtx", LIBRARIES[backend][1]
        self._trt = import_library(backend)
        suitability.check_version(artifact, self._title, self._trt.__version__)
        self._logger = shared_logger(self._trt.ILogger)
        self._runtime: Any = None
        self._cache: Any = None
        self._engines: dict[str, Any] = {}
        self._configs: dict[tuple[str, str], Any] = {}
        self._specialize = os.environ.get("OAR_SPECIALIZE", "buckets").upper()
        if self._specialize not in ("BUCKETS", "NONE", "LAZY", "EAGER"):
            raise InputError(
                f"OAR_SPECIALIZE is {self._specialize.lower()!r}. Set it to buckets, none, lazy or eager."
            )
        self._contexts: list[Context] = []
        name = f"{artifact.manifest.key}-{''.join(filter(str.isalnum, gpu.name))}-{gpu.driver}"
        self.cache_file = runtime_cache_folder() / name
        self._cached = b""

    @property
    def takes_buckets(self) -> bool:
        """Whether a few sizes get kernels of their own. Classic TensorRT fixes its kernels when it builds."""
        return self._rtx and self._specialize == "BUCKETS"

    def load(self) -> int:
        """Deserialises the engines, and returns the scratch bytes that the largest needs."""
        self._logger.errors.clear()
        try:
            self._runtime = self._trt.Runtime(self._logger)
        except TypeError:  # how pybind11 reports a factory that returned null
            raise _failure(self._logger, f"start on {self._gpu}") from None
        for name in self._artifact.manifest.engines:
            plan = self._artifact.plan(name)
            if self._rtx:
                self._check_validity(plan)
            self._engines[name] = self._runtime.deserialize_cuda_engine(plan)
            if self._engines[name] is None:
                raise self._refusal()
        return max(int(engine.device_memory_size_v2) for engine in self._engines.values())

    def context(self, name: str, *, for_buckets: bool = False) -> "Context":
        """A context with no scratch of its own. RTX compiles its kernels here, or finds them in the kernel cache.

        One `for_buckets` also compiles for each new shape, so it must meet no others than those warmed up.
        """
        # LAZY is no default, since it swaps kernels in the background and so changes a request's rounding.
        choice = ("EAGER" if for_buckets else "NONE") if self.takes_buckets else self._specialize
        strategy = self._trt.ExecutionContextAllocationStrategy.USER_MANAGED
        if self._rtx and (name, choice) not in self._configs:
            self._configs[name, choice] = self._runtime_config(name, strategy, choice)
        context = self._engines[name].create_execution_context(self._configs.get((name, choice), strategy))
        if context is None:
            raise _failure(self._logger, f"prepare an engine on {self._gpu}")
        self._contexts.append(Context(context, self._logger, self._rtx))
        return self._contexts[-1]

    def save_cache(self) -> None:
        if self._cache is None or (blob := self._cache.serialize()) is None:
            return
        if (data := bytes(blob)) != self._cached:
            try:
                write_atomically(self.cache_file, data)
                self._cached = data
            except OSError as error:
                log.warning("Compiled kernels were not kept (%s). Set OAR_HOME to a writable folder.", error)

    def close(self) -> None:
        """TensorRT's objects go when their last reference does, and each must go before what made it."""
        for context in self._contexts:
            context.close()
        self._configs.clear()
        self._cache = None
        self._engines.clear()
        self._runtime = None

    def _runtime_config(self, name: str, strategy: Any, choice: str) -> Any:
        config = self._engines[name].create_runtime_config()
        config.set_execution_context_allocation_strategy(strategy)
        strategies = self._trt.DynamicShapesKernelSpecializationStrategy
        config.dynamic_shapes_kernel_specialization_strategy = getattr(strategies, choice)
        if self._cache is None:
            self._cache = config.create_runtime_cache()
            try:
                self._cached = self.cache_file.read_bytes()
            except OSError:
                self._cached = b""
            if self._cached and not self._cache.deserialize(self._cached):
                log.info("TensorRT-RTX rejected its cached kernels, and compiles them again.")
        if not config.set_runtime_cache(self._cache):
            log.warning("TensorRT-RTX refused its kernel cache: %s", "; ".join(self._logger.errors))
        self._logger.errors.clear()  # those about the cache must not explain a later failure
        return config

    def _check_validity(self, plan: bytes) -> None:
        validity, bits = self._runtime.get_engine_validity(plan[: self._runtime.engine_header_size])
        if validity == self._trt.EngineValidity.INVALID:
            members = self._trt.EngineInvalidityDiagnostics.__members__
            reasons = [name for name, member in members.items() if int(bits) & int(member)]
            raise self._refusal(", ".join(reasons))

    def _refusal(self, diagnostics: str = "") -> ArtifactError:
        reason = _reason(self._logger, f"TensorRT could not load an engine on {self._gpu}", diagnostics)
        built = ", ".join(f"sm{target}" for target in self._artifact.manifest.targets) or "its default GPUs"
        remedy = suitability.command_for(self._artifact, self._gpu)
        if "OLD_CUDA_DRIVER" in reason:
            remedy = "Upgrade the NVIDIA driver."
        return ArtifactError(
            f"{self._title} {self._trt.__version__} refuses {self._artifact.title}, built for {built}, on "
            f"{self._gpu} with CUDA {cuda_version(self._gpu.driver)}: {reason}. {remedy}"
        )


class Context:
    """One execution context. It remembers its bindings, and sets only those that change."""

    def __init__(self, context: Any, logger: Any, rtx: bool) -> None:
        self._context, self._logger, self._rtx = context, logger, rtx
        self._scratch = 0
        self._addresses: dict[str, int] = {}
        self._shapes: dict[str, tuple[int, ...]] = {}

    def bind(self, name: str, address: int, shape: Sequence[int] | None = None) -> None:
        if shape is not None and self._shapes.get(name) != tuple(shape):
            self._require(self._context.set_input_shape(name, shape), f"take the shape {shape}")
            self._shapes[name] = tuple(shape)
        if self._addresses.get(name) != address:
            self._require(self._context.set_tensor_address(name, address), "bind a buffer")
            self._addresses[name] = address

    def enqueue(self, scratch: int, size: int, stream: int) -> None:
        if self._scratch != scratch:
            self._context.set_device_memory(scratch, size)
            self._scratch = scratch
        self._require(self._context.execute_async_v3(stream), "run an engine")

    def capturable(self, stream: int) -> bool:
        return not self._rtx or self._context.is_stream_capturable(stream)

    def close(self) -> None:
        self._context = None

    def _require(self, succeeded: bool, action: str) -> None:
        if not succeeded:
            raise _failure(self._logger, action)
