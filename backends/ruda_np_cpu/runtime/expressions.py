"""LLVM values with Python's operators, so that one formula emits scalar or vector code."""

from collections.abc import Sequence
from typing import Any, TypeAlias

from llvmlite import ir
from numba.core import cgutils

from ruda_np_cpu.runtime.processor import HAS_FMA

F32, F64 = ir.FloatType(), ir.DoubleType()
I16, I32 = ir.IntType(16), ir.IntType(32)

Operand: TypeAlias = "Value | float"


class Value:
    """A float or a signed integer, or a vector of them. Python numbers take its type."""

    def __init__(self, builder: Any, raw: Any) -> None:
        self.builder, self.raw = builder, raw
        self.lanes: int | None = raw.type.count if isinstance(raw.type, ir.VectorType) else None
        self.element = raw.type.element if self.lanes else raw.type
        self._is_float = not isinstance(self.element, ir.IntType)

    def like(self, other: Operand) -> "Value":
        if isinstance(other, Value):
            return other
        constant = self.element(float(other) if self._is_float else other)
        return self._new(self.raw.type([constant] * self.lanes) if self.lanes else constant)

    def convert(self, instruction: str, element: Any) -> "Value":
        """Apply a cast such as "bitcast" or "zext"."""
        kind = ir.VectorType(element, self.lanes) if self.lanes else element
        return self._new(getattr(self.builder, instruction)(self.raw, kind))

    def call(self, name: str, *others: Operand) -> "Value":
        """Apply LLVM's element-wise intrinsic of that name."""
        operands = [self.raw, *(self.like(other).raw for other in others)]
        return self._new(call_llvm(self.builder, name, self.raw.type, operands, [self.raw.type]))

    def fma(self, factor: Operand, term: Operand) -> "Value":
        return self.call("fma" if HAS_FMA else "fmuladd", factor, term)

    def polynomial(self, coefficients: Sequence[float]) -> "Value":
        """Highest power first."""
        total = self.like(coefficients[0])
        for coefficient in coefficients[1:]:
            total = total.fma(self, coefficient)
        return total

    def where(self, condition: "Value", other: Operand) -> "Value":
        """This value where the condition holds, and `other` elsewhere."""
        return self._new(self.builder.select(condition.raw, self.raw, self.like(other).raw))

    def unless(self, condition: "Value", other: Operand) -> "Value":
        return self.like(other).where(condition, self)

    def compare(self, relation: str, other: Operand) -> "Value":
        emit = self.builder.icmp_signed
        if self._is_float:
            emit = self.builder.fcmp_unordered if relation == "!=" else self.builder.fcmp_ordered
        return self._new(emit(relation, self.raw, self.like(other).raw))

    def is_nan(self) -> "Value":
        return self.compare("!=", self)

    def __lt__(self, other: Operand) -> "Value":
        return self.compare("<", other)

    def __gt__(self, other: Operand) -> "Value":
        return self.compare(">", other)

    def __add__(self, other: Operand) -> "Value":
        return self._binary("add", other)

    def __sub__(self, other: Operand) -> "Value":
        return self._binary("sub", other)

    def __mul__(self, other: Operand) -> "Value":
        return self._binary("mul", other)

    def __truediv__(self, other: Operand) -> "Value":
        return self._binary("div", other)

    def __and__(self, other: Operand) -> "Value":
        return self._binary("and_", other)

    def __or__(self, other: Operand) -> "Value":
        return self._binary("or_", other)

    def __lshift__(self, other: Operand) -> "Value":
        return self._binary("shl", other)

    def __rshift__(self, other: Operand) -> "Value":
        return self._binary("ashr", other)

    def __neg__(self) -> "Value":
        return self._new(self.builder.fneg(self.raw))

    def __abs__(self) -> "Value":
        return self.call("fabs")

    def _binary(self, name: str, other: Operand) -> "Value":
        operands = self.raw, self.like(other).raw
        if self._is_float:
            return self._new(getattr(self.builder, f"f{name}")(*operands))
        return self._new(getattr(self.builder, name)(*operands))

    def _new(self, raw: Any) -> "Value":
        return Value(self.builder, raw)


def broadcast(builder: Any, scalar: Any, lanes: int) -> Any:
    """A vector with the scalar in every lane."""
    first = builder.insert_element(ir.VectorType(scalar.type, lanes)(ir.Undefined), scalar, I32(0))
    return shuffle(builder, first, first, [0] * lanes)


def shuffle(builder: Any, a: Any, b: Any, picks: Sequence[int]) -> Any:
    """The vector of these lanes of a and b laid end to end."""
    return builder.shuffle_vector(a, b, ir.VectorType(I32, len(picks))(list(picks)))


def call_llvm(builder: Any, name: str, result: Any, operands: Any, overloads: Any) -> Any:
    """Call llvm.<name>, in its form for the types in `overloads`."""
    prototype = ir.FunctionType(result, [operand.type for operand in operands])
    full_name = ".".join(["llvm", name, *map(_type_suffix, overloads)])
    return builder.call(
        cgutils.get_or_insert_function(builder.module, prototype, full_name), operands
    )


def _type_suffix(kind: Any) -> str:
    if isinstance(kind, ir.VectorType):
        return f"v{kind.count}{kind.element.intrinsic_name}"
    return "p0" if isinstance(kind, ir.PointerType) else kind.intrinsic_name
