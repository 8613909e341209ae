"""What this machine has of all that oar-trt needs, and the remedy for whatever is amiss."""

import importlib.util
import os
import platform
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import closing
from typing import Literal, NamedTuple

from oar_plugins import nvrtc

from .. import __version__
from ..devices import CPU_DEVICES
from ..devices.cores import default_threads
from ..devices.cuda.driver import (
    MIN_DRIVER,
    CudaError,
    Gpu,
    GpuInfo,
    NoGpuError,
    OutOfMemoryError,
    call,
    cuda_version,
    find_gpu,
)
from ..devices.cuda.self_test import KERNELS, REPLAYS, SelfTest
from ..devices.cuda.suitability import MIN_ARCHITECTURE, RTX_TARGETS
from ..devices.cuda.tensorrt import LIBRARIES, import_library
from ..engine import Engine
from ..errors import DeviceError, OarError, install_command
from ..home import engines_folder

Status = Literal["ok", "warning", "failed", "skipped"]

DRIVER = "Install NVIDIA driver 580 or later. In a container, pass the GPU in: `docker run --gpus all`."
REPORT = "Use --device cpu, and report this with the output of `oar-run doctor --json`."
EXTRAS = {
    "cpu": ("openvino",),
    "serve": ("fastapi", "uvicorn"),
    "ray": ("ray", "pyarrow"),
    "verify": ("torch", "transformers"),
}
LOW_DISK = 5e9  # bytes; a checkpoint of a billion parameters and its artifact take 2 GB each


class Finding(NamedTuple):
    name: str
    status: Status
    detail: str
    remedy: str | None = None


def diagnose(device: str = "auto", engine: str | None = None) -> Iterator[Finding]:
    """Having no GPU is a warning for `auto`, which then runs on the CPU, and a failure for `cuda`."""
    yield Finding(
        "oar-trt", "ok", f"{__version__}, Python {platform.python_version()}, {platform.platform()}"
    )
    card = None
    if device in CPU_DEVICES:
        yield from _skipped(f"--device {device} needs none", "driver", "card")
    else:
        absent: Status = "warning" if device == "auto" else "failed"
        yield (driver := _driver(absent))
        if driver.status == "ok":
            card, finding = _card(int(device.partition(":")[2] or 0), absent)
            yield finding
        else:
            yield from _skipped("there is no usable driver", "card")
    yield from (_tensorrt(backend, card) for backend in LIBRARIES)
    yield (compiler := _nvrtc())
    if device == "openvino" or (device == "auto" and card is None):
        yield _openvino("warning" if device == "auto" else "failed")
    yield _cache()
    yield _extras()
    if card and compiler.status == "ok":
        yield from _self_test(card)
    else:
        yield from _skipped("there is no NVRTC" if card else "no GPU is in use", "kernels", "graph")
    if engine is not None:
        yield from _engine(engine, device)


def _skipped(reason: str, *names: str) -> list[Finding]:
    return [Finding(name, "skipped", reason) for name in names]


def _driver(absent: Status) -> Finding:
    try:
        number = call("cuDriverGetVersion")
    except CudaError as error:
        return Finding("driver", absent, error.summary, DRIVER)
    except (RuntimeError, OSError):
        return Finding("driver", absent, "no NVIDIA driver was found, so models run on the CPU only", DRIVER)
    detail = f"supports CUDA {cuda_version(number)}"
    if number < MIN_DRIVER:
        return Finding("driver", "failed", f"{detail}, and {cuda_version(MIN_DRIVER)} is needed", DRIVER)
    return Finding("driver", "ok", detail)


def _card(ordinal: int, absent: Status) -> tuple[GpuInfo | None, Finding]:
    """Examines a GPU, and returns it only if it is fit to use."""
    try:
        card = find_gpu(ordinal)
        if card.architecture < MIN_ARCHITECTURE:
            remedy = f"Use a GPU of sm{MIN_ARCHITECTURE} (Ampere) or later, or --device cpu."
            return None, Finding("card", "failed", f"{card} is too old", remedy)
        with closing(Gpu(card)) as gpu, gpu.active():
            free, total = call("cuMemGetInfo")
    except NoGpuError as error:
        visible = os.environ.get("CUDA_VISIBLE_DEVICES")
        setting = "" if visible is None else f", and CUDA_VISIBLE_DEVICES, which is {visible!r}"
        return None, Finding("card", absent, error.reason, f"Check `nvidia-smi`{setting}.")
    except CudaError as error:
        return None, _cuda_failure("card", error)
    return card, Finding(
        "card", "ok", f"cuda:{ordinal}, {card}, {free / 1e9:.1f} of {total / 1e9:.1f} GB free"
    )


def _cuda_failure(name: str, error: CudaError) -> Finding:
    remedy = "Free GPU memory." if isinstance(error, OutOfMemoryError) else "Check the GPU's health."
    return Finding(name, "failed", error.summary, f"{remedy} `nvidia-smi` shows its state and who uses it.")


