"""The node behind the Mamba-3 scans and steps."""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from ruda_np.autograd import Node
from ruda_np.backend import Array, Backend, DType, HostArray, work_dtype
from ruda_np.backend.portable import mamba3 as kernels
from ruda_np.backend.portable.activations import activation_forward
from ruda_np.backend.portable.mamba3 import Inputs, Options, Rotation


class Arguments(NamedTuple):
    """The node's inputs, or their gradients. The last four are the incoming state."""

    c: Any
    b: Any
    x: Any
    z: Any
    adt: Any
    dt: Any
    trap: Any
    angle: Any
    c_bias: Any
    b_bias: Any
    d: Any
    mimo_x: Any = None
    mimo_z: Any = None
    mimo_o: Any = None
    norm_weight: Any = None
    ssm: Any = None
    theta: Any = None
    k: Any = None
    v: Any = None


def wrapped(backend: Backend, theta: Array, dtype: DType) -> Array:
    """Angles in float64 as a state holds them: in [0, 2π)."""
    angle = backend.cast(theta % (2 * math.pi), dtype)
    return backend.xp.where(angle >= 2 * math.pi, 0, angle)  # rounding can reach 2π


class _Ends:
    """Indices of the sequences that have tokens, and of their first and last ones in [B, L]."""

    def __init__(self, backend: Backend, batch: int, boundaries: HostArray | None) -> None:
        self.count = batch
        self.live: Any = slice(None)
        self.first: Any = slice(None), 0
        self.last: Any = slice(None), -1
        if boundaries is not None:
            live = np.flatnonzero(np.diff(boundaries))
            self.count, self.live = len(boundaries) - 1, backend.asarray(live)
            self.first = 0, backend.asarray(boundaries[live])
            self.last = 0, backend.asarray(boundaries[live + 1] - 1)


