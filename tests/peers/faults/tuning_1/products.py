"""Matrix products, summed in float32 over blocks of the inner axis."""

import torch

from tests.peers.faults.planting import Registry
from tests.peers.faults.tuning_1.parts import blocks, read_as_contiguous, rounded, spans, wide
from tests.peers.faults.tuning_1.witnesses import (
    Draws,
    given,
    offsets_of,
    planter,
    stored_transposed,
)

TILE, INNER_BLOCK, SPLIT = 64, 256, 2048


def linear(fault, x, weight, bias=None, *, layout="out_in"):
    return _Linear.apply(fault, layout == "out_in", x, weight, bias)


def grouped_gemm_m(fault, x, weight, offsets):
    return _Grouped.apply(fault, spans(offsets), x, weight)


def _product(fault, a, b):
    a, b, inner = wide(a), wide(b), a.shape[1]
    if fault == OPERANDS_CUT_TO_TF32:
        a, b = ((x.float().view(torch.int32) & -8192).view(torch.float32).to(x) for x in (a, b))
    if fault == INNER_TAIL_DROPPED and inner > INNER_BLOCK:
        inner -= inner % 32
    total = a.new_zeros(len(a), b.shape[1])
    for part in blocks(inner, INNER_BLOCK):
        total.addmm_(a[:, part], b[part])
        if fault in (SUMMED_IN_BFLOAT16, EXPERT_SUMMED_IN_BFLOAT16):
            total = rounded(total, torch.bfloat16)
    return total


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx, fault, out_in, x, weight, bias):
        if fault == WEIGHT_TAKEN_AS_CONTIGUOUS:
            weight = read_as_contiguous(weight)
        rows, matrix = x.flatten(0, -2), weight.T if out_in else weight
        ctx.save_for_backward(rows, matrix)
        ctx.settings = fault, out_in, x.shape, bias is not None
        y = _product(fault, rows, matrix)
        if bias is not None:
            y += wide(bias) * (len(blocks(len(matrix), SPLIT)) if fault == BIAS_PER_SPLIT else 1)
        if fault == LAST_GROUP_OF_TILES and len(y) > 8 * TILE:
            y[len(y) // (8 * TILE) * 8 * TILE :, TILE:] = 0
        return y.view(*x.shape[:-1], y.shape[1]).to(x.dtype, copy=True)

    @staticmethod
    def backward(ctx, grad):
        (fault, out_in, shape, has_bias), (rows, matrix) = ctx.settings, ctx.saved_tensors
        dy = grad.flatten(0, -2)
        dx, dw = _product(fault, dy, matrix.T).view(shape), _product(fault, rows.T, dy)
        if out_in or (fault == SQUARE_GRADIENT_TRANSPOSED and len(dw) == dw.shape[1]):
            dw = dw.T
        summed = wide(dy[:1024] if fault == DB_OF_1024_ROWS else dy)
        db = summed.sum(0).to(grad.dtype) if has_bias else None
        return None, None, dx.to(grad.dtype), dw.to(grad.dtype), db


class _Grouped(torch.autograd.Function):
    @staticmethod
    def forward(ctx, fault, groups, x, weight):
        ctx.save_for_backward(x, weight)
        ctx.settings = fault, groups
        y, busy = x.new_zeros(len(x), weight.shape[1]), 0
        for expert, rows in enumerate(groups):
            if fault == EMPTY_EXPERTS_NOT_COUNTED:
                expert, busy = busy, busy + (rows.start < rows.stop)
            if fault == EXPERT_IN_INT8:
                expert %= 128
            if fault == ROWS_PAST_CAPACITY:
                rows = slice(rows.start, min(rows.stop, rows.start + 8 * TILE))
            y[rows] = _product(fault, x[rows], weight[expert].T)
        return y

    @staticmethod
    def backward(ctx, grad):
        (fault, groups), (x, weight) = ctx.settings, ctx.saved_tensors
        dx, dw = torch.empty_like(x), torch.empty_like(weight)
        for expert, rows in enumerate(groups):
            dx[rows], count = _product(fault, grad[rows], weight[expert]), rows.stop - rows.start
            if fault == DW_READS_NEXT_EXPERT and count > TILE:
                rows = slice(rows.start, rows.stop + -count % 8)
            dw[expert] = _product(fault, grad[rows].T, x[rows])
            if fault == EMPTY_EXPERT_KEEPS_SUMS and expert and not count:
                dw[expert] = dw[expert - 1]
        return None, None, dx, dw


def _inputs(rows=8, inner=64, outer=48, transposed=False, **options):
    draw = Draws()
    weight = inner**-0.5 * draw.normal(outer, inner)
    weight = stored_transposed(weight, 0, 1) if transposed else weight
    return given(
        x=draw.normal(rows, inner), weight=weight, bias=0.1 * draw.normal(outer), **options
    )


def _grouped_inputs(counts, inner=32):
    draw = Draws()
    x, weight = draw.normal(sum(counts), inner), inner**-0.5 * draw.normal(len(counts), 24, inner)
    return {"x": x, "weight": weight, "offsets": offsets_of(counts)}


FAULTS = Registry()
plant = planter(FAULTS, linear, _inputs)

OPERANDS_CUT_TO_TF32 = plant("the operands are truncated to TF32")
INNER_TAIL_DROPPED = plant("a long inner axis is summed in whole 32s", inner=1000)
SUMMED_IN_BFLOAT16 = plant("the blocks are summed in bfloat16", inner=4096)
WEIGHT_TAKEN_AS_CONTIGUOUS = plant("the weight's strides are ignored", transposed=True)
BIAS_PER_SPLIT = plant("each split of a long inner axis adds the bias", inner=4096)
LAST_GROUP_OF_TILES = plant("a last, partial group of row tiles is left out", rows=600, outer=128)
SQUARE_GRADIENT_TRANSPOSED = plant(
    "backward guesses the layout from the weight's shape", outer=64, layout="in_out"
)
DB_OF_1024_ROWS = plant("the bias's gradient sums 1,024 rows at most", rows=1056)

plant = planter(FAULTS, grouped_gemm_m, _grouped_inputs)

EMPTY_EXPERTS_NOT_COUNTED = plant("an empty expert shifts the later weights", counts=[5, 0, 7])
EXPERT_IN_INT8 = plant("an expert's number keeps only seven bits", counts=[2] * 160)
ROWS_PAST_CAPACITY = plant("an expert's rows past the 512th are left at zero", counts=[530, 40])
DW_READS_NEXT_EXPERT = plant("a busy expert's dw reads on to a multiple of 8", counts=[255, 256])
EMPTY_EXPERT_KEEPS_SUMS = plant("an empty expert gets the dw of the one before", counts=[5, 0, 7])
EXPERT_SUMMED_IN_BFLOAT16 = plant("the blocks are summed in bfloat16", counts=[5, 7], inner=2048)
