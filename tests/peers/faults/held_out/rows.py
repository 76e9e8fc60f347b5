"""Kernels that reduce each row: norms and softmax."""

import torch

from ..planting import Registry
from .parts import (
    BF16,
    as_if_contiguous,
    as_rows,
    bfloat16_sum,
    by_hand,
    normal,
    online_normalizer,
    overwrite,
    planted,
    power_of_two,
    rounded,
    wide,
)

FAULTS = Registry()
PROGRAMS = 132


def _draw(rows=8, width=64, gain=1.0, mean=0.0, outlier=0.0, sliced=False, extra=None, **options):
    x = (gain * normal(rows, 2 * width))[:, :width].add_(mean)
    x[:, 3] += outlier
    if extra:
        options[extra] = gain * normal(rows, width) if extra == "branch" else 0.1 * normal(width)
    weight = 1 - options.get("weight_offset", 0) + 0.1 * normal(width)
    return {"x": x if sliced else x.contiguous(), "weight": weight, **options}


def _rms(fault, x, weight, eps, offset):
    """The norm of wide rows, and its backward pass."""
    (rows, width), gain = x.shape, wide(weight) + offset
    squares = x.square().clamp_max(65504) if fault == "squares" else x.square()
    count = -(-width // 1024) * 1024 if fault == "padded" and width > 1024 else width
    mean = squares.sum(1, keepdim=True) / count
    r = (mean + (1e-6 if fault == "eps" else eps)).rsqrt()

    def backward(dy):
        unit = x * r
        scaled = dy * (wide(weight) if fault == "offset" else gain)
        dot = (scaled * unit)[:, : 4096 if fault == "dot" else None].sum(1, keepdim=True) / width
        terms = dy * unit
        if fault == "remainder" and rows > PROGRAMS:
            terms = terms[: rows - rows % PROGRAMS]
        dw = bfloat16_sum(terms, 4) if fault == "atomics" else terms.sum(0)
        return r * (scaled - unit * dot), dw

    return x * r * gain, backward


@planted(
    FAULTS,
    "rms_norm",
    _draw,
    squares=("Squares saturate at float16's largest number", {"outlier": 300.0}),
    padded=("A row of several blocks is averaged over its padded width", {"width": 2560}),
    eps=("Epsilon is fixed at 1e-6", {"gain": 0.02}),
    dot=("Backward's dot product covers only 4,096 columns", {"width": 8192}),
    remainder=("The weight's gradient drops rows left over by 132 programs", {"rows": 1064}),
    atomics=("The weight's gradient is added up in bfloat16", {"rows": 4096, "width": 32}),
    strides=("The row stride is taken to be the width", {"sliced": True}),
)
def rms_norm(fault, x, weight, eps=1e-5, *, weight_offset=0.0):
    def forward(x, weight):
        rows = as_rows(wide(as_if_contiguous(x) if fault == "strides" else x))
        y, pull = _rms(fault, rows, weight, eps, weight_offset)

        def backward(dy):
            dx, dw = pull(as_rows(dy))
            return dx.reshape(x.shape), dw

        return y.reshape(x.shape).to(x.dtype), backward

    return by_hand(forward, x, weight)


@planted(
    FAULTS,
    "add_rms_norm",
    _draw,
    side_effects=["in_place"],
    offset=(
        "The input's gradient leaves out the weight's offset",
        {"extra": "branch", "weight_offset": 1.0},
    ),
    alone=("Without a branch, the total's gradient is dropped", {"branch": None, "gain": 0.1}),
    stream=("The residual stream is rounded to bfloat16", {"extra": "branch"}),
    grid=(
        "Past 2,048 rows, the branch's gradient lacks the total's",
        {"extra": "branch", "rows": 2100, "width": 32, "gain": 0.08},
    ),
    in_place=("The total is stored over the branch", {"extra": "branch"}),
)
def add_rms_norm(fault, x, branch, weight, eps=1e-5, *, weight_offset=0.0):
    def forward(x, branch, weight):
        total = x if branch is None else x + branch
        total = rounded(total, BF16) if fault == "stream" else total
        y, pull = _rms(fault, as_rows(wide(total)), weight, eps, weight_offset)
        if fault == "in_place" and branch is not None:
            overwrite(branch, total)

        def backward(dtotal, dy):
            inner, dw = pull(as_rows(dy))
            dx = inner if fault == "alone" and branch is None else inner + as_rows(dtotal)
            dbranch = torch.cat([dx[:2048], inner[2048:]]) if fault == "grid" else dx
            return dx.reshape(x.shape), dbranch.reshape(x.shape), dw

        return (total, y.reshape(x.shape).to(x.dtype)), backward

    return by_hand(forward, x, branch, weight)


@planted(
    FAULTS,
    "layer_norm",
    _draw,
    unbiased=("The variance divides by D − 1", {"width": 128, "extra": "bias"}),
    lanes=("Masked lanes add the squared mean to the variance", {"width": 768, "mean": 0.8}),
    merge=(
        "Variances of blocks of 2,048 are merged without the spread of their means",
        {"width": 4096, "mean": torch.arange(4096) // 2048 * 0.3},
    ),
    saved=("The mean is saved for backward in bfloat16", {"mean": 20.0}),
    centre=("Backward does not centre the gradient when there is no bias", {}),
)
def layer_norm(fault, x, weight, bias=None, eps=1e-5):
    def forward(x, weight, bias):
        rows, weight, width = as_rows(wide(x)), wide(weight), x.shape[-1]
        mean = rows.mean(1, keepdim=True)
        centred = rows - mean
        if fault == "merge":
            centred = torch.cat([p - p.mean(1, keepdim=True) for p in rows.split(2048, 1)], 1)
        squares = centred.square().sum(1, keepdim=True)
        if fault == "lanes":
            squares = squares + (power_of_two(width) - width) * mean.square()
        r = (squares / max(width - (fault == "unbiased"), 1) + eps).rsqrt()
        y = (rows - mean) * r * weight + (0 if bias is None else wide(bias))

        def backward(dy):
            dy, unit = as_rows(dy), (rows - (rounded(mean, BF16) if fault == "saved" else mean)) * r
            scaled = dy * weight
            dx = scaled - unit * (scaled * unit).mean(1, keepdim=True)
            if fault != "centre" or bias is not None:
                dx = dx - scaled.mean(1, keepdim=True)
            return (r * dx).reshape(x.shape), (dy * unit).sum(0), dy.sum(0)

        return y.reshape(x.shape).to(x.dtype), backward

    return by_hand(forward, x, weight, bias)


def _draw_softmax(width=64, gain=2.0, mean=0.0, masked=0):
    x = mean + gain * normal(4, width)
    x[:, :masked] = -torch.inf
    return {"x": x}


@planted(
    FAULTS,
    "softmax",
    _draw_softmax,
    rescale=("A later block's maximum does not rescale the sum", {"width": 8192, "gain": 0.5}),
    fill=("Lanes past the row's end are loaded as 0, not −∞", {"width": 100, "gain": 1.0}),
    masked=("A first block that is wholly −∞ gives NaN", {"width": 4200, "masked": 4096}),
    floor=("Exponents are floored at −10", {"width": 32000, "gain": 3.0}),
)
def softmax(fault, x, dim=-1):
    def forward(x):
        rows, width = as_rows(wide(x)), x.shape[-1]
        if fault == "floor":
            rows = torch.maximum(rows, rows.amax(1, keepdim=True) - 10)
        top, total = online_normalizer(rows, 4096, rescale=fault != "rescale")
        if fault == "fill" and width % 32:
            total = total + -width % 32 * (-top).exp()
        if fault == "masked":
            total = total.masked_fill(rows[:, :4096].isneginf().all(1, keepdim=True), torch.nan)
        y = ((rows - top).exp() / total).reshape(x.shape).to(x.dtype)

        def backward(dy):
            p = wide(y)
            return (p * (dy - (p * dy).sum(-1, keepdim=True)),)

        return y, backward

    return by_hand(forward, x.movedim(dim, -1)).movedim(-1, dim)
