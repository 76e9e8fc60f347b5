"""The Mamba-3 scans: their arrays, laid out for the kernels of `_mamba_heads`."""

import math
from typing import Any

import numpy as np

from ruda_np.backend import FLOAT64, Array, Backend, replaces
from ruda_np.backend.portable import mamba3 as portable
from ruda_np.backend.portable.activations import activation_backward, activation_forward
from ruda_np.backend.portable.mamba3 import Inputs, Options
from ruda_np_cpu.kernels import _mamba_heads as heads_kernels
from ruda_np_cpu.kernels._mamba_chunk import MIMO_O, MIMO_X, MIMO_Z, NORM_WEIGHT, SKIP, Gate, Reads
from ruda_np_cpu.kernels._mamba_heads import Arrays, Plan, States
from ruda_np_cpu.kernels._scan_grid import Sequences, segment_size
from ruda_np_cpu.kernels._scan_tiles import padded, sum_parts, wanted_parts
from ruda_np_cpu.runtime import Rows
from ruda_np_cpu.runtime.launch import RangeKernel
from ruda_np_cpu.threads import planned_threads

_CHUNK_ROWS = 32
_SEGMENT_ROWS = 128
_MIN_PART_WIDTH = 16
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
    **dict.fromkeys(("angle", "adt", "dt", "gamma", "key_scale"), (2, None)),
    **dict.fromkeys(("c_bias", "b_bias", "d"), (0, None)),
    **dict.fromkeys(("mimo_x", "mimo_z", "mimo_o"), (0, 2)),
    "ssm": (1, 2),
    "theta": (1, None),
}


def _has_tokens(_: Backend, inputs: Inputs, *__: Any) -> bool:
    return bool(inputs.x.size)


@replaces(portable.scan_forward, when=_has_tokens)
def scan_forward(
    backend: Backend, inputs: Inputs, options: Options, keep: bool
) -> tuple[Array, Array, Array, Any]:
    parts = _parts(backend, inputs)
    y, ssm, theta, saved = _Scan(backend, _narrow_heads(inputs, parts), options, keep).forward()
    return y.reshape(inputs.x.shape), ssm.reshape(inputs.ssm.shape), theta[:, ::parts], saved


@replaces(portable.scan_backward, when=_has_tokens)
def scan_backward(
    backend: Backend,
    inputs: Inputs,
    options: Options,
    saved: Any,
    dy: Array,
    d_ssm: Array,
    d_theta: Array,
) -> Inputs:
    parts = _parts(backend, inputs)
    narrow = _narrow_heads(inputs, parts)
    d_thetas = np.zeros(narrow.theta.shape)
    d_thetas[:, ::parts] = d_theta
    grads = _Scan(backend, narrow, options, True).backward(
        saved, dy.reshape(narrow.x.shape), d_ssm.reshape(narrow.ssm.shape), d_thetas
    )
    return _whole_heads(grads, inputs, parts)