def _tensorrt(backend: str, card: GpuInfo | None) -> Finding:
    name = LIBRARIES[backend][0].replace("_", "-")
    wanted = "rtx" if card is None or card.architecture in RTX_TARGETS else "tensorrt"
    install = f"Run {install_command() if backend == 'rtx' else install_command('tensorrt')}"
    try:
        return Finding(name, "ok", import_library(backend).__version__)
    except DeviceError as error:
        detail = f"cannot be imported ({error.__cause__})"
    if backend != wanted:
        return Finding(name, "skipped", f"{detail}, and is not needed here")
    if backend == "tensorrt":
        remedy = f"TensorRT-RTX does not list {card}. {install}, and build with --backend tensorrt."
        return Finding(name, "failed", detail, remedy)
    remedy = f"{install}. Without it, artifacts run on the CPU only, and none can be built."
    return Finding(name, "failed" if card else "warning", detail, remedy)


def _nvrtc() -> Finding:
    try:
        return Finding("nvrtc", "ok", cuda_version(nvrtc.version()))
    except (ImportError, RuntimeError, OSError):
        remedy = f"Run {install_command()}. Building needs it, and running does not."
        return Finding("nvrtc", "warning", "cannot be loaded", remedy)


def _openvino(absent: Status) -> Finding:
    try:
        from ..devices.openvino.library import has_bf16, ov
    except ImportError as error:
        remedy = f"Run {install_command('cpu')}, for a faster CPU device."
        return Finding("openvino", absent, f"cannot be imported ({error})", remedy)
    dtype = "bf16" if has_bf16() else "float32"
    return Finding("openvino", "ok", f"{ov.__version__}, in {dtype} on up to {default_threads()} threads")


def _cache() -> Finding:
    """Writes a file, since permissions do not tell of a read-only mount, and leaves nothing behind."""
    folder = engines_folder()
    try:
        existing = next(path for path in (folder, *folder.parents) if os.path.lexists(path))
        with tempfile.TemporaryFile(dir=existing, buffering=0) as file:
            file.write(b"oar")
        free, count = shutil.disk_usage(existing).free, len(list(folder.glob("[!.]*/manifest.json")))
    except OSError as error:
        remedy = (
            "Set OAR_HOME to a writable folder. Until then --model fails, and --engine loads more slowly."
        )
        return Finding("cache", "warning", f"{folder} cannot be written ({error.strerror})", remedy)
    detail = f"{folder}, {count} {'artifact' if count == 1 else 'artifacts'}, {free / 1e9:.1f} GB free"
    if free < LOW_DISK:
        return Finding("cache", "warning", detail, "Free some space before building, or move OAR_HOME.")
    return Finding("cache", "ok", detail)


def _extras() -> Finding:
    missing = [extra for extra, modules in EXTRAS.items() if not all(map(importlib.util.find_spec, modules))]
    detail = ", ".join(f"{extra}: {'no' if extra in missing else 'yes'}" for extra in EXTRAS)
    remedy = f"If you want them, run {install_command(*missing)}." if missing else None
    return Finding("extras", "ok", detail, remedy)


def _self_test(card: GpuInfo) -> list[Finding]:
    found: list[Finding] = []
    try:
        with closing(Gpu(card)) as gpu, gpu.active():
            test = SelfTest(gpu)
            if wrong := test.wrong_kernels():
                found += [Finding("kernels", "failed", f"wrong results from {', '.join(wrong)}", REPORT)]
            else:
                found += [Finding("kernels", "ok", f"all {len(KERNELS)} agree with their NumPy twins")]
            if changed := test.changed_by_graph():
                detail = f"replaying gives other {', '.join(changed)} than launching"
                return [*found, Finding("graph", "failed", detail, "Run with --no-graph.")]
            return [*found, Finding("graph", "ok", f"{REPLAYS} replays match plain launches bit for bit")]
    except nvrtc.CompileError as error:
        failure = Finding("kernels", "failed", str(error), "Run `pip install -U 'nvidia-cuda-nvrtc<14'`.")
    except CudaError as error:
        if found:
            return [*found, Finding("graph", "failed", error.summary, "Run with --no-graph.")]
        failure = _cuda_failure("kernels", error)
    return [failure, *_skipped("the kernels did not run", "graph")]


def _engine(path: str, device: str) -> list[Finding]:
    """Loading on a GPU runs each decoding program once, so this tries TensorRT too."""
    try:
        with Engine.load(path, device) as engine:
            found = [Finding("engine", "ok", f"{path} loads on {engine.device}")]
            if engine.device in CPU_DEVICES:
                return found
            name, reason = engine.kernels
            fell_back = name != "fused" and any(
                each.fused for each in engine.artifact.manifest.programs.values()
            )
    except (OarError, OSError) as error:
        return [Finding("engine", "failed", f"{path} does not load", str(error))]
    remedy = "Please report this with the output of `oar-run doctor --json`." if fell_back else None
    return [
        *found,
        Finding("decode step", "warning" if fell_back else "ok", f"{name}, since {reason}", remedy),
    ]
