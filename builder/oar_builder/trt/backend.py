"""TensorRT's builder, RTX or classic. No other module of the builder imports TensorRT."""

import logging
import os
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from oar_plugins.dtypes import TENSORRT_NAMES
from oar_runtime.devices.cuda.driver import NoGpuError, find_gpu
from oar_runtime.devices.cuda.suitability import RTX_TARGETS
from oar_runtime.devices.cuda.tensorrt import import_library, shared_logger
from oar_runtime.errors import InputError

from ..errors import BuildError
from .build_log import BuildLog, parse_build_log

log = logging.getLogger("oar")


@dataclass(frozen=True)
class Plan:
    """A serialised TensorRT engine, and what its build log says."""

    data: bytes
    log: BuildLog


def parse_targets(names: Sequence[str]) -> tuple[int, ...]:
    """Parses names such as `sm89`. `default` stands for none, and so for every GPU that the backend knows."""
    if list(names) == ["default"]:
        return ()
    targets = set()
    for name in names:
        if not (match := re.fullmatch(r"(?:sm_?)?(\d{1,2})\.?(\d)", name.lower())):
            raise InputError(f"{name!r} is not a target. Write it as sm89.")
        targets.add(int(match[1] + match[2]))
    return tuple(sorted(targets))


class Backend:
    """TensorRT-RTX's or classic TensorRT's builder, for some GPU architectures."""

    def __init__(self, name: str, targets: Sequence[int] = ()) -> None:
        self.name, self.trt = name, import_library(name)
        self.version: str = self.trt.__version__
        self.targets = _rtx_targets(targets) if name == "rtx" else _this_gpu(targets)
        self._logger = shared_logger(self.trt.ILogger)
        self.allow_tf32 = True
        self._strict = os.environ.get("OAR_STRICT_BUILD") == "1"
        self._errors: list[str] = []
        self._warned: set[str] = set()
        self._lines: list[str] = []
        self._builder: Any = None

    @contextmanager
    def building(self, *, exact: bool = False) -> Iterator[None]:
        """The scope of one build, in which everything that TensorRT logs is this backend's.

        Unless it is `exact`, float32 matmuls may use TF32, as all of TensorRT-RTX's fused ones can.
        """
        self._logger.listener, self.allow_tf32 = self._on_log, not exact
        try:
            self._builder = self.trt.Builder(self._logger)
            self.check("start")
            yield
        finally:
            self._builder = self._logger.listener = None

    def dtype(self, name: str) -> Any:
        return getattr(self.trt.DataType, TENSORRT_NAMES[name])

    def network(self) -> Any:
        flag = getattr(self.trt.NetworkDefinitionCreationFlag, "STRONGLY_TYPED", None)
        return self._builder.create_network(0 if flag is None else 1 << int(flag))

    def check(self, action: str, *, failed: bool = False) -> None:
        """Raises for any error logged since the last check, as TensorRT reports some mistakes only there."""
        if self._errors or failed:
            first = self._errors[0] if self._errors else "no reason given"  # later ones mislead
            self._errors = []
            raise BuildError(f"TensorRT objected when asked to {action}: {first}")

    def compile(self, network: Any, profiles: dict[str, list[tuple[int, ...]]], title: str) -> Plan:
        """Builds a plan. `profiles` has the min, opt and max shape of each dynamic input."""
        trt, config = self.trt, self._builder.create_builder_config()
        (config.set_flag if self.allow_tf32 else config.clear_flag)(trt.BuilderFlag.TF32)
        config.profiling_verbosity = trt.ProfilingVerbosity.DETAILED
        config.max_aux_streams = 0
        if self.name == "rtx":
            config.set_flag(trt.BuilderFlag.REQUIRE_USER_ALLOCATION)
            if self.targets:
                config.num_compute_capabilities = len(self.targets)
            for index, target in enumerate(self.targets):
                config.set_compute_capability(getattr(trt.ComputeCapability, f"SM{target}"), index)
        if profiles:
            profile = self._builder.create_optimization_profile()
            for name, shapes in profiles.items():
                profile.set_shape(name, *shapes)
            config.add_optimization_profile(profile)

        self._lines = []
        plan = self._builder.build_serialized_network(network, config)
        self.check(f"compile {title}", failed=plan is None)
        return Plan(bytes(plan), parse_build_log(self._lines))

    def _on_log(self, severity: Any, message: str) -> None:
        """Classic TensorRT warns in ordinary builds, so a warning fails only a strict one."""
        levels = self.trt.ILogger
        if int(severity) <= int(levels.WARNING if self._strict else levels.ERROR):
            self._errors.append(message)
        elif int(severity) > int(levels.WARNING):
            self._lines.append(message)
        elif message not in self._warned:
            self._warned.add(message)
            log.warning("TensorRT: %s", message)


def _rtx_targets(targets: Sequence[int]) -> tuple[int, ...]:
    for target in targets:
        if target not in RTX_TARGETS:
            raise InputError(
                f"TensorRT-RTX cannot target sm{target} here; it takes {', '.join(f'sm{sm}' for sm in RTX_TARGETS)}. "
                "For a data-centre GPU from sm90 on, build on that GPU with --backend tensorrt."
            )
    return tuple(targets)


def _this_gpu(targets: Sequence[int]) -> tuple[int, ...]:
    try:
        gpu = find_gpu(0)
    except NoGpuError as error:
        raise InputError(
            f"Classic TensorRT builds on the GPU that it builds for, and {error.reason}. Use --backend rtx."
        ) from error
    if set(targets) - {gpu.architecture}:
        raise InputError(f"Classic TensorRT can only build for this machine's {gpu}. Leave out --target.")
    return (gpu.architecture,)
