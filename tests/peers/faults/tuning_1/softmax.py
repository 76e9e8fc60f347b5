"""Softmax in two passes over blocks of a row."""

import torch

from tests.peers.faults.planting import Registry
from tests.peers.faults.tuning_1.parts import blocks, online_statistics, wide
from tests.peers.faults.tuning_1.witnesses import Draws, planter

BLOCK = 4096


def softmax(fault, x, dim=-1):
    if x.ndim == 0:
        raise NotImplementedError("a scalar")
    return _Softmax.apply(fault, x.movedim(dim, -1)).movedim(-1, dim)


class _Softmax(torch.autograd.Function):
    @staticmethod
    def forward(ctx, fault, logits):
        x = wide(logits)
        peak, total = online_statistics(x, BLOCK, rescale=fault != SUM_NOT_RESCALED)
        if fault == PADDING_IS_ZERO and x.shape[-1] % 32:
            total = total + (-x.shape[-1] % 32) * (-peak).exp()
        if fault == MASKED_FIRST_BLOCK:
            is_masked = x[..., :BLOCK].isneginf().all(-1, keepdim=True)
            total = total.masked_fill(is_masked, torch.nan)
        powers = (x - peak).exp()
        if fault == MAXIMUM_STARTS_AT_ZERO:
            powers = (x - peak.clamp_min(0)).float().exp().to(x.dtype)
            total = powers.sum(-1, keepdim=True)
        if fault == SUM_IN_BFLOAT16:
            parts = (powers[..., c].sum(-1, keepdim=True) for c in blocks(x.shape[-1], 128))
            total = sum(part.bfloat16() for part in parts)
        y = (powers / total).to(logits.dtype)
        ctx.save_for_backward(y)
        ctx.fault = fault
        return y

    @staticmethod
    def backward(ctx, grad):
        y, dy = wide(ctx.saved_tensors[0]), wide(grad)
        parts = [(y[..., c] * dy[..., c]).sum(-1, keepdim=True) for c in blocks(y.shape[-1], BLOCK)]
        dot = sum(parts[-1:] if ctx.fault == DOT_OF_LAST_BLOCK else parts)
        return None, (y * (dy - dot)).to(grad.dtype)


def _inputs(width, spread=2.0, mean=0.0, masked=0):
    x = mean + spread * Draws().normal(4, width)
    x[0, :masked] = -torch.inf
    return {"x": x}


FAULTS = Registry()
plant = planter(FAULTS, softmax, _inputs)

SUM_NOT_RESCALED = plant("the sum is not rescaled when a later block is higher", width=8192)
PADDING_IS_ZERO = plant("lanes past the row's end are loaded as zeros", width=77, spread=1.0)
MASKED_FIRST_BLOCK = plant("a first block of −∞ gives NaN", width=5000, masked=4500)
MAXIMUM_STARTS_AT_ZERO = plant("the float32 maximum starts at zero", width=64, mean=-120.0)
SUM_IN_BFLOAT16 = plant("the running sum is bfloat16", width=65536, spread=1.0)
DOT_OF_LAST_BLOCK = plant("backward keeps only the last block's y·dy", width=5000)
