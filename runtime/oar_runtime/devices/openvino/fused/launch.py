"""Launches of generated kernels, and the threads that run a list of them in one call.

A launch has tasks, as a CUDA launch has blocks. Each thread takes the launch's next task until none is left, waits
until all are done, and goes on to the next launch. So no thread waits for one that has not begun or is idle.
"""

import ctypes
import weakref
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, partial
from queue import SimpleQueue
from threading import Thread
from typing import Any

import numpy as np
from llvmlite import ir

from oar_plugins.dtypes import DTYPES
from oar_plugins.state import ROW, word_of, words

from . import jit
from .code import CACHE_LINE, Array, Code
from .vectors import I8, I32, I64, POINTER, VOID, Int, call

SPINS = 256  # some microseconds of waiting, after which a thread offers its core to others
_NAMES = {dtype: name for name, dtype in DTYPES.items()}
_KERNEL = POINTER, I64, I64  # each array's address and length, the task, and the rows

Arrays = Mapping[str, Array]
Scratch = Callable[[str, tuple[int, ...]], np.ndarray]  # gives the float32 array of that name and shape
Kernel = Callable[[Code, Any, Arrays, Int, Int], None]  # emits one task, given its settings, number and rows


@dataclass(frozen=True)
class Launch:
    """A kernel with its settings and its arrays. Launches that differ only in their arrays share their code."""

    kernel: Kernel
    settings: Hashable
    arrays: Mapping[str, np.ndarray]
    rows: int
    tasks: int = 1
    per_row: bool = True  # whether each row has that many tasks, or every task takes all the rows

    def address(self) -> int:
        dtypes = tuple((name, _NAMES[array.dtype]) for name, array in self.arrays.items())
        return jit.address(_emit_kernel, self.kernel, self.settings, dtypes)


def row_record(arrays: Arrays, row: Int) -> dict[str, Int]:
    """The fields of a row's `ROW` record."""
    return {name: arrays["rows"].integer(row * words(ROW) + word_of(ROW, name)) for name in ROW.names or ()}


class Workers:
    """The calling thread, and helpers that sleep between calls.

    A `ThreadPoolExecutor` would refuse work once the main thread has ended, and Ctrl-C can leave its lock held.
    """

    def __init__(self, threads: int) -> None:
        self.threads, self._jobs = threads, SimpleQueue[Callable[[], None] | None]()
        self._helpers = [
            Thread(None, _help, "oar-step", [self._jobs], daemon=True) for _ in range(threads - 1)
        ]
        self._dismiss = weakref.finalize(self, self._jobs.put, None)
        for helper in self._helpers:
            helper.start()

    def bind(self, launches: Sequence[Launch]) -> Callable[[int | None], None]:
        """A function that runs the launches in order, on their first so many rows or else on all."""
        work = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int64, ctypes.c_void_p)(
            jit.address(_emit_work)
        )
        arguments = [np.array([(x.ctypes.data, len(x)) for x in each.arrays.values()]) for each in launches]
        functions = [
            (each.address(), given.ctypes.data) for each, given in zip(launches, arguments, strict=True)
        ]

        @cache
        def table(rows: int | None) -> ctypes.c_void_p:
            counts = [min(rows or each.rows, each.rows) for each in launches]
            tasks = [
                each.tasks * (n if each.per_row else 1) for each, n in zip(launches, counts, strict=True)
            ]
            pointer = np.column_stack([functions, counts, tasks]).ctypes.data_as(ctypes.c_void_p)
            vars(pointer)["keeps_alive"] = launches, arguments
            return pointer

        def run(rows: int | None) -> None:
            # The counters are new each time, so a helper that comes late finds its own run finished.
            job = partial(work, table(rows), len(launches), (ctypes.c_char * (len(launches) * CACHE_LINE))())
            try:
                for _ in self._helpers:
                    self._jobs.put(job)
            finally:  # also after Ctrl-C, so that no helper goes on alone
                job()

        return run

    def close(self) -> None:
        self._dismiss()
        for helper in self._helpers:
            helper.join()


def _help(jobs: SimpleQueue[Callable[[], None] | None]) -> None:
    for job in iter(jobs.get, None):
        job()
    jobs.put(None)  # for the next helper


def _word(builder: Any, table: Any, index: Int | int, kind: Any) -> Any:
    return builder.load(builder.gep(table, [Int.raw(index)], source_etype=I64), typ=kind)


def _emit_kernel(module: Any, kernel: Kernel, settings: Hashable, dtypes: Sequence[tuple[str, str]]) -> None:
    code = Code(module, jit.ENTRY, *_KERNEL)
    builder, (table, task, rows), arrays = code.builder, code.arguments, {}
    for i, (name, dtype) in enumerate(dtypes):
        length = Int(builder, _word(builder, table, 2 * i + 1, I64))
        arrays[name] = Array(builder, _word(builder, table, 2 * i, POINTER), dtype, length)
    kernel(code, settings, arrays, Int(builder, task), Int(builder, rows))
    builder.ret_void()


def _emit_work(module: Any) -> None:
    """One thread's part. A row of the table has a launch's function, its arrays, its rows and its tasks."""
    code = Code(module, jit.ENTRY, POINTER, I64, POINTER)
    builder, (table, count, counters) = code.builder, code.arguments
    for index in code.range(0, Int(builder, count)):
        kinds = ir.FunctionType(VOID, _KERNEL).as_pointer(), POINTER, I64, I64
        launch = (_word(builder, table, 4 * index + i, kind) for i, kind in enumerate(kinds))
        _emit_launch(code, builder.gep(counters, [(CACHE_LINE * index).value], source_etype=I8), *launch)
    builder.ret_void()


def _emit_launch(code: Code, taken: Any, function: Any, arrays: Any, rows: Any, tasks: Any) -> None:
    """`taken` counts the tasks that threads have begun, and the word after it those that are done."""
    builder, task = code.builder, None
    done = builder.gep(taken, [I64(1)], source_etype=I64)

    def takes_a_task(_: Int) -> Int:
        nonlocal task
        task = builder.atomic_rmw("add", taken, I64(1), "monotonic")
        return Int(builder, task) < Int(builder, tasks)

    def is_unfinished(_: Int) -> Int:
        return Int(builder, builder.load_atomic(done, "acquire", 8, typ=I64)) < Int(builder, tasks)

    for _ in code.loop(takes_a_task):
        builder.call(function, [arrays, task, rows])
        builder.atomic_rmw("add", done, I64(1), "release")
    for spins in code.loop(is_unfinished):
        call(builder, "llvm.x86.sse2.pause", VOID)
        with code.when(spins > SPINS):
            call(builder, "sched_yield", I32)
