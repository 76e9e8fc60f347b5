"""The stand-in's array. It wraps NumPy's, because a subclass would pass for host memory."""

import sys
from types import SimpleNamespace

import numpy as np

from ruda_np.backend import BFLOAT16
from tests.cuda.stand_in import real, streams, waits

CUDA_DEVICE = (2, 0)  # as DLPack names it
OWN_STREAM = 4096

mpi_is_cuda_aware = False
"""Until a test says otherwise, handing an array to MPI fails, as it would crash a real job."""


def _cupy():
    return sys.modules["cupy"]


class ndarray:
    __slots__ = ("__weakref__", "host")
    __array_priority__ = 100
    __hash__ = None

    def __init__(self, host):
        if host.dtype.kind not in "biufc" and host.dtype != BFLOAT16:
            raise ValueError(f"Unsupported dtype {host.dtype}")
        self.host = host

    def __getattr__(self, name):
        if name.startswith("_") or not hasattr(real.cupy.ndarray, name):
            raise AttributeError(f"a CuPy array has no attribute {name!r}")
        if not callable(getattr(real.cupy.ndarray, name)):
            return wrap(getattr(self.host, name))

        def method(*args, **kwargs):
            from tests.cuda.stand_in.functions import call_method

            return call_method(self, name, args, kwargs)

        return method

    shape = property(lambda self: self.host.shape)
    dtype = property(lambda self: self.host.dtype)
    ndim = property(lambda self: self.host.ndim)
    size = property(lambda self: self.host.size)
    strides = property(lambda self: self.host.strides)
    itemsize = property(lambda self: self.host.itemsize)
    device = property(lambda self: _cupy().cuda.Device())

    @property
    def data(self):
        streams.note_address_of(self.host)
        return SimpleNamespace(ptr=self.host.ctypes.data if self.size else 0)

    @property
    def flags(self):
        names = ("c_contiguous", "f_contiguous", "owndata")
        return SimpleNamespace(**{name: getattr(self.host.flags, name) for name in names})

    def get(self, stream=None, order="C", out=None, blocking=True):
        waits.record()
        if out is None:
            return self.host.copy(order)
        _check_transfer(self, out)
        out[...] = self.host
        return out

    def set(self, arr, stream=None):
        _check_transfer(self, arr)
        if not (self.flags.c_contiguous or self.flags.f_contiguous):
            raise RuntimeError("Cannot set to non-contiguous array")
        self.host[...] = arr

    def __getitem__(self, index):
        return wrap(self.host[_host_index(index)])

    def __setitem__(self, index, value):
        streams.count_work()
        index = _host_index(index)
        if any(isinstance(part, np.ndarray) for part in index):
            value = self._scattered(index, value)
        elif isinstance(value, ndarray):
            _refuse_partial_overlap(self.host[index], value.host)
        elif np.ndim(value):
            raise ValueError("non-scalar numpy.ndarray cannot be used for fill")
        with np.errstate(all="ignore"):
            self.host[index] = unwrap(value)

    def _scattered(self, index, value):
        """Refuses different values for one place: on a GPU, any of them may win."""
        values = np.asarray(unwrap(value))
        places = np.arange(self.size).reshape(self.shape)[index]
        if values.ndim and len(np.unique(places)) < places.size:
            written = np.broadcast_to(values, places.shape).astype(np.float64)
            winners = np.empty(self.size)
            winners[places] = written
            if not np.array_equal(winners[places], written, equal_nan=True):
                raise ValueError("assignment through repeated indices has no defined winner")
        return values

    def __len__(self):
        return len(self.host)

    def __iter__(self):
        return (self[i] for i in range(len(self)))

    def __repr__(self):
        return repr(self.get())

    def __str__(self):
        return str(self.get())

    def __format__(self, spec):
        return format(self.get(), spec)

    def __bool__(self):
        return bool(self.get())

    def __float__(self):
        return float(self.get())

    def __int__(self):
        return int(self.get())

    def __copy__(self):
        return self.copy()

    def __deepcopy__(self, memo):
        return self.copy()

    def __array__(self, *args, **kwargs):
        raise TypeError("Implicit conversion to a NumPy array is not allowed. Use `.get()`.")

    def __array_ufunc__(self, ufunc, method, *inputs, **kwargs):
        if any(type(x).__module__.startswith("ruda_np") for x in inputs):
            return NotImplemented  # as for any type that CuPy does not know
        if "out" in kwargs:
            (kwargs["out"],) = kwargs["out"]
        return getattr(getattr(_cupy(), ufunc.__name__), method)(*inputs, **kwargs)

    def __array_function__(self, function, types, args, kwargs):
        if not all(issubclass(kind, ndarray | np.ndarray) for kind in types):
            return NotImplemented
        module = _cupy().linalg if function.__module__ == "numpy.linalg" else _cupy()
        return getattr(module, function.__name__)(*args, **kwargs)

    def __dlpack_device__(self):
        return CUDA_DEVICE

    def __dlpack__(self, *, stream=None, max_version=None, dl_device=None, copy=None):
        if stream != OWN_STREAM:  # the only reader beside the stand-in is mpi4py
            assert mpi_is_cuda_aware, "a device pointer reached an MPI that cannot read it"
            return self.host.__dlpack__(max_version=max_version)
        return Capsule(self.host)


