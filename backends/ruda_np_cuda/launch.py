"""Launch kernels. CuPy checks no argument, so each is converted by the type in the source."""

import functools
import math
import re
import struct
from collections.abc import Callable
from typing import Any

import cupy
import numpy as np

from ruda_np.backend import Array, DType
from ruda_np_cuda import sources

WARP_SIZE = 32
VECTOR_BYTES = 16
_FREE_SHARED_BYTES = 48 * 1024  # a kernel must ask for more

_STRIDED_AXES = {"Rows": 1, "Heads": 3}
_TYPE = re.compile(r"(?:(?P<view>\w+)<)?(?:const )?(?P<element>\w+)(?P<pointer>\*)?>?")

Convert = Callable[[Any], Any]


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
            converted = tuple(
                convert(arguments[name]) for name, convert in self._converters.items()
            )
            self._kernel(grid, (threads,), converted, shared_mem=self._shared_bytes)


@functools.cache
def launcher(file: str, name: str, shared_bytes: int = 0, **definitions: int | DType) -> Launcher:
    return Launcher(file, name, shared_bytes, definitions)


def ceil_div(size: int, step: int) -> int:
    return -(-size // step)


def is_aligned(array: Array, elements: int) -> bool:
    """Whether each row of the array can be moved in vectors of so many elements."""
    alignment = min(VECTOR_BYTES, elements * array.itemsize)
    steps = [step for step, size in zip(array.strides, array.shape, strict=True) if size > 1]
    return (
        array.shape[-1] % elements == 0
        and has_dense_rows(array)
        and math.gcd(array.data.ptr, *steps[: -1 if array.shape[-1] > 1 else None]) % alignment == 0
    )


def has_dense_rows(array: Array) -> bool:
    return array.shape[-1] <= 1 or array.strides[-1] == array.itemsize or array.size == 0


def vector_length(*arrays: Array | None) -> int:
    """Elements that a thread moves at once: 16 bytes of the first array if all allow it, else 1."""
    present = [array for array in arrays if array is not None]
    elements = VECTOR_BYTES // present[0].itemsize
    return elements if all(is_aligned(array, elements) for array in present) else 1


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


def _check_array(name: str, dtype: DType, array: Array) -> None:
    if not isinstance(array, cupy.ndarray) or array.dtype != dtype:
        found = f"{type(array).__module__} {getattr(array, 'dtype', type(array).__name__)}"
        raise TypeError(f"kernel argument {name} is {found}, expected a CuPy array of {dtype}")


def _pointer(name: str, dtype: DType, array: Array | None) -> Any:
    if array is None:
        return np.uintp(0)  # not every release of CuPy passes None as a null pointer
    _check_array(name, dtype, array)
    if not array.flags.c_contiguous:
        raise ValueError(f"kernel argument {name} has strides {array.strides}, expected C order")
    return array


def _strided(name: str, dtype: DType, axes: int, array: Array | None) -> Any:
    """A pointer and the strides of the leading axes. A further axis, if any, must be dense."""
    if array is None:
        return _by_value(bytes(8 * (axes + 1)))
    _check_array(name, dtype, array)
    if array.ndim != axes and not (array.ndim == axes + 1 and has_dense_rows(array)):
        raise ValueError(
            f"kernel argument {name} has strides {array.strides}, expected {axes} and dense rows"
        )
    # An axis of one may have any stride, but even a copy of nothing needs an aligned address.
    leading = zip(array.strides[:axes], array.shape, strict=False)
    strides = [stride // dtype.itemsize if size > 1 else 0 for stride, size in leading]
    return _by_value(struct.pack(f"P{axes}q", array.data.ptr, *strides))


def _by_value(fields: bytes) -> Any:
    """CuPy passes a NumPy array of one element as a struct."""
    return np.frombuffer(bytearray(fields), f"V{len(fields)}")
