"""Launch kernels. CuPy checks no argument, so each is converted by the type in the source."""

import functools
import math
import re
import struct
from collections.abc import Callable
from typing import Any, NamedTuple

import cupy
import numpy as np

from ruda_np.backend import Array, DType, Shape
from ruda_np_cuda import sources

WARP_SIZE = 32
VECTOR_BYTES = 16
_FREE_SHARED_BYTES = 48 * 1024  # a kernel must ask for more
_NULL = np.uintp(0)  # not every release of CuPy passes None as a null pointer
# A step is thousands of launches on the same few layouts, and the host must stay ahead of the GPU.
_REMEMBERED = 8192

_STRIDED_AXES = {"Rows": 1, "Heads": 3}
_TYPE = re.compile(r"(?:(?P<view>\w+)<)?(?:const )?(?P<element>\w+)(?P<pointer>\*)?>?")

Convert = Callable[[Any], Any]


class View(NamedTuple):
    """An array, for a `Rows` or `Heads` parameter, under other strides than its own."""

    array: Array
    strides: Shape
    """In elements."""


class Launcher:
    """One kernel of a source file, compiled on first use with the given types and constants."""

    def __init__(
        self, file: str, name: str, shared_bytes: int, definitions: dict[str, Any]
    ) -> None:
        self.source = source = sources.specialised(file, **definitions)
        self.name = name
        self._shared_bytes = shared_bytes
        self._converters = {
            parameter.name: _converter(parameter, source, definitions)
            for parameter in sources.kernels_in(source)[name]
        }
        self._kernel = cupy.RawKernel(source, name, sources.COMPILER_OPTIONS)
        if self._shared_bytes > _FREE_SHARED_BYTES:
            self._kernel.max_dynamic_shared_size_bytes = self._shared_bytes

    def __call__(self, grid: int | tuple[int, ...], threads: int, /, **arguments: Any) -> None:
        """Queue the kernel on the current stream. An empty grid does nothing."""
        if arguments.keys() != self._converters.keys():
            odd = sorted(arguments.keys() ^ self._converters.keys())
            raise TypeError(f"{self.name}: missing or unknown arguments {odd}")
        grid = grid if isinstance(grid, tuple) else (grid,)
        if math.prod(grid):
            converted = [convert(arguments[name]) for name, convert in self._converters.items()]
            self._kernel(grid, (threads,), tuple(converted), shared_mem=self._shared_bytes)


@functools.cache
def launcher(file: str, name: str, shared_bytes: int = 0, **definitions: int | DType) -> Launcher:
    return Launcher(file, name, shared_bytes, definitions)


def ceil_div(size: int, step: int) -> int:
    return -(-size // step)


def is_aligned(array: Array, elements: int) -> bool:
    """Whether each row of the array can be moved in vectors of so many elements."""
    alignment = _alignment(array.shape, array.strides, array.itemsize, elements)
    return alignment > 0 and array.data.ptr % alignment == 0


@functools.lru_cache(maxsize=_REMEMBERED)
def _alignment(shape: Shape, strides: Shape, itemsize: int, elements: int) -> int:
    """The bytes that a layout must start at a multiple of for that, or 0 if no start will do."""
    alignment = min(VECTOR_BYTES, elements * itemsize)
    steps = (step for step, size in zip(strides[:-1], shape, strict=False) if size > 1)
    fits = shape[-1] % elements == 0 and math.gcd(*steps) % alignment == 0
    return alignment if fits and _is_dense(shape, strides, itemsize) else 0


def has_dense_rows(array: Array) -> bool:
    return _is_dense(array.shape, array.strides, array.itemsize)


def _is_dense(shape: Shape, strides: Shape, itemsize: int) -> bool:
    return strides[-1] == itemsize or shape[-1] <= 1 or 0 in shape


def vector_length(*arrays: Array | None) -> int:
    """Elements that a thread moves at once: 16 bytes of the first array if all allow it, else 1."""
    elements = 0
    for array in arrays:
        if array is not None:
            elements = elements or VECTOR_BYTES // array.itemsize
            if not is_aligned(array, elements):
                return 1
    return elements


def _converter(parameter: sources.Parameter, source: str, definitions: dict[str, Any]) -> Convert:
    parts = _TYPE.fullmatch(parameter.type)
    if parts is None:
        raise TypeError(f"cannot pass a parameter of type {parameter.type}")
    element, dtypes = parts["element"], {**sources.DTYPES, **definitions}
    kinds = [element] if element in dtypes else sources.field_types(source, element)
    dtype = dtypes[kinds[0]]  # an array of structs is a plain array on this side
    if parts["view"]:
        return functools.partial(_strided, parameter.name, dtype, _STRIDED_AXES[parts["view"]])
    if parts["pointer"]:
        return functools.partial(_pointer, parameter.name, dtype)
    if element not in dtypes:
        codes = [dtypes[kind].char for kind in kinds]
        # A count of 0 pads the struct to a field's alignment, as the compiler does.
        pack = struct.Struct("".join(codes) + "".join(f"0{code}" for code in codes)).pack
        return lambda fields: _by_value(pack(*fields))
    return dtype.type


def _wrong_array(name: str, dtype: DType, array: Array) -> TypeError:
    found = f"{type(array).__module__} {getattr(array, 'dtype', type(array).__name__)}"
    return TypeError(f"kernel argument {name} is {found}, expected a CuPy array of {dtype}")


def _pointer(name: str, dtype: DType, array: Array | None) -> Any:
    if array is None:
        return _NULL
    if not isinstance(array, cupy.ndarray) or array.dtype != dtype:
        raise _wrong_array(name, dtype, array)
    if not array.flags.c_contiguous:
        raise ValueError(f"kernel argument {name} has strides {array.strides}, expected C order")
    return array


def _strided(name: str, dtype: DType, axes: int, array: Array | View | None) -> Any:
    """A pointer and the strides of the leading axes. A further axis, if any, must be dense."""
    if array is None:
        return _view_struct(0, (0,) * axes)
    array, strides = array if isinstance(array, View) else (array, None)
    if not isinstance(array, cupy.ndarray) or array.dtype != dtype:
        raise _wrong_array(name, dtype, array)
    strides = strides or _leading_strides(array.shape, array.strides, dtype.itemsize, axes)
    if strides is None:
        raise ValueError(
            f"kernel argument {name} has strides {array.strides}, expected {axes} and dense rows"
        )
    return _view_struct(array.data.ptr, strides)


@functools.lru_cache(maxsize=_REMEMBERED)
def _leading_strides(shape: Shape, strides: Shape, itemsize: int, axes: int) -> Shape | None:
    if len(shape) != axes and not (len(shape) == axes + 1 and _is_dense(shape, strides, itemsize)):
        return None
    # An axis of one may have any stride, but even a copy of nothing needs an aligned address.
    leading = zip(strides[:axes], shape, strict=False)
    return tuple(stride // itemsize if size > 1 else 0 for stride, size in leading)


@functools.lru_cache(maxsize=_REMEMBERED)  # the pool hands out the same addresses in every step
def _view_struct(pointer: int, strides: Shape) -> Any:
    return _by_value(struct.pack(f"P{len(strides)}q", pointer, *strides))


def _by_value(fields: bytes) -> Any:
    """CuPy passes a NumPy array of one element as a struct."""
    return np.frombuffer(bytearray(fields), _opaque(len(fields)))


@functools.cache
def _opaque(size: int) -> DType:
    return np.dtype(f"V{size}")
