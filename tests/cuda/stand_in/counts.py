"""What some work asks of the device, counted and not carried out, so that real sizes fit."""

import collections
from contextlib import contextmanager
from dataclasses import dataclass, field
from unittest import mock

import numpy as np

from tests.cuda.stand_in import array, cublas, functions

# They launch nothing.
_FREE = {"empty", "empty_like", "ravel", "reshape", "swapaxes", "transpose", "view"}


@dataclass
class Counts:
    launches: collections.Counter = field(default_factory=collections.Counter)
    """Of our "kernels", of CuPy's "generic" ones, and of "products in" each dtype."""

    operations: collections.Counter = field(default_factory=collections.Counter)
    """Of the products, by their operands' dtype."""

    generic_bytes: int = 0
    """Every operand and result of CuPy's generic kernels, whole."""


def _is_no_cast(result, name, _function, arguments, _options):
    return name == "astype" and result is arguments[0]


@contextmanager
def counted():
    """Only CuPy's generic kernels run. Other results are whatever new memory holds."""
    from ruda_np_cuda.launch import Launcher
    from ruda_np_cuda.self_check import Family

    counts = Counts()

    def generic(owner, name, operands=lambda *arguments: arguments):
        def count(*args, **kwargs):
            result = original(*args, **kwargs)
            is_free = owner is functions and (args[0] in _FREE or _is_no_cast(result, *args))
            if not is_free:
                touched = functions._leaves((operands(*args), result))
                counts.launches["generic"] += 1
                counts.generic_bytes += sum(x.nbytes for x in touched if type(x) is array.ndarray)
            return result

        original = getattr(owner, name)
        return mock.patch.object(owner, name, count)

    def kernel(*_, **__):
        counts.launches["kernels"] += 1

    def products(*arguments):
        (m, n, k), dtype, batch = arguments[3:6], cublas._DTYPES[arguments[8]], arguments[20]
        counts.launches[f"products in {dtype}"] += 1
        counts.operations[dtype.name] += 2 * m * n * k * batch

    with (
        mock.patch.object(Family, "is_trusted", return_value=True),
        mock.patch.object(Launcher, "__call__", kernel),
        mock.patch.object(cublas, "gemmStridedBatchedEx", products),
        mock.patch.object(functions, "_spoil"),  # which would make the system commit the pages
        mock.patch.object(array.ndarray, "_scattered", return_value=0),  # slow at such sizes
        generic(functions, "_run"),
        generic(functions._Ufunc, "__call__"),
        generic(array.ndarray, "__setitem__", lambda target, key, value: (target[key], value)),
        np.errstate(all="ignore"),
    ):
        yield counts
