"""What TensorRT's verbose log says of a plan. Without a GPU, it is the only way to look inside one."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass, field

_LAYER = re.compile(r"^Name: (.*?), LayerType: (\w+)", re.MULTILINE)
_SCRATCH = re.compile(r"Total Activation Memory: (\d+)")
_CONSTANTS = re.compile(r"Total Weights Memory: (\d+)")
_NO_KERNEL = ("shape_call", "NoOp", "Constant", "signal", "wait")
_DETAILS = re.compile(r"^Name: (.*?), LayerType: (\w+), Inputs: (.*?)Outputs: (.*?)TacticName", re.MULTILINE)
_TENSOR = re.compile(r"Name: ([^{}]*?), Dimensions: \[([\d,]*)\][^{}]*?Datatype: (\w+)")
_ITEM_BYTES = {"Float": 4, "Int32": 4, "Half": 2, "BFloat16": 2}


@dataclass(frozen=True)
class BuildLog:
    """A plan's kernels and memory."""

    kernels: list[str]  # in launch order, by TensorRT's names for what it fused
    scratch_bytes: int
    constant_bytes: int
    copies: dict[str, int] = field(default_factory=dict)  # bytes written, by each input copied or widened


def parse_build_log(lines: Sequence[str]) -> BuildLog:
    """Reads the lines that TensorRT logged while it built one plan."""
    text = "\n".join(lines)
    kernels = [
        re.sub(r"^_+(myl_)?|_myl[\d_]+$", "", name) if name.startswith("_") else kind
        for name, kind in _LAYER.findall(text)
        if kind not in _NO_KERNEL
    ]
    scratch, constants = (max(map(int, sizes.findall(text)), default=0) for sizes in (_SCRATCH, _CONSTANTS))
    return BuildLog(kernels, scratch, constants, _copies(text))


def _copies(text: str) -> dict[str, int]:
    """The inputs that a kernel writes out whole, without multiplying or reducing them."""
    copies: dict[str, int] = {}
    for name, kind, inputs, outputs in _DETAILS.findall(text):
        if kind not in ("kgen", "Reformat") or "Sum" in name:
            continue
        written = [(_count(shape), _ITEM_BYTES.get(dtype, 1)) for _, shape, dtype in _TENSOR.findall(outputs)]
        for tensor, shape, _ in _TENSOR.findall(inputs):
            sizes = [item_bytes for count, item_bytes in written if count >= _count(shape)]
            if sizes and re.fullmatch(r"in\d+", tensor):
                copies[tensor] = copies.get(tensor, 0) + _count(shape) * max(sizes)
    return copies


def _count(shape: str) -> int:
    return math.prod(map(int, filter(None, shape.split(","))))
