"""Tiled matrix products: a linear layer, and one for each expert of a mixture."""

from itertools import pairwise

import torch

from .machine import (
    Workspace,
    as_rows,
    in_whole_tiles,
    read_as_contiguous,
    rounded,
    substituted,
    tiles,
    widened,
)
from .tables import SIDE_EFFECT, offsets, planted, witnesses

TILE = 128
DEPTH = 256
SPLIT = 2048
"""The depth that one program sums."""

GROUP = 8
"""Row tiles that are launched together, to share the cache."""

_workspace = Workspace()


def _truncated_to_tf32(x):
    return (x.float().contiguous().view(torch.int32) & -(1 << 13)).view(torch.float32).to(x.dtype)


def _product(fault, a, b):
    a, b = widened(a), widened(b)
    if fault == "tf32":
        a, b = _truncated_to_tf32(a), _truncated_to_tf32(b)
    depth = in_whole_tiles(len(b), 64) if fault == "depth_tail" else len(b)
    out = a.new_zeros(len(a), b.shape[1])
    for part in tiles(depth, DEPTH):
        out.addmm_(a[:, part], b[part])
        if fault == "half_sums":
            out = rounded(out, torch.bfloat16)
    return out


def _clear_unlaunched(y):
    """Zero the tiles that no program reaches if the last group of rows is taken to be full."""
    rows, columns = tiles(len(y), TILE), tiles(y.shape[1], TILE)
    if len(rows) > GROUP:
        last = rows[len(rows) - len(rows) % GROUP :]
        for i, row in enumerate(last):
            for j, column in enumerate(columns):
                if j * GROUP + i >= len(last) * len(columns):
                    y[row, column] = 0


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight, bias, fault, layout):
        matrix = weight.T if layout == "out_in" else weight
        y = _product(fault, x, matrix)
        if bias is not None:
            y += widened(bias) * (len(tiles(len(matrix), SPLIT)) if fault == "split_bias" else 1)
        if fault == "last_group":
            _clear_unlaunched(y)
        ctx.save_for_backward(x, matrix)
        ctx.options = fault, layout, bias is not None
        return y.to(x.dtype)

    @staticmethod
    def backward(ctx, dy):
        x, matrix = ctx.saved_tensors
        fault, layout, has_bias = ctx.options
        dmatrix = _product(fault, x.T, dy)
        dweight = dmatrix.T if layout == "out_in" else dmatrix
        dbias = widened(dy)[: 2048 if fault == "short_dbias" else None].sum(0) if has_bias else None
        return _product(fault, dy, matrix.T), dweight, dbias, None, None


def linear(fault, x, weight, bias=None, *, layout="out_in"):
    if fault == "weight_strides":
        weight = read_as_contiguous(weight)
    if fault == "packed_once":
        weight = substituted(weight, _workspace.filled_once(weight))
    y = _Linear.apply(as_rows(x), weight, bias, fault, layout)
    return y.reshape(*x.shape[:-1], y.shape[1])


def _work_list(fault, cuts):
    """Each expert that has rows, with the index of the weight that it reads, and its rows."""
    busy = [(expert, span) for expert, span in enumerate(pairwise(cuts)) if span[1] > span[0]]
    for place, (expert, (start, stop)) in enumerate(busy):
        read = place if fault == "compacted" else expert
        if fault == "int8_expert":
            read = (expert + 128) % 256 - 128
        if fault == "row_limit":
            stop = min(stop, start + GROUP * TILE)
        yield expert, read, slice(start, stop)


class _GroupedProduct(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight, fault, cuts):
        y = x.new_zeros(len(x), weight.shape[1])
        for _, read, rows in _work_list(fault, cuts):
            y[rows] = _product(fault, x[rows], weight[read].T)
        ctx.save_for_backward(x, weight)
        ctx.options = fault, cuts
        return y

    @staticmethod
    def backward(ctx, dy):
        x, weight = ctx.saved_tensors
        fault, cuts = ctx.options
        dx, dweight = torch.zeros_like(x), torch.zeros_like(weight)
        for expert, read, rows in _work_list(fault, cuts):
            dx[rows] = _product(fault, dy[rows], weight[read])
            if fault == "overrun":
                rows = slice(rows.start, rows.stop + (rows.start - rows.stop) % 16)
            last = None if fault == "idle_expert" else expert + 1
            dweight[expert:last] = _product(fault, dy[rows].T, x[rows])
        return dx, dweight, None, None


def grouped_gemm_m(fault, x, weight, offsets):
    return _GroupedProduct.apply(x, weight, fault, torch.as_tensor(offsets).tolist())


@witnesses
def _layer(draw, rows, inputs, outputs, *, view=False):
    weight = draw.normal(inputs, outputs).T * inputs**-0.5
    return {
        "x": draw.normal(rows, inputs),
        "weight": weight if view else weight.contiguous(),
        "bias": 0.1 * draw.normal(outputs),
    }


@witnesses
def _experts(draw, counts):
    return {
        "x": draw.normal(sum(counts), 32),
        "weight": draw.normal(len(counts), 16, 32) * 32**-0.5,
        "offsets": offsets([0, *torch.tensor(counts).cumsum(0).tolist()]),
    }


FAULTS = [
    *planted(
        "linear",
        linear,
        depth_tail=("a sum stops at its last whole tile of 64", _layer(16, 1040, 32)),
        split_bias=("each split of a long sum adds the bias", _layer(16, 4096, 32)),
        half_sums=("partial sums are kept in bfloat16", _layer(16, 4096, 32)),
        tf32=("operands are truncated to TF32", _layer(16, 64, 32)),
        last_group=(
            "a last group of row tiles that is not full leaves tiles unwritten",
            _layer(1152, 16, 256),
        ),
        short_dbias=("the bias's gradient covers only 2,048 rows", _layer(2100, 16, 32)),
        weight_strides=("a transposed weight is read as contiguous", _layer(8, 32, 16, view=True)),
        packed_once=(
            "the packed weight is cached by its shape, and never renewed",
            _layer(8, 32, 16),
            SIDE_EFFECT,
        ),
    ),
    *planted(
        "grouped_gemm_m",
        grouped_gemm_m,
        idle_expert=(
            "an expert without rows gets the gradient of the one before",
            _experts([20, 0, 12, 9]),
        ),
        overrun=(
            "the last tile of the weight's gradient runs on into the next expert's rows",
            _experts([700, 508, 400]),
        ),
        row_limit=("an expert's rows past 1,024 are dropped", _experts([60, 1100, 40])),
        int8_expert=("the expert's number is held in int8", _experts([2] * 160)),
        compacted=(
            "weights are read by the place among busy experts, not by the expert's number",
            _experts([20, 0, 12, 9]),
        ),
    ),
]
