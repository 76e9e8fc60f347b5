"""The online softmax (Milakov and Gimelshein, arXiv 1805.02867)."""

import math

import torch

from .machine import finite_or_zero, next_power_of_two, rounded, widened
from .tables import planted, witnesses

TILE = 4096


def peak_and_sum(fault, parts):
    """The maximum over the parts' last axes, and the sum of exp(x − maximum)."""
    peak = parts[0].new_full((*parts[0].shape[:-1], 1), -torch.inf)
    total = torch.zeros_like(peak)
    for part in parts:
        if not part.shape[-1]:
            continue
        new_peak = torch.maximum(peak, part.amax(-1, keepdim=True))
        shift = new_peak if fault == "masked_tile" else finite_or_zero(new_peak)
        if fault != "no_rescale":
            total = total * (peak - shift).exp()
        total, peak = total + (part - shift).exp().sum(-1, keepdim=True), new_peak
    return peak, total


class _Softmax(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, fault):
        wide, width = widened(x), x.shape[-1]
        if fault == "half_log2e":
            wide = wide * rounded(torch.tensor(1 / math.log(2)), torch.bfloat16) * math.log(2)
        peak, total = peak_and_sum(fault, wide.split(TILE, -1))
        if fault == "zero_lanes":
            total = total + (next_power_of_two(width) - width) % TILE * (-peak).exp()
        y = (wide - peak).exp() / total
        if fault == "no_maximum":
            y = wide.float().exp() / wide.float().exp().sum(-1, keepdim=True)
        y = y.to(x.dtype)
        ctx.save_for_backward(y)
        ctx.fault = fault
        return y

    @staticmethod
    def backward(ctx, dy):
        y, dy = widened(ctx.saved_tensors[0]), widened(dy)
        dots = [part.sum(-1, keepdim=True) for part in (y * dy).split(TILE, -1)]
        return y * (dy - (dots[-1] if ctx.fault == "last_dot" else sum(dots))), None


def softmax(fault, x, dim=-1):
    return _Softmax.apply(x.movedim(dim, -1), fault).movedim(-1, dim)


@witnesses
def _inputs(draw, width, *, spread=2.0, masked=0):
    x = spread * draw.normal(8, width)
    x[:, :masked] = -torch.inf
    return {"x": x}


FAULTS = planted(
    "softmax",
    softmax,
    zero_lanes=("lanes past the row's end are loaded as 0, not −∞", _inputs(577, spread=2.0)),
    no_rescale=("the running sum is not rescaled when the maximum grows", _inputs(8192)),
    masked_tile=("a first tile that is all −∞ makes the row NaN", _inputs(5000, masked=4200)),
    last_dot=("backward keeps only the last tile's dot product", _inputs(8192, spread=3.0)),
    half_log2e=("the factor log₂e before exp2 is in bfloat16", _inputs(256, spread=4.0)),
    no_maximum=("no maximum is subtracted before a float32 exp", _inputs(256, spread=40.0)),
)
