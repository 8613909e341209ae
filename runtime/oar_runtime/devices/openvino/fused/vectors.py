"""The values of generated code: integers, and vectors of 16 floats. Each operator emits an instruction.

A vector has 16 elements on every processor, and LLVM splits it where registers are narrower. So the order of every sum,
and with it each bit of a result, is the same on all of them.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from llvmlite import ir

WIDTH = 16
I8, I16, I32, I64 = (ir.IntType(bits) for bits in (8, 16, 32, 64))
FLOATS, WORDS = ir.VectorType(ir.FloatType(), WIDTH), ir.VectorType(I32, WIDTH)
POINTER, VOID = ir.PointerType(), ir.VoidType()


def call(builder: Any, name: str, result: Any, *operands: Any) -> Any:
    """Calls an intrinsic or a function of the C library."""
    signature = ir.FunctionType(result, [each.type for each in operands])
    return builder.call(
        builder.module.globals.get(name) or ir.Function(builder.module, signature, name), operands
    )


def shuffle(builder: Any, first: Any, second: Any, places: Iterable[int]) -> Any:
    """The elements at some places, which count through both vectors."""
    indices = [int(place) for place in places]
    return builder.shuffle_vector(first, second, ir.VectorType(I32, len(indices))(indices))


def _operator(instruction: str, *leading: str) -> Callable[[Any, Any], Any]:
    def emit(self: Any, other: Any) -> Any:
        return type(self)(
            self.builder, getattr(self.builder, instruction)(*leading, self.value, self.raw(other))
        )

    return emit


@dataclass(frozen=True, eq=False)
class _Value:
    """A value in LLVM's IR, with the builder that emits operations on it."""

    builder: Any
    value: Any


class Int(_Value):
    """A 64-bit integer, or the truth of a comparison. Division, `min` and `max` take it as unsigned."""

    __add__ = __radd__ = _operator("add")
    __mul__ = __rmul__ = _operator("mul")
    __sub__, __floordiv__, __mod__ = _operator("sub"), _operator("udiv"), _operator("urem")
    __lt__, __gt__ = _operator("icmp_signed", "<"), _operator("icmp_signed", ">")
    equals, __and__ = _operator("icmp_signed", "=="), _operator("and_")

    @staticmethod
    def raw(number: "Int | int") -> Any:
        return number.value if isinstance(number, Int) else I64(number)

    def __rsub__(self, number: int) -> "Int":
        return Int(self.builder, I64(number)) - self

    def __invert__(self) -> "Int":
        return Int(self.builder, self.builder.not_(self.value))

    def cdiv(self, divisor: int) -> "Int":
        return (self + (divisor - 1)) // divisor

    def max(self, other: "Int | int") -> "Int":
        return Int(self.builder, call(self.builder, "llvm.umax.i64", I64, self.value, self.raw(other)))

    def min(self, other: "Int | int") -> "Int":
        return Int(self.builder, call(self.builder, "llvm.umin.i64", I64, self.value, self.raw(other)))

    def select(self, if_true: Any, if_false: Any) -> Any:
        """One of two integers or vectors."""
        return type(if_true)(
            self.builder, self.builder.select(self.value, if_true.value, if_true.raw(if_false))
        )


