"""The heart of the Mamba-3 scans: rotated queries and keys, a decaying state, and the output gate.

The trapezoid rule of Mamba-3 (Lahoti et al., arXiv 2603.15569) adds a token to the state twice:
with weight γ_t = λ_t·dt_t at its own step, and (1 − λ_(t+1))·dt_(t+1) at the next. Kernels get
`gamma`, and the sum of the two as `key_scale` s_t, which makes the recurrence

    o_t = (α_t·S + γ_t·U_t)·q_t + d·v_t,      S ← α_t·S + s_t·U_t,      U_t = Σ_r v_r·k_rᵀ

A chunk computes it as masked attention: Mamba-2's SSD (Dao and Gu, arXiv 2405.21060).
"""

import math
from functools import partial
from typing import Any, NamedTuple

from ruda_np.backend.dtypes import FLOAT64
from ruda_np.backend.kernel import kernel
from ruda_np.backend.portable.scan.decay import HeadDecay, row_dots, transposed
from ruda_np.backend.portable.scan.driver import ChunkedScan, State, Tokens
from ruda_np.backend.portable.special import sigmoid
from ruda_np.backend.protocol import Array, Backend, HostArray

_CHUNK_ROWS = 64


class Inputs(NamedTuple):
    """The scan's arrays, or their gradients. From `adt` on they are in the work dtype."""

    c: Array  # [B, L, R, G, N]
    b: Array
    x: Array  # [B, L, H, P]
    z: Array | None
    angle: Array  # [B, L, 1 or H, A]
    adt: Array  # [B, L, H]
    dt: Array
    gamma: Array
    key_scale: Array
    c_bias: Array  # [H, R, N]
    b_bias: Array
    d: Array  # [H, 1, 1]
    mimo_x: Array  # [H, R, P]
    mimo_z: Array
    mimo_o: Array
    norm_weight: Array | None  # [H, 1, P]
    ssm: Array  # [sequences, H, P, N]
    theta: Array  # [sequences, H, A]


_TOKEN_FIELDS = Inputs._fields[:9]


class Options(NamedTuple):
    bounded_angle: bool
    interleaved: bool
    norm_eps: float
    boundaries: HostArray | None


@kernel
def scan_forward(
    backend: Backend, inputs: Inputs, options: Options, keep: bool
) -> tuple[Array, Array, Array, Any]:
    """y, the final `ssm`, the final θ in float64 and, with `keep`, what backward needs."""
    y = backend.empty(inputs.x.shape, inputs.x.dtype)
    state = backend.copy(inputs.ssm), backend.copy(inputs.theta, FLOAT64)
    return y, *state, _scan(backend, inputs, options).forward(y, state, keep)


@kernel
def scan_backward(
    backend: Backend,
    inputs: Inputs,
    options: Options,
    saved: Any,
    dy: Array,
    d_ssm: Array,
    d_theta: Array,
) -> Inputs:
    """Gradients in new storage, in the work dtype or that of their input."""
    d_ssm, d_theta = backend.copy(d_ssm), backend.copy(d_theta, FLOAT64)
    grads = Inputs._make(None if x is None else backend.zeros(x.shape, d_ssm.dtype) for x in inputs)
    by_name = grads._asdict()
    by_token = {name: by_name[name] for name in _TOKEN_FIELDS}
    _scan(backend, inputs, options).backward(saved, dy, (d_ssm, d_theta), by_token, by_name)
    return grads._replace(ssm=d_ssm, theta=backend.cast(d_theta, d_ssm.dtype))


