"""Arrays made inside kernels."""

import math
from collections.abc import Callable
from typing import Any

from numba import types
from numba.core import cgutils
from numba.np.arrayobj import populate_array

from ruda_np_cpu.runtime.compiler import intrinsic

_CACHE_LINE = 64


def make_array(
    context: Any, builder: Any, kind: Any, data: Any, shape: Any, owner: Any, strides: Any = None
) -> Any:
    """Emit an array over `data`, by default C-ordered. It takes over `owner`, if any."""
    array = context.make_array(kind)(context, builder)
    itemsize = cgutils.intp_t(kind.dtype.bitwidth // 8)
    if strides is None:
        strides = [itemsize]
        for size in reversed(shape[1:]):
            strides.insert(0, builder.mul(strides[0], size))
    data = builder.bitcast(data, array.data.type)
    populate_array(array, data, shape, strides, itemsize, owner)
    return array._getvalue()


@intrinsic
def scratch(_typing: Any, shape: Any, dtype: Any) -> Any:
    """Like `np.empty`, but aligned to a cache line and much quicker to compile."""
    is_tuple = isinstance(shape, types.BaseTuple)
    kind = types.Array(dtype.dtype, len(shape) if is_tuple else 1, "C")

    def emit(context: Any, builder: Any, _signature: Any, values: Any) -> Any:
        sizes = cgutils.unpack_tuple(builder, values[0]) if is_tuple else values[:1]
        total = cgutils.intp_t(kind.dtype.bitwidth // 8)
        for size in sizes:
            total = builder.mul(total, size)
        owner = context.nrt.meminfo_alloc_aligned(builder, total, _CACHE_LINE)
        data = context.nrt.meminfo_data(builder, owner)
        return make_array(context, builder, kind, data, sizes, owner)

    return kind(types.UniTuple(types.intp, kind.ndim) if is_tuple else types.intp, dtype), emit


def on_stack(*shape: int) -> Callable[..., Any]:
    """A function of a dtype, which gives an array of this shape in its caller's stack frame."""

    def allocate(_typing: Any, dtype: Any) -> Any:
        kind = types.Array(dtype.dtype, len(shape), "C")

        def emit(context: Any, builder: Any, _signature: Any, _values: Any) -> Any:
            with builder.goto_entry_block():
                data = builder.alloca(context.get_data_type(kind.dtype), math.prod(shape))
            data.align = _CACHE_LINE
            return make_array(context, builder, kind, data, list(map(cgutils.intp_t, shape)), None)

        return kind(dtype), emit

    return intrinsic(allocate)


@intrinsic
def row_of(_typing: Any, tile: Any, index: Any) -> Any:
    """`tile[index]`, known to be contiguous so that loops over it vectorise.

    It holds no reference to a scratch tile, which must stay in use for as long as the row is.
    """
    kind = types.Array(tile.dtype, 1, "C")

    def emit(context: Any, builder: Any, _signature: Any, values: Any) -> Any:
        array = context.make_array(tile)(context, builder, values[0])
        data = cgutils.get_item_pointer(
            context, builder, tile, array, [values[1], cgutils.intp_t(0)]
        )
        return make_array(
            context, builder, kind, data, [builder.extract_value(array.shape, 1)], None
        )

    return kind(tile, types.intp), emit
