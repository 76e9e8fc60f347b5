"""Norms over rows. One pair of kernels serves all three, so there is little to compile."""

from typing import Any, NamedTuple

from ruda_np.backend import FLOAT32, Array, Backend
from ruda_np.backend.portable import norms as portable
from ruda_np_cpu.kernels._moments import moments
from ruda_np_cpu.kernels._spans import TUNED_DTYPES, put, take
from ruda_np_cpu.runtime import (
    Rows,
    block_count,
    block_range,
    fetch_tile,
    lanes,
    like,
    parallel,
    read,
    row_of,
    scratch,
    sigmoid,
    splat,
    sqrt,
    target,
    vsum,
    write,
)


class _Norm(NamedTuple):
    """y = (x̂·(weight + offset) + bias)·silu(gate), with the parts that are None left out."""

    x: Array
    weight: Array
    eps: float
    offset: float = 0.0
    centred: bool = False
    bias: Array | None = None
    gate: Array | None = None

    def arguments(self) -> tuple[Any, ...]:
        x, weight = Rows(self.x), Rows(self.weight)
        bias = weight if self.bias is None else Rows(self.bias)
        gate = x if self.gate is None else Rows(self.gate)
        has = self.centred, self.bias is not None, self.gate is not None
        return x, weight, bias, gate, self.eps, self.offset, *has

    def forward(self, backend: Backend) -> Array:
        y = backend.empty(self.x.shape, self.x.dtype)
        _forward.run(len(y), 2 * y.shape[1], Rows(y), *self.arguments())
        return y

    def backward(self, backend: Backend, grad: Array) -> tuple[Array, Array, Array, Array]:
        """dx, dweight, dbias and dgate."""
        rows, width = self.x.shape
        groups = self.weight.size // width
        dx = backend.empty(self.x.shape, self.x.dtype)
        dgate = dx if self.gate is None else backend.empty(dx.shape, dx.dtype)
        blocks = block_count(rows // (16 * groups), 16 * groups * width)
        partial = backend.zeros((blocks, 2 * groups, width), FLOAT32)
        outputs = Rows(dx), Rows(dgate), partial
        _backward.run(blocks, 4 * dx.size // blocks, Rows(grad), *outputs, *self.arguments())
        dweight, dbias = partial.sum(axis=0).reshape(2, *self.weight.shape)
        return dx, dweight, dbias, dgate


@parallel
def _forward(
    start: int,
    stop: int,
    out: Rows,
    x: Rows,
    weight: Rows,
    bias: Rows,
    gate: Rows,
    eps: float,
    offset: float,
    centred: bool,
    has_bias: bool,
    has_gate: bool,
) -> None:
    groups, buffers = weight.count, scratch((3, x.width), x.dtype)
    affine = scratch((2 * groups, x.width), x.dtype)
    fetch_tile(weight, 0, affine[:groups])
    fetch_tile(bias, 0, affine[groups:])
    for i in range(start, stop):
        gains, shifts = row_of(affine, i % groups), row_of(affine, groups + i % groups)
        row = read(x, i, row_of(buffers, 0))
        gates = read(gate, i, row_of(buffers, 1)) if has_gate else row
        y = target(out, i, row_of(buffers, 2))
        high, low, variance = moments(row, centred)
        r = like(1, x) / sqrt(variance + like(eps, x))
        for j in range(0, x.width, lanes(row)):
            value = (take(row, j) - high - low) * r * (take(gains, j) + offset)
            if has_bias:
                value += take(shifts, j)
            if has_gate:
                z = take(gates, j)
                value *= z * sigmoid(z)
            put(y, j, value)
        write(out, i, y)


@parallel
def _backward(
    start: int,
    stop: int,
    grad: Rows,
    dx: Rows,
    dgate: Rows,
    partial: Array,
    x: Rows,
    weight: Rows,
    bias: Rows,
    gate: Rows,
    eps: float,
    offset: float,
    centred: bool,
    has_bias: bool,
    has_gate: bool,
) -> None:
    """An item is a block of rows, with its own sums for dweight and dbias in `partial`."""
    groups, buffers = weight.count, scratch((5, x.width), x.dtype)
    affine = scratch((2 * groups, x.width), x.dtype)
    fetch_tile(weight, 0, affine[:groups])
    fetch_tile(bias, 0, affine[groups:])
    share = like(1 / x.width, x)
    for block in range(start, stop):
        first, last = block_range(block, len(partial), x.count)
        sums = partial[block]
        for i in range(first, last):
            group = i % groups
            gains, shifts = row_of(affine, group), row_of(affine, groups + group)
            dgains, dshifts = row_of(sums, group), row_of(sums, groups + group)
            row, grads = read(x, i, row_of(buffers, 0)), read(grad, i, row_of(buffers, 1))
            gates = read(gate, i, row_of(buffers, 2)) if has_gate else row
            drow, dgates = target(dx, i, row_of(buffers, 3)), target(dgate, i, row_of(buffers, 4))
            high, low, variance = moments(row, centred)
            r = like(1, x) / sqrt(variance + like(eps, x))

            total = along = splat(like(0, x))
            for j in range(0, x.width, lanes(row)):
                g, gain = take(grads, j), take(gains, j) + offset
                unit = (take(row, j) - high - low) * r
                if has_gate:
                    z = take(gates, j)
                    s = sigmoid(z)
                    value = unit * gain + take(shifts, j) if has_bias else unit * gain
                    put(dgates, j, g * value * (s * (1 + z * (1 - s))))
                    g *= z * s
                put(dgains, j, take(dgains, j) + g * unit)
                if centred or has_gate:
                    put(dshifts, j, take(dshifts, j) + g)
                h = g * gain
                total += h
                along += h * unit
                put(drow, j, h)

            level, slope = vsum(total) * share if centred else like(0, x), vsum(along) * share * r
            for j in range(0, x.width, lanes(row)):
                put(drow, j, (take(drow, j) - level - (take(row, j) - high - low) * slope) * r)
            write(dx, i, drow)
            if has_gate:
                write(dgate, i, dgates)


def rms_norm_forward(
    backend: Backend, x: Array, weight: Array, eps: float, weight_offset: float
) -> Array:
    if x.dtype not in TUNED_DTYPES:
        return portable.rms_norm_forward.portable(backend, x, weight, eps, weight_offset)
    return _Norm(x, weight, eps, weight_offset).forward(backend)


def rms_norm_backward(
    backend: Backend, grad: Array, x: Array, weight: Array, eps: float, weight_offset: float
) -> tuple[Array, Array]:
    if x.dtype not in TUNED_DTYPES:
        return portable.rms_norm_backward.portable(backend, grad, x, weight, eps, weight_offset)
    return _Norm(x, weight, eps, weight_offset).backward(backend, grad)[:2]


def layer_norm_forward(
    backend: Backend, x: Array, weight: Array, bias: Array | None, eps: float
) -> Array:
    if x.dtype not in TUNED_DTYPES:
        return portable.layer_norm_forward.portable(backend, x, weight, bias, eps)
    return _Norm(x, weight, eps, centred=True, bias=bias).forward(backend)


def layer_norm_backward(
    backend: Backend, grad: Array, x: Array, weight: Array, eps: float
) -> tuple[Array, Array, Array]:
    if x.dtype not in TUNED_DTYPES:
        return portable.layer_norm_backward.portable(backend, grad, x, weight, eps)
    return _Norm(x, weight, eps, centred=True).backward(backend, grad)[:3]


def rms_norm_gated_forward(
    backend: Backend, x: Array, weight: Array, bias: Array | None, gate: Array, eps: float
) -> Array:
    if x.dtype not in TUNED_DTYPES:
        return portable.rms_norm_gated_forward.portable(backend, x, weight, bias, gate, eps)
    return _Norm(x, weight, eps, bias=bias, gate=gate).forward(backend)


def rms_norm_gated_backward(
    backend: Backend,
    grad: Array,
    x: Array,
    weight: Array,
    bias: Array | None,
    gate: Array,
    eps: float,
) -> tuple[Array, Array, Array, Array]:
    if x.dtype not in TUNED_DTYPES:
        return portable.rms_norm_gated_backward.portable(backend, grad, x, weight, bias, gate, eps)
    return _Norm(x, weight, eps, bias=bias, gate=gate).backward(backend, grad)
