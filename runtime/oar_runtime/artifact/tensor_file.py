"""Safetensors files, mapped a tensor at a time so that only the tensors in use take memory."""

import json
import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import safetensors

from oar_plugins.dtypes import DTYPES

from .program import Spec

STORED_AS = {"bf16": "BF16", "fp16": "F16", "fp32": "F32", "int32": "I32", "int64": "I64"}
STORED_AS |= {"int8": "I8", "fp8": "F8_E4M3"}  # quantised weights


@dataclass(frozen=True)
class StoredTensor:
    """Where a tensor lies in a safetensors file."""

    path: Path
    offset: int
    spec: Spec  # a type that we do not know keeps the file's name for it

    def map(self) -> np.ndarray:
        """Maps the tensor into memory. The pages are released when the array is."""
        dtype, shape = DTYPES[self.spec.dtype], self.spec.shape
        return np.asarray(np.memmap(self.path, dtype, "r", self.offset, math.prod(shape))).reshape(shape)


def read_tensors(path: Path) -> dict[str, StoredTensor]:
    """Lists a safetensors file's tensors. Raises ValueError unless the file is whole."""
    try:
        with safetensors.safe_open(path, "numpy"):  # validates the header against the file's size
            pass
    except safetensors.SafetensorError as error:
        raise ValueError(str(error)) from error
    with path.open("rb") as file:
        size = int.from_bytes(file.read(8), "little")
        header = json.loads(file.read(size))
    header.pop("__metadata__", None)
    names = {stored: ours for ours, stored in STORED_AS.items()}
    return {
        name: StoredTensor(
            path,
            8 + size + entry["data_offsets"][0],
            Spec(names.get(entry["dtype"], entry["dtype"]), tuple(entry["shape"])),
        )
        for name, entry in header.items()
    }


def write_tensors(path: Path, specs: Mapping[str, Spec], arrays: Iterable[np.ndarray]) -> None:
    """Streams `arrays`, one for each spec. The library's own writer wants them all in memory at once."""
    header, end = {}, 0
    for name, spec in specs.items():
        offsets = [end, end := end + spec.nbytes]
        header[name] = {"dtype": STORED_AS[spec.dtype], "shape": spec.shape, "data_offsets": offsets}
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-(len(text) + 8) % 64)
    with path.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        for (name, spec), array in zip(specs.items(), arrays, strict=True):
            if (array.dtype, array.shape) != (DTYPES[spec.dtype], spec.shape):
                raise ValueError(f"{name} is {array.dtype}{array.shape}, not {spec}")
            file.write(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)
