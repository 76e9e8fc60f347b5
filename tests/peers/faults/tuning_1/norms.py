"""Row norms. In backward each program takes a run of rows, and keeps its own partial sums."""

import torch
from torch.nn.functional import pad

from tests.peers.faults.planting import Registry
from tests.peers.faults.tuning_1.parts import (
    Workspace,
    overwrite,
    power_of_two_above,
    read_as_contiguous,
    rounded,
    wide,
)
from tests.peers.faults.tuning_1.witnesses import Draws, planter, stored_transposed

PROGRAMS = 132
_DW_WORKSPACE = Workspace()


def rms_norm(fault, x, weight, eps=1e-5, *, weight_offset=0.0):
    return _Norm.apply(fault, False, eps, weight_offset, x, None, weight, None)[1]


def layer_norm(fault, x, weight, bias=None, eps=1e-5):
    return _Norm.apply(fault, True, eps, 0.0, x, None, weight, bias)[1]


def add_rms_norm(fault, x, branch, weight, eps=1e-5, *, weight_offset=0.0):
    return _Norm.apply(fault, False, eps, weight_offset, x, branch, weight, None)


def _statistics(fault, centered, eps, x):
    """Each row's mean, or 0, and the reciprocal of its deviation."""
    width = x.shape[-1]
    padded = power_of_two_above(width)
    mean = x.mean(-1, keepdim=True) if centered else torch.zeros_like(x[..., :1])
    squares = (x - mean).square()
    if fault == SQUARES_IN_FLOAT16:
        squares = rounded(squares, torch.float16)
    if fault == FIRST_4096_COLUMNS:
        squares = squares[..., :4096]
    variance = squares.mean(-1, keepdim=True)
    if fault == MEAN_OF_PADDED_WIDTH and width > 1024:
        variance = variance * width / (width + -width % 1024)
    if fault == UNBIASED_VARIANCE:
        variance = variance * width / max(width - 1, 1)
    if fault == PADDING_IN_VARIANCE:
        variance = variance + mean.square() * (padded - width) / width
    if fault == VARIANCE_FROM_HALF_MOMENTS:
        moments = (rounded(m, torch.bfloat16) for m in (x.square().mean(-1, keepdim=True), mean**2))
        variance = torch.sub(*moments).clamp_min(0)
    if fault == EPS_OUTSIDE_ROOT:
        return mean, 1 / (variance.sqrt() + eps)
    return mean, (variance + (1e-5 if fault == EPS_FIXED else eps)).rsqrt()


