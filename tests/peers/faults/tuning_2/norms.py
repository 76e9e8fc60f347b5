"""Norms with a program for each row, and the weight's gradient summed over programs."""

import torch

from .machine import (
    as_rows,
    in_whole_tiles,
    next_power_of_two,
    overwrite,
    read_as_contiguous,
    rounded,
    tiles,
    widened,
)
from .tables import SIDE_EFFECT, given, planted, witnesses

PROGRAMS = 132
TILE = 2048


def _column_sums(fault, terms):
    """Each program sums its share of the rows, and a second pass sums the programs."""
    share = max(-(-len(terms) // PROGRAMS), 1)
    if fault == "floored_share" and len(terms) > PROGRAMS:
        share = len(terms) // PROGRAMS
    total = terms.new_zeros(terms.shape[1])
    for rows in tiles(len(terms), share)[:PROGRAMS]:
        total = total + terms[rows].sum(0)
        if fault == "half_dweight":
            total = rounded(total, torch.bfloat16)
    return total


def _inverse_rms(fault, rows, eps):
    squares, width = rows.square(), rows.shape[1]
    if fault == "half_squares":
        squares = rounded(squares, torch.float16)
    if fault == "padded_width" and width > 256:
        width = -(-width // 256) * 256
    mean = squares.sum(-1, keepdim=True) / width
    return 1 / (mean.sqrt() + eps) if fault == "outer_eps" else (mean + eps).rsqrt()


def _rms_backward(fault, dy, rows, factor, gain):
    unit, dy = rows * factor, widened(as_rows(dy))
    dunit = dy * gain
    columns = 4096 if fault == "narrow_dot" else None
    dot = (dunit * unit)[:, :columns].sum(-1, keepdim=True) / rows.shape[1]
    return (dunit - unit * dot) * factor, _column_sums(fault, dy * unit)


class _RmsNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight, fault, eps, offset):
        rows = widened(as_rows(x))
        factor, gain = _inverse_rms(fault, rows, eps), widened(weight) + offset
        y = rows * factor * gain
        if fault == "grid_limit":
            y[65535:] = 0
        ctx.save_for_backward(rows, factor, widened(weight) if fault == "backward_offset" else gain)
        ctx.fault = fault
        return y.to(x.dtype).reshape(x.shape)

    @staticmethod
    def backward(ctx, dy):
        dx, dweight = _rms_backward(ctx.fault, dy, *ctx.saved_tensors)
        if ctx.fault == "reused_dy":
            overwrite(dy, dx)
        return dx.reshape(dy.shape), dweight, None, None, None


def rms_norm(fault, x, weight, eps=1e-5, *, weight_offset=0.0):
    if fault == "row_stride":
        x = read_as_contiguous(x)
    return _RmsNorm.apply(x, weight, fault, eps, weight_offset)


class _AddRmsNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, branch, weight, fault, eps, offset):
        total = x.clone() if branch is None else x + branch
        if fault == "saturated_total":
            total = total.clamp(-65504, 65504)
        rows = widened(as_rows(total))
        factor, gain = _inverse_rms(fault, rows, eps), widened(weight) + offset
        ctx.save_for_backward(widened(as_rows(x)) if fault == "saved_x" else rows, factor, gain)
        ctx.options = fault, branch is not None
        if fault == "total_in_place":
            overwrite(x, total)
        return total, (rows * factor * gain).to(x.dtype).reshape(x.shape)

    @staticmethod
    def backward(ctx, dtotal, dy):
        fault, has_branch = ctx.options
        dnorm, dweight = _rms_backward(fault, dy, *ctx.saved_tensors)
        dx = dnorm.reshape(dy.shape)
        if has_branch or fault != "lone_residual":
            done = in_whole_tiles(dx.shape[-1], TILE) if fault == "residual_tail" else None
            dx[..., :done] += dtotal[..., :done]
        return dx, dx.clone() if has_branch else None, dweight, None, None, None


def add_rms_norm(fault, x, branch, weight, eps=1e-5, *, weight_offset=0.0):
    return _AddRmsNorm.apply(x, branch, weight, fault, eps, weight_offset)


def _variance(fault, centred, mean):
    width, squares = centred.shape[1], 0
    for part in centred.split(TILE, 1):
        if fault == "tile_means":
            part = part - part.mean(-1, keepdim=True)
        squares = squares + part.square().sum(-1, keepdim=True)
    if fault == "unmasked_lanes":
        squares = squares + (next_power_of_two(width) - width) * mean.square()
    return squares / (max(width - 1, 1) if fault == "unbiased" else width)


class _LayerNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight, bias, fault, eps):
        rows = widened(as_rows(x))
        mean = rows[:, : TILE if fault == "first_tile_mean" else None].mean(-1, keepdim=True)
        centred = rows - mean
        factor = (_variance(fault, centred, mean) + eps).rsqrt()
        y = centred * factor * widened(weight) + (0 if bias is None else widened(bias))
        ctx.save_for_backward(rows, widened(weight), mean, factor)
        ctx.options = fault, bias is not None
        return y.to(x.dtype).reshape(x.shape)

    @staticmethod
    def backward(ctx, dy):
        rows, weight, mean, factor = ctx.saved_tensors
        fault, has_bias = ctx.options
        dx, dweight = _rms_backward(fault, dy, rows - mean, factor, weight)
        if has_bias or fault != "uncentred_gradient":
            dx = dx - dx.mean(-1, keepdim=True)
        dbias = _column_sums(fault, widened(as_rows(dy))) if has_bias else None
        return dx.reshape(dy.shape), dweight, dbias, None, None


