"""Tensor: an array, and its place on a tape."""

import math
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, NoReturn, TypeAlias

import numpy as np

from ruda_np.autograd.methods import TensorMethods
from ruda_np.autograd.recording import is_recorded, warn_of_escape
from ruda_np.backend import (
    FLOAT_NAMES,
    Array,
    DType,
    DTypeLike,
    HostArray,
    Shape,
    backend_for,
    backend_of,
    is_float,
    to_backend,
    to_host,
)
from ruda_np.backend.dlpack import export_host_array

if TYPE_CHECKING:
    from ruda_np.autograd.gradients import Slot

_NDARRAY = np.ndarray  # NumPy's module has a `__getattr__`, which makes its names slow to read.


class _FieldOfMax:
    """What PyTorch's `x.max(dim)` has. It is no property, so that a subclass may use the name."""

    def __get__(self, *_: object) -> NoReturn:
        raise AttributeError(
            "a Tensor has no values or indices: x.max(dim) gives the values alone, and "
            "x.argmax(dim) the indices"
        )


class Tensor(TensorMethods):
    """An array whose use is recorded while a tape is open.

    `Tensor(array)` shares the array's memory; `rn.tensor` copies. Only a leaf, which is a tensor
    that no recorded op made, gets a `.grad`.
    """

    __slots__ = ("__weakref__", "_data", "_requires_grad", "_slot", "grad")

    # Makes `array + tensor` call our reflected operator instead of converting the tensor.
    __array_priority__ = 1000

    def __init__(self, data: Array, *, requires_grad: bool = False) -> None:
        self._data = data if type(data) is _NDARRAY else _for_new_leaf(data)
        self._requires_grad = False
        self.grad: Array | None = None
        self._slot: Slot | None = None
        if requires_grad:
            self.requires_grad = True

    @property
    def data(self) -> Array:
        """The backend's array."""
        if self._slot is not None:
            self._hand_out()
        return self._data

    @data.setter
    def data(self, array: Array) -> None:
        self._data = _as_array(array)

    def _hand_out(self) -> None:
        """The user can now write to this memory, which the tape that made it may have saved."""
        if self._slot is not None and (tape := self._slot.owner()):
            tape._note_handed_out(self._data)

    def _load(self, array: Array) -> None:
        """Adopt saved values."""
        self.data = array

    @property
    def requires_grad(self) -> bool:
        return self._requires_grad

    @requires_grad.setter
    def requires_grad(self, wanted: bool) -> None:
        if wanted and not is_float(self.dtype):
            raise ValueError(
                f"requires_grad is set on a tensor of dtype {self.dtype}, expected {FLOAT_NAMES}"
            )
        self._requires_grad = bool(wanted)
        if not wanted:
            self.grad = None

    @property
    def shape(self) -> Shape:
        return self._data.shape

    @property
    def dtype(self) -> DType:
        return self._data.dtype

    @property
    def grad_dtype(self) -> DType:
        """The dtype that `.grad` is kept in."""
        return self.dtype

    @property
    def device(self) -> str:
        return backend_of(self._data).device

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> "_Size":
        size = _Size(math.prod(shape := self.shape))
        size.shape = shape
        return size

    def numpy(self) -> HostArray:
        """The values as a NumPy array, which shares this tensor's memory on the CPU."""
        return to_host(self.data)

    def item(self) -> Any:
        """The only element, as a Python number."""
        if self.size != 1:
            raise ValueError(
                f"the tensor has shape {self.shape}, expected one element; use .numpy() instead"
            )
        return to_host(data_of(self)).item()

    def tolist(self) -> Any:
        return to_host(data_of(self)).tolist()

    def detach(self) -> "Tensor":
        """The same memory, with no gradient."""
        return Tensor(self.data)

    def backward(self, *_: Any, **__: Any) -> NoReturn:
        """Not here, but on the tape."""
        raise AttributeError(
            "a Tensor has no backward of its own, since ops are recorded only on a tape; compute "
            "the loss inside `with rn.Tape() as tape:`, and then call tape.backward(loss)"
        )

    values = indices = _FieldOfMax()

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("a tensor of shape () has no length")
        return self.shape[0]

    def __iter__(self) -> Iterator["Tensor"]:
        if len(self) and is_recorded(self):  # One node gathers the rows' gradients.
            return (recast(row, type(self)) for row in self.unbind())
        return (self[index] for index in range(len(self)))

    def __bool__(self) -> bool:
        return bool(self.item())

    def __float__(self) -> float:
        if is_recorded(self):
            warn_of_escape(
                "{call} turns a tensor that the tape is recording into a Python float",
                "use NumPy's functions in place of math's, or .item() for a log",
            )
        return float(self.item())

    def __int__(self) -> int:
        return int(self.item())

    def __index__(self) -> int:
        if self.shape or self.dtype.kind not in "iu":
            raise TypeError(
                f"the tensor has shape {self.shape} and dtype {self.dtype}, expected one integer"
            )
        return int(self.item())

    def __format__(self, spec: str) -> str:
        if spec and self.size != 1:
            raise TypeError(
                f"the tensor has shape {self.shape}, expected one element for the format {spec!r}; "
                "format the elements of .tolist()"
            )
        return format(self.item(), spec) if spec else str(self)

    def __round__(self, digits: int | None = None) -> Any:
        return round(self.item(), digits)

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> HostArray:
        if self.device != "cpu":
            raise TypeError(f"the tensor is on {self.device}; copy it to the host with .numpy()")
        if is_recorded(self):
            warn_of_escape(
                "{call} converts a tensor that the tape is recording to a plain array",
                "build arrays with np.stack, np.concatenate or np.where",
            )
        return np.array(self.data, dtype, copy=copy)

    def __dlpack__(self, **options: Any) -> Any:
        if is_recorded(self):
            warn_of_escape("{call} exports a tensor that the tape is recording")
        array = self.data
        # PyTorch aborts the process on a negative stride, and NumPy exports no read-only array.
        is_host = isinstance(array, np.ndarray)
        if min(array.strides, default=0) < 0 or (is_host and not array.flags.writeable):
            if options.get("copy") is False:
                raise BufferError("the tensor is reversed or read-only, so its export needs a copy")
            array = backend_of(array).copy(array)
        return export_host_array(array, **options) if is_host else array.__dlpack__(**options)

    def __dlpack_device__(self) -> tuple[int, int]:
        return data_of(self).__dlpack_device__()

    def __repr__(self) -> str:
        name = type(self).__name__.removeprefix("Array")
        parts = [np.array2string(to_host(data_of(self)), separator=", ", prefix=f"{name}(")]
        parts.append(f"dtype={self.dtype}")
        if self.device != "cpu":
            parts.append(f"device={self.device!r}")
        if self._requires_grad:
            parts.append("requires_grad=True")
        return f"{name}({', '.join(parts)})"


