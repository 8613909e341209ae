"""A compiled model on disk. docs/artifact.md describes the format."""

import hashlib
import json
import os
import re
import shlex
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from ..errors import ArtifactError
from .network import Network
from .program import ALIGNMENT, POOLS, STATES, LaunchKernel, Program, RunEngine, Spec, View
from .tensor_file import StoredTensor, read_tensors

FORMAT = 1
MANIFEST = "manifest.json"
WEIGHTS = "weights.safetensors"
MODEL_FILES = "model"  # the folder of config, tokenizer and processor files
LAYOUT = "layout"  # the folder of a layout detector, which is a whole artifact of its own


@dataclass(frozen=True)
class Manifest:
    """The contents of manifest.json: how an artifact was built, and its buffers, programs and files."""

    key: str  # a digest of the build's inputs
    producer: str
    recipe: str
    checkpoint: dict[str, Any]  # model, source, revision, layout and draft, as `oar-build engine` takes them
    dtype: str
    limits: dict[str, int]
    backend: dict[str, str]  # name, version
    targets: list[int]  # compute capabilities; none means the backend's portable default
    cuda: int  # the version of NVRTC
    kernel_targets: list[int]
    buffers: dict[str, Spec]
    engines: dict[str, dict[str, Any]]  # scratch_bytes, constant_bytes, kernels, copies
    programs: dict[str, Program]
    files: dict[str, dict[str, Any]]  # bytes, sha256
    quantize: str | None = None  # int8 or fp8, for the weights of the decoder, its head and its draft

    @property
    def exact(self) -> bool:
        """Whether float32 matmuls must keep all their bits: in a model built as fp32, but not in a detector."""
        return self.dtype == "fp32" and "max_context" in self.limits

    @property
    def unfused(self) -> str | None:
        """Why there are no fused steps, or None if there are."""
        programs = self.programs.values()
        if any(program.fused for program in programs):
            return None
        return next(filter(None, (each.unfused for each in programs)), "it was built before there were any")

    def to_json(self) -> dict[str, Any]:
        programs = {name: program.to_json() for name, program in self.programs.items()}
        return {"format": FORMAT, **vars(self), "programs": programs}

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> "Manifest":
        fields = {name: value for name, value in data.items() if name not in ("format", "sha256")}
        fields["buffers"] = {
            name: Spec(dtype, tuple(shape)) for name, (dtype, shape) in data["buffers"].items()
        }
        fields["programs"] = {name: Program.from_json(program) for name, program in data["programs"].items()}
        return cls(**fields)

    @classmethod
    def parse(cls, text: bytes, title: str) -> "Manifest":
        """Parses a manifest. Refuses a newer format, damage, and any name that leads outside the artifact."""
        try:
            data = json.loads(text)
            if data["format"] > FORMAT:
                raise ArtifactError(
                    f"{title} is in format {data['format']}, and this oar-trt reads up to format {FORMAT}. "
                    "Upgrade oar-trt."
                )
            if data["sha256"] != _own_digest(data):
                raise ValueError("its checksum differs")
            try:
                manifest = cls.from_json(data)
            except (KeyError, TypeError) as error:  # it is as it was written, so this is no damage
                raise ArtifactError(
                    f"{title} was written by {data['producer']}, and has something that this release does not "
                    f"know ({error}). Install that release or a later one, or build the artifact again."
                ) from error
            manifest._check_names()
        except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
            raise ArtifactError(f"{title} is damaged ({error}). Copy or build the artifact again.") from error
        return manifest

    def _check_names(self) -> None:
        steps = [step for program in self.programs.values() for step in program.steps + program.fused]
        stems = [self.key, *self.engines, *map(str, self.kernel_targets)]  # each becomes part of a file name
        stems += [step.engine for step in steps if isinstance(step, RunEngine)]
        stems += [step.kernel for step in steps if isinstance(step, LaunchKernel)]
        outside = [name for name in self.files if not stays_inside(name)]
        if outside := outside + [stem for stem in stems if not re.fullmatch(r"[\w-]+", stem)]:
            raise ValueError(f"the name {outside[0]!r} leads outside its folder")
        for name, file in self.files.items():
            if not (isinstance(file["bytes"], int) and isinstance(file["sha256"], str)):
                raise ValueError(f"{name} has no size or checksum")

    def write(self, folder: Path) -> None:
        data = self.to_json()
        (folder / MANIFEST).write_text(json.dumps({**data, "sha256": _own_digest(data)}), "utf-8")