@dataclass
class Scan(Node):
    """Saves its inputs, one state for every few dozen tokens, and on the CPU each token's reads.

    The kernels scan; this adds the trapezoid weights, and the state's last key and value.
    """

    options: Options
    returns_state: bool

    fresh_gradients = True
    takes_absent_gradients = True

    def forward(self, *arrays: Array) -> Any:
        given = Arguments(*arrays)
        ends, inputs = self.unpack(given)
        y, ssm, theta, kept = kernels.scan_forward(
            self.backend, inputs, self.options, any(self.needs_grad)
        )
        self.save(given, kept, theta if self.returns_state else None)
        if not self.returns_state:
            return y
        k, v = self._token_copies(given.k, given.v, inputs)
        k[ends.live] = self._last_key(inputs, ends, theta)[1]
        v[ends.live] = self.backend.widen(inputs.x[ends.last])[:, :, None] * inputs.mimo_x
        angle = wrapped(self.backend, theta, ssm.dtype)
        return y, ssm, angle, *(x if given.mimo_x is not None else x[:, :, 0] for x in (k, v))

    def backward(self, dy: Array | None, *d_state: Array | None) -> tuple[Array | None, ...]:
        backend, (given, kept, theta) = self.backend, self.saved
        given = Arguments(*given)
        ends, inputs = self.unpack(given)
        d_ssm, d_theta, dk, dv = d_state or [None] * 4
        dy = backend.zeros(given.x.shape, given.x.dtype) if dy is None else dy
        d_ssm, d_theta = (
            self._work_copy(d_ssm, inputs.ssm.shape),
            self._work_copy(d_theta, inputs.theta.shape),
        )
        dk, dv = self._token_copies(dk, dv, inputs)
        if self.returns_state:
            rotation, key = self._last_key(inputs, ends, theta)
            d_key, d_angles = rotation.backward(key, dk[ends.live])
            d_theta[ends.live] += d_angles.sum(axis=2)

        grads = kernels.scan_backward(backend, inputs, self.options, kept, dy, d_ssm, d_theta)
        if self.returns_state:
            self._add_last_token(grads, inputs, ends, d_key, dv[ends.live])
        d_late = backend.zeros(grads.key_scale.shape, grads.key_scale.dtype)
        d_late[:, 1:] = grads.key_scale[:, :-1]
        d_late[ends.first] = 0
        share = activation_forward(backend, "sigmoid", backend.widen(given.trap), 0.0)
        if given.k is not None:
            k, v = (x[ends.live] for x in self._token_copies(given.k, given.v, inputs))
            d_start = grads.ssm[ends.live]
            late = (inputs.dt - inputs.gamma)[ends.first][..., None, None]
            through_key = backend.matmul(v, d_start)
            dk[ends.live] = late * through_key
            dv[ends.live] = late * backend.matmul(k, d_start.swapaxes(2, 3))
            d_late[ends.first] = (through_key * k).sum(axis=(2, 3))
        d_gamma = grads.gamma + grads.key_scale
        found = grads._asdict() | {
            "dt": grads.dt + share * d_gamma + (1 - share) * d_late,
            "trap": inputs.gamma * (1 - share) * (d_gamma - d_late),
            "k": dk,
            "v": dv,
        }
        return tuple(
            found[name].reshape(array.shape) if needed else None
            for name, array, needed in zip(given._fields, given, self.needs_grad, strict=True)
        )

    def start_gradient(self, dy: Array) -> Array:
        """The gradient of the ssm that enters each sequence, from the outputs alone."""
        given, kept, _ = self.saved
        _, inputs = self.unpack(Arguments(*given))
        zeros = (self._work_copy(None, part.shape) for part in (inputs.ssm, inputs.theta))
        return kernels.scan_backward(self.backend, inputs, self.options, kept, dy, *zeros).ssm

    def unpack(self, given: Arguments) -> tuple[_Ends, Inputs]:
        backend, xp, self.dtype = self.backend, self.xp, work_dtype(given.x.dtype)
        (batch, tokens, heads, width), size = given.x.shape, given.c.shape[-1]
        rank, angles = given.c_bias.size // (heads * size), given.angle.shape[-1]
        ends = _Ends(backend, batch, self.options.boundaries)

        dt, trap = backend.widen(given.dt), backend.widen(given.trap)
        gamma, late = (dt * activation_forward(backend, "sigmoid", u, 0.0) for u in (trap, -trap))
        following = backend.zeros(dt.shape, dt.dtype)
        following[:, :-1] = late[:, 1:]
        following[ends.last] = 0

        def parameter(array: Array | None, shape: tuple[int, ...], default: float = 0) -> Array:
            if array is None:
                return xp.full(shape, default, dt.dtype)
            return backend.widen(array).reshape(shape)

        keys = batch, tokens, rank, given.c.shape[2] // rank, size
        biases, scales = (heads, rank, size), (heads, rank, width)
        norm = given.norm_weight
        inputs = Inputs(
            c=given.c.reshape(keys),
            b=given.b.reshape(keys),
            x=given.x,
            z=given.z,
            angle=given.angle if given.angle.ndim == 4 else given.angle[:, :, None],
            adt=backend.widen(given.adt),
            dt=dt,
            gamma=gamma,
            key_scale=gamma + following,
            c_bias=parameter(given.c_bias, biases),
            b_bias=parameter(given.b_bias, biases),
            d=parameter(given.d, (heads, 1, 1)),
            mimo_x=parameter(given.mimo_x, scales, 1),
            mimo_z=parameter(given.mimo_z, scales, 1),
            mimo_o=parameter(given.mimo_o, scales, 1),
            norm_weight=None if norm is None else parameter(norm, (heads, 1, width)),
            ssm=self._work_copy(given.ssm, (ends.count, heads, width, size)),
            theta=self._work_copy(given.theta, (ends.count, heads, angles)),
        )
        if given.k is not None:
            k, v = (x[ends.live] for x in self._token_copies(given.k, given.v, inputs))
            inputs.ssm[ends.live] += backend.matmul(
                (late[ends.first][..., None, None] * v).swapaxes(2, 3), k
            )
        return ends, inputs

    def _work_copy(self, array: Array | None, shape: tuple[int, ...]) -> Array:
        """A copy in the work dtype, or zeros."""
        if array is None:
            return self.backend.zeros(shape, self.dtype)
        return self.backend.copy(array, self.dtype).reshape(shape)

    def _token_copies(
        self, k: Array | None, v: Array | None, inputs: Inputs
    ) -> tuple[Array, Array]:
        """`_work_copy` for a state's key and value, or their gradients, each with a rank axis."""
        count = len(inputs.ssm)
        k = self._work_copy(k, (count, *inputs.b_bias.shape))
        return k, self._work_copy(v, (count, *inputs.mimo_x.shape))

    def _last_key(self, inputs: Inputs, ends: _Ends, theta: Array) -> tuple[Rotation, Array]:
        b = self.backend.widen(inputs.b[ends.last]).swapaxes(1, 2)
        key = self.xp.repeat(b, len(inputs.b_bias) // b.shape[1], axis=1) + inputs.b_bias
        rotation = Rotation(
            self.backend, theta[ends.live][:, :, None], key, self.options.interleaved
        )
        return rotation, rotation.forward(key)

    def _add_last_token(
        self, grads: Inputs, inputs: Inputs, ends: _Ends, d_key: Array, dv: Array
    ) -> None:
        """Add what reaches the inputs through the final state's key and value."""
        backend, groups, (count, heads, rank, size) = self.backend, inputs.b.shape[3], d_key.shape
        db = d_key.reshape(count, groups, heads // groups, rank, size).sum(axis=2).swapaxes(1, 2)
        for total, term in (grads.b, db), (grads.x, (dv * inputs.mimo_x).sum(axis=2)):
            total[ends.last] = backend.cast(backend.widen(total[ends.last]) + term, total.dtype)
        grads.b_bias[...] += d_key.sum(axis=0)
        grads.mimo_x[...] += (dv * backend.widen(inputs.x[ends.last])[:, :, None]).sum(axis=0)
