"""Running an `UpdateRule`: which elements it sees, and the checks of what it returns."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, TypeAlias

import numpy as np

from ruda_np.backend import Array, Backend, is_float, work_dtype
from ruda_np.backend.portable.updates import working_copy
from ruda_np.comm import Placement
from ruda_np.optim.errors import OptimizerError, RuleError
from ruda_np.optim.rule import Update
from ruda_np.optim.step_context import (
    Lockstep,
    PeerFailed,
    StepContext,
    describe,
    reducer,
    refuse_reduction,
)

BLOCK_ELEMENTS = 2**15
"""Of an element-wise rule. Its arrays and their temporaries then stay in a core's cache.
Larger temporaries go back to the system when they are freed, and fault in again for each block."""

DEVICE_BLOCK_ELEMENTS = 2**24

WEIGHT = "the weight"
"""Its key beside the state's, which are identifiers."""

Arrays: TypeAlias = dict[str, Array]


@contextmanager
def blamed_on(rule: str, where: str, kind: type[OptimizerError] = RuleError) -> Iterator[None]:
    """Turn an error in a user's code into one that the ranks share, and that says where it was."""
    try:
        yield
    except OptimizerError as error:
        raise type(error)(f"{rule}, in {where}: {error}") from error
    except Exception as error:
        raise kind(f"{rule}, in {where}: {type(error).__name__}: {error}") from error


def evaluate(rule: Any, backend: Backend, given: Arrays, grad: Array, step: StepContext) -> Arrays:
    """One call of `update`, whose results are checked against what it was given."""
    state = {name: array for name, array in given.items() if name != WEIGHT}
    result = rule.update(given[WEIGHT], grad, state, step)
    if not (isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], Mapping)):
        raise RuleError(f"it returned {describe(result)}, expected `return weight, state`")
    new = {**result[1], WEIGHT: result[0]}
    if new.keys() != given.keys():
        raise RuleError(
            f"it returned the state {list(result[1])}, expected all that the rule declares and no "
            f"more: {[name for name in given if name != WEIGHT]}"
        )
    for name, array in new.items():
        if array is not given[name]:
            new[name] = _checked(backend, name, array, given)
    return new


def _checked(backend: Backend, name: str, array: Any, given: Arrays) -> Array:
    old = given[name]
    if old.ndim == 0 and isinstance(array, int | float | np.floating):
        return backend.asarray(array, old.dtype)
    fits = backend.owns(array) and array.shape == old.shape and is_float(array.dtype)
    if not fits or array.dtype.itemsize < old.dtype.itemsize:
        hint = (
            "" if name == WEIGHT else "; state of another shape belongs in scalars or extra_state"
        )
        raise RuleError(
            f"it returned {describe(array)} for {name}, expected {describe(old)}"
            f"{hint if getattr(array, 'shape', ()) != old.shape else ''}"
        )
    array = backend.asarray(array)
    # It may be one of the other arrays, such as the old weight, which is about to be overwritten.
    is_shared = array.base is not None or any(array is other for other in given.values())
    return backend.copy(array) if is_shared else array


def update_each(backend: Backend, updates: Sequence[Update]) -> OptimizerError | None:
    """The first error here, if any. After one on any rank, this rank only keeps in step."""
    error, has_stopped = None, False
    for update in updates:
        lockstep = None if update.rule.elementwise else Lockstep(update.placement._group)
        if not has_stopped:
            where = f"update {update.state.step} of {update.parameter._describe()}"
            try:
                with blamed_on(update.rule.name, where):
                    _update(backend, update, lockstep)
            except OptimizerError as failure:
                error, has_stopped = failure, True
            except PeerFailed:
                has_stopped = True
        if lockstep and has_stopped:
            lockstep.announce("fail")
    return error


def _update(backend: Backend, update: Update, lockstep: Lockstep | None) -> None:
    rule, parameter, state = update.rule, update.parameter, update.state
    stored = {WEIGHT: update.weight, **{name: update.buffer(name) for name in rule.buffers}}
    dtype = work_dtype(update.weight.dtype)
    scale, shape = backend.cast(update.grad_scale, dtype), parameter.whole_shape
    facts = backend.xp, update.lr, state.step, shape, parameter.role, update.index
    if lockstep and rule.whole:
        lockstep.announce("gather")
    for window in _windows(backend, update):
        given = {name: backend.widen(window.read(array)) for name, array in stored.items()}
        given |= {name: backend.copy(array) for name, array in state.replicated.items()}
        grad = backend.cast(window.read(update.grad), dtype) * scale
        reduce = (
            refuse_reduction
            if rule.elementwise
            else reducer(backend, given[WEIGHT], None if rule.whole else lockstep)
        )
        new = evaluate(rule, backend, given, grad, StepContext(*facts, reduce))
        for name, array in stored.items():
            if not (window.is_view and new[name] is given[name] and array.dtype == dtype):
                window.write(array, backend.cast(new[name], array.dtype))
        if update.working is not None:
            master, kind = backend.cast(new[WEIGHT], dtype), update.working.dtype
            window.write(update.working, working_copy(backend, master, kind, update.dithered))
    state.replicated = {name: backend.copy(new[name], dtype) for name in state.replicated}
    if lockstep:
        lockstep.announce("finish")


class _Elements:
    """Some of the elements of a rank's flat arrays."""

    def __init__(self, index: slice | Array) -> None:
        self.index, self.is_view = index, isinstance(index, slice)

    def read(self, stored: Array) -> Array:
        return stored[self.index]

    def write(self, stored: Array, values: Array) -> None:
        stored[self.index] = values


class _Whole:
    """The tensors that a rank's flat arrays are parts of."""

    def __init__(self, placement: Placement) -> None:
        self.placement = placement
        self.is_view = placement._group.size == 1 and placement._partition.split is None

    def read(self, stored: Array) -> Array:
        return (
            stored.reshape(self.placement.shape) if self.is_view else self.placement.gather(stored)
        )

    def write(self, stored: Array, values: Array) -> None:
        stored[...] = (values if self.is_view else self.placement.cut(values)).reshape(-1)


def _windows(backend: Backend, update: Update) -> Sequence[_Elements | _Whole]:
    """What each call of the rule sees: never padding, which would spoil a norm. There is always
    a call, since a rank that holds no element still has its part in reductions and scalars."""
    placement, size = update.placement, update.weight.size
    if update.rule.whole:
        return [_Whole(placement)]
    padding = placement._partition.padding(placement._group.rank)
    if padding and padding[-1][1] == size:
        size, _ = padding.pop()
    if padding:
        is_real = np.ones(size, bool)
        for start, stop in padding:
            is_real[start:stop] = False
        return [_Elements(backend.asarray(np.flatnonzero(is_real)))]
    if not (update.rule.elementwise and size):
        return [_Elements(slice(size))]
    block = BLOCK_ELEMENTS if backend.device == "cpu" else DEVICE_BLOCK_ELEMENTS
    return [_Elements(slice(start, min(start + block, size))) for start in range(0, size, block)]
