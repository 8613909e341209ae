"""Shares large operations among cores, as NumPy itself does only for matmuls.

We take as many threads as NumPy's BLAS has, so OMP_NUM_THREADS and threadpoolctl govern both.
"""

import contextvars
import functools
import os
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import ExitStack, contextmanager, suppress
from typing import Any, TypeVar

import numpy as np

VALUES_PER_BLOCK = 2**16  # a chain of passes over this many floats stays in the core's cache
Part = TypeVar("Part")


@functools.cache
def _blas() -> Any:
    try:
        from threadpoolctl import ThreadpoolController
    except ImportError:  # tools/gpu_check.py runs from a bare checkout
        return None
    return ThreadpoolController().select(user_api="blas")


class _Workers:
    """One operation at a time has the threads, since BLAS's thread count belongs to the whole process."""

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.pool = ThreadPoolExecutor(os.cpu_count(), "oar-cpu")
        self.limits, self.restore = 0, ExitStack()


_workers = functools.cache(_Workers)
if hasattr(os, "register_at_fork"):  # a child has none of its parent's threads
    os.register_at_fork(after_in_child=_workers.cache_clear)


def count() -> int:
    """The number of threads that an operation may use."""
    with _workers().lock:
        libraries = _blas().lib_controllers if _blas() else []
        return min((library.get_num_threads() or 1 for library in libraries), default=1)


@contextmanager
def limited(threads: int) -> Iterator[None]:
    """Sets BLAS's threads, and so ours, until the last of any overlapping blocks has ended."""
    workers = _workers()
    with workers.lock:
        if not workers.limits and _blas():
            workers.restore.enter_context(_blas().limit(limits=threads))
        workers.limits += 1
    try:
        yield
    finally:
        with workers.lock:
            workers.limits -= 1
            if not workers.limits:
                workers.restore.close()


def spread(work: Callable[[Part], object], parts: Sequence[Part]) -> None:
    """Calls `work` once for each part, in any order. It must not call `spread` or `count` itself."""
    left = iter(parts)
    if len(parts) < 2 or (threads := min(count(), len(parts))) < 2:
        for part in left:
            work(part)
        return
    workers = _workers()
    # Before any helper starts: threadpoolctl lets only the first thread that set a shared count restore it.
    with workers.lock, _blas().limit(limits=1):
        helpers = []
        try:
            with suppress(RuntimeError):  # a pool takes no work once the main thread has ended
                for _ in range(threads - 1):  # the context carries np.errstate
                    helpers.append(workers.pool.submit(contextvars.copy_context().run, _help, work, left))
            for part in left:
                work(part)
        finally:
            list(left)  # after an error or Ctrl-C, the helpers find nothing more to take
            wait(helpers)
    for helper in helpers:
        helper.result()


def _help(work: Callable[[Part], object], parts: Iterator[Part]) -> None:
    with _blas().limit(limits=1):  # again, because OpenMP keeps a count for each thread
        for part in parts:
            work(part)


def spans(length: int, step: int) -> list[slice]:
    return [slice(at, at + step) for at in range(0, length, step)]


def by_rows(function: Callable[..., object], out: np.ndarray, *operands: np.ndarray) -> np.ndarray:
    """`function(*operands, out=out)` in blocks of the first long axis, along which operands may broadcast."""
    if out.size <= 2 * VALUES_PER_BLOCK:
        function(*operands, out=out)
        return out
    axis = next(axis for axis, length in enumerate(out.shape) if length > 1)

    def work(span: slice) -> None:
        at = (*[slice(None)] * axis, span)
        function(*(x[at] if x.shape[axis] > 1 else x for x in operands), out=out[at])

    spread(work, spans(out.shape[axis], max(1, VALUES_PER_BLOCK * out.shape[axis] // out.size)))
    return out
