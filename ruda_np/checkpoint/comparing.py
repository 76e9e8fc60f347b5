"""Which arrays of two checkpoints differ in any bit, however each was divided among ranks."""

import math
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ruda_np.autograd import FlatSource
from ruda_np.backend import FLOAT64, Shape
from ruda_np.checkpoint.loading import Reader
from ruda_np.checkpoint.manifest import read_manifest

_WINDOW = 2**22  # elements in memory at once


class Comparison(NamedTuple):
    tensor: str
    state: str | None
    """The name of an array of the tensor's optimizer state, or None for its own values."""

    problem: str = ""
    """How the two differ; empty if they do not."""


class _Stored(NamedTuple):
    dtype: str
    shape: Shape
    source: FlatSource

    def __str__(self) -> str:
        return f"{self.dtype}{list(self.shape)}"


def compare(first: Path, second: Path) -> Iterator[Comparison]:
    """One for each array that either holds, in the model's order."""
    ours, theirs = _arrays(first), _arrays(second)
    for key in ours | theirs:
        if key not in ours or key not in theirs:
            yield Comparison(*key, f"only in the {'first' if key in ours else 'second'}")
        elif str(ours[key]) != str(theirs[key]):
            yield Comparison(*key, f"{ours[key]} against {theirs[key]}")
        else:
            yield Comparison(*key, _difference(ours[key], theirs[key]))


def _arrays(folder: Path) -> dict[tuple[str, str | None], _Stored]:
    manifest, found = read_manifest(folder), dict[tuple[str, str | None], _Stored]()
    reader = Reader(folder, manifest)
    for name, entry in manifest.tensors.items():
        dtypes: dict[str | None, str] = {None: entry.dtype} if entry.files else {}
        dtypes |= entry.optimizer.arrays.items() if entry.optimizer else ()
        for state, dtype in dtypes.items():
            source = reader.source(name, state, dtype)
            found[name, state] = _Stored(dtype, entry.partition.shape, source)
        replicated = reader.replicated(name, entry.optimizer) if entry.optimizer else {}
        for state, array in replicated.items():
            found[name, state] = _Stored(array.dtype.name, array.shape, _source_of(array.ravel()))
    return found


def _source_of(flat: np.ndarray) -> FlatSource:
    return lambda start, stop: flat[start:stop]


@np.errstate(all="ignore")
def _difference(ours: _Stored, theirs: _Stored) -> str:
    size, count, largest, first = math.prod(ours.shape), 0, 0.0, None
    for start in range(0, size, _WINDOW):
        a, b = (each.source(start, min(start + _WINDOW, size)) for each in (ours, theirs))
        if len(places := np.flatnonzero(a.view(f"u{a.itemsize}") != b.view(f"u{b.itemsize}"))):
            gaps = np.abs(a[places].astype(FLOAT64) - b[places].astype(FLOAT64))
            count, largest = count + len(places), np.maximum(largest, gaps.max())
            first = start + places[0] if first is None else first
    if first is None:
        return ""
    index = [int(i) for i in np.unravel_index(first, ours.shape)]
    return f"{count:,} of {size:,} elements, the first at {index}, by up to {largest:.2g}"
