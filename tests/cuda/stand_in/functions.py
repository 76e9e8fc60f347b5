"""The stand-in's namespace: NumPy's functions behind CuPy's signatures and refusals."""

import functools
from types import SimpleNamespace

import numpy as np

from ruda_np.backend import BFLOAT16
from tests.cuda.stand_in import cuda, real, streams, waits
from tests.cuda.stand_in.array import CUDA_DEVICE, OWN_STREAM, ndarray, unwrap, wrap

# Their first argument is a shape, a number or a dtype.
_CREATORS = {"arange", "empty", "eye", "full", "identity", "linspace", "ones", "tri", "zeros"}
_ON_METADATA = {"can_cast", "einsum", "isscalar", "ndim", "result_type", "shape", "size"}
_ON_METADATA |= {"may_share_memory"}
# The size of the result, or a check, depends on the data.
_WAITING = {
    *("allclose", "argwhere", "bincount", "compress", "flatnonzero", "histogram", "item"),
    *("nonzero", "tobytes", "tolist", "unique", "tril_indices", "triu_indices"),
}
# They sum half precision in float32, which NumPy does not.
_ACCUMULATING = {"mean", "prod", "std", "sum", "var"}
# CuPy's sources have no bfloat16 form of these.
_WITHOUT_BFLOAT16 = {"argpartition", "argsort", "cumprod", "cumsum", "einsum", "partition", "sort"}
_KEEPING_ORDER = {"astype", "empty_like", "full_like", "ones_like", "zeros_like", "asfortranarray"}
_SCATTER_DTYPES = {"add": "ilILefd", "subtract": "iI", "maximum": "ilILfd", "minimum": "ilILfd"}


@functools.cache
def lookup(name):
    """`cupy.<name>`"""
    if name.startswith("__") and name != "__version__":
        raise AttributeError(name)
    original = getattr(real.cupy, name)
    if name in _OWN:
        return _OWN[name]
    if isinstance(original, real.cupy.ufunc):
        return _Ufunc(name, original)
    if original is getattr(np, name, None) or isinstance(original, str | float):
        return original
    if not callable(original):
        raise NotImplementedError(f"the stand-in has no cupy.{name}")
    return functools.partial(_call_function, name, original)


def _call_function(name, original, *args, **kwargs):
    if signature := real.signature(original):
        signature.bind(*args, **kwargs)
    first = args[0] if args else None
    operands = first if type(first) in (list, tuple) else [first]
    if name not in _CREATORS | _ON_METADATA and not all(isinstance(x, ndarray) for x in operands):
        raise TypeError(f"cupy.{name}: Unsupported type {type(first)}")
    return _run(name, getattr(np, name), args, kwargs)


def call_method(array, name, args, kwargs):
    real.method_signature(name).bind(array, *args, **kwargs)
    if name == "astype" and kwargs.get("casting"):
        raise TypeError("casting is not supported yet")
    return _run(name, getattr(np.ndarray, name), (array, *args), kwargs)


def _run(name, function, args, kwargs):
    streams.count_work()
    given = list(_leaves((args, tuple(kwargs.values()))))
    if any(isinstance(value, np.ndarray) for value in given):
        raise TypeError(f"cupy.{name}: Unsupported type {np.ndarray}")
    arrays = [value for value in given if isinstance(value, ndarray)]
    if name in _WITHOUT_BFLOAT16 and any(array.dtype == BFLOAT16 for array in arrays):
        raise TypeError(f"cupy.{name} does not take bfloat16")
    if name in _WAITING or (name == "repeat" and len(arrays) > 1):
        waits.record()

    args, kwargs = unwrap(args), {key: unwrap(value) for key, value in kwargs.items()}
    with np.errstate(all="ignore"):
        if name in _ACCUMULATING and args[0].dtype in (BFLOAT16, np.float16) and len(arrays) == 1:
            dtype = kwargs.pop("dtype", None) or args[0].dtype
            result = function(args[0].astype(np.float64), *args[1:], **kwargs).astype(dtype)
        else:
            result = function(*args, **kwargs)
    if name in ("empty", "empty_like"):
        _spoil(result)
    if name in ("item", "tobytes", "tolist") or name in _ON_METADATA - {"einsum"}:
        return result
    for array in arrays:
        if result is array.host:
            return array
    if name == "cumsum" and result.ndim > 1:  # the summed axis is the innermost in memory
        axis = kwargs["axis"] if "axis" in kwargs else args[1]
        return wrap(np.moveaxis(np.moveaxis(result, axis, -1).copy(), -1, axis))
    is_new = isinstance(result, np.ndarray) and result.base is None
    keeps_order = name in _KEEPING_ORDER or "order" in kwargs
    return wrap(np.asarray(result, order="C") if is_new and not keeps_order else result)


class _Linalg:
    """`cupy.linalg`, whose factorisations take single and double precision."""

    def __getattr__(self, name):
        original = getattr(real.cupy.linalg, name)

        def call(*args, **kwargs):
            if signature := real.signature(original):
                signature.bind(*args, **kwargs)
            if not isinstance(args[0], ndarray) or args[0].dtype.char not in "fd":
                raise TypeError(f"cupy.linalg.{name}: Unsupported type")
            return _run(name, getattr(np.linalg, name), args, kwargs)

        return call


