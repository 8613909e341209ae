"""An artifact's weights as OpenVINO constants that lie in the mapped file."""

import ctypes
import mmap
import os
import tempfile
from contextlib import suppress
from pathlib import Path

from ...artifact import WEIGHTS, Artifact
from .library import TYPES, Value, core

_LAYERS = """
<layer id="{id}" name="w{id}" type="Const" version="opset1">
  <data element_type="{type}" shape="{shape}" offset="{offset}" size="{size}"/>
  <output><port id="0" precision="{type}"/></output>
</layer>
<layer id="{result}" name="w{result}" type="Result" version="opset1"><input><port id="0"/></input></layer>"""
_EDGE = '<edge from-layer="{id}" from-port="0" to-layer="{result}" to-port="0"/>'


def constants(artifact: Artifact) -> dict[str, Value]:
    """Every weight, by name.

    They come through OpenVINO's IR reader, because only that marks a constant with its place in a file. A cached
    model then refers to the artifact's weights, and holds no copy of them.
    """
    tensors = [
        {
            "id": 2 * index,
            "result": 2 * index + 1,
            "type": TYPES[tensor.spec.dtype].get_type_name(),
            "shape": ",".join(map(str, tensor.spec.shape)),
            "offset": tensor.offset,
            "size": tensor.spec.nbytes,
        }
        for index, tensor in enumerate(artifact.weights.values())
    ]
    layers, edges = ("".join(text.format(**tensor) for tensor in tensors) for text in (_LAYERS, _EDGE))
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "weights.xml")
        path.write_text(f'<net version="11"><layers>{layers}</layers><edges>{edges}</edges></net>', "utf-8")
        results = core().read_model(path, artifact.path / WEIGHTS).get_results()
    return {
        name: result.input_value(0).get_node() for name, result in zip(artifact.weights, results, strict=True)
    }


def release_pages(artifact: Artifact) -> None:
    """Unmaps the pages of the weights file, since OpenVINO has repacked some. Linux maps the rest again on use."""
    ending = os.fsencode((artifact.path / WEIGHTS).resolve())
    with suppress(FileNotFoundError):
        for line in Path("/proc/self/maps").read_bytes().splitlines():
            if line.endswith(ending):
                start, end = (int(address, 16) for address in line.split()[0].split(b"-"))
                ctypes.CDLL(None).madvise(
                    ctypes.c_void_p(start), ctypes.c_size_t(end - start), mmap.MADV_DONTNEED
                )
