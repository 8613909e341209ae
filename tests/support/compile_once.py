"""Small fixtures have many networks and kernels in common. Each is really compiled, once for all workers."""

import hashlib
import os
import pickle
from contextlib import contextmanager
from unittest import mock

from oar_builder.artifact import compile
from oar_plugins import nvrtc


@contextmanager
def compiling_once(folder):
    folder.mkdir(exist_ok=True)

    def kept(function, key):
        def lookup(*arguments):
            path = folder / hashlib.sha256(repr(key(*arguments)).encode()).hexdigest()
            if not path.exists():
                partial = path.with_suffix(f".{os.getpid()}")
                partial.write_bytes(pickle.dumps(function(*arguments)))
                partial.replace(path)
            return pickle.loads(path.read_bytes())

        return lookup

    plans = kept(
        compile.compile_engine,
        lambda backend, engine: (backend.name, backend.targets, backend.allow_tf32, engine.network.digest()),
    )
    kernels = kept(nvrtc.compile_kernel, lambda *arguments: arguments)
    with (
        mock.patch.object(compile, "compile_engine", plans),
        mock.patch.object(nvrtc, "compile_kernel", kernels),
    ):
        yield