def _leaves(value):
    if type(value) in (tuple, list):
        for item in value:
            yield from _leaves(item)
    else:
        yield value


def _spoil(array):
    """New memory holds NaN, or an integer that is no valid index."""
    array.fill(np.iinfo(array.dtype).max if array.dtype.kind in "iu" else np.nan)


class _Ufunc:
    def __init__(self, name, original):
        self._name, self._original, self._host = name, original, getattr(np, name)

    def __call__(self, *args, out=None, dtype=None, casting="same_kind"):
        streams.count_work()
        inputs, (out, *_) = args[: self._original.nin], (*args[self._original.nin :], out)
        if out is not None and not isinstance(out, ndarray):
            raise TypeError("Output arguments type must be cupy.ndarray")
        inputs = _operands(inputs, self._original.types)
        options = {"dtype": dtype, "casting": casting}
        with np.errstate(all="ignore"):
            if not isinstance(self._host, np.ufunc):  # such as sinc
                return wrap(self._host(*inputs))
            if out is None:
                return wrap(self._host(*inputs, order="C", **options))
            self._host(*inputs, out=out.host, **options)
        return out

    def at(self, a, indices, b=None):
        if self._name not in _SCATTER_DTYPES:
            raise NotImplementedError(f"`cupy_{self._name}.at` is not supported yet")
        if a.dtype.char not in _SCATTER_DTYPES[self._name]:
            raise TypeError(f"cupy.{self._name}.at does not support {a.dtype}")
        self._host.at(a.host, unwrap(indices), unwrap(b))

    def __getattr__(self, method):
        getattr(self._original, method)
        if method != "outer" and self._name not in ("add", "multiply"):
            raise NotImplementedError(f"`cupy_{self._name}.{method}` is not supported yet")
        return lambda *args, **kwargs: wrap(getattr(self._host, method)(*unwrap(args), **kwargs))


def _operands(inputs, loops):
    """As NumPy's. bfloat16 is widened where CuPy has no loop for it, and so gives float32."""
    for value in inputs:
        if not isinstance(value, ndarray | int | float | complex | np.generic):
            raise TypeError(f"Unsupported type {type(value)}")
    inputs = unwrap(inputs)
    if any(BFLOAT16.char in loop for loop in loops):
        return inputs
    return [x.astype(np.float32) if getattr(x, "dtype", None) == BFLOAT16 else x for x in inputs]


def _where(condition, x=None, y=None):
    if not isinstance(condition, ndarray):
        raise TypeError(f"Unsupported type {type(condition)}")
    if x is None:
        return condition.nonzero()
    with np.errstate(all="ignore"):
        result = np.where(condition.host, *_operands((x, y), real.WHERE_LOOPS))
    return wrap(np.asarray(result, order="C"))


def _matmul(a, b, out=None):
    if not isinstance(a, ndarray) or not isinstance(b, ndarray):
        raise TypeError("cupy.matmul takes CuPy arrays")
    if BFLOAT16 in (a.dtype, b.dtype) and max(a.ndim, b.ndim) > 2:
        raise TypeError("cupy.matmul fails on batches of bfloat16")
    with np.errstate(all="ignore"):
        result = wrap(np.matmul(a.host, b.host).astype(np.result_type(a.dtype, b.dtype), order="C"))
    if out is not None:
        out[...] = result
    return result if out is None else out


def _asarray(a, dtype=None):
    if isinstance(a, ndarray):
        return a if dtype is None else a.astype(dtype, copy=False)
    if any(isinstance(leaf, ndarray) for leaf in _leaves(a)):
        return ndarray(np.array(unwrap(a), dtype))
    host = np.asarray(a, dtype)
    return ndarray(host.copy("F" if host.flags.fnc else "C"))


def _from_dlpack(array):
    if array.__dlpack_device__() != CUDA_DEVICE:
        raise TypeError("CPU arrays cannot be directly imported to CuPy")
    return ndarray(array.__dlpack__(stream=OWN_STREAM, max_version=(1, 0), copy=None).host)


def _broadcast_to(array, shape):
    """Unlike NumPy's, the result can be written to."""
    strides = np.broadcast_to(array.host, shape).strides
    return ndarray(np.lib.stride_tricks.as_strided(array.host, np.broadcast_shapes(shape), strides))


def _as_strided(x, shape=None, strides=None):
    real.signature(real.cupy.lib.stride_tricks.as_strided).bind(x, shape, strides)
    return ndarray(np.lib.stride_tricks.as_strided(x.host, shape, strides))


_OWN = {
    "RawKernel": cuda.RawKernel,
    "array": lambda obj, dtype=None: _asarray(obj, dtype).copy(),
    "asarray": _asarray,
    "asnumpy": lambda a: a.get() if isinstance(a, ndarray) else np.asarray(a),
    "broadcast_to": _broadcast_to,
    "cuda": cuda.namespace,
    "from_dlpack": _from_dlpack,
    "get_default_memory_pool": cuda.MemoryPool,
    "lib": SimpleNamespace(stride_tricks=SimpleNamespace(as_strided=_as_strided)),
    "linalg": _Linalg(),
    "matmul": _matmul,
    "ndarray": ndarray,
    "where": _where,
}
