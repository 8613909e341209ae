"""The artifacts that the stages run: random checkpoints from a seed, built by TensorRT or from a recording."""

import multiprocessing
import os
import tempfile
from collections.abc import Iterable
from concurrent.futures import ProcessPoolExecutor
from contextlib import nullcontext
from pathlib import Path
from typing import Any, NamedTuple

from oar_builder.build import Settings, build
from oar_runtime.artifact import Artifact
from oar_runtime.devices.cuda.driver import find_gpu
from oar_runtime.devices.cuda.suitability import RTX_TARGETS
from tests.support.families import FAMILIES

from . import Bench
from .recording import playing_back, recording

# Families whose fused steps are timed at their published sizes, besides GLM-OCR's. Each has its own shapes.
TIMED = ("granite-docling", "paddleocr-vl", "mineru", "hunyuan-ocr", "lightonocr-3-1b", "xiaomi-ocr")


class Model(NamedTuple):
    family: str
    dtype: str = "bf16"
    quantize: str | None = None
    published: bool = False  # at its published size, and not a few layers of small widths

    @property
    def title(self) -> str:
        return "-".join(filter(None, (self.family, self.dtype, self.quantize, "published" * self.published)))


def flagship(small: bool, quantize: str | None = None) -> Model:
    return Model("glm-ocr", "bf16", quantize, published=not small)


def timed_models(small: bool) -> list[Model]:
    return [flagship(small)] if small else [Model(name, published=True) for name in TIMED]


def small_models(small: bool) -> list[Model]:
    names = ["glm-ocr"] if small else [name for name, family in FAMILIES.items() if family.quick]
    return [Model(name, dtype) for name in names for dtype in ("bf16", "fp32")]


def checkpoint(work: Path, model: Model) -> Path:
    folder = work / f"checkpoint-{model.family}{'-published' * model.published}"
    if not folder.exists():
        with tempfile.TemporaryDirectory(dir=work) as partial:  # a stage may be killed while it writes
            FAMILIES[model.family].write(Path(partial) / "new", small=not model.published).rename(folder)
    return folder


def _settings(work: Path, model: Model, **flags: Any) -> Settings:
    family = FAMILIES[model.family]
    if not model.published:
        flags |= family.flags | {"max_context": 4608, "max_image_tokens": 400, "prefill_chunk": 32}
    return Settings(
        str(checkpoint(work, model)), family.recipe, dtype=model.dtype, quantize=model.quantize, **flags
    )


def artifact(bench: Bench, model: Model) -> Path:
    """Built for this GPU alone where TensorRT-RTX can name it, which is faster."""
    architecture = find_gpu(0).architecture
    target = (f"sm{architecture}",) if architecture in RTX_TARGETS else ()
    with playing_back(bench.bundle, model.title, architecture) if bench.bundle else nullcontext():
        return build(_settings(bench.work, model, backend=bench.backend, target=target))


def best_kernels(built: Path) -> str:
    """The fused steps wherever there are any, so that a fault in them fails a stage and is not hidden by `auto`."""
    return (
        "fused" if any(each.fused for each in Artifact.open(built).manifest.programs.values()) else "tensorrt"
    )


def build_together(bench: Bench, models: Iterable[Model]) -> None:
    """On every core. A build that fails is tried again by the stage that needs it, and reported there."""
    if bench.small or (
        bench.backend != "rtx" and not bench.bundle
    ):  # classic TensorRT times kernels on the GPU
        return
    with ProcessPoolExecutor(mp_context=multiprocessing.get_context("spawn")) as pool:
        for model in models:
            checkpoint(bench.work, model)
            pool.submit(artifact, bench, model)


def prepare(bundle: Path, work: Path, small: bool) -> None:
    """Records every build that a stage may ask for."""
    os.environ["OAR_STRICT_BUILD"] = "1"
    models = [flagship(small), flagship(small, "int8"), *timed_models(small), *small_models(small)]
    for model in dict.fromkeys(models):
        print(f"Recording {model.title}", flush=True)
        with recording(bundle, model.title):
            build(_settings(work, model, target=("sm89",)))
    size = sum(path.stat().st_size for path in bundle.rglob("*") if path.is_file())
    print(f"{bundle} holds {size / 2**20:.1f} MiB. Bring it, and pass it as --bundle.")
