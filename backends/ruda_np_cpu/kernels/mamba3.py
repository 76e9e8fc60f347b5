"""The Mamba-3 scans: their arrays, laid out for the kernels of `_mamba_heads`."""

import math
from typing import Any

import numpy as np

from ruda_np.backend import FLOAT64, Array, Backend
from ruda_np.backend.portable import mamba3 as portable
from ruda_np.backend.portable.mamba3 import Inputs, Options
from ruda_np_cpu.kernels import _mamba_heads as heads_kernels
from ruda_np_cpu.kernels._mamba_chunk import MIMO_O, MIMO_X, MIMO_Z, NORM_WEIGHT, SKIP, Gate
from ruda_np_cpu.kernels._mamba_heads import Plan
from ruda_np_cpu.kernels._scan_tiles import Sequences, padded
from ruda_np_cpu.runtime import Rows
from ruda_np_cpu.threads import thread_count

_CHUNK_ROWS = 32
_SEGMENT_ROWS = 128
_LEAST_PART_WIDTH = 16
_SCALES = {
    "mimo_x": MIMO_X,
    "mimo_z": MIMO_Z,
    "mimo_o": MIMO_O,
    "norm_weight": NORM_WEIGHT,
    "d": SKIP,
}

# For each field that has a head axis: that axis, and the axis of P if it has one too.
_HEAD_AXES: dict[str, tuple[int, int | None]] = {
    **dict.fromkeys(("x", "z"), (2, 3)),
    **dict.fromkeys(("angle", "adt", "dt", "own", "lasting"), (2, None)),
    **dict.fromkeys(("c_bias", "b_bias", "d"), (0, None)),
    **dict.fromkeys(("mimo_x", "mimo_z", "mimo_o"), (0, 2)),
    "ssm": (1, 2),
    "theta": (1, None),
}


def scan_forward(
    backend: Backend, inputs: Inputs, options: Options, keep: bool
) -> tuple[Array, Array, Array, Any]:
    if not inputs.x.size:
        return portable.scan_forward.portable(backend, inputs, options, keep)
    parts = _parts(inputs)
    y, ssm, theta, saved = _Scan(backend, _narrow_heads(inputs, parts), options).forward(keep)
    return y.reshape(inputs.x.shape), ssm.reshape(inputs.ssm.shape), theta[:, ::parts], saved


def scan_backward(
    backend: Backend,
    inputs: Inputs,
    options: Options,
    saved: Any,
    dy: Array,
    d_ssm: Array,
    d_theta: Array,
) -> Inputs:
    if not inputs.x.size:
        return portable.scan_backward.portable(backend, inputs, options, saved, dy, d_ssm, d_theta)
    parts = _parts(inputs)
    narrow = _narrow_heads(inputs, parts)
    d_thetas = np.zeros(narrow.theta.shape)
    d_thetas[:, ::parts] = d_theta
    grads = _Scan(backend, narrow, options).backward(
        saved, dy.reshape(narrow.x.shape), d_ssm.reshape(narrow.ssm.shape), d_thetas
    )
    return _whole_heads(grads, inputs, parts)


