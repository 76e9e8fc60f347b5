"""Explicit vectors, one register wide, in portable LLVM IR.

They serve where the auto-vectoriser fails, above all to keep sums in registers. A scalar operand
takes the vector's dtype.
"""

import math
import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import extending, types
from numba.core import cgutils

from ruda_np.backend import Array
from ruda_np_cpu.runtime.compiler import inline, intrinsic
from ruda_np_cpu.runtime.expressions import I32, Value, broadcast, call_llvm, shuffle
from ruda_np_cpu.runtime.halves import NARROW, WIDEN
from ruda_np_cpu.runtime.processor import VECTOR_BYTES


class Vector(types.Type):  # type: ignore[misc]
    """The Numba type of a vector of floats or, with `mask`, of the result of comparing two."""

    def __init__(self, dtype: Any, *, mask: bool = False) -> None:
        self.dtype, self.mask = dtype, mask
        self.lanes = VECTOR_BYTES * 8 // dtype.bitwidth
        super().__init__(f"{'Mask' if mask else 'Vector'}({dtype}x{self.lanes})")


@extending.register_model(Vector)
class _VectorModel(extending.models.PrimitiveModel):  # type: ignore[misc]
    def __init__(self, manager: Any, kind: Vector) -> None:
        element = ir.IntType(1) if kind.mask else manager.lookup(kind.dtype).get_value_type()
        super().__init__(manager, kind, ir.VectorType(element, kind.lanes))


def vector_of(array: Any) -> Vector:
    """The vector that a load from an array of this type gives: halves widen to float32."""
    return Vector(types.float32 if array.dtype in WIDEN else array.dtype)


def _common_type(kinds: Any) -> Any:
    """A vector's type if there is one; else float32 if every float is, and float64 otherwise."""
    floats = {kind for kind in kinds if isinstance(kind, types.Float)}
    scalar = types.float32 if floats == {types.float32} else types.float64
    return next((kind for kind in kinds if isinstance(kind, Vector)), scalar)


def _coerce(context: Any, builder: Any, raw: Any, kind: Any, common: Any) -> Value:
    if isinstance(kind, Vector):
        return Value(builder, raw)
    if not isinstance(common, Vector):
        return Value(builder, context.cast(builder, raw, kind, common))
    scalar = context.cast(builder, raw, kind, common.dtype)
    return Value(builder, broadcast(builder, scalar, common.lanes))


def _emitter(formula: Callable[..., Value], common: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, raws: Any) -> Any:
        pairs = zip(raws, signature.args, strict=True)
        return formula(*(_coerce(context, builder, *pair, common) for pair in pairs)).raw

    return emit


def elementwise(formula: Callable[..., Value]) -> Callable[..., Any]:
    """Make a formula on `Value`s a function that kernels call on float scalars or vectors."""

    def call(_typing: Any, *kinds: Any) -> Any:
        kinds = tuple(map(types.unliteral, kinds))
        common = _common_type(kinds)

        def emit(context: Any, builder: Any, _signature: Any, packed: Any) -> Any:
            raws = cgutils.unpack_tuple(builder, packed[0])
            return _emitter(formula, common)(context, builder, common(*kinds), raws)

        return common(types.StarArgTuple.from_types(kinds)), emit

    call.__name__, call.__doc__ = formula.__name__, formula.__doc__
    return intrinsic(call)


def _define_operator(function: Any, formula: Callable[..., Value], *, mask: bool = False) -> None:
    def resolve(*kinds: Any) -> Any:
        common = _common_type(kinds)
        if isinstance(common, Vector) and all(
            k == common or isinstance(k, types.Number) for k in kinds
        ):
            return Vector(common.dtype, mask=mask)
        return None

    def emit(context: Any, builder: Any, signature: Any, raws: Any) -> Any:
        return _emitter(formula, _common_type(signature.args))(context, builder, signature, raws)

    if function in (abs, operator.neg):
        extending.type_callable(function)(lambda _typing: lambda x: resolve(x))
        extending.lower_builtin(function, Vector)(emit)
        return
    extending.type_callable(function)(lambda _typing: lambda a, b: resolve(a, b))
    for operands in (Vector, Vector), (Vector, types.Number), (types.Number, Vector):
        extending.lower_builtin(function, *operands)(emit)


