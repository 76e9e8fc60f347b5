"""Checks of the arguments that several losses share."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from ruda_np import ops
from ruda_np.autograd import Operand, data_of
from ruda_np.backend import (
    FLOAT64,
    Array,
    Backend,
    DType,
    HostArray,
    Shape,
    is_float,
    to_backend,
    work_dtype,
)
from ruda_np.common.checks import Constraint, is_integer, optional
from ruda_np.ops import checks as check

# The axes of the three forms of a loss. C is the classes.
ROWS = ("R", "C")
TOKENS = ("B", "T", "C")
PIXELS = ("N", "C", "height", "width")

_IGNORE_INDEX = optional(Constraint("an integer", is_integer, int))


def form_of(logits: Operand) -> Sequence[str]:
    return {3: TOKENS, 4: PIXELS}.get(getattr(logits, "ndim", 2), ROWS)


def terms_shape(op: str, axes: Sequence[str], **operands: Operand) -> Shape:
    """Check float operands of one shape, with at least one class. Their dtypes may differ."""
    first_name, first = next(iter(operands.items()))
    for name, operand in operands.items():
        check.float_dtype(op, **{name: operand})
        check.shape(op, name, operand, axes if name == first_name else first.shape)
    shape = list(first.shape)
    if not shape.pop(axes.index("C")):
        raise ValueError(f"{op}: {first_name} has shape {list(first.shape)}, expected a class")
    return tuple(shape)


def classes_last(operand: Operand, axes: Sequence[str]) -> Operand:
    return ops.permute(operand, (0, 2, 3, 1)) if axes == PIXELS else operand


def mask(op: str, name: str, value: Any, shape: Shape, backend: Backend) -> Array:
    """Booleans of that shape on the backend. None stands for all True."""
    if value is None:
        return backend.xp.ones(shape, bool)
    array = to_backend(data_of(value), backend)
    if array.dtype != bool and array.size:
        raise ValueError(f"{op}: {name} has dtype {array.dtype}, expected booleans")
    check.shape(op, name, array, shape)
    return array.astype(bool, copy=False)


def ignored_labels(op: str, ignore_index: int | None, pad_tokens: Any = ()) -> list[int]:
    ignore_index = _IGNORE_INDEX(op, "ignore_index", ignore_index)
    if not isinstance(pad_tokens, Iterable):
        raise ValueError(f"{op}: pad_tokens is {pad_tokens!r}, expected a list of integers")
    padding = check.host_integers(op, "pad_tokens", list(pad_tokens)).tolist()
    return padding if ignore_index is None else [ignore_index, *padding]


def require_labels(op: str, labels: HostArray, size: int) -> None:
    outside = labels[(labels < 0) | (labels >= size)]
    if outside.size:
        raise ValueError(
            f"{op}: labels holds {outside[0]}, expected 0 to {size - 1} or the ignore_index"
        )


def host_weights(op: str, name: str, weights: Any) -> HostArray:
    """Constant weights, as a new float64 array on the host."""
    array = check.host_array(op, name, weights)
    if not is_float(array.dtype) and array.dtype.kind not in "biu":
        raise ValueError(f"{op}: {name} has dtype {array.dtype}, expected numbers")
    return array.astype(FLOAT64)


def require_weights(op: str, name: str, weights: HostArray) -> None:
    wrong = weights[~(np.isfinite(weights) & (weights >= 0))]
    if wrong.size:
        raise ValueError(f"{op}: {name} holds {wrong[0]}, expected finite numbers of 0 or more")


def promoted(dtype: DType, weights: Any) -> DType:
    """The work dtype beside some weights. A float64 array promotes it, and a list does not."""
    return work_dtype(dtype, getattr(weights, "dtype", dtype))
