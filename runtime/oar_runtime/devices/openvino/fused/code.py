"""The memory and the control flow of generated code. A Python loop unrolls, and a loop of `Code` is emitted."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

from llvmlite import ir

from oar_plugins.dtypes import DTYPES

from .vectors import FLOATS, I8, I16, I32, I64, POINTER, VOID, WIDTH, WORDS, Int, Vector, call, shuffle

ELEMENTS = {"fp32": ir.FloatType(), "fp16": ir.HalfType(), "bf16": I16, "int8": I8, "int32": I32}
CACHE_LINE = 64  # bytes


@dataclass(frozen=True, eq=False)
class Array:
    """A pointer to elements of one type, which are loaded and stored as float32. Indexing takes a whole vector."""

    builder: Any
    pointer: Any
    dtype: str
    length: Any = None  # of an argument's first axis

    @property
    def per_line(self) -> int:
        return CACHE_LINE // DTYPES[self.dtype].itemsize

    def __add__(self, at: Int | int) -> "Array":
        return replace(
            self, pointer=self.builder.gep(self.pointer, [Int.raw(at)], source_etype=ELEMENTS[self.dtype])
        )

    def __getitem__(self, at: Int | int) -> Vector:
        return self.load(at, WIDTH)

    def __setitem__(self, at: Int | int, vector: Vector) -> None:
        self.store(at, WIDTH, vector)

    def load(self, at: Int | int, count: int) -> Vector:
        """`count` elements, and then zeros."""
        builder, kind = self.builder, ir.VectorType(ELEMENTS[self.dtype], count)
        x = builder.load((self + at).pointer, typ=kind, align=1)
        if count < WIDTH:
            x = shuffle(builder, x, kind(None), (min(place, count) for place in range(WIDTH)))
        if self.dtype == "bf16":
            x = builder.bitcast(builder.shl(builder.zext(x, WORDS), WORDS(16)), FLOATS)
        elif self.dtype != "fp32":
            x = builder.fpext(x, FLOATS) if self.dtype == "fp16" else builder.sitofp(x, FLOATS)
        return Vector(builder, x)

    def store(self, at: Int | int, count: int, vector: Vector) -> None:
        """Stores the first `count` elements, rounded to the nearest, and to the even one on a tie."""
        builder, x, kind = self.builder, vector.value, ir.VectorType(ELEMENTS[self.dtype], WIDTH)
        if self.dtype == "bf16":
            bits = builder.bitcast(x, WORDS)
            half = builder.add(builder.and_(builder.lshr(bits, WORDS(16)), WORDS(1)), WORDS(0x7FFF))
            rounded = builder.lshr(builder.add(bits, half), WORDS(16))
            x = builder.trunc(builder.select(builder.fcmp_ordered("==", x, x), rounded, WORDS(0x7FC0)), kind)
        elif self.dtype == "fp16":
            x = builder.fptrunc(x, kind)
        builder.store(shuffle(builder, x, x, range(count)), (self + at).pointer, align=1)

    def broadcast(self, at: Int | int) -> Vector:
        """One element, in every place."""
        return self.load(at, 1).take([0] * WIDTH)

    def integer(self, at: Int | int) -> Int:
        return Int(self.builder, self.builder.sext(self.builder.load((self + at).pointer, typ=I32), I64))

    def set_integer(self, at: Int | int, number: Int) -> None:
        self.builder.store(self.builder.trunc(number.value, I32), (self + at).pointer)

    def row(self, index: Int, width: int) -> "Array":
        """An argument's row. An index that came from a buffer may be anything, so one outside it takes the last."""
        return self + index.min(self.length - 1) * width

    def prefetch(self, at: Int | int, level: int = 1) -> None:
        """Asks for a line, which need not exist, in that level of the processor's cache."""
        call(self.builder, "llvm.prefetch.p0", VOID, (self + at).pointer, I32(0), I32(4 - level), I32(1))


class Code:
    """One function, as it is emitted."""

    def __init__(self, module: Any, name: str, *parameters: Any) -> None:
        function = ir.Function(module, ir.FunctionType(VOID, parameters), name)
        self.arguments, self.builder = function.args, ir.IRBuilder(function.append_basic_block())

    def constant(self, value: float | list[float]) -> Vector:
        return Vector(self.builder, Vector.raw(value))

    def local(self, size: int) -> Array:
        """Floats on the stack. LLVM keeps them in registers if every index is a constant."""
        with self.builder.goto_entry_block():
            pointer = self.builder.alloca(ir.ArrayType(ELEMENTS["fp32"], size))
        pointer.align, pointer.type = CACHE_LINE, POINTER
        return Array(self.builder, pointer, "fp32")

    def variables(self, count: int, value: float = 0.0) -> list[Array]:
        """Vectors that a loop may change, each at index 0."""
        variables = [self.local(WIDTH) for _ in range(count)]
        for variable in variables:
            variable[0] = self.constant(value)
        return variables

    def loop(self, condition: Callable[[Int], Int], start: Int | int = 0, step: int = 1) -> Iterator[Int]:
        """Emits C's `for` around the body of Python's, which runs once. The condition is given the index.

        After the loop, the index is the one that ended it.
        """
        builder, before = self.builder, self.builder.block
        test, body, after = (builder.append_basic_block() for _ in range(3))
        builder.branch(test)
        builder.position_at_end(test)
        index = Int(builder, builder.phi(I64))
        builder.cbranch(condition(index).value, body, after)
        builder.position_at_end(body)
        yield index
        index.value.add_incoming(Int.raw(start), before)
        index.value.add_incoming((index + step).value, builder.block)
        builder.branch(test)
        builder.position_at_end(after)

    def range(self, start: Int | int, stop: Int | int, step: int = 1) -> Iterator[Int]:
        return self.loop(lambda index: index < stop, start, step)

    def when(self, condition: Int) -> Any:
        """A context manager that emits an `if`."""
        return self.builder.if_then(condition.value)

    def blocks(self, total: Int | int, size: int = WIDTH, rest: int = 0) -> Iterator[tuple[Int | int, int]]:
        """Emits a loop over each whole block's start and size, and then the body again for a shorter last one.

        If the total is known only when the code runs, `rest` is the size that such a block would have.
        """
        whole = total // size * size
        yield from ((at, size) for at in self.range(0, whole, size))
        if isinstance(total, int):
            yield from [(whole, total % size)] * bool(total % size)
        elif rest:
            with self.when(total > whole):
                yield whole, rest


def pieces(count: int) -> list[tuple[int, int]]:
    """The start and the size of each vector in so many elements."""
    return [(at, min(WIDTH, count - at)) for at in range(0, count, WIDTH)]


def dot(x: Array, y: Array, size: int) -> Vector:
    """A vector whose elements sum to the dot product of some whole vectors."""
    total = x[0] * y[0]
    for at in range(WIDTH, size, WIDTH):
        total = x[at].fma(y[at], total)
    return total
