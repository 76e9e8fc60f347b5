"""Each unit's instructions for one block of a product. No other file differs between units.

Operands come as squares of 32×32 elements, one for each step of 32 along k. A word holds two
elements that are neighbours along k, and a square is two tiles of 16×16 words, as AMX takes them:

    left square:   [row (32), pair (16)]
    right square:  [half of the columns (2), pair (16), column (16)]
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from llvmlite import binding, ir
from numba import types
from numba.core import cgutils

from ruda_np_cpu.runtime.compiler import intrinsic
from ruda_np_cpu.runtime.expressions import F32, I16, I32, Value, broadcast, call_llvm, shuffle
from ruda_np_cpu.runtime.halves import NARROW
from ruda_np_cpu.runtime.processor import VECTOR_BYTES, has_feature
from ruda_np_cpu.runtime.vectors import load_vector, store_vector

BLOCK = 32
TILE = 16
TILE_WORDS = TILE * TILE
SQUARE_WORDS = 2 * TILE_WORDS

_I8, _WORD = ir.IntType(8), cgutils.intp_t


class _BFloat(ir.Type):  # type: ignore[misc]
    """LLVM has this type, and llvmlite lacks it."""

    def _to_string(self) -> str:
        return "bfloat"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _BFloat)

    def __hash__(self) -> int:
        return hash(_BFloat)


_BFLOATS = ir.VectorType(_BFloat(), BLOCK)


def _x86(builder: Any, name: str, *operands: Any, result: Any = None) -> Any:
    return call_llvm(builder, f"x86.{name}", result or ir.VoidType(), operands, [])


def rounded(builder: Any, floats: Any) -> Any:
    """Emit the bfloat16 bits of a vector of 32 floats, rounded to nearest even."""
    if not has_feature("avx512bf16"):
        return NARROW[types.uint16](Value(builder, floats)).raw
    low, high = (shuffle(builder, floats, floats, range(i, i + TILE)) for i in (0, TILE))
    halves = _x86(builder, "avx512bf16.cvtne2ps2bf16.512", high, low, result=_BFLOATS)
    return builder.bitcast(halves, ir.VectorType(I16, BLOCK))


class _Block:
    """Emits the loops and addresses of sums[:height] = a·b, for sums of [32, 32]."""

    def __init__(self, builder: Any, sums: Any, a: Any, b: Any, steps: Any, height: Any) -> None:
        self.builder, self.height = builder, height
        self._sums, self._a, self._b, self._steps = sums, a, b, steps

    @contextmanager
    def loop(self, stop: Any, step: int = 1) -> Iterator[Value]:
        stop = _WORD(stop) if isinstance(stop, int) else stop
        with cgutils.for_range_slice(self.builder, _WORD(0), stop, _WORD(step)) as (index, _):
            yield Value(self.builder, index)

    @contextmanager
    def squares(self) -> Iterator[Value]:
        """A loop along k, which gives the first word of each square."""
        with self.loop(self._steps) as step:
            yield step * SQUARE_WORDS

    def left(self, square: Value, row: Any, pair: Any = 0) -> Any:
        return self.builder.gep(self._a, [(square + row * TILE + pair).raw])

    def right(self, square: Value, column: Any, pair: Any = 0) -> Any:
        column = square.like(column)
        offset = square + (column & TILE) * TILE + pair * TILE + (column & TILE - 1)
        return self.builder.gep(self._b, [offset.raw])

    def sum(self, row: Any, column: Any) -> Any:
        offset = Value(self.builder, _WORD(0)) + row * BLOCK + column
        return self.builder.gep(self._sums, [offset.raw])

    def accumulators(self, rows: int, columns: int, lanes: int) -> list[list[Any]]:
        """Vectors of zeros, which the compiler will keep in registers."""
        zero = ir.VectorType(F32, lanes)(None)
        return [
            [cgutils.alloca_once_value(self.builder, zero) for _ in range(columns)]
            for _ in range(rows)
        ]


def _amx(block: _Block) -> None:
    """Tiles 0 to 3 hold the sums, 4 and 5 the rows of a, and 6 and 7 the columns of b."""
    builder, row_bytes = block.builder, _WORD(4 * TILE)
    corners = [(i, j) for i in range(2) for j in range(2)]

    def move(name: str, tile: int, pointer: Any, stride: Any) -> None:
        _x86(builder, name, _I8(tile), builder.bitcast(pointer, cgutils.voidptr_t), stride)

    for i, j in corners:
        _x86(builder, "tilezero", _I8(2 * i + j))
    with block.squares() as square:
        for i, j in corners:
            if j == 0:
                move("tileloadd64", 4 + i, block.left(square, TILE * i), row_bytes)
            if i == 0:  # b streams past a, and this form of the load leaves a in the L1 cache
                move("tileloaddt164", 6 + j, block.right(square, TILE * j), row_bytes)
            _x86(builder, "tdpbf16ps", _I8(2 * i + j), _I8(4 + i), _I8(6 + j))
    for i, j in corners:
        move("tilestored64", 2 * i + j, block.sum(TILE * i, TILE * j), _WORD(4 * BLOCK))


def _by_dots(block: _Block, dot: Callable[..., Any], rows: int, lanes: int) -> None:
    """Register tiles two vectors wide, for a `dot` that adds the products of pairs to sums."""
    builder = block.builder
    with block.loop(block.height, rows) as top, block.loop(BLOCK, 2 * lanes) as first:
        sums = block.accumulators(rows, 2, lanes)
        with block.squares() as square, block.loop(TILE) as pair:
            right = [
                load_vector(builder, block.right(square, first + j * lanes, pair), lanes)
                for j in range(2)
            ]
            for i, row_sums in enumerate(sums):
                left = broadcast(builder, builder.load(block.left(square, top + i, pair)), lanes)
                for words, total in zip(right, row_sums, strict=True):
                    builder.store(dot(builder, builder.load(total), left, words), total)
        for i, row_sums in enumerate(sums):
            for j, total in enumerate(row_sums):
                store_vector(builder, block.sum(top + i, first + j * lanes), builder.load(total))


def _avx512_bf16(block: _Block) -> None:
    def dot(builder: Any, total: Any, *words: Any) -> Any:
        halves = (builder.bitcast(vector, _BFLOATS) for vector in words)
        return _x86(builder, "avx512bf16.dpbf16ps.512", total, *halves, result=total.type)

    _by_dots(block, dot, rows=8, lanes=TILE)


def _plain(block: _Block) -> None:
    def dot(builder: Any, total: Any, *words: Any) -> Any:
        a, b, result = *(Value(builder, vector) for vector in words), Value(builder, total)
        for left, right in (a << 16, b << 16), (a & -0x10000, b & -0x10000):
            result = left.convert("bitcast", F32).fma(right.convert("bitcast", F32), result)
        return result.raw

    _by_dots(block, dot, rows=4, lanes=VECTOR_BYTES // 4)


def _arm_bf16(block: _Block) -> None:
    """Register tiles of 8×8. `bfmmla` gives the 2×2 products of two rows and two columns of 4."""
    builder, floats, words = block.builder, ir.VectorType(F32, 4), ir.VectorType(I32, 4)
    # As assembly, it compiles even where LLVM does not know the processor.
    binding.initialize_native_asmparser()
    text = ".arch_extension bf16\nbfmmla $0.4s, $2.8h, $3.8h"
    bfmmla = ir.InlineAsm(ir.FunctionType(floats, [floats, words, words]), text, "=w,0,w,w")
    by_words, by_halves = ([0, 4, 1, 5], [2, 6, 3, 7]), ([0, 1, 4, 5], [2, 3, 6, 7])

    with block.loop(block.height, 8) as top, block.loop(BLOCK, 8) as first:
        sums = block.accumulators(4, 4, 4)
        with block.squares() as square, block.loop(TILE, 2) as pair:
            right = []
            for j in 0, 4:
                places = (block.right(square, first + j, pair + i) for i in range(2))
                one, two = (load_vector(builder, place, 4) for place in places)
                right += [shuffle(builder, one, two, picks) for picks in by_words]
            for i, row_sums in enumerate(sums):
                places = (block.left(square, top + 2 * i + row, pair) for row in range(2))
                one, two = (load_vector(builder, place, 2) for place in places)
                left = shuffle(builder, one, two, range(4))
                for columns, total in zip(right, row_sums, strict=True):
                    builder.store(builder.call(bfmmla, [builder.load(total), left, columns]), total)
        for i, row_sums in enumerate(sums):
            for j in 0, 2:
                one, two = map(builder.load, row_sums[j : j + 2])
                for row, picks in enumerate(by_halves):
                    place = block.sum(top + 2 * i + row, first + 2 * j)
                    store_vector(builder, place, shuffle(builder, one, two, picks))


_BLOCKS = {"amx": _amx, "avx512_bf16": _avx512_bf16, "arm_bf16": _arm_bf16, "plain": _plain}


@intrinsic
def multiply_block(_typing: Any, unit: Any, sums: Any, a: Any, b: Any, height: Any) -> Any:
    """sums [32, 32] = a·b, for two runs of squares [steps, words]. `height` rows are wanted."""

    def emit(context: Any, builder: Any, signature: Any, raws: Any) -> None:
        sums, a, b = [
            context.make_array(kind)(context, builder, raw)
            for kind, raw in zip(signature.args[1:4], raws[1:4], strict=True)
        ]
        steps = builder.extract_value(a.shape, 0)
        _BLOCKS[unit.unit](_Block(builder, sums.data, a.data, b.data, steps, raws[4]))

    return types.none(unit, sums, a, b, types.intp), emit


# Palette 1, in which each of the 8 tiles has 16 rows of 64 bytes.
_TILE_CONFIGURATION = bytes([1, *[0] * 15, *[64, 0] * 8, *[0] * 16, *[16] * 8, *[0] * 8])


@intrinsic
def acquire(_typing: Any, unit: Any) -> Any:
    """Ready this thread's unit. Another library may have set it up otherwise since last time."""

    def emit(context: Any, builder: Any, _signature: Any, _raws: Any) -> None:
        if unit.unit == "amx":
            table = context.insert_const_bytes(builder.module, _TILE_CONFIGURATION)
            _x86(builder, "ldtilecfg", table)

    return types.none(unit), emit


@intrinsic
def release(_typing: Any, unit: Any) -> Any:
    """Spare the operating system from saving the tiles whenever it switches threads."""

    def emit(_context: Any, builder: Any, _signature: Any, _raws: Any) -> None:
        if unit.unit == "amx":
            _x86(builder, "tilerelease")

    return types.none(unit), emit
