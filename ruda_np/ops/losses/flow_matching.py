"""Flow matching on straight paths. Time 0 is the clean sample, and time 1 is the noise.

Lipman et al., arXiv:2210.02747, and Liu et al., arXiv:2209.03003, whose time runs the other way.
"""

import numbers
from dataclasses import dataclass
from typing import NamedTuple

from ruda_np.autograd import Node, Operand, data_of
from ruda_np.backend import Array, Shape, backend_of, is_float, work_dtype
from ruda_np.ops import checks as check
from ruda_np.ops import operands
from ruda_np.ops.broadcasting import unbroadcast


class FlowMatch(NamedTuple):
    state: Operand
    velocity: Operand


@dataclass
class _LinearState(Node):
    """Saves clean, noise and time."""

    time_shape: Shape

    fresh_gradients = True

    def forward(self, clean: Array, noise: Array, time: Array) -> Array:
        self.save(clean, noise, time)
        state = self.backend.widen(clean) + self._aligned_time() * self._velocity()
        return self.backend.cast(state, clean.dtype)

    def backward(self, grad: Array) -> tuple[Array | None, ...]:
        grad, time = self.backend.widen(grad), self._aligned_time()
        dclean = (1 - time) * grad if self.needs_grad[0] else None
        dnoise = time * grad if self.needs_grad[1] else None
        dtime = None
        if self.needs_grad[2]:
            dtime = unbroadcast(self.backend, grad * self._velocity(), self.time_shape)
            dtime = dtime.reshape(self.saved[2].shape)
        return dclean, dnoise, dtime

    def _aligned_time(self) -> Array:
        _, _, time = self.saved
        return self.backend.widen(time).reshape(self.time_shape)

    def _velocity(self) -> Array:
        clean, noise, _ = self.saved
        return self.backend.widen(noise) - self.backend.widen(clean)


def flow_linear_state(clean: Operand, noise: Operand, time: Operand | float) -> Operand:
    """clean + time·(noise − clean), for clean and noise of one shape.

    A time [B] runs along the batch axis of data [B, ...]. Any other time broadcasts to the data.
    """
    return _linear_state("flow_linear_state", clean, noise, time)


class _LinearVelocity(Node):
    """Saves nothing."""

    def forward(self, clean: Array, noise: Array) -> Array:
        return self.backend.cast(self.backend.widen(noise) - self.backend.widen(clean), clean.dtype)

    def backward(self, grad: Array) -> tuple[Array | None, Array]:
        return -self.backend.widen(grad) if self.needs_grad[0] else None, grad


def flow_linear_velocity(clean: Operand, noise: Operand) -> Operand:
    """noise − clean, the velocity along the straight path. The shapes are equal."""
    check.alike("flow_linear_velocity", clean=clean, noise=noise)
    return _LinearVelocity().apply(clean, noise)


def flow_linear_match(clean: Operand, noise: Operand, time: Operand | float) -> FlowMatch:
    """A training pair (state, velocity): `flow_linear_state` and `flow_linear_velocity`."""
    state = _linear_state("flow_linear_match", clean, noise, time)
    return FlowMatch(state, flow_linear_velocity(clean, noise))


@dataclass
class _EulerStep(Node):
    """Saves nothing."""

    delta_time: float

    def forward(self, state: Array, velocity: Array) -> Array:
        moved = self.backend.widen(state) + self.delta_time * self.backend.widen(velocity)
        return self.backend.cast(moved, state.dtype)

    def backward(self, grad: Array) -> tuple[Array, Array | None]:
        return grad, self.delta_time * self.backend.widen(grad) if self.needs_grad[1] else None


def flow_euler_step(state: Operand, velocity: Operand, delta_time: float) -> Operand:
    """state + delta_time·velocity. The shapes are equal. Sampling takes negative steps."""
    check.alike("flow_euler_step", state=state, velocity=velocity)
    step = check.finite("flow_euler_step", "delta_time", delta_time)
    return _EulerStep(step).apply(state, velocity)


class _MaskedMse(Node):
    """Saves pred, target, mask and the divisor."""

    constant_inputs = (2,)
    fresh_gradients = True

    def forward(self, pred: Array, target: Array, mask: Array) -> Array:
        self.save(pred, target, mask)
        weights, error = self._weights_and_error()
        self.divisor = self.xp.maximum(weights.sum() * (pred.size // mask.size), 1)
        return self.backend.cast((weights * error * error).sum() / self.divisor, pred.dtype)

    def backward(self, grad: Array) -> tuple[Array, Array | None, None]:
        weights, error = self._weights_and_error()
        dpred = (2 * self.backend.widen(grad) / self.divisor) * weights * error
        return dpred, -dpred if self.needs_grad[1] else None, None

    def _weights_and_error(self) -> tuple[Array, Array]:
        pred, target, mask = self.saved
        weights = self.backend.cast(mask, work_dtype(pred.dtype))
        error = self.backend.widen(pred) - self.backend.widen(target)
        return weights, self.xp.where(weights == 0, 0, error)


def flow_masked_mse(pred: Operand, target: Operand, mask: Operand) -> Operand:
    """Σ m·(pred − target)² / max(Σ m, 1), of shape (), where m is the mask broadcast to pred.

    The mask holds weights or booleans. Where it is 0, pred and target may hold anything.
    The mask is a constant.
    """
    op = "flow_masked_mse"
    check.alike(op, pred=pred, target=target)
    check.not_empty(op, "pred", pred)
    if is_float(operands.any_dtype(op, "mask", mask)):
        check.float_dtype(op, pred=pred, mask=mask)
    operands.broadcasts_to(op, "mask", mask.shape, pred.shape)
    check.constants(op, mask=mask)
    return _MaskedMse().apply(pred, target, mask)


def _linear_state(op: str, clean: Operand, noise: Operand, time: Operand | float) -> Operand:
    check.alike(op, clean=clean, noise=noise)
    times: Operand = time
    if isinstance(time, numbers.Real):
        backend = backend_of(data_of(clean))
        times = backend.asarray(check.finite(op, "time", float(time)), work_dtype(clean.dtype))
    else:
        check.float_dtype(op, clean=clean, time=times)
    shape = times.shape
    if clean.ndim > 1 and shape == clean.shape[:1]:
        shape += (1,) * (clean.ndim - 1)
    operands.broadcasts_to(op, "time", shape, clean.shape)
    return _LinearState(shape).apply(clean, noise, times)
