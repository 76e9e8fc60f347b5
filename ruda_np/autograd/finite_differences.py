"""Check a hand-written backward against finite differences."""

from collections.abc import Callable
from typing import Any

import numpy as np

from ruda_np.autograd import trees
from ruda_np.autograd.functional import vjp
from ruda_np.autograd.seeds import get_random_state, set_random_state
from ruda_np.autograd.tape import no_grad
from ruda_np.autograd.tensor import Tensor, data_of
from ruda_np.backend import FLOAT64, Array, HostArray, backend_of, is_float, to_host

# Rounding in the two evaluations, in units of one rounding of the outputs' weighted sum.
_NOISE_ALLOWANCE = 16 * float(np.finfo(np.float64).eps)


def gradcheck(
    function: Callable[..., Any],
    *arrays: Array,
    step: float = 1e-6,
    tolerance: float = 1e-6,
    directions: int = 3,
    seed: int = 0,
) -> bool:
    """Raise `AssertionError` unless the gradients of `function(*arrays)` match its differences.

    Float inputs must be float64. Every output gets a random cotangent. Each input is moved along
    random directions, and the slope from central differences must be within `tolerance` of the
    one from the gradient, relative to the gradient's norm. Returns True, for use in `assert`.
    """
    inputs = [Tensor(array).data for array in arrays]
    positions = [position for position, x in enumerate(inputs) if is_float(x.dtype)]
    if not positions or any(inputs[position].dtype != FLOAT64 for position in positions):
        found = ", ".join(str(x.dtype) for x in inputs) or "missing"
        raise ValueError(f"gradcheck: the inputs are {found}, expected float64; cast them first")

    rng, random_state = np.random.default_rng(seed), get_random_state()
    result, pullback = vjp(function, *inputs)
    cotangent = trees.map_arrays(
        lambda _, y: rng.standard_normal(y.shape) if is_float(y.dtype) else None, result
    )
    weights = trees.arrays(cotangent)
    gradients = pullback(cotangent)

    def evaluate(position: int, offset: HostArray) -> dict[str, HostArray]:
        moved = list(inputs)
        moved[position] = moved[position] + backend_of(moved[position]).asarray(offset)
        set_random_state(random_state)
        with no_grad():
            outputs = trees.arrays(function(*map(Tensor, moved)))
        # An output that stays infinite, such as a masked log-probability, has no slope.
        return {
            path: np.nan_to_num(to_host(data_of(outputs[path])), nan=np.nan, posinf=0, neginf=0)
            for path in weights
        }

    for position in positions:
        gradient = to_host(gradients[position])
        for _ in range(directions):
            direction = rng.standard_normal(gradient.shape)
            above, below = (evaluate(position, sign * step * direction) for sign in (1, -1))
            measured = sum(np.sum(w * (above[p] - below[p])) for p, w in weights.items()) / step / 2
            noise = sum(np.sum(np.abs(w * above[p])) for p, w in weights.items()) / step
            claimed = np.sum(gradient * direction)
            allowed = tolerance * np.linalg.norm(gradient.ravel()) + _NOISE_ALLOWANCE * noise
            if not (abs(measured - claimed) <= allowed and np.isfinite(allowed)):
                raise AssertionError(
                    f"gradcheck: along a random direction of input {position}, the gradient gives "
                    f"a slope of {claimed:.10g} and finite differences give {measured:.10g}; "
                    f"they may differ by {allowed:.3g}"
                )
    return True
