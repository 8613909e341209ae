"""Prepare the next item while the caller works on this one."""

from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from typing import TypeVar

from oar_runtime.compat import old_names

T = TypeVar("T")
R = TypeVar("R")


def prefetch(items: Generator[T, None, None]) -> Generator[T, None, None]:
    """Run a generator exactly one item ahead, on another thread. It must not yield None."""
    # The pool exits first and waits for its thread, so `items` is idle when it is closed.
    with closing(items), ThreadPoolExecutor(1, thread_name_prefix="oar-prefetch") as pool:
        pending = pool.submit(next, items, None)
        while (item := pending.result()) is not None:
            pending = pool.submit(next, items, None)
            yield item


def map_concurrently(work: Callable[[T], R], items: Iterable[T], count: int) -> Iterator[R]:
    """`work` on up to `count` items at once, with the results in order."""
    pool, running = ThreadPoolExecutor(count, "oar-page"), deque[Future[R]]()
    try:
        for item in items:
            running.append(pool.submit(work, item))
            while running and (len(running) == count or running[0].done()):
                yield running.popleft().result()
        while running:
            yield running.popleft().result()
    finally:
        pool.shutdown(wait=False, cancel_futures=True)  # the caller cancels what is running


__getattr__ = old_names(__name__)