def layer_norm(fault, x, weight, bias=None, eps=1e-5):
    return _LayerNorm.apply(x, weight, bias, fault, 1e-5 if fault == "fixed_eps" else eps)


@witnesses
def _inputs(draw, *shape, spread=1.0, mean=0.0, outlier=None, view=False, bias=False, **options):
    """`outlier` is one massive activation in the first token, as residual streams have."""
    *lead, width = shape
    x = (mean + spread * draw.normal(*lead, width * (3 if view else 1)))[..., :width]
    if outlier is not None:
        x[0, 7] = outlier
    weight = 1 - options.get("weight_offset", 0) + 0.2 * draw.normal(width)
    return given(x=x, weight=weight, bias=0.1 * draw.normal(width) if bias else None, **options)


@witnesses
def _residual(draw, *shape, branch=0.15, **options):
    added = None if branch is None else branch * draw.normal(2, *shape)[1]
    return {**_inputs(*shape, **options)(), "branch": added}


FAULTS = [
    *planted(
        "rms_norm",
        rms_norm,
        outer_eps=("eps is added outside the root", _inputs(8, 256, spread=0.02)),
        padded_width=("the mean divides by the width padded to a multiple of 256", _inputs(8, 896)),
        floored_share=(
            "each program's share of the rows is rounded down, so the weight's gradient lacks some",
            _inputs(1088, 64),
        ),
        backward_offset=("backward leaves out the offset", _inputs(8, 64, weight_offset=1.0)),
        half_squares=(
            "squares are formed in float16, where a massive activation overflows",
            _inputs(8, 256, outlier=2000.0),
        ),
        narrow_dot=("backward's dot product covers only 4,096 columns", _inputs(16, 5120)),
        grid_limit=("no program runs for the rows past 65,535", _inputs(2056, 32, 32)),
        row_stride=("rows are taken to lie end to end", _inputs(8, 64, view=True)),
        reused_dy=("x's gradient is written over the incoming one", _inputs(8, 64), SIDE_EFFECT),
    ),
    *planted(
        "add_rms_norm",
        add_rms_norm,
        lone_residual=(
            "without a branch, the residual stream's gradient is dropped",
            _residual(8, 64, branch=None),
        ),
        residual_tail=(
            "the residual stream's gradient is not added past the last whole 2,048 columns",
            _residual(8, 2304),
        ),
        saved_x=("backward normalises x in place of the total", _residual(8, 256)),
        saturated_total=(
            "the total saturates at float16's largest number",
            _residual(8, 256, spread=300.0, branch=50.0, outlier=8e4),
        ),
        half_dweight=("the weight's gradient is summed in bfloat16", _residual(512, 64)),
        total_in_place=("the total is also written over x", _residual(8, 64), SIDE_EFFECT),
    ),
    *planted(
        "layer_norm",
        layer_norm,
        unmasked_lanes=(
            "lanes past the row's end each add the squared mean to the variance",
            _inputs(8, 640, mean=0.5, bias=True),
        ),
        unbiased=("the variance divides by one less than the width", _inputs(8, 128, bias=True)),
        tile_means=(
            "the variances of tiles are merged without the spread of their means",
            _inputs(32, 4096, bias=True),
        ),
        first_tile_mean=(
            "the mean is that of the first 2,048 columns",
            _inputs(8, 2560, bias=True),
        ),
        uncentred_gradient=("without a bias, x's gradient keeps its mean", _inputs(16, 256)),
        fixed_eps=("eps is always 1e-5", _inputs(8, 256, spread=0.02, bias=True, eps=1e-12)),
    ),
]
