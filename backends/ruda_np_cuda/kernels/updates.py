"""Launches updates.cu: once for all the tensors that have the same dtypes."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import cupy
import numpy as np

from ruda_np.backend import BFLOAT16, FLOAT32, FLOAT64, Array, Backend, DType, replaces
from ruda_np.backend.portable import updates as portable
from ruda_np.backend.portable.updates import (
    AdamWCall,
    AdamWStep,
    DirectionCall,
    MomentumCall,
    MomentumStep,
)
from ruda_np_cuda.kernels._stretches import STRETCH, THREADS, vector_for
from ruda_np_cuda.launch import launcher
from ruda_np_cuda.operands import dense
from ruda_np_cuda.self_check import Draw, Family


def _example(backend: Backend, draw: Draw) -> list[Array]:
    sizes, factor = (STRETCH + 1101, 7), backend.asarray(np.array(0.5))
    weights, grads, firsts, momenta, copies = ([draw(n) for n in sizes] for _ in range(5))
    seconds = [draw(n, low=0.5) for n in sizes]
    directions = [draw(n, dtype=FLOAT32) for n in sizes]
    adamw = AdamWStep(0.9, 0.8, 1e-8, 0.9, 0.5, 1.1, cautious=False)
    momentum, each = MomentumStep(0.9, 1, 1, 1), range(len(sizes))
    portable.adamw_update_each(
        backend,
        [
            (weights[i], None, grads[i], factor, firsts[i], seconds[i], None, adamw, False)
            for i in each
        ],
    )
    portable.momentum_update_each(
        backend, [(momenta[i], grads[i], factor, directions[i], momentum) for i in each]
    )
    portable.direction_update_each(
        backend, [(weights[i], None, directions[i], 0.9, 0.1, False) for i in each]
    )
    master, working = draw(1001, dtype=FLOAT32), draw(1001, dtype=BFLOAT16)
    portable.direction_update_each(backend, [(master, working, master.copy(), 1.0, 0.0, True)])
    portable.copy_each(backend, list(zip(copies, grads, strict=True)))
    portable.scale_each(backend, [(copy, factor) for copy in copies])
    norms = portable.euclidean_norms(backend, [*grads, *weights])
    joint = portable.joint_norms(backend, draw(300, 2, low=0, dtype=FLOAT64))
    return [*weights, *firsts, *seconds, *momenta, *copies, working, norms, joint]


family = Family(_example)


class _Row(NamedTuple):
    """One tensor's part in a launch, in the order of the source's struct."""

    call: Any
    arrays: tuple[Array, ...]
    """Flat and of one length, or None. The first three are Stored, Gradient and Working."""

    addresses: tuple[int, ...] = ()
    numbers: tuple[float, ...] = ()


@replaces(portable.adamw_update_each)
def adamw_update_each(backend: Backend, calls: Sequence[AdamWCall]) -> None:
    def row(call: AdamWCall) -> _Row:
        weight, working, grad, scale, first, second, largest, step, dithered = call
        for moment in (first, second, largest):
            if moment is not None and moment.dtype != weight.dtype:
                raise TypeError(f"a moment has dtype {moment.dtype}, expected {weight.dtype}")
        arrays = weight, grad, working, first, second, largest
        numbers = *step, dithered, 1 - step.beta1, 1 - step.beta2
        return _Row(call, arrays, (_scalar(scale),), numbers)

    portable.adamw_update_each.portable(backend, _launch(backend, "adamw_update", map(row, calls)))


@replaces(portable.momentum_update_each)
def momentum_update_each(backend: Backend, calls: Sequence[MomentumCall]) -> None:
    def row(call: MomentumCall) -> _Row:
        momentum, grad, scale, direction, step = call
        return _Row(call, (momentum, grad, direction), (_scalar(scale),), step)

    left = _launch(backend, "momentum_update", map(row, calls))
    portable.momentum_update_each.portable(backend, left)


@replaces(portable.direction_update_each)
def direction_update_each(backend: Backend, calls: Sequence[DirectionCall]) -> None:
    def row(call: DirectionCall) -> _Row:
        weight, working, direction, keep, rate, dithered = call
        return _Row(call, (weight, direction, working), (), (keep, rate, dithered))

    left = _launch(backend, "direction_update", map(row, calls))
    portable.direction_update_each.portable(backend, left)


@replaces(portable.scale_in_place)
def scale_in_place(backend: Backend, array: Array, factor: Array) -> None:
    scale_each(backend, [(array, factor)])


@replaces(portable.scale_each)
def scale_each(backend: Backend, calls: Sequence[tuple[Array, Array]]) -> None:
    wide = [(array, backend.cast(factor, FLOAT64)) for array, factor in calls]
    rows = (_Row(call, call[:1], (_scalar(call[1]),)) for call in wide)
    for array, factor in _launch(backend, "scale_tensors", rows):
        portable.scale_in_place.portable(backend, array, factor)


@replaces(portable.copy_each)
def copy_each(backend: Backend, calls: Sequence[tuple[Array, Array]]) -> None:
    left = _launch(backend, "copy_tensors", (_Row(call, call) for call in calls))
    portable.copy_each.portable(backend, left)


@replaces(portable.euclidean_norms)
def euclidean_norms(backend: Backend, arrays: Sequence[Array]) -> Array:
    norms = backend.empty((len(arrays),), FLOAT64)
    first = norms.data.ptr
    rows = (_Row(i, (dense(x),), (first + i * FLOAT64.itemsize,)) for i, x in enumerate(arrays))
    for definitions, alike in _by_dtypes(backend, rows):
        if definitions is None:
            left = [row.arrays[0] for row in alike]
            places = backend.asarray([row.call for row in alike])
            norms[places] = portable.euclidean_norms.portable(backend, left)
            continue
        table, blocks = _table(alike)
        terms = cupy.empty((blocks,), FLOAT64)
        squares = launcher("updates.cu", "sum_squares", **definitions)
        squares(blocks, THREADS, table=table, rows=len(alike), terms=terms)
        finish = launcher("updates.cu", "finish_norms", **definitions)
        finish(len(alike), THREADS, table=table, terms=terms)
    return norms


@replaces(portable.joint_norms, when=lambda backend, _: family.is_trusted(backend, FLOAT32))
def joint_norms(backend: Backend, norms: Array) -> Array:
    joint = backend.empty(norms.shape[1:], FLOAT64)
    launch = launcher("updates.cu", "joint_norms", **_definitions(FLOAT32))
    launch(joint.size, THREADS, norms=dense(norms), rows=len(norms), joint=joint)
    return joint


def _launch(backend: Backend, name: str, rows: Iterable[_Row]) -> list[Any]:
    """Gives the calls that are left to the portable form."""
    left = []
    for definitions, alike in _by_dtypes(backend, rows):
        if definitions is None:
            left += [row.call for row in alike]
        else:
            table, blocks = _table(alike)
            launch = launcher("updates.cu", name, **definitions)
            launch(blocks, THREADS, table=table, rows=len(alike))
    return left


def _by_dtypes(
    backend: Backend, rows: Iterable[_Row]
) -> Iterator[tuple[dict[str, Any] | None, list[_Row]]]:
    """The rows of each launch and its definitions, which are None if the kernels cannot serve."""
    groups: dict[tuple[DType, ...], list[_Row]] = {}
    for row in rows:
        dtypes = tuple([x.dtype for x in row.arrays[:3] if x is not None])
        groups.setdefault(dtypes, []).append(row)
    for dtypes, alike in groups.items():
        is_served = FLOAT64 not in dtypes and family.is_trusted(backend, dtypes[0])
        yield _definitions(*dtypes) if is_served else None, alike


def _definitions(*dtypes: DType) -> dict[str, Any]:
    """The types that a kernel has no use for are the first."""
    types = zip(("Stored", "Gradient", "Working"), dtypes + dtypes[:1] * 2, strict=False)
    return {**dict(types), "VECTOR": vector_for(*dtypes)}


def _table(rows: Sequence[_Row]) -> tuple[Array, int]:
    """The rows on the device, and the number of blocks that they take."""
    words, blocks = [], 0
    for _, arrays, addresses, _ in rows:
        size = arrays[0].size
        words.append([blocks, size, *[_address(x, size) for x in arrays], *addresses])
        blocks += -(-size // STRETCH)
    count = len(rows[0].numbers)
    numbers = np.zeros((len(rows), count + count % 2), FLOAT32)  # a row is whole words long
    numbers[:, :count] = [row.numbers for row in rows]
    return cupy.asarray(np.hstack([np.array(words, np.int64), numbers.view(np.int64)])), blocks


def _address(array: Array | None, size: int) -> int:
    """Nothing else stands between a wrong array and the memory beyond it."""
    if array is None:
        return 0
    if array.shape != (size,) or (size > 1 and array.strides[0] != array.itemsize):
        raise ValueError(
            f"an array of an update has shape {array.shape} and strides {array.strides}, expected "
            f"{size} elements side by side"
        )
    address: int = array.data.ptr
    return address


def _scalar(array: Array) -> int:
    if array.dtype != FLOAT64:
        raise TypeError(f"the factor of an update has dtype {array.dtype}, expected float64")
    address: int = array.data.ptr
    return address
