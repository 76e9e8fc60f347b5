"""A causal depthwise convolution, in blocks of tokens that each load a halo."""

import torch
from torch.nn.functional import silu

from tests.peers.faults.planting import Registry
from tests.peers.faults.tuning_1.parts import blocks, overwrite, rounded, silu_slope, spans, wide
from tests.peers.faults.tuning_1.witnesses import Draws, given, offsets_of, planter

BLOCK = 256


def short_conv(
    fault, x, weight, bias=None, *, activation=None, cu_seqlens=None, initial_state=None
):
    (batch, tokens, channels), halo = x.shape, weight.shape[-1] - 1
    # Widened once, so that the documents' gradients are summed in float32.
    taps, bias = wide(weight).reshape(channels, halo + 1), wide(bias)
    outputs, finals = [], []
    for index, span in enumerate([slice(0, tokens)] if cu_seqlens is None else spans(cu_seqlens)):
        length = span.stop - span.start
        before = x.new_zeros(batch, halo, channels)
        if initial_state is not None:
            before = initial_state[index * batch : (index + 1) * batch]
        elif fault == EDGE_AT_BLOCK_MISSED and length and index and span.start % 64 == 0:
            before = finals[-1]
        joined = torch.cat([wide(before), wide(x[:, span])], 1)
        outputs.append(_Convolution.apply(fault, activation, joined, taps, bias))
        if fault == SHORT_SEQUENCE_FORGETS:
            joined = torch.cat([before * 0, x[:, span]], 1)
        finals.append(joined[:, length:])
    final = torch.cat(finals).to(x.dtype)
    if fault == STATE_ROLLED_IN_PLACE and initial_state is not None:
        overwrite(initial_state, final)
    return torch.cat(outputs, 1).to(x.dtype), final


def _filtered(joined, taps, bias):
    tokens = joined.shape[1] - taps.shape[1] + 1
    y = sum(joined[:, k : k + tokens] * taps[:, k] for k in range(taps.shape[1]))
    return y if bias is None else y + bias


class _Convolution(torch.autograd.Function):
    @staticmethod
    def forward(ctx, fault, activation, joined, taps, bias):
        ctx.save_for_backward(joined, taps, bias)
        ctx.settings, halo = (fault, activation), taps.shape[1] - 1
        if fault == FOUR_TAPS:
            taps = taps * (torch.arange(halo + 1) > halo - 4)
        y = torch.empty_like(joined[:, halo:])
        for rows in blocks(y.shape[1], BLOCK):
            loaded = joined[:, rows.start : rows.stop + halo].clone()
            if fault == HALO_ONE_SHORT and rows.start and halo:
                loaded[:, 0] = 0
            y[:, rows] = _filtered(loaded, taps, bias)
        return silu(y) if activation else y

    @staticmethod
    def backward(ctx, grad):
        (fault, activation), (joined, taps, bias) = ctx.settings, ctx.saved_tensors
        halo = taps.shape[1] - 1
        dx, dw, db = torch.zeros_like(joined), torch.zeros_like(taps), torch.zeros_like(taps[:, 0])
        for index, rows in enumerate(blocks(grad.shape[1], BLOCK)):
            loaded, dy = joined[:, rows.start : rows.stop + halo], grad[:, rows]
            if activation:
                y = _filtered(loaded, taps, None if fault == SLOPE_WITHOUT_BIAS else bias)
                dy = dy * silu_slope(y)
            if fault == DX_STORED_OVER_HALO and index and index % 4 == 0:
                dx[:, rows.start : rows.start + halo] = 0
            for k in range(halo + 1):
                dx[:, rows.start + k : rows.stop + k] += dy * taps[:, k]
                products = dy * loaded[:, k : k + dy.shape[1]]
                if fault == DW_WITHOUT_HALO and index:
                    products = products[:, halo - k :]
                dw[:, k] += products.sum((0, 1))
            db += dy.sum((0, 1))
            if fault == DW_SUMMED_IN_BFLOAT16:
                dw = rounded(dw, torch.bfloat16)
        return None, None, dx, dw, None if bias is None else db


def _inputs(tokens=20, taps=4, state=False, lengths=None):
    draw, channels = Draws(), 32
    return given(
        x=draw.normal(1, tokens, channels),
        weight=draw.uniform(-0.5, 0.5, channels, taps),
        bias=draw.uniform(-0.25, 0.25, channels),
        activation="silu",
        cu_seqlens=offsets_of(lengths),
        initial_state=draw.normal(1, taps - 1, channels) if state else None,
    )


FAULTS = Registry()
plant = planter(FAULTS, short_conv, _inputs)

EDGE_AT_BLOCK_MISSED = plant(
    "a document that starts at a multiple of 64 sees the one before", tokens=80, lengths=[64, 16]
)
SHORT_SEQUENCE_FORGETS = plant(
    "a sequence shorter than the state pads it with zeros", tokens=1, state=True
)
STATE_ROLLED_IN_PLACE = plant("the given state is rolled in place", state=True, side_effect=True)
FOUR_TAPS = plant("only the last four taps are applied", taps=7)
HALO_ONE_SHORT = plant("later blocks load a halo that is one token short", tokens=260)
SLOPE_WITHOUT_BIAS = plant("backward recomputes the activation's input without the bias")
DX_STORED_OVER_HALO = plant("dx loses the halo's share at each 1,024th token", tokens=1030)
DW_WITHOUT_HALO = plant("the weight's gradient omits products across blocks", tokens=600)
DW_SUMMED_IN_BFLOAT16 = plant("the weight's gradient is summed in bfloat16", tokens=2048)
