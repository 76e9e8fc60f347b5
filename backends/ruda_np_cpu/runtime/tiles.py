"""Products and transposes of blocks that fit the cache, computed in register tiles.

A tile of `product` is the micro-kernel of Goto and van de Geijn (ACM TOMS 34(3), 2008).
"""

from typing import Any

from numba import types
from numba.core import cgutils

from ruda_np.backend import Array
from ruda_np_cpu.runtime.compiler import intrinsic, strided_routine
from ruda_np_cpu.runtime.expressions import Value, broadcast, shuffle
from ruda_np_cpu.runtime.processor import REGISTERS
from ruda_np_cpu.runtime.vectors import (
    first_lanes,
    lanes,
    like,
    load_vector,
    prefetch,
    store_vector,
    vector_of,
)

_WORD = cgutils.intp_t


class Matrix:
    """Emits addresses in a 2-D array."""

    def __init__(self, context: Any, builder: Any, kind: Any, raw: Any) -> None:
        array = context.make_array(kind)(context, builder, raw)
        self._builder, self._data = builder, array.data
        self.rows, self.columns = (
            Value(builder, n) for n in cgutils.unpack_tuple(builder, array.shape)
        )
        self._strides = [Value(builder, n) for n in cgutils.unpack_tuple(builder, array.strides)]

    def at(self, row: Value, column: Value, ahead: int = 0) -> Any:
        """The address of an element, moved `ahead` elements on in memory."""
        offset = row * self._strides[0] + column * self._strides[1]
        start = self._builder.bitcast(self._data, cgutils.voidptr_t)
        element = self._builder.bitcast(self._builder.gep(start, [offset.raw]), self._data.type)
        return self._builder.gep(element, [_WORD(ahead)])


def _tile(height: int, vectors: int, *, ragged: bool = False) -> Any:
    """One tile of `product`. Rows past the end repeat the last one and are not stored.

    The last vector of a ragged tile is masked to the columns that exist.
    """

    def tile(
        _typing: Any, c: Any, a: Any, b: Any, alpha: Any, beta: Any, row: Any, column: Any
    ) -> Any:
        return types.none(c, a, b, c.dtype, c.dtype, types.intp, types.intp), emit

    def emit(context: Any, builder: Any, signature: Any, raws: Any) -> None:
        c, a, b = (Matrix(context, builder, signature.args[i], raws[i]) for i in range(3))
        vector = vector_of(signature.args[0])
        width = vector.lanes
        alpha, beta = (Value(builder, broadcast(builder, raw, width)) for raw in raws[3:5])
        top, left = (Value(builder, raw) for raw in raws[5:])
        masks = [None] * vectors
        if ragged:
            masks[-1] = first_lanes(builder, (c.columns - left - (vectors - 1) * width).raw, width)

        def load(matrix: Matrix, row: Value, j: int) -> Value:
            return Value(
                builder, load_vector(builder, matrix.at(row, left, j * width), width, masks[j])
            )

        zero = alpha.like(0).raw
        sums = [[cgutils.alloca_once_value(builder, zero) for _ in masks] for _ in range(height)]
        rows = [(top + i).call("smin", c.rows - 1) for i in range(height)]
        # The tile of c arrives from memory while its sums are made.
        for row in rows:
            for j in range(vectors):
                prefetch(builder, c.at(row, left, j * width))
        with cgutils.for_range(builder, a.columns.raw) as loop:
            k = Value(builder, loop.index)
            b_row = [load(b, k, j) for j in range(vectors)]
            for row, row_sums in zip(rows, sums, strict=True):
                factor = Value(builder, broadcast(builder, builder.load(a.at(row, k)), width))
                for term, total in zip(b_row, row_sums, strict=True):
                    builder.store(factor.fma(term, Value(builder, builder.load(total))).raw, total)

        def store(*, add: bool) -> None:
            for i, row_sums in enumerate(sums):
                with builder.if_then((top + i < c.rows).raw, likely=True):
                    for j, total in enumerate(row_sums):
                        result = Value(builder, builder.load(total)) * alpha
                        result = load(c, top + i, j).fma(beta, result) if add else result
                        store_vector(builder, c.at(top + i, left, j * width), result.raw, masks[j])

        with builder.if_else(Value(builder, raws[4]).compare("==", 0).raw) as (fresh, adding):
            with fresh:
                store(add=False)
            with adding:
                store(add=True)

    return intrinsic(tile)


