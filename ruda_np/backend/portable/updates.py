"""The element-wise work of optimizers, in place on contiguous 1-D arrays of one length.

A `weight` and its state share a dtype, which may be a half. `grad` has any dtype that is no wider
than the weight's work dtype. It is only read, and counts as multiplied by `grad_scale`, a float64
array of shape () on the device: clipping and loss scaling then cost no pass and no wait. Where the
weight is a float32 master, `working` is the parameter itself, which gets the rounded result:
the nearest, or with `dithered` that of `round_dithered`.

A kernel that ends in `_each` takes the arguments of many calls, none of which reads what another
writes. A device can then serve them all in one launch.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from ruda_np.backend.dtypes import BFLOAT16, FLOAT32, FLOAT64, DType, work_dtype
from ruda_np.backend.kernel import kernel
from ruda_np.backend.protocol import Array, Backend

DITHER_STEP = 40503
"""2¹⁶/φ, whose multiples fill the 16 bits that rounding drops most evenly."""


class AdamWStep(NamedTuple):
    beta1: float
    beta2: float
    eps: float
    keep: float
    """1 − ηλ"""

    rate: float
    """η / (1 − β₁ᵗ)"""

    root_correction: float
    """1 / √(1 − β₂ᵗ)"""

    cautious: bool


class MomentumStep(NamedTuple):
    """M ← decay·M + inflow·g, and then U = ahead·M + direct·g."""

    decay: float
    inflow: float
    ahead: float
    direct: float


AdamWCall: TypeAlias = tuple[
    Array, Array | None, Array, Array, Array, Array, Array | None, AdamWStep, bool
]
MomentumCall: TypeAlias = tuple[Array, Array, Array, Array, MomentumStep]
DirectionCall: TypeAlias = tuple[Array, Array | None, Array, float, float, bool]


@kernel
def adamw_update(
    backend: Backend,
    weight: Array,
    working: Array | None,
    grad: Array,
    grad_scale: Array,
    exp_avg: Array,
    exp_avg_sq: Array,
    max_exp_avg_sq: Array | None,
    step: AdamWStep,
    dithered: bool = False,
) -> None:
    """Advance both moments, then θ ← keep·θ − rate·m / (root_correction·√v + eps).

    This is AdamW (Loshchilov and Hutter, arXiv 1711.05101). With `max_exp_avg_sq`, the running
    maximum of v stands in for it (AMSGrad: Reddi et al., arXiv 1904.09237). Cautious weight decay
    (Chen et al., arXiv 2510.12402) leaves out `keep` where θ and the new m differ in sign.
    """
    xp, theta = backend.xp, backend.widen(weight)
    g = _scaled(backend, grad, grad_scale, theta.dtype)
    m = step.beta1 * backend.widen(exp_avg) + (1 - step.beta1) * g
    v = step.beta2 * backend.widen(exp_avg_sq) + (1 - step.beta2) * g * g
    _store(backend, m, exp_avg)
    _store(backend, v, exp_avg_sq)
    if max_exp_avg_sq is not None:
        v = xp.maximum(v, backend.widen(max_exp_avg_sq))
        _store(backend, v, max_exp_avg_sq)
    decayed = step.keep * theta
    if step.cautious:
        decayed = xp.where((theta >= 0) == (m >= 0), decayed, theta)
    change = step.rate * m / (step.root_correction * xp.sqrt(v) + step.eps)
    _set_weight(backend, decayed - change, weight, working, dithered)


@kernel
def momentum_update(
    backend: Backend,
    momentum: Array,
    grad: Array,
    grad_scale: Array,
    direction: Array,
    step: MomentumStep,
) -> None:
    """Advance Muon's momentum, and write U to `direction`, which has the iteration's dtype."""
    g = _scaled(backend, grad, grad_scale, work_dtype(momentum.dtype))
    m = step.decay * backend.widen(momentum) + step.inflow * g
    _store(backend, m, momentum)
    _store(backend, step.ahead * m + step.direct * g, direction)


@kernel
def direction_update(
    backend: Backend,
    weight: Array,
    working: Array | None,
    direction: Array,
    keep: float,
    rate: float,
    dithered: bool = False,
) -> None:
    """θ ← keep·θ − rate·direction."""
    theta = backend.widen(weight)
    theta = keep * theta - rate * backend.cast(direction, theta.dtype)
    _set_weight(backend, theta, weight, working, dithered)


@kernel
def scale_in_place(backend: Backend, array: Array, factor: Array) -> None:
    """array ← factor·array, for a float factor of shape () on the device."""
    _store(backend, _scaled(backend, array, factor, work_dtype(array.dtype)), array)


@kernel
def adamw_update_each(backend: Backend, calls: Sequence[AdamWCall]) -> None:
    for call in calls:
        adamw_update(backend, *call)


@kernel
def momentum_update_each(backend: Backend, calls: Sequence[MomentumCall]) -> None:
    for call in calls:
        momentum_update(backend, *call)


@kernel
def direction_update_each(backend: Backend, calls: Sequence[DirectionCall]) -> None:
    for call in calls:
        direction_update(backend, *call)


@kernel
def scale_each(backend: Backend, calls: Sequence[tuple[Array, Array]]) -> None:
    for array, factor in calls:
        scale_in_place(backend, array, factor)


@kernel
def copy_each(backend: Backend, calls: Sequence[tuple[Array, Array]]) -> None:
    for target, source in calls:
        target[...] = source


@kernel
def euclidean_norms(backend: Backend, arrays: Sequence[Array]) -> Array:
    """Float64 [n], for n ≥ 1 arrays of any lengths and float dtypes. No square overflows.

    A norm is finite unless an element is not, or it exceeds float64 itself.
    """
    norms = backend.zeros((len(arrays),), FLOAT64)
    for index, array in enumerate(arrays):
        if array.size:
            norms[index] = safe_norm(backend.xp, backend.widen(array))
    return norms


@kernel
def joint_norms(backend: Backend, norms: Array) -> Array:
    """The norm of a whole from those of its n ≥ 1 parts: float64 [n, ...] gives [...]."""
    return backend.asarray(safe_norm(backend.xp, norms))


def round_dithered(backend: Backend, masters: Array) -> Array:
    """Each float32 to one of the two bfloat16 numbers round it, as float32.

    Each gap between two of those has its own threshold in the place of the midpoint. So over many
    weights, updates far below a last place arrive whole, as with stochastic rounding (Gupta et
    al., arXiv 1502.02551). Yet it needs no seed, and masters that nearly agree round alike.
    """
    bits, word = masters.view(np.uint32), np.uint32
    dither = ((bits >> word(16)) * word(DITHER_STEP)) & word(0xFFFF)
    rounded = ((bits + dither) & word(0xFFFF0000)).view(FLOAT32)
    return backend.xp.where(masters == masters, rounded, masters)


def working_copy(backend: Backend, masters: Array, dtype: DType, dithered: bool) -> Array:
    """What a parameter of that dtype gets from its masters. Only bfloat16 is ever dithered."""
    if dithered and dtype == BFLOAT16:
        masters = round_dithered(backend, masters)
    return backend.cast(masters, dtype)


def safe_norm(xp: Any, array: Array) -> Array:
    """The Euclidean norm along the first axis, in float64, as x·√Σ(g/x)² with x = max |g|."""
    largest = xp.abs(array).max(axis=0)
    unit = xp.where((largest > 0) & (largest < math.inf), largest, 1)
    return unit * xp.sqrt(xp.square(array / unit).sum(axis=0, dtype=FLOAT64))


def _scaled(backend: Backend, array: Array, factor: Array, dtype: DType) -> Array:
    return backend.cast(array, dtype) * backend.cast(factor, dtype)


def _store(backend: Backend, values: Array, target: Array) -> None:
    target[...] = backend.cast(values, target.dtype)


def _set_weight(
    backend: Backend, values: Array, weight: Array, working: Array | None, dithered: bool
) -> None:
    _store(backend, values, weight)
    if working is not None:
        working[...] = working_copy(backend, values, working.dtype, dithered)