def _parts(inputs: Inputs) -> int:
    """Into how many narrower heads to cut each head, when there are fewer heads than threads."""
    count, heads, width, _ = inputs.ssm.shape
    most = min(math.ceil(thread_count() / (count * heads)), width // _LEAST_PART_WIDTH)
    if inputs.norm_weight is not None:  # the norm ties a head's columns together
        return 1
    return max(parts for parts in range(1, max(most, 1) + 1) if width % parts == 0)


def _cut_fields(inputs: Inputs, parts: int) -> list[tuple[str, int, int | None]]:
    """The fields that cutting heads changes. An angle that all heads share stays as it is."""
    return [
        (name, *axes)
        for name, axes in (_HEAD_AXES.items() if parts > 1 else ())
        if getattr(inputs, name) is not None and (name != "angle" or inputs.angle.shape[2] > 1)
    ]


def _narrow_heads(inputs: Inputs, parts: int) -> Inputs:
    changed = {}
    for name, head, column in _cut_fields(inputs, parts):
        array = getattr(inputs, name)
        pieces = [array] * parts if column is None else np.split(array, parts, column)
        stacked = np.stack(pieces, head + 1)
        shape = stacked.shape
        changed[name] = stacked.reshape(*shape[:head], shape[head] * parts, *shape[head + 2 :])
    return inputs._replace(**changed)


def _whole_heads(grads: Inputs, inputs: Inputs, parts: int) -> Inputs:
    changed = {}
    for name, head, column in _cut_fields(inputs, parts):
        pieces = [
            getattr(grads, name)[(slice(None),) * head + (slice(i, None, parts),)]
            for i in range(parts)
        ]
        changed[name] = sum(pieces) if column is None else np.concatenate(pieces, column)
    return grads._replace(**changed)


class _Scan:
    def __init__(self, backend: Backend, inputs: Inputs, options: Options) -> None:
        self.backend, self.inputs, self.dtype = backend, inputs, inputs.ssm.dtype
        (batch, tokens, rank, groups, size), (count, heads, width, _) = (
            inputs.c.shape,
            inputs.ssm.shape,
        )
        chunk = min(max(_CHUNK_ROWS // rank, 1), tokens)
        segment = chunk * max(min(_SEGMENT_ROWS // rank, tokens) // chunk, 1)
        threads = thread_count()
        teams = (
            min(heads // groups, threads // math.gcd(count * groups, threads))
            if count * groups < 4 * threads
            else 1
        )
        self.plan = plan = Plan(
            tokens, heads, groups, teams, rank, chunk, segment, inputs.angle.shape[2],
            int(options.bounded_angle), 0 if options.interleaved else size // 2,
            *(padded(n, self.dtype) for n in (chunk * rank, size, width, inputs.angle.shape[3])),
        )  # fmt: skip
        self.sequences = Sequences.of(batch, tokens, options.boundaries, segment)
        items = count * groups * teams
        self.work = items, batch * heads * (tokens * rank + 4) * size * width // (4 * items)

        gates = backend.empty((4, batch, heads, tokens), self.dtype)
        for row, array in zip(gates, inputs[5:9], strict=True):
            row[...] = array.swapaxes(1, 2)
        self.biases = np.zeros((heads, 2, rank, plan.state_width), self.dtype)
        self.biases[:, 0, :, :size], self.biases[:, 1, :, :size] = inputs.c_bias, inputs.b_bias
        self.scales = np.zeros((heads, 5, rank, plan.value_width), self.dtype)
        for name, index in _SCALES.items():
            scale = getattr(inputs, name)
            self.scales[:, index, :, :width] = 1 if scale is None else scale

        z = inputs.x if inputs.z is None else inputs.z
        keys = (x.reshape(batch, tokens * rank, groups, size) for x in (inputs.c, inputs.b))
        self.arguments = (
            plan,
            Gate(width, inputs.z is not None, inputs.norm_weight is not None, options.norm_eps),
            *self.sequences,
            *map(_by_head, (*keys, inputs.x, z, inputs.angle)),
            gates.reshape(4, batch * heads, tokens),
            self.biases,
            self.scales,
        )

    def forward(self, keep: bool) -> tuple[Array, Array, Array, Any]:
        backend, inputs, plan = self.backend, self.inputs, self.plan
        count = self.sequences.first_saved[-1] * plan.heads if keep else 0
        saved = (
            backend.empty((count, plan.state_width, plan.value_width), self.dtype),
            backend.empty((count, plan.angle_width), FLOAT64),
        )
        y, ssm, theta = (
            backend.empty(inputs.x.shape, inputs.x.dtype),
            backend.copy(inputs.ssm),
            self._padded_angles(inputs.theta),
        )
        heads_kernels.forward.run(*self.work, *self.arguments, *saved, ssm, theta, _by_head(y))
        return y, ssm, theta[..., : inputs.theta.shape[2]], saved

    def backward(self, saved: Any, dy: Array, d_ssm: Array, d_theta: Array) -> Inputs:
        backend, inputs, plan, dtype = self.backend, self.inputs, self.plan, self.dtype
        (batch, tokens, rank, groups, size), (count, heads, width, _) = (
            inputs.c.shape,
            inputs.ssm.shape,
        )
        angles = inputs.theta.shape[2]
        dc, db = (
            backend.empty((batch, groups, plan.teams, tokens * rank, size), dtype) for _ in "cb"
        )
        dx = backend.empty(inputs.x.shape, inputs.x.dtype)
        dz = None if inputs.z is None else backend.empty(dx.shape, dx.dtype)
        d_angle = backend.empty((batch, heads, tokens, angles), dtype)
        d_gates = backend.empty((4, batch * heads, tokens), dtype)
        d_biases, d_scales = (
            backend.zeros((count, *x.shape), dtype) for x in (self.biases, self.scales)
        )
        d_ssm, d_theta = backend.copy(d_ssm), self._padded_angles(d_theta)
        heads_kernels.backward.run(
            *self.work, *self.arguments, *saved, d_ssm, d_theta, _by_head(dy), Rows(dc), Rows(db),
            _by_head(dx), _by_head(dx if dz is None else dz), Rows(d_angle),
            d_gates, d_biases, d_scales,
        )  # fmt: skip

        dc, db = (self._sum(x, 2)[:, :, 0].swapaxes(1, 2).reshape(inputs.c.shape) for x in (dc, db))
        d_angle = (d_angle if plan.angle_heads == heads else self._sum(d_angle, 1)).swapaxes(1, 2)
        d_biases, d_scales = d_biases.sum(axis=0)[..., :size], d_scales.sum(axis=0)[..., :width]
        return Inputs._make((
            dc, db, dx, dz, d_angle,
            *d_gates.reshape(4, batch, heads, tokens).swapaxes(2, 3),
            d_biases[:, 0], d_biases[:, 1],
            d_scales[:, SKIP].sum(axis=(1, 2), keepdims=True),
            d_scales[:, MIMO_X], d_scales[:, MIMO_Z], d_scales[:, MIMO_O],
            d_scales[:, NORM_WEIGHT].sum(axis=1, keepdims=True),
            d_ssm, d_theta[..., :angles].astype(dtype),
        ))  # fmt: skip

    def _padded_angles(self, theta: Array) -> Array:
        result = np.zeros((*theta.shape[:2], self.plan.angle_width))
        result[..., : theta.shape[2]] = theta
        return result

    def _sum(self, array: Array, axis: int) -> Array:
        if array.shape[axis] == 1:
            return array
        shape = (*array.shape[:axis], 1, *array.shape[axis + 1 :])
        return array.sum(axis, keepdims=True, out=self.backend.empty(shape, array.dtype))


def _by_head(array: Array) -> Rows:
    return Rows(array.swapaxes(1, 2))