class Vector(_Value):
    """Sixteen float32 values. A number stands for a vector that repeats it, and a list for its elements."""

    __add__ = __radd__ = _operator("fadd")
    __mul__ = __rmul__ = _operator("fmul")
    __sub__, __truediv__ = _operator("fsub"), _operator("fdiv")

    @staticmethod
    def raw(other: "Vector | float | list[float]") -> Any:
        return other.value if isinstance(other, Vector) else FLOATS(other)

    def __rtruediv__(self, number: float) -> "Vector":
        return Vector(self.builder, self.raw(number)) / self

    def _intrinsic(self, name: str, *others: "Vector | float") -> "Vector":
        operands = map(self.raw, (self, *others))
        return Vector(self.builder, call(self.builder, f"llvm.{name}.v16f32", FLOATS, *operands))

    def fma(self, factor: "Vector | float", addend: "Vector | float") -> "Vector":
        return self._intrinsic("fma", factor, addend)

    def sqrt(self) -> "Vector":
        return self._intrinsic("sqrt")

    def __abs__(self) -> "Vector":
        return self._intrinsic("fabs")

    def max(self, other: "Vector | float") -> "Vector":
        """The larger of each pair, or this one's element if either is NaN."""
        return self._replaced(self.builder.fcmp_ordered("<", self.value, self.raw(other)), other)

    def masked(self, count: Int, filler: float) -> "Vector":
        """The first `count` elements, and the filler in place of the rest."""
        builder = self.builder
        limit = builder.insert_element(WORDS(None), builder.trunc(count.value, I32), I32(0))
        past = builder.icmp_signed(
            ">=", WORDS(list(range(WIDTH))), shuffle(builder, limit, limit, [0] * WIDTH)
        )
        return self._replaced(past, filler)

    def _replaced(self, where: Any, other: "Vector | float") -> "Vector":
        return Vector(self.builder, self.builder.select(where, self.raw(other), self.value))

    def take(self, places: Iterable[int], second: "Vector | None" = None) -> "Vector":
        return Vector(self.builder, shuffle(self.builder, self.value, (second or self).value, places))

    def reduce(self, combine: Callable[["Vector", "Vector"], "Vector"]) -> "Vector":
        """The sum or the maximum of the elements, in every element."""
        result = self
        for distance in (8, 4, 2, 1):
            result = combine(result, result.take(place ^ distance for place in range(WIDTH)))
        return result

    def sum(self) -> "Vector":
        return self.reduce(Vector.__add__)

    def polynomial(self, coefficients: Sequence[float]) -> "Vector":
        """A polynomial of each element, by Horner's rule. The highest power's coefficient comes first."""
        result = Vector(self.builder, self.raw(coefficients[0]))
        for coefficient in coefficients[1:]:
            result = result.fma(self, coefficient)
        return result

    def exp(self) -> "Vector":
        """The exponential, within 2 ulp. It is 0 below -87.7 and infinite above 88.4, and NaN stays."""
        # A sum with `rounder` holds the nearest integer in its low bits.
        builder, rounder = self.builder, 1.5 * 2**23
        x = self.max(-88.0)
        x = x._replaced(builder.fcmp_ordered(">", x.value, self.raw(89.0)), 89.0)
        shifted = x.fma(1 / math.log(2), rounder + 127)
        twos = shifted - (rounder + 127)
        rest = twos.fma(0.693359375 - math.log(2), twos.fma(-0.693359375, x))  # ln 2, in two parts
        power = builder.bitcast(builder.shl(builder.bitcast(shifted.value, WORDS), WORDS(23)), FLOATS)
        return rest.polynomial([1 / math.factorial(n) for n in range(7, -1, -1)]) * Vector(builder, power)

    def sigmoid(self) -> "Vector":
        return 1.0 / (1.0 + (self * -1.0).exp())

    def silu(self) -> "Vector":
        return self * self.sigmoid()

    def softplus(self) -> "Vector":
        """log(1 + exp(x)). The logarithm is by the series of 2 atanh(s), whose s is at most a third."""
        power = (abs(self) * -1.0).exp()
        s = power / (power + 2.0)
        return s.fma((s * s).polynomial([2 / n for n in range(15, 0, -2)]), self.max(0.0))

    def gelu(self) -> "Vector":
        """The exact GELU, by Abramowitz and Stegun's formula 7.1.26 for erf, which is within 1.5e-7."""
        t = 1.0 / abs(self).fma(0.3275911 / math.sqrt(2), 1.0)
        series = t.polynomial([1.061405429, -1.453152027, 1.421413741, -0.284496736, 0.254829592, 0.0])
        return self.max(0.0) - abs(self) * series * (self * self * -0.5).exp() * 0.5


def sums(vectors: Sequence[Vector]) -> Vector:
    """Element i is the sum of vector i's elements, for up to 16 vectors. Its order does not depend on their number."""
    for half in (8, 4, 2, 1):
        low = [place for place in range(2 * WIDTH) if not place & half]
        pairs = [(vectors[i], vectors[min(i + 1, len(vectors) - 1)]) for i in range(0, len(vectors), 2)]
        vectors = [a.take(low, b) + a.take((place + half for place in low), b) for a, b in pairs]
    return vectors[0]