class ArrayTensor(Tensor):
    """What a NumPy call gives for a recorded Tensor. Its operators and methods are an array's."""

    __slots__ = ("_is_new",)

    _is_new: bool
    """Set if the call gave new memory, though its last op may have been a view."""


def recast(tensor: Tensor, kind: type[Tensor]) -> Tensor:
    """The same value as a Tensor or as an ArrayTensor. A trainable leaf stays itself."""
    is_leaf = tensor._slot is None and tensor._requires_grad
    if is_leaf or {type(tensor), kind} != {Tensor, ArrayTensor}:
        return tensor
    other = kind(tensor._data)
    other._slot, other._requires_grad = tensor._slot, tensor._requires_grad
    return other


class _Size(int):
    """NumPy's `x.size`, which PyTorch's users may call: `x.size()` is the shape."""

    shape: Shape

    def __call__(self, dim: int | None = None) -> Any:
        return self.shape if dim is None else self.shape[dim]

    def __reduce__(self) -> tuple[Any, ...]:
        return int, (int(self),)


Operand: TypeAlias = Tensor | Array
"""What ops take and give: a Tensor, or a plain array."""


def data_of(value: Operand) -> Array:
    """The array of a Tensor; anything else as it is."""
    # Their `data` would take it that the user has the array.
    if type(value) is Tensor or type(value) is ArrayTensor:
        return value._data
    return value.data if isinstance(value, Tensor) else value


def _as_array(data: Any) -> Array:
    data = data.data if isinstance(data, Tensor) else data
    return backend_of(data).asarray(data)


def _warn_of_new_leaf(data: Any) -> None:
    if is_recorded(data):
        warn_of_escape(
            "{call} makes a new leaf from a tensor that the tape is recording",
            "use the tensor itself or its .clone()",
        )


def _for_new_leaf(data: Any) -> Array:
    _warn_of_new_leaf(data)
    return _as_array(data)


def tensor(
    data: Any, *, dtype: DTypeLike | None = None, device: str = "cpu", requires_grad: bool = False
) -> Tensor:
    """A new leaf holding a copy of `data`: numbers, lists, a Tensor or any DLPack array.

    Without `dtype`, NumPy's rule decides, so Python floats give float64.
    """
    _warn_of_new_leaf(data)
    backend = backend_for(device)
    array = to_backend(data_of(data), backend, dtype)
    if not is_float(array.dtype) and array.dtype.kind not in "biu":
        raise ValueError(
            f"data has dtype {array.dtype}, expected booleans, integers, or {FLOAT_NAMES}"
        )
    return Tensor(backend.copy(array), requires_grad=requires_grad)