def _define_operators() -> None:
    for name in "add", "sub", "mul", "truediv":
        _define_operator(getattr(operator, name), getattr(operator, name))
        _define_operator(getattr(operator, f"i{name}"), getattr(operator, name))
    for function in abs, operator.neg:
        _define_operator(function, function)
    relations = {"lt": "<", "le": "<=", "gt": ">", "ge": ">=", "eq": "==", "ne": "!="}
    for name, relation in relations.items():
        _define_operator(
            getattr(operator, name), lambda a, b, r=relation: a.compare(r, b), mask=True
        )


_define_operators()


@elementwise
def fma(a: Value, b: Value, c: Value) -> Value:
    """a·b + c, rounded once."""
    return a.fma(b, c)


@elementwise
def sqrt(x: Value) -> Value:
    return x.call("sqrt")


def _maximum(a: Value, b: Value) -> Value:
    return a.where((a > b) | a.is_nan(), b)


maximum = elementwise(_maximum)


@elementwise
def minimum(a: Value, b: Value) -> Value:
    return a.where((a < b) | a.is_nan(), b)


@intrinsic
def select(_typing: Any, condition: Any, a: Any, b: Any) -> Any:
    """`a if condition else b`, without a branch; lane by lane for a comparison of vectors."""
    common = Vector(condition.dtype) if isinstance(condition, Vector) else _common_type((a, b))

    def emit(context: Any, builder: Any, signature: Any, raws: Any) -> Any:
        pairs = zip(raws[1:], signature.args[1:], strict=True)
        return builder.select(raws[0], *(_coerce(context, builder, *p, common).raw for p in pairs))

    return common(condition, a, b), emit


@intrinsic
def like(_typing: Any, value: Any, model: Any) -> Any:
    """A number as a scalar of the dtype of `model`: a scalar, an array, a vector or `Rows`."""
    dtype = getattr(model, "dtype", model)

    def emit(context: Any, builder: Any, signature: Any, raws: Any) -> Any:
        return context.cast(builder, raws[0], signature.args[0], dtype)

    return dtype(value, model), emit


@intrinsic
def splat(_typing: Any, scalar: Any) -> Any:
    """A vector with the scalar in every lane."""
    return Vector(scalar)(scalar), _emitter(lambda vector: vector, Vector(scalar))


@intrinsic
def lanes(_typing: Any, array: Any) -> Any:
    """How many of the array's elements a vector holds."""
    return types.intp(array), lambda *_: cgutils.intp_t(vector_of(array).lanes)


@intrinsic
def lane_numbers(_typing: Any, array: Any) -> Any:
    """The vector 0, 1, 2, …, of the kind that a load from the array gives."""
    vector = vector_of(array)

    def emit(context: Any, *_: Any) -> Any:
        return context.get_value_type(vector)([float(lane) for lane in range(vector.lanes)])

    return vector(array), emit


def _reduction(combine: Callable[[Value, Value], Value]) -> Callable[..., Any]:
    def reduce(_typing: Any, vector: Any) -> Any:
        def emit(_context: Any, builder: Any, _signature: Any, raws: Any) -> Any:
            (raw,) = raws
            while half := raw.type.count // 2:
                low, high = (shuffle(builder, raw, raw, range(i, i + half)) for i in (0, half))
                raw = combine(Value(builder, low), Value(builder, high)).raw
            return builder.extract_element(raw, I32(0))

        return vector.dtype(vector), emit

    return intrinsic(reduce)


vsum, vmax = _reduction(operator.add), _reduction(_maximum)


def first_lanes(builder: Any, count: Any, lanes: int) -> Any:
    """The mask of the lanes below `count`, which may be any integer."""
    limit = Value(builder, count).call("smin", lanes).call("smax", 0).convert("trunc", I32)
    numbers = ir.VectorType(I32, lanes)(list(range(lanes)))
    return builder.icmp_signed("<", numbers, broadcast(builder, limit.raw, lanes))


