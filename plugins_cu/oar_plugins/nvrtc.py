"""Compiles kernels with NVRTC. No GPU, driver, nvcc or CUDA header is needed."""

import re
from dataclasses import dataclass
from functools import cache
from typing import Any

ARCHITECTURES = (80, 86, 89, 90, 120)


class CompileError(RuntimeError):
    """NVRTC failed."""


@dataclass(frozen=True)
class Compiled:
    """One kernel, compiled for one architecture."""

    cubin: bytes
    ptx: bytes
    log: str  # with the assembler's report of registers and spills


def _check(status: Any, *values: Any) -> Any:
    if status:
        raise CompileError(f"NVRTC failed with {status.name}")
    return values[0] if len(values) == 1 else values


def version() -> int:
    """NVRTC's version, written as the driver's is: 13050 is CUDA 13.5."""
    from cuda.bindings import nvrtc

    major, minor = _check(*nvrtc.nvrtcVersion())
    return 1000 * major + 10 * minor


@cache
def compile_kernel(source: str, architecture: int) -> Compiled:
    """Compiles a source for one architecture. A line that reads `// nvrtc: OPTION` adds that option."""
    from cuda.bindings import nvrtc

    program = _check(*nvrtc.nvrtcCreateProgram(source.encode(), b"kernel.cu", 0, [], []))

    def fetch(size_of: Any, get: Any) -> bytes:
        data = bytearray(_check(*size_of(program)))
        _check(*get(program, data))
        return bytes(data)

    try:
        options = [b"-arch=sm_%d" % architecture, b"-std=c++17", b"-Xptxas=-v", b"--no-cache"]
        options += re.findall(rb"^// nvrtc: (\S+)$", source.encode(), re.MULTILINE)
        (status,) = nvrtc.nvrtcCompileProgram(program, len(options), options)
        log = fetch(nvrtc.nvrtcGetProgramLogSize, nvrtc.nvrtcGetProgramLog).decode().rstrip("\0")
        if status:
            raise CompileError(f"NVRTC could not compile for sm{architecture}: {log or status.name}")
        cubin = fetch(nvrtc.nvrtcGetCUBINSize, nvrtc.nvrtcGetCUBIN)
        return Compiled(cubin, fetch(nvrtc.nvrtcGetPTXSize, nvrtc.nvrtcGetPTX), log)
    finally:
        _check(*nvrtc.nvrtcDestroyProgram(program))