def _parts(backend: Backend, inputs: Inputs) -> int:
    """Into how many narrower heads to cut each head, when there are fewer heads than threads."""
    if inputs.norm_weight is not None:  # the norm ties a head's columns together
        return 1
    count, heads, width, _ = inputs.ssm.shape
    most = min(wanted_parts(backend, count * heads), width // _MIN_PART_WIDTH)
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
        grad, leading = getattr(grads, name), [slice(None)] * head
        pieces = [grad[*leading, part::parts] for part in range(parts)]
        changed[name] = sum(pieces) if column is None else np.concatenate(pieces, column)
    return grads._replace(**changed)


def _plan(backend: Backend, inputs: Inputs, options: Options, keep: bool) -> Plan:
    _, tokens, rank, groups, size = inputs.c.shape
    count, heads, width, _ = inputs.ssm.shape
    dtype, threads = inputs.ssm.dtype, planned_threads(backend)
    chunk = min(max(_CHUNK_ROWS // rank, 1), tokens)
    # As few teams as keep all threads busy, since each has its own gradients of b and c.
    teams = 1 if count * groups >= 4 * threads else threads // math.gcd(count * groups, threads)
    return Plan(
        tokens=tokens,
        heads=heads,
        groups=groups,
        teams=min(teams, heads // groups),
        rank=rank,
        chunk=chunk,
        segment=segment_size(chunk, min(_SEGMENT_ROWS // rank, tokens)),
        angle_heads=inputs.angle.shape[2],
        pair_gap=0 if options.interleaved else size // 2,
        keeps=keep,
        row_width=padded(chunk * rank, dtype),
        state_width=padded(size, dtype),
        value_width=padded(width, dtype),
        angle_width=padded(inputs.angle.shape[3], dtype),
    )


class _Scan:
    def __init__(self, backend: Backend, inputs: Inputs, options: Options, keep: bool) -> None:
        self.backend, self.inputs, self.dtype = backend, inputs, inputs.ssm.dtype
        self.plan = plan = _plan(backend, inputs, options, keep)
        count, heads, width, size = inputs.ssm.shape
        self.gate = Gate(
            width, inputs.z is not None, inputs.norm_weight is not None, options.norm_eps
        )
        self.sequences = Sequences.of(len(inputs.x), plan.tokens, options.boundaries, plan.segment)
        self.items = count * plan.groups * plan.teams
        rows = len(inputs.x) * heads * (plan.tokens * plan.rank + 4)
        self.cost = rows * size * width // (4 * self.items)
        # Out here, so that heads that share their angles share this work too.
        self.tanh = None
        if options.bounded_angle:
            self.tanh = activation_forward(backend, "tanh", backend.widen(inputs.angle), 0.0)

    def forward(self) -> tuple[Array, Array, Array, tuple[States, Reads]]:
        backend, inputs, plan = self.backend, self.inputs, self.plan
        count = self.sequences.first_segment[-1] * plan.heads if plan.keeps else 0
        rows = len(inputs.x) * plan.heads * plan.tokens * plan.rank if plan.keeps else 0
        saved_states = States(
            backend.empty((count, plan.state_width, plan.value_width), self.dtype),
            backend.empty((count, plan.angle_width), FLOAT64),
        )
        shapes = (rows, plan.value_width), (rows,), (rows, plan.row_width)
        saved = saved_states, Reads(*(backend.empty(shape, self.dtype) for shape in shapes))
        states = States(backend.copy(inputs.ssm), self._padded_angles(inputs.theta))
        y = backend.empty(inputs.x.shape, inputs.x.dtype)
        self._launch(heads_kernels.forward, *self._arrays(), *saved, states, _by_head(y))
        return y, states.ssm, states.theta[..., : inputs.theta.shape[2]], saved

    def backward(
        self, saved: tuple[States, Reads], dy: Array, d_ssm: Array, d_theta: Array
    ) -> Inputs:
        backend, inputs, plan, dtype = self.backend, self.inputs, self.plan, self.dtype
        (batch, tokens, heads, width), size = inputs.x.shape, inputs.c.shape[4]
        arrays, angles = self._arrays(), inputs.theta.shape[2]
        by_team = batch, plan.groups, plan.teams, tokens * plan.rank, size
        dc, db = backend.empty(by_team, dtype), backend.empty(by_team, dtype)
        dx = backend.empty(inputs.x.shape, inputs.x.dtype)
        dz = None if inputs.z is None else backend.empty(dx.shape, dx.dtype)
        d_rate = backend.empty((batch, heads, tokens, angles), dtype)
        grads = Arrays(
            c=Rows(dc),
            b=Rows(db),
            x=_by_head(dx),
            z=_by_head(dx if dz is None else dz),
            rate=Rows(d_rate),
            gates=backend.empty(arrays.gates.shape, dtype),
            biases=backend.zeros((len(d_ssm), *arrays.biases.shape), dtype),
            scales=backend.zeros((len(d_ssm), *arrays.scales.shape), dtype),
        )
        d_states = States(backend.copy(d_ssm), self._padded_angles(d_theta))
        self._launch(heads_kernels.backward, *arrays, *saved, d_states, _by_head(dy), *grads)

        d_adt, d_dt, d_gamma, d_key_scale = grads.gates.reshape(4, batch, heads, tokens).swapaxes(
            2, 3
        )
        d_biases = grads.biases.sum(axis=0)[..., :size]
        d_scales = grads.scales.sum(axis=0)[..., :width]
        return Inputs(
            c=self._key_gradient(dc),
            b=self._key_gradient(db),
            x=dx,
            z=dz,
            angle=self._angle_gradient(d_rate),
            adt=d_adt,
            dt=d_dt,
            gamma=d_gamma,
            key_scale=d_key_scale,
            c_bias=d_biases[:, 0],
            b_bias=d_biases[:, 1],
            d=d_scales[:, SKIP].sum(axis=(1, 2), keepdims=True),
            mimo_x=d_scales[:, MIMO_X],
            mimo_z=d_scales[:, MIMO_Z],
            mimo_o=d_scales[:, MIMO_O],
            norm_weight=d_scales[:, NORM_WEIGHT].sum(axis=1, keepdims=True),
            ssm=d_states.ssm,
            theta=d_states.theta[..., :angles].astype(dtype),
        )

    def _launch(self, kernel: RangeKernel, *arguments: Any) -> None:
        kernel.run(self.items, self.cost, self.plan, self.gate, self.sequences, *arguments)

    def _arrays(self) -> Arrays:
        inputs, plan = self.inputs, self.plan
        (batch, tokens, heads, width), size = inputs.x.shape, inputs.c.shape[4]
        gates = self.backend.empty((4, batch, heads, tokens), self.dtype)
        for row, gate in enumerate((inputs.adt, inputs.dt, inputs.gamma, inputs.key_scale)):
            gates[row] = gate.swapaxes(1, 2)
        biases = np.zeros((heads, 2, plan.rank, plan.state_width), self.dtype)
        biases[:, 0, :, :size], biases[:, 1, :, :size] = inputs.c_bias, inputs.b_bias
        scales = np.zeros((heads, 5, plan.rank, plan.value_width), self.dtype)
        for name, index in _SCALES.items():
            scale = getattr(inputs, name)
            scales[:, index, :, :width] = 1 if scale is None else scale
        keys = batch, tokens * plan.rank, plan.groups, size
        return Arrays(
            c=_by_head(inputs.c.reshape(keys)),
            b=_by_head(inputs.b.reshape(keys)),
            x=_by_head(inputs.x),
            z=_by_head(inputs.x if inputs.z is None else inputs.z),
            rate=_by_head(inputs.angle if self.tanh is None else math.pi * self.tanh),
            gates=gates.reshape(4, batch * heads, tokens),
            biases=biases,
            scales=scales,
        )

    def _key_gradient(self, by_team: Array) -> Array:
        return sum_parts(self.backend, by_team, 2).swapaxes(1, 2).reshape(self.inputs.c.shape)

    def _angle_gradient(self, d_rate: Array) -> Array:
        is_shared = self.plan.angle_heads < self.plan.heads
        d_rate = (sum_parts(self.backend, d_rate, 1)[:, None] if is_shared else d_rate).swapaxes(
            1, 2
        )
        if self.tanh is None:
            return d_rate
        return math.pi * activation_backward(self.backend, "tanh", d_rate, self.tanh, 0.0)

    def _padded_angles(self, theta: Array) -> Array:
        result = np.zeros((*theta.shape[:2], self.plan.angle_width))
        result[..., : theta.shape[2]] = theta
        return result


def _by_head(array: Array) -> Rows:
    return Rows(array.swapaxes(1, 2))
