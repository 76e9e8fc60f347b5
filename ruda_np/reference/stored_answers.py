"""Expected values and their budgets as tensors that need no float64. See docs/vectors.md."""

from collections.abc import Mapping

import numpy as np

from ruda_np.backend import FLOAT32, FLOAT64, HostArray, is_float

# Storing may move an expected value by this share of its budget.
_NEGLIGIBLE = 2.0**-10


@np.errstate(all="ignore")
def answer_tensors(
    key: str, expected: HostArray, budget: HostArray, *, narrow: bool
) -> dict[str, HostArray]:
    """`narrow` keeps to float32, since MLX opens no file that holds float64."""
    expected, budget = (
        np.asarray(expected),
        _compact(np.asarray(budget, FLOAT64), np.ndim(expected)),
    )
    if not narrow:
        return {key: expected, f"budget.{key}": budget}
    tensors = {key: expected, f"budget.{key}": _rounded_up(budget)}
    if expected.dtype != FLOAT64:
        return tensors

    def suffices(stored: HostArray) -> bool:
        near = np.abs(stored - expected) <= _NEGLIGIBLE * budget
        return bool(np.all(near | ~np.isfinite(expected)))

    tensors[key] = rounded = expected.astype(FLOAT32)
    if suffices(rounded):
        return tensors
    remainder = np.where(np.isfinite(rounded), expected - rounded, 0).astype(FLOAT32)
    tensors[f"remainder.{key}"] = remainder
    if not suffices(rounded.astype(FLOAT64) + remainder):  # beyond float32's range
        tensors[f"bits.{key}"] = expected.view(np.int64)
    return tensors


def _compact(budget: HostArray, rank: int) -> HostArray:
    """Of the tensor's rank, with length 1 along each axis on which it is constant."""
    if not budget.size:
        return np.zeros((1,) * rank)
    budget = budget.reshape((1,) * (rank - budget.ndim) + budget.shape)
    for axis in reversed(range(rank)):
        if (budget == (first := budget.take([0], axis))).all():
            budget = first
    return budget


def _rounded_up(budget: HostArray) -> HostArray:
    """A finite budget stays finite, or it would pass anything."""
    rounded = budget.astype(FLOAT32)
    rounded = np.where(rounded < budget, np.nextafter(rounded, np.float32(np.inf)), rounded)
    return np.where(np.isfinite(budget), np.minimum(rounded, np.finfo(FLOAT32).max), rounded)


def read_answer(key: str, arrays: Mapping[str, HostArray]) -> tuple[HostArray, HostArray]:
    """The expected values and the budgets that `answer_tensors` stored."""
    expected, budget = arrays[key], arrays.get(f"budget.{key}")
    if budget is None:
        raise ValueError(f"budget.{key} is missing")
    sizes = zip(budget.shape, expected.shape, strict=False)
    if budget.ndim != expected.ndim or any(n not in (1, size) for n, size in sizes):
        raise ValueError(
            f"budget.{key} has shape {list(budget.shape)}, expected one that broadcasts to "
            f"{list(expected.shape)}"
        )
    if not (budget >= 0).all():
        raise ValueError(f"budget.{key} holds {budget.min()}, expected numbers from 0")

    def part(kind: str, dtype: type) -> HostArray | None:
        array = arrays.get(f"{kind}.{key}")
        if array is not None and (array.dtype != dtype or array.shape != expected.shape):
            raise ValueError(f"{kind}.{key} is not {dtype.__name__} in the shape of {key}")
        return array

    if (bits := part("bits", np.int64)) is not None:
        expected = bits.view(FLOAT64)
    elif is_float(expected.dtype):
        expected = expected.astype(FLOAT64)
        if (remainder := part("remainder", np.float32)) is not None:
            expected += remainder
    return expected, budget.astype(FLOAT64)