# A tile's sums, one row of b and one element of a must all fit the registers.
WIDE_VECTORS = 4 if REGISTERS >= 32 else 2
WIDE_HEIGHT = 6
_PAIR_HEIGHT = 8 if REGISTERS >= 32 else 4
_wide_tile, _low_tile = _tile(WIDE_HEIGHT, WIDE_VECTORS), _tile(4, WIDE_VECTORS)
_pair_tile, _edge_tile = _tile(_PAIR_HEIGHT, 2), _tile(8, 1, ragged=True)


@strided_routine
def product(c: Array, a: Array, b: Array, alpha: float, beta: float) -> None:
    """c = alpha·a@b + beta·c, where beta = 0 ignores c. The rows of b and c are contiguous.

    Each element is summed in the order of k, whichever tile it falls in.
    """
    scale, keep = like(alpha, c), like(beta, c)
    rows, columns = c.shape
    step, column = lanes(c), 0
    while columns - column >= WIDE_VECTORS * step:
        row = 0
        while rows - row > 4 and rows - row != 8:
            _wide_tile(c, a, b, scale, keep, row, column)
            row += WIDE_HEIGHT
        while row < rows:
            _low_tile(c, a, b, scale, keep, row, column)
            row += 4
        column += WIDE_VECTORS * step
    if columns - column >= 2 * step:
        for row in range(0, rows, _PAIR_HEIGHT):
            _pair_tile(c, a, b, scale, keep, row, column)
        column += 2 * step
    while column < columns:
        for row in range(0, rows, 8):
            _edge_tile(c, a, b, scale, keep, row, column)
        column += step


def transposed_vectors(builder: Any, rows: list[Any], itemsize: int) -> list[Any]:
    """Emit the transpose of n vectors of n lanes, in log₂ n rounds of shuffles.

    Shuffles within 16 bytes are the cheap ones. So squares of that width are transposed by
    interleaving their rows, and then change places whole.
    """
    width, side = len(rows), 16 // itemsize
    half, lanes = side // 2, range(len(rows))
    low = [lane - lane % side + lane % side // 2 + lane % 2 * width for lane in lanes]
    for _ in range(half.bit_length()):
        rows = [
            shuffle(builder, rows[top + i], rows[top + i + half], picks)
            for top in range(0, width, side)
            for i in range(half)
            for picks in (low, [lane + half for lane in low])
        ]
    while side < width:
        low = [lane - side + width if lane & side else lane for lane in lanes]
        rows = [
            shuffle(builder, rows[i & ~side], rows[i | side], [lane + (i & side) for lane in low])
            for i in lanes
        ]
        side *= 2
    return rows


def _square_transpose(*, ragged: bool) -> Any:
    """Transposes the square of `lanes` rows at (row, column)."""

    def square(_typing: Any, out: Any, a: Any, row: Any, column: Any) -> Any:
        return types.none(out, a, types.intp, types.intp), emit

    def emit(context: Any, builder: Any, signature: Any, raws: Any) -> None:
        out, a = (Matrix(context, builder, signature.args[i], raws[i]) for i in range(2))
        top, left = (Value(builder, raw) for raw in raws[2:])
        width = vector_of(signature.args[0]).lanes

        def mask(matrix: Matrix, row: Value, column: Value) -> Any:
            count = (matrix.columns - column).where(row < matrix.rows, 0)
            return first_lanes(builder, count.raw, width) if ragged else None

        rows = [
            load_vector(builder, a.at(top + i, left), width, mask(a, top + i, left))
            for i in range(width)
        ]
        itemsize = signature.args[0].dtype.bitwidth // 8
        for i, row in enumerate(transposed_vectors(builder, rows, itemsize)):
            store_vector(builder, out.at(left + i, top), row, mask(out, left + i, top))

    return intrinsic(square)


_whole_square, _ragged_square = _square_transpose(ragged=False), _square_transpose(ragged=True)


@strided_routine
def transpose(out: Array, a: Array) -> None:
    """out = aᵀ. Both have contiguous rows."""
    rows, columns = a.shape
    step = lanes(a)
    for row in range(0, rows, step):
        for column in range(0, columns, step):
            if row + step <= rows and column + step <= columns:
                _whole_square(out, a, row, column)
            else:
                _ragged_square(out, a, row, column)
