"""What all requests share: the engine, the threads that call it, and its health."""

import asyncio
import logging
import threading
from collections.abc import AsyncIterator, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any

from ..devices.cuda.driver import CudaError, OutOfMemoryError
from ..engine import Engine
from ..errors import DeviceError, OarError
from .metrics import Metrics
from .replies import HttpError
from .settings import Settings
from .transcript import Vocabulary

Emit = Callable[[Any], object]

_DONE = object()


class Service:
    def __init__(self, engine: Engine, settings: Settings) -> None:
        # A bad flag or a missing detector fails here, once. No page is read until one is asked for.
        engine.parse(b"", layout=settings.layout, **settings.options)
        self.engine, self.settings = engine, settings
        self.name = settings.name or engine.name
        self.vocabulary = Vocabulary(engine.processor.tokenizer)
        self.metrics = Metrics(engine.lanes)
        self.fault: str | None = None  # why the device is beyond use
        threads = engine.lanes + 1  # one more prepares its image while every lane is busy
        self._threads = ThreadPoolExecutor(threads, thread_name_prefix="oar-serve")
        self._turns = asyncio.Semaphore(threads)  # unlike the pool's queue, it forgets a client that leaves

    def close(self) -> None:
        self._threads.shutdown()

    async def run(self, work: Callable[[Emit], None]) -> AsyncIterator[Any]:
        """Waits for a thread, calls `work` on it, and yields what that emits. Emitting never blocks."""
        loop, items = asyncio.get_running_loop(), asyncio.Queue[Any]()

        def ended(_: object) -> None:
            self._turns.release()
            items.put_nowait(_DONE)

        def emit(item: Any) -> None:
            with suppress(RuntimeError):  # the loop is closed, because this work has outlasted the drain
                loop.call_soon_threadsafe(items.put_nowait, item)

        await self._turns.acquire()
        job = loop.run_in_executor(self._threads, self._attempt, work, emit)
        job.add_done_callback(ended)
        while (item := await items.get()) is not _DONE:
            yield item
        if refusal := job.result():
            raise HttpError(*refusal)

    def require_health(self) -> None:
        if self.fault:
            raise HttpError(503, f"The GPU is beyond use: {self.fault}. Restart the server.")

    def examine(self) -> None:
        """After a failure that may or may not have been fatal: can the device still make a token?"""
        try:
            self.engine.generate(prompt=".", max_new_tokens=1)
        except CudaError as error:
            self._note(error)
        except OarError:
            pass  # it answered, if badly
        self.require_health()

    def _attempt(self, work: Callable[[Emit], None], emit: Emit) -> tuple[int, str, str | None] | None:
        """A failure comes back as plain values, since a traceback would keep the request's images alive."""
        try:
            self.require_health()
            try:
                with self.metrics.running.track_inprogress():
                    work(emit)
            except DeviceError as error:
                self._note(error)
                self.require_health()
                self.examine()
                raise
        except Exception as error:
            refusal = HttpError.of(error)
            return refusal.status, str(refusal), refusal.param
        return None

    def _note(self, error: DeviceError) -> None:
        """Running out of memory leaves the context usable. Other CUDA errors may not."""
        if isinstance(error, CudaError) and not isinstance(error, OutOfMemoryError) and not self.fault:
            self.fault = error.summary
            self.metrics.healthy.set(0)
            logging.getLogger("oar").error("%s. The server now reports itself unhealthy.", self.fault)


def require_present(left: threading.Event) -> None:
    """Ends the work of a request whose client has gone, or whose time to drain is up."""
    if left.is_set():
        raise HttpError(503, "The request was cancelled. Send it again.")
