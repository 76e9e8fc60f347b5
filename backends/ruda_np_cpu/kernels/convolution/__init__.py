"""Convolutions as implicit GEMM (Chetlur et al., arXiv 1410.0759), on the layout of `grid`.

The two adjoints also multiply by the zeros between the grid's windows. Those would spread a NaN or
an infinity to places that it does not reach, so such operands go to the portable kernels.
"""

import math

import numpy as np

from ruda_np.backend import Array, Backend, replaces, work_dtype
from ruda_np.backend.portable import convolution as portable
from ruda_np.backend.portable.windows import Windows
from ruda_np_cpu.kernels.convolution.grid import grid_of
from ruda_np_cpu.kernels.convolution.loops import add_correlations, apply_filters, sum_planes
from ruda_np_cpu.kernels.convolution.plans import dot_plan, filter_plan
from ruda_np_cpu.threads import planned_threads

_MAX_CELLS_PER_WINDOW = 4


@replaces(
    portable.convolve,
    when=lambda _, image, weight, bias, windows, groups: _suits_the_grid(image, windows),
)
def convolve(
    backend: Backend, image: Array, weight: Array, bias: Array | None, windows: Windows, groups: int
) -> Array:
    return _filter(backend, image, weight, bias, windows, groups, transposed=False)


def _can_transpose(
    backend: Backend, features: Array, weight: Array, _bias: Array, windows: Windows, _groups: int
) -> bool:
    return _suits_the_grid(features, windows) and _is_finite(backend.widen(weight))


@replaces(portable.convolve_transposed, when=_can_transpose)
def convolve_transposed(
    backend: Backend,
    features: Array,
    weight: Array,
    bias: Array | None,
    windows: Windows,
    groups: int,
) -> Array:
    return _filter(backend, features, weight, bias, windows, groups, transposed=True)


@replaces(
    portable.correlate,
    when=lambda _, image, features, windows, groups: _suits_the_grid(image, windows),
)
def correlate(
    backend: Backend, image: Array, features: Array, windows: Windows, groups: int
) -> Array:
    dtype = work_dtype(image.dtype)
    shape = (features.shape[1], image.shape[1] // groups, *windows.kernel_size)
    plan = dot_plan(windows, len(image), shape, groups, dtype.itemsize, planned_threads(backend))
    sums = backend.zeros((plan.parts, shape[0], len(plan.terms)), dtype)
    flat = _flat(backend, image), _flat(backend, features)
    add_correlations.run(plan.items, plan.item_cost, plan, *flat, sums)
    weight = (sums.sum(axis=0) if plan.parts > 1 else sums).reshape(shape)
    return weight if _is_finite(weight) else NotImplemented  # quicker to check than the image


@replaces(portable.channel_sums)
def channel_sums(backend: Backend, images: Array) -> Array:
    planes = _flat(backend, images).reshape(-1, math.prod(images.shape[2:]))
    sums = backend.empty((len(planes),), planes.dtype)
    sum_planes.run(*planes.shape, planes, sums)
    return sums.reshape(images.shape[:2]).sum(axis=0)


def _suits_the_grid(array: Array, windows: Windows) -> bool:
    """Where the kernel is nearly as large as the image, most cells would be computed in vain."""
    grid, outputs = grid_of(windows), math.prod(windows.output_size)
    return array.size > 0 and grid.height * grid.width <= _MAX_CELLS_PER_WINDOW * outputs


def _is_finite(array: Array) -> bool:
    return bool(np.isfinite(array).all())


def _filter(
    backend: Backend,
    x: Array,
    weight: Array,
    bias: Array | None,
    windows: Windows,
    groups: int,
    *,
    transposed: bool,
) -> Array:
    dtype = work_dtype(x.dtype)
    plan, phase_terms, steps = filter_plan(
        windows,
        len(x),
        weight.shape,
        groups,
        dtype.itemsize,
        planned_threads(backend),
        transposed=transposed,
    )
    y = backend.empty(plan.target.shape, dtype)
    bias = backend.zeros(y.shape[1:2], dtype) if bias is None else bias
    flat = (_flat(backend, array) for array in (x, weight, bias, y))
    apply_filters.run(plan.items, plan.item_cost, plan, phase_terms, steps, *flat)
    return y


def _flat(backend: Backend, array: Array) -> Array:
    return backend.contiguous(backend.widen(array)).reshape(-1)