def _sum_of_rows(fault, values):
    rows = values.reshape(-1, values.shape[-1])
    if fault == REMAINING_ROWS_DROPPED and len(rows) > PROGRAMS:
        rows = rows[: len(rows) // PROGRAMS * PROGRAMS]
    each = -(-len(rows) // PROGRAMS)
    runs = pad(rows, (0, 0, 0, each * PROGRAMS - len(rows))).view(PROGRAMS, each, rows.shape[1])
    partial = runs.sum(1)
    if fault == PARTIAL_SUMS_OF_128_PROGRAMS:
        partial = partial[:128]
    if fault == ATOMICS_IN_BFLOAT16:
        return sum(partial.bfloat16()).to(values.dtype)
    return partial.sum(0)


class _Norm(torch.autograd.Function):
    @staticmethod
    def forward(ctx, fault, centered, eps, offset, x, branch, weight, bias):
        if fault == ROWS_TAKEN_AS_CONTIGUOUS:
            x = read_as_contiguous(x)
        if fault == BRANCH_TAKEN_AS_CONTIGUOUS and branch is not None:
            branch = read_as_contiguous(branch)
        total = wide(x) if branch is None else wide(x) + wide(branch)
        if fault == STREAM_IN_BFLOAT16:
            total = rounded(total, torch.bfloat16)
        mean, rstd = _statistics(fault, centered, eps, total)
        y = (total - mean) * rstd * (wide(weight) + offset)
        if bias is not None:
            y = y + wide(bias)
        total = total.to(x.dtype, copy=True)
        if fault == SUM_STORED_OVER_X and branch is not None:
            overwrite(x, total)
        ctx.save_for_backward(total, weight, mean, rstd)
        ctx.settings = fault, centered, offset, branch is not None, bias is not None
        return total, y.to(x.dtype)

    @staticmethod
    def backward(ctx, stream, grad):
        (fault, centered, offset, has_branch, has_bias), dtype = ctx.settings, grad.dtype
        if fault == GRADIENT_TAKEN_AS_CONTIGUOUS:
            grad = read_as_contiguous(torch.empty_like(ctx.saved_tensors[0]).copy_(grad))
        total, weight, mean, rstd, stream, grad = map(wide, (*ctx.saved_tensors, stream, grad))
        unit = (total - mean) * rstd
        scaled = grad * (weight + (0 if fault == DX_WITHOUT_OFFSET else offset))
        along = (grad if fault == PROJECTION_WITHOUT_WEIGHT else scaled) * unit
        if fault == PROJECTION_OF_2048_COLUMNS:
            along[..., 2048:] = 0
        dx = scaled - unit * along.mean(-1, keepdim=True)
        if centered and fault != DX_WITHOUT_MEAN:
            dx = dx - scaled.mean(-1, keepdim=True)
        dx = dx * rstd
        both = dx if fault == STREAM_NEEDS_A_BRANCH and not has_branch else dx + stream
        dbranch = (dx if fault == BRANCH_WITHOUT_STREAM else both).to(dtype) if has_branch else None
        dw = _sum_of_rows(fault, grad * unit)
        if fault == DW_NOT_CLEARED:
            dw = _DW_WORKSPACE.add(dw)
        db = _sum_of_rows(fault, grad).to(dtype) if has_bias else None
        return None, None, None, None, both.to(dtype), dbranch, dw.to(dtype), db


def _inputs(rows=4, width=256, spread=1.0, mean=0.0, outlier=None, transposed=False, **options):
    draw = Draws()
    x = mean + spread * draw.normal(2, rows // 2, width)
    if outlier:
        x[0, 0, 7] = outlier
    weight = 1 - options.get("weight_offset", 0) + 0.2 * draw.normal(width)
    return {"x": stored_transposed(x, 0, 1) if transposed else x, "weight": weight, **options}


def _biased_inputs(**settings):
    arguments = _inputs(**settings)
    return arguments | {"bias": 0.5 * (arguments["weight"].flip(0) - 1)}


def _branch_inputs(branch=True, transposed=False, **settings):
    arguments = _inputs(**settings)
    values = 0.5 * arguments["x"].flip(-1)
    values = stored_transposed(values, 0, 1) if transposed else values
    return arguments | {"branch": values if branch else None}


FAULTS = Registry()
plant = planter(FAULTS, rms_norm, _inputs)

EPS_OUTSIDE_ROOT = plant("eps is added to the root", spread=0.02)
MEAN_OF_PADDED_WIDTH = plant("a row of several blocks is averaged with its padding", width=2560)
SQUARES_IN_FLOAT16 = plant("the squares overflow float16", outlier=2000.0)
REMAINING_ROWS_DROPPED = plant("dw omits rows that do not divide among the programs", rows=536)
DX_WITHOUT_OFFSET = plant("dx omits the weight's offset", weight_offset=1.0)
PROJECTION_WITHOUT_WEIGHT = plant("dx's projection term omits the weight", width=64)
ROWS_TAKEN_AS_CONTIGUOUS = plant("x's strides are ignored", transposed=True)
ATOMICS_IN_BFLOAT16 = plant("the programs add to dw in bfloat16", rows=264)

plant = planter(FAULTS, layer_norm, _biased_inputs)

UNBIASED_VARIANCE = plant("the variance divides by D − 1")
PADDING_IN_VARIANCE = plant("padded lanes add the mean's square", width=768, mean=0.8)
VARIANCE_FROM_HALF_MOMENTS = plant("the variance is E[x²] − E[x]² in bfloat16", mean=3.0)
FIRST_4096_COLUMNS = plant("the variance is that of the first 4,096 columns", width=8192)
DX_WITHOUT_MEAN = plant("dx omits the mean's term")
PARTIAL_SUMS_OF_128_PROGRAMS = plant("dw and db add only 128 programs' sums", rows=264)
GRADIENT_TAKEN_AS_CONTIGUOUS = plant(
    "backward reads a gradient in x's layout as contiguous", transposed=True
)
DW_NOT_CLEARED = plant("dw's workspace is not cleared between calls", side_effect=True)

plant = planter(FAULTS, add_rms_norm, _branch_inputs)

EPS_FIXED = plant("eps is always 1e-5", spread=0.005, eps=1e-6)
STREAM_IN_BFLOAT16 = plant("the sum is rounded to bfloat16 whatever the dtype")
STREAM_NEEDS_A_BRANCH = plant("without a branch, the stream's gradient is lost", branch=False)
BRANCH_WITHOUT_STREAM = plant("the branch's gradient omits the stream's")
BRANCH_TAKEN_AS_CONTIGUOUS = plant("the branch's strides are ignored", transposed=True)
PROJECTION_OF_2048_COLUMNS = plant("dx's projection term sums 2,048 columns at most", width=4096)
SUM_STORED_OVER_X = plant("the sum is stored over x", side_effect=True)
