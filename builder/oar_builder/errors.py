"""The builder's errors."""

from collections.abc import Iterator
from contextlib import contextmanager

from oar_runtime.errors import InputError, OarError


class BuildError(OarError):
    """A recipe, TensorRT or the disk failed the build."""


@contextmanager
def sizes_from_config() -> Iterator[None]:
    """Turns a kernel's ValueError, for sizes that it does not take, into an InputError about config.json."""
    try:
        yield
    except ValueError as error:
        raise InputError(f"config.json asks for more than oar-trt has: {error}.") from error
