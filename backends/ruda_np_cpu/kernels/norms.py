"""Norms over rows. One pair of kernels serves them all, so there is little to compile."""

from typing import Any, NamedTuple

from ruda_np.backend import FLOAT32, Array, Backend, replaces
from ruda_np.backend.portable import norms as portable
from ruda_np_cpu.kernels._moments import moments
from ruda_np_cpu.kernels._spans import TUNED_DTYPES, backward_is_tuned, forward_is_tuned, put, take
from ruda_np_cpu.runtime import (
    SPAN,
    Rows,
    add_product,
    block_count,
    block_range,
    fetch_tile,
    fma,
    inline,
    lanes,
    like,
    new_total,
    parallel,
    read_tile,
    row_of,
    scratch,
    sigmoid,
    sqrt,
    target_tile,
    vsum,
    write_tile,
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

    def forward(self, backend: Backend, terms: tuple[Array, Array] | None = None) -> Array:
        """With `terms`, x is first filled with their sum."""
        y = backend.empty(self.x.shape, self.x.dtype)
        out = Rows(y)
        summed = (out, out, False) if terms is None else (Rows(terms[0]), Rows(terms[1]), True)
        _forward.run(len(y), 2 * y.shape[1], out, *summed, *self.arguments())
        return y

    def backward(self, backend: Backend, grad: Array) -> tuple[Array, Array, Array, Array]:
        """dx, dweight, dbias and dgate."""
        dx = backend.empty(self.x.shape, self.x.dtype)
        dgate = None if self.gate is None else backend.empty(dx.shape, dx.dtype)
        return dx, *self.backward_into(backend, grad, dx, dgate=dgate), dgate

    def backward_into(
        self,
        backend: Backend,
        grad: Array,
        dx: Array,
        *,
        dgate: Array | None = None,
        term: Array | None = None,
        copy: Array | None = None,
    ) -> tuple[Array, Array]:
        """dweight and dbias. `term` is added to dx, and `copy` gets dx in a dtype of its own."""
        rows, width = self.x.shape
        groups = self.weight.size // width
        blocks = block_count(rows // (16 * groups), 16 * groups * width)
        partial, out = backend.zeros((blocks, 2 * groups, width), FLOAT32), Rows(dx)
        optional = [out if array is None else Rows(array) for array in (dgate, term, copy)]
        arguments = Rows(grad), out, *optional, term is not None, copy is not None, partial
        _backward.run(blocks, 4 * dx.size // blocks, *arguments, *self.arguments())
        sums = partial.sum(axis=0).reshape(2, *self.weight.shape)
        return sums[0], sums[1]


@inline
def _fetch_affine(weight: Rows, bias: Rows) -> Array:
    affine = scratch((2 * weight.count, weight.width), weight.dtype)
    fetch_tile(weight, 0, affine[: weight.count])
    fetch_tile(bias, 0, affine[weight.count :])
    return affine


@inline
def _tile_height(x: Rows) -> int:
    """Short rows are widened many at a time, or the calls would cost more than the work."""
    return max(SPAN // 2 // x.width, 1)


@parallel
def _forward(
    start: int,
    stop: int,
    out: Rows,
    left: Rows,
    right: Rows,
    is_sum: bool,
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
    groups, affine, height = weight.count, _fetch_affine(weight, bias), _tile_height(x)
    buffers = scratch((3, height, x.width), x.dtype)
    for top in range(start, stop, height):
        count = min(height, stop - top)
        if is_sum:  # x is read back below, so the norm is that of the rounded sum
            lefts = read_tile(left, top, buffers[0, :count])
            rights = read_tile(right, top, buffers[1, :count])
            totals = target_tile(x, top, buffers[2, :count])
            for i in range(count):
                a, b, total = row_of(lefts, i), row_of(rights, i), row_of(totals, i)
                for j in range(0, x.width, lanes(total)):
                    put(total, j, take(a, j) + take(b, j))
            write_tile(x, top, totals)
        rows, ys = read_tile(x, top, buffers[0, :count]), target_tile(out, top, buffers[1, :count])
        gates = read_tile(gate, top, buffers[2, :count]) if has_gate else rows
        for i in range(count):
            row, group = row_of(rows, i), (top + i) % groups if groups > 1 else 0
            high, low, variance = moments(row, centred)
            rstd = like(1, x) / sqrt(variance + like(eps, x))
            for j in range(0, x.width, lanes(row)):
                x_hat = (take(row, j) - high - low) * rstd
                value = x_hat * (take(row_of(affine, group), j) + offset)
                if has_bias:
                    value += take(row_of(affine, groups + group), j)
                if has_gate:
                    z = take(row_of(gates, i), j)
                    value *= z * sigmoid(z)
                put(row_of(ys, i), j, value)
        write_tile(out, top, ys)


@parallel
def _backward(
    start: int,
    stop: int,
    grad: Rows,
    dx: Rows,
    dgate: Rows,
    term: Rows,
    copy: Rows,
    has_term: bool,
    has_copy: bool,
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
    groups, affine, height = weight.count, _fetch_affine(weight, bias), _tile_height(x)
    buffers, share = scratch((6, height, x.width), x.dtype), like(1 / x.width, x)
    for block in range(start, stop):
        first, last = block_range(block, len(partial), x.count)
        sums = partial[block]
        for top in range(first, last, height):
            count = min(height, last - top)
            rows = read_tile(x, top, buffers[0, :count])
            grads = read_tile(grad, top, buffers[1, :count])
            gates = read_tile(gate, top, buffers[2, :count]) if has_gate else rows
            terms = read_tile(term, top, buffers[5, :count]) if has_term else rows
            drows = target_tile(dx, top, buffers[3, :count])
            dgates = target_tile(dgate, top, buffers[4, :count])
            for i in range(count):
                row, drow = row_of(rows, i), row_of(drows, i)
                group = (top + i) % groups if groups > 1 else 0
                dgains, dshifts = row_of(sums, group), row_of(sums, groups + group)
                high, low, variance = moments(row, centred)
                rstd = like(1, x) / sqrt(variance + like(eps, x))

                total = along = new_total(x)
                for j in range(0, x.width, lanes(row)):
                    g, gain = take(row_of(grads, i), j), take(row_of(affine, group), j) + offset
                    x_hat = (take(row, j) - high - low) * rstd
                    if has_gate:
                        z, value = take(row_of(gates, i), j), x_hat * gain
                        if has_bias:
                            value += take(row_of(affine, groups + group), j)
                        s = sigmoid(z)
                        put(row_of(dgates, i), j, g * value * (s * fma(z, 1 - s, 1)))
                        g *= z * s
                    put(dgains, j, fma(g, x_hat, take(dgains, j)))
                    if centred or has_bias:
                        put(dshifts, j, take(dshifts, j) + g)
                    h = g * gain
                    total += h
                    along = add_product(along, h, x_hat)
                    put(drow, j, h)

                level = vsum(total) * share if centred else like(0, x)
                slope = vsum(along) * share * rstd
                for j in range(0, x.width, lanes(row)):
                    h = fma(take(row, j) - high - low, -slope, take(drow, j) - level) * rstd
                    put(drow, j, h + take(row_of(terms, i), j) if has_term else h)
            write_tile(dx, top, drows)
            if has_copy:
                write_tile(copy, top, drows)
            if has_gate:
                write_tile(dgate, top, dgates)


@replaces(portable.rms_norm_forward, when=forward_is_tuned)
def rms_norm_forward(
    backend: Backend, x: Array, weight: Array, eps: float, weight_offset: float
) -> Array:
    return _Norm(x, weight, eps, weight_offset).forward(backend)


@replaces(portable.rms_norm_backward, when=backward_is_tuned)
def rms_norm_backward(
    backend: Backend, grad: Array, x: Array, weight: Array, eps: float, weight_offset: float
) -> tuple[Array, Array]:
    return _Norm(x, weight, eps, weight_offset).backward(backend, grad)[:2]


@replaces(portable.layer_norm_forward, when=forward_is_tuned)
def layer_norm_forward(
    backend: Backend, x: Array, weight: Array, bias: Array | None, eps: float
) -> Array:
    return _Norm(x, weight, eps, centred=True, bias=bias).forward(backend)


@replaces(portable.layer_norm_backward, when=backward_is_tuned)
def layer_norm_backward(
    backend: Backend, grad: Array, x: Array, weight: Array, eps: float
) -> tuple[Array, Array, Array]:
    return _Norm(x, weight, eps, centred=True).backward(backend, grad)[:3]


@replaces(
    portable.add_norm_forward,
    when=lambda _, x, branch, *rest: x.dtype in TUNED_DTYPES and branch is not None,
)
def add_norm_forward(
    backend: Backend,
    x: Array,
    branch: Array | None,
    weight: Array,
    bias: Array | None,
    eps: float,
    weight_offset: float,
    centred: bool,
) -> tuple[Array, Array]:
    total = backend.empty(x.shape, x.dtype)
    norm = _Norm(total, weight, eps, weight_offset, centred, bias)
    return total, norm.forward(backend, (x, branch))


@replaces(
    portable.add_norm_backward,
    when=lambda _, dtotal, grad, total, *rest: total.dtype in TUNED_DTYPES,
)
def add_norm_backward(
    backend: Backend,
    dtotal: Array | None,
    grad: Array,
    total: Array,
    weight: Array,
    eps: float,
    weight_offset: float,
    centred: bool,
    has_branch: bool,
) -> tuple[Array, Array | None, Array, Array | None]:
    dx, rounded = backend.empty(total.shape, FLOAT32), None
    if has_branch and total.dtype != FLOAT32:
        rounded = backend.empty(total.shape, total.dtype)
    norm = _Norm(total, weight, eps, weight_offset, centred)
    dweight, dbias = norm.backward_into(backend, grad, dx, term=dtotal, copy=rounded)
    dbranch = dx if has_branch and rounded is None else rounded
    return dx, dbranch, dweight, dbias if centred else None


@replaces(portable.rms_norm_gated_forward, when=forward_is_tuned)
def rms_norm_gated_forward(
    backend: Backend, x: Array, weight: Array, bias: Array | None, gate: Array, eps: float
) -> Array:
    return _Norm(x, weight, eps, bias=bias, gate=gate).forward(backend)


@replaces(portable.rms_norm_gated_backward, when=backward_is_tuned)
def rms_norm_gated_backward(
    backend: Backend,
    grad: Array,
    x: Array,
    weight: Array,
    bias: Array | None,
    gate: Array,
    eps: float,
) -> tuple[Array, Array, Array, Array]:
    return _Norm(x, weight, eps, bias=bias, gate=gate).backward(backend, grad)