def pairs(count: int, size: int, interleaved: bool) -> tuple[slice, slice]:
    """The first entries of `count` rotated pairs among `size` entries, and the second ones."""
    if interleaved:
        return slice(0, 2 * count, 2), slice(1, 2 * count, 2)
    return slice(0, count), slice(size // 2, size // 2 + count)


class Rotation:
    """Turns pairs of entries of [..., N] by the angles [..., A], which are float64."""

    def __init__(self, backend: Backend, theta: Array, like: Array, interleaved: bool) -> None:
        self._backend = backend
        self._cos = backend.cast(backend.xp.cos(theta), like.dtype)
        self._sin = backend.cast(backend.xp.sin(theta), like.dtype)
        self._first, self._second = pairs(theta.shape[-1], like.shape[-1], interleaved)

    def forward(self, x: Array) -> Array:
        return self._turn(x, self._sin)

    def backward(self, rotated: Array, grad: Array) -> tuple[Array, Array]:
        """The gradients of x and of the angles."""
        first, second = (..., self._first), (..., self._second)
        d_angles = grad[second] * rotated[first] - grad[first] * rotated[second]
        return self._turn(grad, -self._sin), d_angles

    def _turn(self, x: Array, sin: Array) -> Array:
        result, u, v = self._backend.copy(x), x[..., self._first], x[..., self._second]
        result[..., self._first] = u * self._cos - v * sin
        result[..., self._second] = u * sin + v * self._cos
        return result


def _scan(backend: Backend, inputs: Inputs, options: Options) -> ChunkedScan:
    chunk_at, rank = partial(_Chunk, backend, inputs, options), inputs.c.shape[2]
    return ChunkedScan(backend, chunk_at, max(_CHUNK_ROWS // rank, 1), 1, options.boundaries)


def _sum_to(array: Array, shape: tuple[int, ...]) -> Array:
    return array.sum(axis=tuple(i for i, size in enumerate(shape) if size == 1), keepdims=True)


class _Chunk:
    """C tokens as attention with decay. Arrays are [B, H, C, R, ·], or as rows [B, H, C·R, ·]."""

    def __init__(
        self, backend: Backend, inputs: Inputs, options: Options, tokens: Tokens, state: State
    ) -> None:
        ssm, theta = state
        self.backend, self.inputs, self.options, self.ssm = backend, inputs, options, ssm
        xp, heads = backend.xp, ssm.shape[1]

        def by_head(array: Array) -> Array:
            return backend.widen(array[tokens]).swapaxes(1, 2)

        def of_group(array: Array) -> Array:
            grouped = backend.widen(array[tokens]).transpose(0, 3, 1, 2, 4)
            return xp.repeat(grouped, heads // grouped.shape[1], axis=1)

        adt, self.dt, self.gamma, self.key_scale = (by_head(x)[..., None] for x in inputs[5:9])
        self.decay = HeadDecay(backend, adt)
        angle = by_head(inputs.angle)
        self.rate = math.pi * xp.tanh(angle) if options.bounded_angle else angle
        turns = backend.cast(self.rate * self.dt, FLOAT64)
        self.theta = theta[:, :, None] + xp.cumsum(turns, axis=2)
        self.rotation = Rotation(backend, self.theta[..., None, :], ssm, options.interleaved)
        self.q = self.rotation.forward(of_group(inputs.c) + inputs.c_bias[:, None])
        self.k = self.rotation.forward(of_group(inputs.b) + inputs.b_bias[:, None])
        self.x = by_head(inputs.x)[..., None, :]
        self.z = None if inputs.z is None else by_head(inputs.z)[..., None, :]
        self.v = self.x * inputs.mimo_x[:, None]

        earlier = xp.where(
            self.decay.strictly_lower, self.decay.mask * transposed(self.key_scale), 0
        )
        self.diagonal = self.decay.lower != self.decay.strictly_lower
        self.weights = xp.where(self.diagonal, self.gamma, earlier)
        self.scores = backend.matmul(_rows(self.q), transposed(_rows(self.k)))
        self.mixing = self._weighted(self.scores)
        self.written = (self.decay.remaining * self.key_scale)[..., None] * self.v

    def forward(self) -> tuple[Array, State]:
        o, inputs = self._read(), self.inputs
        if inputs.norm_weight is not None:
            o = o * self._inverse_rms(o) * inputs.norm_weight[:, None]
        if self.z is not None:
            gate = self.z * inputs.mimo_z[:, None]
            o = o * gate * sigmoid(self.backend.xp, gate)
        update = self.backend.matmul(transposed(_rows(self.written)), _rows(self.k))
        y = (o * inputs.mimo_o[:, None]).sum(axis=3).swapaxes(1, 2)
        return y, (self.decay.total * self.ssm + update, self.theta[:, :, -1] % (2 * math.pi))

    def backward(self, dy: Array, d_state: State) -> tuple[dict[str, Array], State]:
        d_ssm, d_theta = d_state
        grads: dict[str, Array] = {}  # a weight's is [B, H, C, R, ·] until the end
        do = self._output_backward(dy.swapaxes(1, 2)[..., None, :], grads)
        dq, dk, dv, d_ssm = self._attention_backward(do, d_ssm, grads)
        dv = dv + do * self.inputs.d[:, None]
        grads["d"], grads["mimo_x"] = do * self.v, dv * self.x
        grads["x"] = (dv * self.inputs.mimo_x[:, None]).sum(axis=3).swapaxes(1, 2)
        d_theta = self._rotation_backward(dq, dk, d_theta, grads)
        for name in grads.keys() - _TOKEN_FIELDS:
            grads[name] = _sum_to(grads[name].sum(axis=(0, 2)), getattr(self.inputs, name).shape)
        return grads, (d_ssm, d_theta)

    def _weighted(self, scores: Array) -> Array:
        return (self._by_token(scores) * self.weights[:, :, :, None, :, None]).reshape(scores.shape)

    def _by_token(self, scores: Array) -> Array:
        return scores.reshape(*self.q.shape[:4], *self.q.shape[2:4])

    def _read(self) -> Array:
        matmul, shape = self.backend.matmul, self.v.shape
        past = matmul(_rows(self.q), transposed(self.ssm)).reshape(shape)
        present = matmul(self.mixing, _rows(self.v)).reshape(shape)
        return self.decay.cumulative[..., None] * past + present + self.inputs.d[:, None] * self.v

    def _inverse_rms(self, o: Array) -> Array:
        return (row_dots(o, o) / o.shape[-1] + self.options.norm_eps) ** -0.5

    def _output_backward(self, dy: Array, grads: dict[str, Array]) -> Array:
        inputs = self.inputs
        o = unit = self._read()
        if inputs.norm_weight is not None:
            factor = self._inverse_rms(o)
            unit = o * factor
            o = unit * inputs.norm_weight[:, None]
        do, grads["mimo_o"] = dy * inputs.mimo_o[:, None], dy * o
        if self.z is not None:
            gate = self.z * inputs.mimo_z[:, None]
            opening = sigmoid(self.backend.xp, gate)
            d_gate = do * o * opening * (1 + gate * (1 - opening))
            grads["z"] = (d_gate * inputs.mimo_z[:, None]).sum(axis=3).swapaxes(1, 2)
            grads["mimo_z"] = d_gate * self.z
            do, grads["mimo_o"] = do * gate * opening, grads["mimo_o"] * gate * opening
        if inputs.norm_weight is not None:
            grads["norm_weight"], do = do * unit, do * inputs.norm_weight[:, None]
            do = factor * (do - unit * row_dots(do, unit) / unit.shape[-1])
        return do

    def _attention_backward(
        self, do: Array, d_ssm: Array, grads: dict[str, Array]
    ) -> tuple[Array, ...]:
        xp, matmul, decay = self.backend.xp, self.backend.matmul, self.decay
        q, k, d_past = _rows(self.q), _rows(self.k), _rows(decay.cumulative[..., None] * do)
        d_mixing = matmul(_rows(do), transposed(_rows(self.v)))
        d_scores = self._weighted(d_mixing)
        d_written = matmul(k, transposed(d_ssm)).reshape(do.shape)
        dq_past = matmul(d_past, self.ssm).reshape(self.q.shape)
        dq = dq_past + matmul(d_scores, k).reshape(self.q.shape)
        dk = matmul(transposed(d_scores), q) + matmul(_rows(self.written), d_ssm)
        dv = matmul(transposed(self.mixing), _rows(do)).reshape(do.shape)

        d_weights = self._by_token(d_mixing * self.scores).sum(axis=(3, 5))
        d_earlier = xp.where(decay.strictly_lower, d_weights * decay.mask, 0)
        d_kept = decay.remaining * row_dots(d_written, self.v).sum(axis=3)
        d_adt = decay.mask_backward(d_earlier * transposed(self.key_scale)) + decay.backward(
            row_dots(dq_past, self.q).sum(axis=3),
            d_kept * self.key_scale,
            decay.total * (d_ssm * self.ssm).sum(axis=(2, 3), keepdims=True),
        )
        grads["adt"] = transposed(d_adt[..., 0])
        grads["gamma"] = transposed(xp.where(self.diagonal, d_weights, 0).sum(axis=3))
        grads["key_scale"] = transposed(d_earlier.sum(axis=2) + d_kept[..., 0])
        dv = dv + (decay.remaining * self.key_scale)[..., None] * d_written
        return dq, dk.reshape(dq.shape), dv, decay.total * d_ssm + matmul(transposed(d_past), q)

    def _rotation_backward(
        self, dq: Array, dk: Array, d_theta: Array, grads: dict[str, Array]
    ) -> Array:
        backend, (batch, heads, tokens, rank, size) = self.backend, dq.shape
        groups, d_angles = self.inputs.c.shape[3], 0
        for name, rotated, grad in ("c", self.q, dq), ("b", self.k, dk):
            grads[f"{name}_bias"], d_angle = self.rotation.backward(rotated, grad)
            by_group = grads[f"{name}_bias"].reshape(
                batch, groups, heads // groups, tokens, rank, size
            )
            grads[name] = by_group.sum(axis=2).transpose(0, 2, 3, 1, 4)
            d_angles = d_angles + d_angle.sum(axis=3)
        last_first = backend.cast(d_angles, FLOAT64)[:, :, ::-1]
        from_here_on = backend.xp.cumsum(last_first, axis=2)[:, :, ::-1] + d_theta[:, :, None]
        d_step = backend.cast(from_here_on, dq.dtype)
        grads["dt"] = transposed((d_step * self.rate).sum(axis=3))
        d_rate = d_step * self.dt
        if self.rate.shape[1] != heads:
            d_rate = d_rate.sum(axis=1, keepdims=True)
        slope = math.pi - self.rate * self.rate / math.pi if self.options.bounded_angle else 1
        grads["angle"] = (d_rate * slope).swapaxes(1, 2)
        return from_here_on[:, :, 0]


def _rows(array: Array) -> Array:
    batch, heads, tokens, rank, size = array.shape
    return array.reshape(batch, heads, tokens * rank, size)