class Capsule:
    def __init__(self, host):
        self.host = host


def wrap(result):
    """NumPy's scalars become arrays of shape ()."""
    if isinstance(result, np.ndarray | np.generic):
        return ndarray(np.asarray(result))
    if type(result) in (tuple, list) or hasattr(result, "_fields"):
        return (list if isinstance(result, list) else tuple)(map(wrap, result))
    return result


def unwrap(value):
    if isinstance(value, ndarray):
        return value.host
    return type(value)(map(unwrap, value)) if type(value) in (tuple, list) else value


def _host_index(index):
    parts = [unwrap(part) for part in (index if isinstance(index, tuple) else (index,))]
    parts = [
        np.asarray(part, int if not part else None) if type(part) is list else part
        for part in parts
    ]
    masks = [part for part in parts if isinstance(part, np.ndarray) and part.dtype == bool]
    if masks:
        waits.record()  # for the number of elements
    has_ellipsis = any(part is Ellipsis for part in parts)
    return (*parts, *(() if has_ellipsis else (...,)))  # so that one element is a view too


def _refuse_partial_overlap(target, source):
    is_plain_copy = (target.shape, target.strides) == (source.shape, source.strides)
    if is_plain_copy and target.flags.c_contiguous and target.ctypes.data != source.ctypes.data:
        assert not np.may_share_memory(target, source), (
            "CuPy would memcpy between overlapping arrays"
        )


def _check_transfer(array, host):
    if not isinstance(host, np.ndarray) or (host.dtype, host.shape) != (array.dtype, array.shape):
        raise TypeError("a transfer needs a NumPy array of the same dtype and shape")


def _operator(ufunc, *, reflected=False, in_place=False):
    def method(self, *others):
        if others and getattr(others[0], "__array_ufunc__", True) is None:
            return NotImplemented
        operands = (*others, self) if reflected else (self, *others)
        if others and not in_place and type(others[0]).__module__.startswith("ruda_np"):
            return getattr(np, ufunc)(*operands)  # CuPy leaves other types to NumPy's protocol
        return getattr(_cupy(), ufunc)(*operands, **({"out": self} if in_place else {}))

    return method


_ARITHMETIC = {
    "add": "add",
    "sub": "subtract",
    "mul": "multiply",
    "truediv": "true_divide",
    "floordiv": "floor_divide",
    "mod": "remainder",
    "pow": "power",
    "matmul": "matmul",
    "and": "bitwise_and",
    "or": "bitwise_or",
    "xor": "bitwise_xor",
    "lshift": "left_shift",
    "rshift": "right_shift",
}
_OTHERS = {
    "eq": "equal",
    "ne": "not_equal",
    "lt": "less",
    "le": "less_equal",
    "gt": "greater",
    "ge": "greater_equal",
    "neg": "negative",
    "pos": "positive",
    "abs": "absolute",
    "invert": "invert",
}
for _name, _ufunc in (_ARITHMETIC | _OTHERS).items():
    setattr(ndarray, f"__{_name}__", _operator(_ufunc))
for _name, _ufunc in _ARITHMETIC.items():
    setattr(ndarray, f"__r{_name}__", _operator(_ufunc, reflected=True))
    setattr(ndarray, f"__i{_name}__", _operator(_ufunc, in_place=True))