def _own_digest(data: dict[str, Any]) -> str:
    """Of the manifest's values, so that reformatting it does no harm."""
    values = {name: value for name, value in data.items() if name != "sha256"}
    return hashlib.sha256(json.dumps(values, sort_keys=True).encode()).hexdigest()


def file_digest(path: Path) -> str:
    """A file's SHA-256."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def describe_files(folder: Path) -> dict[str, dict[str, Any]]:
    """A manifest's `files`, for a folder that has no manifest yet."""
    return {
        path.relative_to(folder).as_posix(): {"bytes": path.stat().st_size, "sha256": file_digest(path)}
        for path in sorted(folder.rglob("*"))
        if path.is_file()
    }


def stays_inside(name: str) -> bool:
    """Whether a relative path is plain on every system: no root, drive, dot parts or control characters."""
    return all(part.strip(". ") and not re.search(r"[\\:\x00-\x1f]", part) for part in name.split("/"))


def aligned(size: int) -> int:
    """A size in bytes, rounded up to ALIGNMENT."""
    return -(-size // ALIGNMENT) * ALIGNMENT


@dataclass(frozen=True)
class DeviceMemory:
    """Bytes that the `cuda` device and its plans take. The CUDA context and compiled kernels are extra."""

    weights: int
    cache: int  # the KV cache, and any recurrent state
    image_rows: int  # of one prompt, and as many again for the image cache
    buffers: int  # all the others
    scratch: int
    constants: int  # held in the plans, as convolution kernels are

    @property
    def total(self) -> int:
        return sum(asdict(self).values())


@dataclass(frozen=True)
class Artifact:
    """A compiled model's folder, with its manifest."""

    path: Path
    manifest: Manifest
    origin: Path | None = None  # the pack that it came out of, or the artifact that it is part of
    fetched: bool = False  # from a URL or a hub, so that it has no place of its own

    @classmethod
    def open(cls, path: str | os.PathLike[str]) -> "Artifact":
        """Opens a folder. It reads only the manifest; `check` verifies the files."""
        folder = Path(path).expanduser()
        if not (folder / MANIFEST).is_file():
            found = "is a checkpoint" if (folder / "config.json").is_file() else f"has no {MANIFEST}"
            raise ArtifactError(
                f"{folder} {found if folder.exists() else 'does not exist'}, so it is not a compiled artifact. "
                "A model's name or checkpoint goes to --model, as in `oar-build engine --model MODEL --output DIR`."
            )
        try:
            return cls(folder, Manifest.parse((folder / MANIFEST).read_bytes(), str(folder / MANIFEST)))
        except OSError as error:
            raise ArtifactError(
                f"Cannot read {folder / MANIFEST}: {error.strerror}. Check its permissions."
            ) from error

    def check(self, *, weights: bool) -> None:
        """Compares every file with the manifest. The weights' checksum takes seconds, so it is optional."""
        faults = []
        for name, expected in self.manifest.files.items():
            path = self.path / name
            if not path.is_file():
                faults.append(f"{name} is missing")
            elif (size := path.stat().st_size) != expected["bytes"]:
                faults.append(f"{name} has {size} bytes, not {expected['bytes']}")
            elif (weights or path.name != WEIGHTS) and file_digest(path) != expected["sha256"]:
                faults.append(f"{name} has the wrong checksum")
        if faults:
            more = f" and {len(faults) - 5} more" if len(faults) > 5 else ""
            raise ArtifactError(
                f"{self.path} is damaged: {'; '.join(faults[:5])}{more}. "
                f"Copy it again, or run `{self.build_command()}`."
            )

    @property
    def layout(self) -> "Artifact | None":
        if f"{LAYOUT}/{MANIFEST}" not in self.manifest.files:
            return None
        return replace(Artifact.open(self.path / LAYOUT), origin=self.title, fetched=self.fetched)

    @property
    def title(self) -> Path:
        """What the user knows it as."""
        return self.origin or self.path

    def plan(self, engine: str) -> bytes:
        return (self.path / "engines" / f"{engine}.plan").read_bytes()

    def network(self, engine: str) -> Network:
        return Network.from_bytes((self.path / "engines" / f"{engine}.network").read_bytes())

    def kernel(self, kernel: str, architecture: int | None) -> bytes:
        """A cubin, or with no architecture the PTX."""
        suffix = "ptx" if architecture is None else f"sm{architecture}.cubin"
        return (self.path / "kernels" / f"{kernel}.{suffix}").read_bytes()

    @cached_property
    def weights(self) -> dict[str, StoredTensor]:
        try:
            return read_tensors(self.path / WEIGHTS)
        except (OSError, ValueError) as error:
            raise ArtifactError(
                f"{self.path / WEIGHTS} is damaged ({error}). Copy it again, or run `{self.build_command()}`."
            ) from error

    @cached_property
    def specs(self) -> dict[str, Spec]:
        """The type and shape of every buffer and weight."""
        return self.manifest.buffers | {name: tensor.spec for name, tensor in self.weights.items()}

    def is_whole_weight(self, view: View) -> bool:
        """Whether a step's view is all of a weight, and not a buffer or some rows of a table."""
        return view.buffer in self.weights and view[1:] == (0, self.specs[view.buffer].shape[0])

    @property
    def device_memory(self) -> DeviceMemory:
        sizes = {name: aligned(spec.nbytes) for name, spec in self.manifest.buffers.items()}
        cache = sum(size for name, size in sizes.items() if name.endswith((*POOLS, STATES)))
        image_rows, engines = sizes.get("image_rows", 0), self.manifest.engines.values()
        return DeviceMemory(
            weights=sum(aligned(tensor.spec.nbytes) for tensor in self.weights.values()),
            cache=cache,
            image_rows=2 * image_rows,
            buffers=sum(sizes.values()) - cache - image_rows,
            scratch=max(engine["scratch_bytes"] for engine in engines),
            constants=sum(engine.get("constant_bytes", 0) for engine in engines),
        )

    def rebuild_advice(self, *flags: str) -> str:
        """What to run so that this artifact suits the machine, as the object of a sentence."""
        place = str(self.title)
        words = ["oar-build", "rebuild", f"./{place}" if place.startswith("-") else place, *flags]
        if not self.fetched:
            return f"`{shlex.join(words)}`"
        output = f"rebuilt-{self.manifest.key}"
        return f"`{shlex.join([*words, '--output', output])}`, then load {output}"

    def build_command(self, **changes: object) -> str:
        """The command that builds this artifact again from its checkpoint, with some flags changed."""
        manifest = self.manifest
        flags: dict[str, object] = {**manifest.checkpoint, "recipe": manifest.recipe, "dtype": manifest.dtype}
        flags["quantize"] = manifest.quantize
        flags |= {name: manifest.limits.get(name) for name in ("max_context", "max_image_tokens")}
        flags |= {"backend": manifest.backend["name"], "target": [f"sm{sm}" for sm in manifest.targets]}
        words = ["oar-build", "engine"]
        flags["output"] = None if self.origin or self.fetched else self.path
        for name, value in (flags | changes).items():
            for item in value if isinstance(value, list) else [] if value is None else [value]:
                words += [f"--{name.replace('_', '-')}", str(item)]
        return shlex.join([*words, "--force"])
