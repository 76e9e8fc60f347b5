"""Splitting small work over threads, and finding what the pieces must not do to each other.

Small pieces are over before another thread starts, so a race would seldom show by itself. Each
launch is therefore first replayed piece by piece, every piece on the memory as it was before.
"""

import importlib
import itertools
from contextlib import ExitStack, contextmanager
from types import SimpleNamespace
from unittest import mock

import numpy as np

from ruda_np.common.cpus import own_seat
from ruda_np_cpu.runtime import Rows
from ruda_np_cpu.runtime.launch import RangeKernel
from ruda_np_cpu.runtime.pool import WORKERS
from tests.cpu.support import threads

THREADS = max(len(own_seat().cpus) + 1 | 1, 5)
"""More than there are cores, and odd."""

_CUTS = (0.15, 0.5, 0.6)

# Below these, work stays on one thread or with NumPy. Only Python reads them: nothing recompiles.
_THRESHOLDS = {
    "runtime.launch": "_MIN_PIECE_COST",
    "backend": "_MIN_COPIED _MIN_CONVERTED _MIN_MULTIPLY_ADDS _MIN_HALF_MULTIPLY_ADDS",
    "kernels.activations": "_MIN_SIZE",
    "kernels.elementwise": "_MIN_SIZE _MIN_WIDTH",
    "kernels.sums": "_MIN_SIZE",
}


def name_of(kernel):
    function = kernel.compiled.py_func
    return f"{function.__module__}.{function.__name__}"


@contextmanager
def in_pieces():
    """Check and split every launch of several items. Gives a set of the kernels that were split."""
    split, suspects, run = set(), set(), RangeKernel.run

    def checked_run(kernel, count, cost, *arguments):
        if count < 2:
            return run(kernel, count, cost, *arguments)
        arrays, compiled = list(_writable_arrays(arguments)), kernel.compiled
        replayed = _replayed(kernel, int(count), arguments, [*map(_bits, arrays)])

        def launch(start, *rest):
            compiled(start, *rest)
            if start < -1:  # minus the number of pieces that the pool was given
                split.add(name_of(kernel))

        run(
            SimpleNamespace(_entries={}, _find_entry=lambda _: launch),
            count,
            max(cost, 1),
            *arguments,
        )
        for array, expected in zip(arrays, replayed, strict=True):
            # Padding may hold leftovers. Set to NaN, a difference shows if anything reads it.
            if (differs := _bits(array) != expected).any():
                suspects.add(name_of(kernel))
                assert array.dtype != np.int64, "indices depend on the pieces"
                _bits(array)[differs] = np.iinfo(expected.dtype).max
        return None

    with ExitStack() as stack:
        stack.enter_context(threads(THREADS))
        for path, names in _THRESHOLDS.items():
            module = importlib.import_module(f"ruda_np_cpu.{path}")
            stack.enter_context(mock.patch.multiple(module, **dict.fromkeys(names.split(), 1)))
        stack.enter_context(mock.patch.object(RangeKernel, "run", checked_run))
        _restart_pool()
        stack.callback(_restart_pool)
        try:
            yield split
        except AssertionError as error:
            error.add_note(f"Kernels with results that depend on the pieces: {sorted(suspects)}")
            raise


def _restart_pool():
    """It starts again at the next job, with as many workers as are wanted then."""
    WORKERS.stop()
    WORKERS.forget()


def _is_broadcast(array):
    return any(size > 1 and not step for size, step in zip(array.shape, array.strides, strict=True))


def _writable_arrays(values):
    for value in values:
        array = value.array if isinstance(value, Rows) else value
        if isinstance(array, tuple):
            yield from _writable_arrays(array)
        elif isinstance(array, np.ndarray) and not _is_broadcast(array) and array.flags.writeable:
            yield array


def _bits(array):
    return array.view(f"u{array.itemsize}")


def _replayed(kernel, count, arguments, arrays):
    """What uneven pieces write if none sees another's work. The arrays are left as they were."""
    before, merged = ([array.copy() for array in arrays] for _ in range(2))
    ends = sorted({0, 1, *(int(cut * count) for cut in _CUTS), count})
    for start, stop in itertools.pairwise(ends):
        kernel.compiled(start, stop, *arguments)
        for array, old, result in zip(arrays, before, merged, strict=True):
            written = array != old
            assert not (written & (result != old)).any(), (
                f"{name_of(kernel)}: items {start} to {stop} write where earlier ones do"
            )
            np.copyto(result, array, where=written)
        for array, old in zip(arrays, before, strict=True):
            array[...] = old
    return merged
