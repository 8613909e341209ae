"""Compiles C++ with g++, and runs our kernels over the fiber shim."""

import ctypes
import getpass
import hashlib
import os
import subprocess
import tempfile
import threading
from functools import cache
from pathlib import Path

FAULTS = {
    1: "a shuffle was reached by only part of a warp",
    2: "an address is out of bounds or misaligned",
    3: "a thread of an overlapping launch never waited for the kernel before it",
}
_one_at_a_time = threading.Lock()


class KernelFault(Exception):
    pass


def compile_library(source, *flags):
    folder = Path(tempfile.gettempdir()) / f"oar-host-kernels-{getpass.getuser()}"
    folder.mkdir(mode=0o700, exist_ok=True)
    path = folder / f"{hashlib.sha256(repr((source, flags)).encode()).hexdigest()[:24]}.so"
    if not path.exists():
        partial = path.with_suffix(f".{os.getpid()}")
        command = ["g++", "-std=c++17", "-O2", "-shared", "-fPIC", *flags, "-xc++", "-", "-o", partial]
        finished = subprocess.run(command, input=source, text=True, capture_output=True)
        assert finished.returncode == 0, finished.stderr
        partial.replace(path)
    return ctypes.CDLL(str(path))


@cache
def host_kernel(source, name):
    shim = Path(__file__).with_name("shim.h").read_text()
    flags = ["-U_FORTIFY_SOURCE", "-fno-strict-aliasing", "-fno-gnu-unique", "-Wl,-Bsymbolic"]
    flags += ["-fsanitize=alignment", "-fsanitize-undefined-trap-on-error"]
    return compile_library(f"{shim}\n{source}\nEXPORT_KERNEL({name})\n", *flags)


def launch(kernel, arguments, grid, threads, backwards, shared_bytes=0, overlapping=False):
    pointers = (ctypes.c_void_p * len(arguments))(*arguments)
    shape = (ctypes.c_uint * 6)(*grid, threads, shared_bytes, overlapping)
    with _one_at_a_time:
        if fault := kernel.host_launch(pointers, shape, backwards):
            raise KernelFault(FAULTS[fault])
