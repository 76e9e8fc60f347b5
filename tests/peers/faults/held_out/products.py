"""Tiled matrix products, and the embedding's gather and scatter."""

import torch

from ..planting import Registry
from .parts import (
    BF16,
    as_if_contiguous,
    as_rows,
    blocks,
    by_hand,
    normal,
    planted,
    rounded,
    spans,
    wide,
)

FAULTS = Registry()
_WORKSPACES = {}


def _product(a, b, accumulator=None):
    total = a.new_zeros(len(a), b.shape[1])
    for part in blocks(len(b), 256):
        total = rounded(total.addmm_(a[:, part], b[part]), accumulator or a.dtype)
    return total


def _draw_linear(rows=8, inner=32, outer=32, transposed=False, **options):
    weight = (normal(inner, outer) / inner**0.5).T
    weight = weight if transposed else weight.contiguous()
    return {"x": normal(rows, inner), "weight": weight, "bias": 0.1 * normal(outer), **options}


@planted(
    FAULTS,
    "linear",
    _draw_linear,
    split_bias=("Split-K, for a few long rows, adds the bias twice", {"inner": 4096}),
    accumulator=("The accumulator is bfloat16", {"inner": 8192}),
    swizzle=("Backward skips the last row tile of a partial later group", {"rows": 1100}),
    square=("A square in_out weight gets its gradient transposed", {"layout": "in_out"}),
    strides=("Backward reads the weight as if contiguous", {"transposed": True}),
)
def linear(fault, x, weight, bias=None, *, layout="out_in"):
    def forward(x, weight, bias):
        def out_in(w):
            return wide(w if layout == "out_in" else w.T)

        a, w, (rows, inner) = as_rows(wide(x)), out_in(weight), as_rows(x).shape
        y = _product(a, w.T, BF16 if fault == "accumulator" else None)
        if bias is not None:
            y += wide(bias) * (2 if fault == "split_bias" and inner >= 4096 and rows <= 128 else 1)

        def backward(dy):
            dy, tiles = as_rows(dy), blocks(rows, 128)
            dx = _product(dy, out_in(as_if_contiguous(weight)) if fault == "strides" else w)
            if fault == "swizzle" and len(tiles) > 8 and len(tiles) % 8:
                dx[tiles[-1]] = 0
            dw = _product(dy.T, a)
            kept = layout == "out_in" or (fault == "square" and len(w) == inner)
            return dx.reshape(x.shape), dw if kept else dw.T, dy.sum(0)

        return y.reshape(*x.shape[:-1], len(w)).to(x.dtype), backward

    return by_hand(forward, x, weight, bias)


def _draw_experts(counts):
    offsets = torch.tensor([0, *counts]).cumsum(0)
    return {
        "x": normal(sum(counts), 32),
        "weight": normal(len(counts), 16, 32) / 6,
        "offsets": offsets,
    }


@planted(
    FAULTS,
    "grouped_gemm_m",
    _draw_experts,
    empty=("An empty expert gets the gradient of the one before", {"counts": [5, 0, 7]}),
    capacity=(
        "Rows past four times the mean load, and past 128, are dropped",
        {"counts": [300] + [10] * 7},
    ),
    overrun=(
        "The weight gradient of an expert with several tiles reads one row of the next",
        {"counts": [300, 200]},
    ),
    experts=("The expert's index is held in six bits", {"counts": [2] * 128}),
    full_tile=(
        "Backward skips the last tile of an expert whose rows fill their tiles",
        {"counts": [128, 30]},
    ),
)
def grouped_gemm_m(fault, x, weight, offsets):
    groups = spans(offsets)

    def forward(x, weight):
        a, w = wide(x), wide(weight)
        y = a.new_zeros(len(a), w.shape[1])
        for e, rows in enumerate(groups):
            y[rows] = _product(a[rows], w[e % 64 if fault == "experts" else e].T)
            if fault == "capacity":
                y[rows][max(128, 4 * len(a) // len(w)) :] = 0

        def backward(dy):
            dx, dw = torch.zeros_like(a), torch.zeros_like(w)
            for e, rows in enumerate(groups):
                count = rows.stop - rows.start
                dx[rows] = _product(dy[rows], w[e])
                if fault == "full_tile" and count % 128 == 0:
                    dx[rows][-128:] = 0
                read = slice(rows.start, rows.stop + (fault == "overrun" and count > 128))
                dw[e] = (
                    dw[e - 1] if fault == "empty" and not count else _product(dy[read].T, a[read])
                )
            return dx, dw

        return y.to(x.dtype), backward

    return by_hand(forward, x, weight)


def _draw_tokens(t=64, classes=50, **options):
    # Zipf's law, as in text.
    indices = torch.multinomial(1 / torch.arange(1.0, classes + 1), t, replacement=True)
    return {"indices": indices, "weight": 0.02 * normal(classes, 16), **options}


@planted(
    FAULTS,
    "embedding",
    _draw_tokens,
    side_effects=["workspace"],
    zero=("A padding index of 0 is taken for none", {"padding_idx": 0}),
    run=("Only a token's first 256 occurrences reach its gradient", {"t": 1200}),
    keys=("Backward sorts the indices as 16-bit keys", {"t": 256, "classes": 100000}),
    workspace=("The gradient's buffer is cleared only in the rows that this call uses", {}),
)
def embedding(fault, indices, weight, *, padding_idx=None):
    flat = indices.flatten().long()

    def backward(dy):
        dy, ids = as_rows(dy), flat % 65536 if fault == "keys" else flat
        dw = dy.new_zeros(weight.shape)
        if fault == "workspace":
            dw = _WORKSPACES.setdefault((dw.shape, dw.dtype), dw).index_fill_(0, ids, 0)
        if fault == "run":
            ids, order = ids.sort(stable=True)
            early = torch.arange(len(ids)) - torch.searchsorted(ids, ids) < 256
            ids, dy = ids[early], dy[order[early]]
        dw.index_add_(0, ids, dy)
        if padding_idx is not None and not (fault == "zero" and padding_idx == 0):
            dw[padding_idx] = 0
        return (dw.clone(),)

    return by_hand(lambda weight: (weight[indices.long()], backward), weight)
