"""A table of rows, whose backward sorts the tokens and sums them a segment at a time."""

import torch

from .machine import Workspace, as_rows, rounded, tiles, widened
from .tables import SIDE_EFFECT, planted, witnesses

SEGMENT = 128

_workspace = Workspace()


class _Embedding(torch.autograd.Function):
    @staticmethod
    def forward(ctx, weight, fault, indices, padding_idx):
        ctx.options = fault, indices, padding_idx, weight.shape
        return weight[indices]

    @staticmethod
    def backward(ctx, dy):
        fault, indices, padding_idx, shape = ctx.options
        dy = widened(as_rows(dy))
        dweight = dy.new_zeros(shape)
        tokens, order = indices.sort(stable=True)
        for part in tiles(len(tokens), SEGMENT):
            rows, places = tokens[part].unique_consecutive(return_inverse=True)
            sums = dy.new_zeros(len(rows), shape[1]).index_add_(0, places, dy[order[part]])
            if fault != "stored_segment":
                sums += dweight[rows]
            dweight[rows] = rounded(sums, torch.bfloat16) if fault == "half_atomics" else sums
        if padding_idx is not None and (padding_idx or fault != "falsy_padding"):
            dweight[padding_idx] = 0
        if fault == "stale_gradient":
            dweight = _workspace.never_cleared(dweight)
        return dweight, None, None, None


def embedding(fault, indices, weight, *, padding_idx=None):
    flat = indices.long().flatten()
    if fault == "int16_tokens":
        flat = flat.short().long()
    y = _Embedding.apply(weight, fault, flat, padding_idx)
    return y.reshape(*indices.shape, weight.shape[1])


@witnesses
def _inputs(draw, length, classes, **options):
    """Tokens by Zipf's law, so that a few come very often."""
    indices = (classes ** draw.uniform(1, length)).long() - 1
    if "padding_idx" in options:
        indices[:, -4:] = options["padding_idx"]
    return {"indices": indices, "weight": 0.02 * draw.normal(classes, 16), **options}


FAULTS = planted(
    "embedding",
    embedding,
    stored_segment=(
        "a token whose run crosses a segment's edge keeps only its last segment's sum",
        _inputs(1024, 1000),
    ),
    half_atomics=("the gradient is summed in bfloat16", _inputs(4096, 1000)),
    falsy_padding=("a padding index of 0 is taken for none", _inputs(32, 100, padding_idx=0)),
    int16_tokens=("tokens pass through int16", _inputs(256, 50257)),
    stale_gradient=("the gradient's buffer is never cleared", _inputs(32, 100), SIDE_EFFECT),
)