def load_vector(builder: Any, pointer: Any, lanes: int, mask: Any = None) -> Any:
    """Lanes outside the mask are zero, and their memory is not touched."""
    kind = ir.VectorType(pointer.type.pointee, lanes)
    pointer = builder.bitcast(pointer, kind.as_pointer())
    if mask is None:
        return builder.load(pointer, align=1)
    operands = [pointer, I32(1), mask, kind(None)]
    return call_llvm(builder, "masked.load", kind, operands, [kind, pointer.type])


def store_vector(builder: Any, pointer: Any, vector: Any, mask: Any = None) -> None:
    pointer = builder.bitcast(pointer, vector.type.as_pointer())
    if mask is None:
        builder.store(vector, pointer, align=1)
    else:
        operands = [vector, pointer, I32(1), mask]
        call_llvm(builder, "masked.store", ir.VoidType(), operands, [vector.type, pointer.type])


def prefetch(builder: Any, pointer: Any, level: int = 1) -> None:
    """Ask for a line in the cache of that level. It is a hint, so any address will do."""
    address = builder.bitcast(pointer, cgutils.voidptr_t)
    for_reading, locality, as_data = I32(0), I32(4 - level), I32(1)
    operands = [address, for_reading, locality, as_data]
    call_llvm(builder, "prefetch", ir.VoidType(), operands, [address.type])


def _index_types(array: Any, index: Any, count: Any) -> tuple[Any, Any]:
    is_tuple = isinstance(index, types.BaseTuple)
    return (
        types.UniTuple(types.intp, array.ndim) if is_tuple else types.intp,
        types.intp if isinstance(count, types.Integer) else types.none,
    )


def _locate(context: Any, builder: Any, signature: Any, raws: Any) -> tuple[Any, Any]:
    """The pointer and mask for the arguments (array, index, ..., count)."""
    kind, is_tuple = signature.args[0], isinstance(signature.args[1], types.BaseTuple)
    array = context.make_array(kind)(context, builder, raws[0])
    index = cgutils.unpack_tuple(builder, raws[1]) if is_tuple else [raws[1]]
    pointer = cgutils.get_item_pointer(context, builder, kind, array, index)
    if signature.args[-1] == types.none:
        return pointer, None
    return pointer, first_lanes(builder, raws[-1], vector_of(kind).lanes)


@intrinsic
def vload(_typing: Any, array: Any, index: Any, count: Any = None) -> Any:
    """The vector at `index`, along a contiguous last axis. Lanes from `count` on are zero."""
    vector = vector_of(array)

    def emit(context: Any, builder: Any, signature: Any, raws: Any) -> Any:
        pointer, mask = _locate(context, builder, signature, raws)
        loaded = Value(builder, load_vector(builder, pointer, vector.lanes, mask))
        return (WIDEN[array.dtype](loaded) if array.dtype in WIDEN else loaded).raw

    return vector(array, *_index_types(array, index, count)), emit


@intrinsic
def vstore(_typing: Any, array: Any, index: Any, vector: Any, count: Any = None) -> Any:
    """Store a vector, or its first `count` lanes, at `index`."""

    def emit(context: Any, builder: Any, signature: Any, raws: Any) -> None:
        pointer, mask = _locate(context, builder, signature, raws)
        value = Value(builder, raws[2])
        stored = NARROW[array.dtype](value) if array.dtype in NARROW else value
        store_vector(builder, pointer, stored.raw, mask)

    index, count = _index_types(array, index, count)
    return types.none(array, index, vector_of(array), count), emit


@inline
def row_max(row: Array) -> Any:
    """The largest element of a contiguous row: NaN if it has one, −∞ if it is empty."""
    step = lanes(row)
    paired = row.size - row.size % (2 * step)
    even = odd = splat(like(-math.inf, row))
    for j in range(0, paired, 2 * step):
        even, odd = maximum(vload(row, j), even), maximum(vload(row, j + step), odd)
    largest = vmax(maximum(even, odd))
    for j in range(paired, row.size):
        largest = maximum(row[j], largest)
    return largest
