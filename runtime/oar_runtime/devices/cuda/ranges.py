"""NVTX ranges, which name our programs on a profiler's timeline when the `nvtx` package is installed."""

from contextlib import AbstractContextManager, nullcontext


def named_range(name: str) -> AbstractContextManager[object]:
    """A range to make once and enter for each run. With no profiler attached, NVTX does nothing."""
    try:
        import nvtx
    except ImportError:
        return nullcontext()
    return nvtx.annotate(name, domain="oar")
