"""Register tiles whose operand rows are shifted views of one buffer.

`terms` [K, 2] gives, for each input channel and tap, its shift in the source buffer and its place
among a filter's weights.
"""

from collections.abc import Sequence
from typing import Any

from numba import types
from numba.core import cgutils

from ruda_np_cpu.runtime.compiler import intrinsic
from ruda_np_cpu.runtime.expressions import Value, broadcast, shuffle
from ruda_np_cpu.runtime.processor import REGISTERS
from ruda_np_cpu.runtime.vectors import load_vector, store_vector, vector_of

# A tile's sums, one operand of each of its columns and one of its rows must fit the registers.
FILTER_ROWS, FILTER_VECTORS = (8 if REGISTERS >= 32 else 4), 3
FEW_FILTER_ROWS = 3
SINGLE_FILTER_VECTORS = 2 * FILTER_VECTORS
DOT_ROWS, DOT_TERMS = 4, (6 if REGISTERS >= 32 else 3)
SINGLE_DOT_TERMS = 9


class _Flat:
    """Emits accesses to a C-ordered array, by flat index."""

    def __init__(self, context: Any, builder: Any, kind: Any, raw: Any) -> None:
        array = context.make_array(kind)(context, builder, raw)
        self._builder, self._data, self._kind = builder, array.data, kind
        self.shape = [Value(builder, size) for size in cgutils.unpack_tuple(builder, array.shape)]

    def _at(self, *offsets: Value | int) -> Any:
        pointer = self._data
        for offset in offsets:
            raw = offset.raw if isinstance(offset, Value) else cgutils.intp_t(offset)
            pointer = self._builder.gep(pointer, [raw], inbounds=True)
        return pointer

    def scalar(self, *offsets: Value | int) -> Value:
        return Value(self._builder, self._builder.load(self._at(*offsets)))

    def vector(self, *offsets: Value | int) -> Value:
        width = vector_of(self._kind).lanes
        return Value(self._builder, load_vector(self._builder, self._at(*offsets), width))

    def store(self, vector: Any, *offsets: Value | int) -> None:
        store_vector(self._builder, self._at(*offsets), vector)


class _Sums:
    """Emits a tile of vector sums, which LLVM keeps in registers."""

    def __init__(self, context: Any, builder: Any, array: Any, rows: int, columns: int) -> None:
        zero = context.get_value_type(vector_of(array))(None)
        self._builder = builder
        self._slots = [
            [cgutils.alloca_once_value(builder, zero) for _ in range(columns)] for _ in range(rows)
        ]

    def add(self, row: int, factor: Value, operands: Sequence[Value]) -> None:
        for slot, operand in zip(self._slots[row], operands, strict=True):
            total = factor.fma(operand, Value(self._builder, self._builder.load(slot)))
            self._builder.store(total.raw, slot)

    def row(self, row: int) -> list[Any]:
        return [self._builder.load(slot) for slot in self._slots[row]]


def _operands(context: Any, builder: Any, signature: Any, raws: Any) -> list[Any]:
    return [
        _Flat(context, builder, kind, raw) if isinstance(kind, types.Array) else Value(builder, raw)
        for kind, raw in zip(signature.args, raws, strict=True)
    ]


def _filter_tile(rows: int, vectors: int) -> Any:
    """out[i, column + j] = Σₖ weight[first + i·step + tapₖ]·source[cell + j + shiftₖ]."""

    def tile(
        _typing: Any,
        out: Any,
        source: Any,
        weight: Any,
        terms: Any,
        column: Any,
        cell: Any,
        first: Any,
        step: Any,
    ) -> Any:
        return types.none(out, source, weight, terms, *[types.intp] * 4), emit

    def emit(context: Any, builder: Any, signature: Any, raws: Any) -> None:
        operands = _operands(context, builder, signature, raws)
        out, source, weight, terms, column, cell, first, step = operands
        width = vector_of(signature.args[0]).lanes
        sums = _Sums(context, builder, signature.args[0], rows, vectors)
        with cgutils.for_range(builder, terms.shape[0].raw) as loop:
            shift, tap = (terms.scalar(Value(builder, loop.index) * 2, part) for part in (0, 1))
            pixels = [source.vector(cell, shift, j * width) for j in range(vectors)]
            for i in range(rows):
                factor = broadcast(builder, weight.scalar(first + step * i, tap).raw, width)
                sums.add(i, Value(builder, factor), pixels)
        for i in range(rows):
            for j, total in enumerate(sums.row(i)):
                out.store(total, out.shape[1] * i, column, j * width)

    return intrinsic(tile)


def _dot_tile(rows: int, count: int) -> Any:
    """out[i·count + k] = Σⱼ features[row + i, j]·source[j + the shift of term + k], j < cells.

    Terms past the end repeat the last one. `out` needs room for a whole number of vectors.
    """

    def tile(
        _typing: Any,
        out: Any,
        source: Any,
        features: Any,
        terms: Any,
        row: Any,
        term: Any,
        cells: Any,
    ) -> Any:
        return types.none(out, source, features, terms, *[types.intp] * 3), emit

    def emit(context: Any, builder: Any, signature: Any, raws: Any) -> None:
        out, source, features, terms, row, term, cells = _operands(
            context, builder, signature, raws
        )
        width = vector_of(signature.args[0]).lanes
        sums = _Sums(context, builder, signature.args[0], rows, count)
        shifts = [
            terms.scalar((term + k).call("smin", terms.shape[0] - 1) * 2) for k in range(count)
        ]
        span = cgutils.intp_t(0), cells.raw, cgutils.intp_t(width)
        with cgutils.for_range_slice(builder, *span) as (index, _):
            cell = Value(builder, index)
            pixels = [source.vector(shift, cell) for shift in shifts]
            for i in range(rows):
                sums.add(i, features.vector(features.shape[1] * (row + i), cell), pixels)
        totals = _lane_sums(builder, [total for i in range(rows) for total in sums.row(i)])
        for j, total in enumerate(totals):
            out.store(total, j * width)

    return intrinsic(tile)


def _lane_sums(builder: Any, vectors: list[Any]) -> list[Any]:
    """The sum of each vector, in consecutive lanes. Each round adds neighbouring lanes."""
    width = vectors[0].type.count
    for _ in range(width.bit_length() - 1):
        vectors = [
            builder.fadd(*(shuffle(builder, a, b, range(odd, 2 * width, 2)) for odd in (0, 1)))
            for a, b in zip(vectors[::2], [*vectors[1::2], vectors[-1]], strict=False)
        ]
    return vectors


filter_tile = _filter_tile(FILTER_ROWS, FILTER_VECTORS)
few_filter_tile = _filter_tile(FEW_FILTER_ROWS, FILTER_VECTORS)
single_filter_tile = _filter_tile(1, SINGLE_FILTER_VECTORS)
dot_tile = _dot_tile(DOT_ROWS, DOT_TERMS)
single_dot_tile = _dot_tile(1, SINGLE_DOT_TERMS)
