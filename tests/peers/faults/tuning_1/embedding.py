"""A table of embeddings, whose backward sorts the tokens and sums them in blocks."""

import torch

from tests.peers.faults.planting import Registry
from tests.peers.faults.tuning_1.parts import blocks, rounded, wide, work_dtype
from tests.peers.faults.tuning_1.witnesses import Draws, given, planter

BLOCK = 128


def embedding(fault, indices, weight, *, padding_idx=None):
    indices = torch.as_tensor(indices).long()
    if fault == INDICES_IN_16_BITS:
        indices = indices % 65536
    if fault == PADDING_ZERO_IS_NONE:
        padding_idx = padding_idx or None
    return _Embedding.apply(fault, padding_idx, indices, weight)


class _Embedding(torch.autograd.Function):
    @staticmethod
    def forward(ctx, fault, padding, indices, weight):
        ctx.save_for_backward(indices)
        ctx.settings = fault, padding, weight.shape
        y = weight[indices].clone()
        if fault == PADDING_READ_AS_ZERO and padding is not None:
            y[indices == padding] = 0
        return y

    @staticmethod
    def backward(ctx, grad):
        fault, padding, shape = ctx.settings
        tokens, order = ctx.saved_tensors[0].flatten().sort(stable=True)
        dy = wide(grad).reshape(len(tokens), shape[1])[order]
        if fault == RUNS_OF_255:
            dy[torch.arange(len(tokens)) - torch.searchsorted(tokens, tokens) >= 255] = 0
        dw = torch.zeros(shape, dtype=work_dtype(grad))
        for part in blocks(len(tokens), BLOCK):
            if fault == RUN_ACROSS_BLOCKS:
                dw[tokens[part]] = 0
            dw.index_add_(0, tokens[part], dy[part])
            if fault == SUMMED_IN_BFLOAT16:
                dw[tokens[part]] = rounded(dw[tokens[part]], torch.bfloat16)
        if fault == COLUMNS_IN_WHOLE_BLOCKS and shape[1] > 1024:
            dw[:, shape[1] // 128 * 128 :] = 0
        if padding is not None:
            dw[padding] = 0
        return None, None, None, dw.to(grad.dtype)


def _inputs(tokens=32, rows=100, width=16, common=0, **options):
    """The first `common` tokens are token 0."""
    draw = Draws()
    indices = draw.integers(rows, tokens)
    indices[:common] = 0
    return given(indices=indices, weight=0.02 * draw.normal(rows, width), **options)


FAULTS = Registry()
plant = planter(FAULTS, embedding, _inputs)

INDICES_IN_16_BITS = plant("indices are held in 16 bits", rows=100352, width=4)
PADDING_ZERO_IS_NONE = plant("a padding_idx of 0 is taken for none", common=4, padding_idx=0)
PADDING_READ_AS_ZERO = plant("the padding row is read as zeros", common=4, padding_idx=0)
RUNS_OF_255 = plant("a token's gradient sums 255 occurrences at most", tokens=1024, common=256)
RUN_ACROSS_BLOCKS = plant("a token that spans two blocks keeps the last one's sum", tokens=400)
SUMMED_IN_BFLOAT16 = plant("the blocks are summed in bfloat16", tokens=2048, common=1024)
COLUMNS_IN_WHOLE_BLOCKS = plant("backward omits a wide row's last, partial block", width=2880)
