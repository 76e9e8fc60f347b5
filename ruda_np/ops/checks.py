"""Argument checks for ops. A message names the op, the argument, what it is and what it must be."""

from collections.abc import Collection, Sequence
from types import EllipsisType
from typing import Any, NoReturn

import numpy as np

from ruda_np.autograd import Operand, Tensor, data_of, is_recorded
from ruda_np.autograd.recording import warn_of_escape
from ruda_np.backend import (
    FLOAT_NAMES,
    Array,
    DType,
    HostArray,
    backend_of,
    is_float,
    to_backend,
    to_host,
)
from ruda_np.common import checks

finite = checks.number(bools=True)
positive = checks.number(above=0, bools=True)
non_negative = checks.number(at_least=0, bools=True)
fraction = checks.number(at_least=0, at_most=1, bools=True)
drop_rate = checks.number(at_least=0, below=1, bools=True)


def float_dtype(op: str, **operands: Operand | None) -> DType:
    """The one float dtype that the operands share. Pass optional ones through `given`."""
    first = None
    for name in operands:
        dtype = getattr(operands[name], "dtype", None)
        if dtype is first is not None:
            continue
        if dtype is None or not is_float(dtype):
            _refuse_operand(op, name, operands[name])
        if first is not None and dtype != first:
            raise ValueError(
                f"{op}: {name} has dtype {dtype}, expected {first} like {next(iter(operands))}; "
                "cast one of them with .to(dtype)"
            )
        first = dtype
    assert first is not None
    return first


def _refuse_operand(op: str, name: str, operand: object) -> NoReturn:
    if isinstance(dtype := getattr(operand, "dtype", None), np.dtype):
        raise ValueError(f"{op}: {name} has dtype {dtype}, expected {FLOAT_NAMES}")
    if operand is None:
        raise ValueError(f"{op}: {name} is None, expected a Tensor or an array")
    raise ValueError(
        f"{op}: {name} is a {checks.kind_of(operand)}, expected an rn.Tensor or an array; "
        "wrap it with rn.tensor"
    )


def constants(op: str, **operands: object) -> None:
    """Warn of an operand that the tape is recording, but to which the op gives no gradient."""
    for name, operand in operands.items():
        if is_recorded(operand):
            warn_of_escape(f"{op} takes {name} as a constant")


def given(**optional: Operand | None) -> dict[str, Operand]:
    """The optional operands that were not left out: `float_dtype(op, x=x, **given(bias=bias))`."""
    return {name: operand for name, operand in optional.items() if operand is not None}


def alike(op: str, **operands: Operand) -> None:
    """Float operands of one dtype and one shape."""
    float_dtype(op, **operands)
    expected = next(iter(operands.values())).shape
    for name, operand in operands.items():
        if operand.shape != expected:
            shape(op, name, operand, expected)


def shape(
    op: str, name: str, operand: Operand | None, expected: Sequence[int | str | EllipsisType]
) -> None:
    """Match a shape to a pattern: a size, a letter for any size, or a leading `...`.

    `shape("linear", "weight", weight, ("O", 8))`. None passes, as an optional operand left out.
    """
    if operand is None or (found := operand.shape) == expected:
        return
    axis = len(found) - len(expected)
    if not axis or (expected and expected[0] is ... and axis >= -1):
        for want in expected:
            if want is not ... and type(want) is not str and want != found[axis]:
                break
            axis += 1
        else:
            return
    wanted = ", ".join("..." if want is ... else str(want) for want in expected)
    raise ValueError(f"{op}: {name} has shape {list(found)}, expected [{wanted}]")


def not_empty(op: str, name: str, operand: Operand, *, first_axis: int = 0) -> None:
    """Refuse a zero-length axis. Layers pass `first_axis` to let their batch axes be empty."""
    if 0 in operand.shape[first_axis:]:
        raise ValueError(
            f"{op}: {name} has shape {list(operand.shape)}, expected no empty axis"
            + (" other than the batch" if first_axis else "")
        )


def axis(op: str, name: str, value: int, ndim: int) -> int:
    """An axis number, made non-negative."""
    if type(value) is int and -ndim <= value < ndim:
        return value % ndim
    if not checks.is_integer(value) or not -ndim <= value < ndim:
        expected = f"an integer from {-ndim} to {ndim - 1}" if ndim else "an input with an axis"
        raise ValueError(f"{op}: {name} is {value!r}, expected {expected}")
    return int(value) % ndim


def integer(op: str, name: str, value: int, *, minimum: int = 1) -> int:
    if type(value) is int and value >= minimum:
        return value
    return checks.integer(minimum)(op, name, value)


def option(op: str, name: str, value: str, choices: Collection[str]) -> None:
    if not isinstance(value, str) or value not in choices:
        checks.one_of(*choices)(op, name, value)


def host_array(op: str, name: str, values: Any) -> HostArray:
    """A list, an array or a Tensor as an array on the host, which may share its memory."""
    if isinstance(values, Tensor):
        constants(op, **{name: values})
    try:
        return to_host(data_of(values))
    except ValueError:
        if not isinstance(values, list | tuple):
            raise
        raise ValueError(
            f"{op}: {name} holds lists of unequal lengths, expected a rectangular array; "
            "pad them to one length"
        ) from None


def host_integers(op: str, name: str, values: Any) -> HostArray:
    """Integers given as a list, an array or a Tensor, as a new int64 array on the host."""
    array = host_array(op, name, data_of(values))
    if array.dtype.kind not in "iu" and array.size:
        raise ValueError(f"{op}: {name} has dtype {array.dtype}, expected integers")
    return array.astype("int64")


def host_indices(op: str, name: str, values: Any, size: int) -> HostArray:
    """Indices into `size` entries, as int64 on the host. Those of a GPU make it wait."""
    array = host_integers(op, name, values)
    if array.size and (array.min() < 0 or array.max() >= size):
        found = array[(array < 0) | (array >= size)][0]
        raise IndexError(f"{op}: {name} holds {found}, expected 0 to {size - 1}")
    return array


def indices(op: str, name: str, values: Any, size: int, *, beside: Operand) -> Operand:
    """`host_indices`, on the device of `beside`; a Tensor stays a Tensor."""
    moved: Array = to_backend(host_indices(op, name, values, size), backend_of(data_of(beside)))
    return Tensor(moved) if isinstance(values, Tensor) else moved


def boundaries(op: str, name: str, values: Any, total: int) -> HostArray:
    """Offsets that cut `total` rows into runs, such as `cu_seqlens`, as int64 on the host."""
    array = host_integers(op, name, values)
    if array.ndim != 1 or not array.size:
        raise ValueError(f"{op}: {name} has shape {list(array.shape)}, expected [runs + 1]")
    if array[0] != 0 or array[-1] != total or (array[1:] < array[:-1]).any():
        raise ValueError(
            f"{op}: {name} is {array}, expected offsets that start at 0, never fall and end at "
            f"{total}"
        )
    return array


def packed_boundaries(op: str, name: str, cu_seqlens: Any, batch: int, tokens: int) -> HostArray:
    """`cu_seqlens`, for the operand `name` of that batch size and length."""
    if batch != 1:
        raise ValueError(
            f"{op}: {name} has a batch of {batch}, expected 1 with cu_seqlens; "
            "lay the sequences end to end"
        )
    return boundaries(op, "cu_seqlens", cu_seqlens, tokens)
