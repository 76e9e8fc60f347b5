"""A causal depthwise convolution, on a strip that holds each document behind its state."""

import torch
import torch.nn.functional as F

from .machine import in_whole_tiles, read_as_contiguous, rounded, widened
from .pointwise import silu_slope
from .tables import given, offsets, planted, witnesses

SPAN = 1024
"""The tokens that one program covers."""


class _ShortConv(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight, bias, state, fault, activation, lengths):
        """x is [T, C], with the documents end to end."""
        dtype, halo = x.dtype, state.shape[1]
        x, weight, bias = map(widened, (x, weight, bias))
        documents = torch.repeat_interleave(lengths)
        oldest = torch.arange(len(x)) + documents * halo
        ends = (lengths + halo).cumsum(0)[:, None] - halo + torch.arange(halo)
        starts = ends - lengths[:, None]
        strip = x.new_zeros(len(x) + len(lengths) * halo, x.shape[1])
        strip[oldest + halo] = x
        final = strip[ends]
        strip[starts] = state.to(x.dtype)
        if fault != "short_state":
            final = strip[ends]
        sums = bias.expand_as(x).clone()
        if fault == "bias_tail":
            sums[:, in_whole_tiles(x.shape[1], 256) :] = 0
        for tap in range(halo + 1):
            sums += weight[:, tap] * strip[oldest + tap]
            if fault == "half_taps":
                sums = rounded(sums, torch.bfloat16)
        ctx.save_for_backward(strip, weight, bias, sums)
        ctx.options = fault, activation, lengths, documents, oldest, starts, ends
        return (F.silu(sums) if activation else sums).to(dtype), final.to(dtype)

    @staticmethod
    def backward(ctx, dy, dfinal):
        strip, weight, bias, sums = ctx.saved_tensors
        fault, activation, lengths, documents, oldest, starts, ends = ctx.options
        halo, dsums = starts.shape[1], widened(dy)
        if activation:
            dsums = dsums * silu_slope(sums - bias if fault == "slope_bias" else sums)
        places = torch.arange(len(dy)) - (lengths.cumsum(0) - lengths)[documents]
        dstrip, dweight = torch.zeros_like(strip), torch.zeros_like(weight)
        dstrip[ends] = dfinal.to(strip.dtype)
        for tap in range(halo + 1):
            back = halo - tap
            in_state = places < back
            terms, flow = dsums * strip[oldest + tap], dsums * weight[:, tap]
            if fault == "state_in_dweight":
                terms[in_state] = 0
            if fault == "span_halo":
                flow[(places % SPAN < back) & ~in_state] = 0
            dweight[:, tap] = terms[-SPAN if fault == "last_span" else None :].sum(0)
            dstrip.index_add_(0, oldest + tap, flow)
            if fault == "backward_leak":
                tokens = in_state.nonzero()[:, 0]
                tokens = tokens[tokens >= back]
                dstrip.index_add_(0, oldest[tokens - back] + halo, flow[tokens])
        counted = in_whole_tiles(len(dy), 128) if fault == "dbias_tail" else None
        dbias = dsums[:counted].sum(0)
        return dstrip[oldest + halo], dweight, dbias, dstrip[starts], None, None, None


def short_conv(
    fault, x, weight, bias=None, *, activation=None, cu_seqlens=None, initial_state=None
):
    batch, length, channels = x.shape
    if fault == "strides":
        x = read_as_contiguous(x)
    weight = weight.flatten(1)
    lengths = torch.full((batch,), length)
    if cu_seqlens is not None:
        lengths = torch.as_tensor(cu_seqlens).long().diff()
    if bias is None:
        bias = x.new_zeros(channels)
    if initial_state is None:
        initial_state = x.new_zeros(len(lengths), weight.shape[1] - 1, channels)
    arrays = x.flatten(0, 1), weight, bias, initial_state
    y, final = _ShortConv.apply(*arrays, fault, activation, lengths)
    return y.view(x.shape), final


@witnesses
def _inputs(draw, length, *, channels=32, state=False, cuts=None, view=False):
    x = draw.normal(1, channels, length).mT
    return given(
        x=x if view else x.contiguous(),
        weight=0.5 * draw.normal(channels, 4),
        bias=0.2 * draw.normal(channels),
        activation="silu",
        cu_seqlens=offsets(cuts),
        initial_state=draw.normal(len(cuts) - 1 if cuts else 1, 3, channels) if state else None,
    )


FAULTS = planted(
    "short_conv",
    short_conv,
    span_halo=("x's gradient does not cross from one span of 1,024 tokens back", _inputs(1040)),
    last_span=("the weight's gradient covers only the last 1,024 tokens", _inputs(2048)),
    backward_leak=("x's gradient leaks into the document before", _inputs(40, cuts=[0, 17, 40])),
    short_state=(
        "a document shorter than the state leaves zeros where the old state should stay",
        _inputs(20, state=True, cuts=[0, 1, 20]),
    ),
    slope_bias=("backward takes SiLU's slope without the bias", _inputs(32)),
    state_in_dweight=(
        "the weight's gradient leaves out the initial state",
        _inputs(512, state=True),
    ),
    dbias_tail=("the bias's gradient lacks the tokens past the last whole tile", _inputs(260)),
    bias_tail=("channels past the last whole tile of 256 get no bias", _inputs(16, channels=288)),
    strides=("a channels-first view is read as if contiguous", _inputs(16, view=True)),
    half_taps=("the taps are summed in bfloat16", _inputs(32)),
)
