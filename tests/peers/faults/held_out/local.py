"""Kernels that read a few neighbours at most: a short convolution, RoPE and SwiGLU."""

import torch
import torch.nn.functional as F

from ..planting import Registry
from .parts import (
    as_if_contiguous,
    by_hand,
    normal,
    overwrite,
    planted,
    rounded,
    spans,
    wide,
)

FAULTS = Registry()
TOKENS = 256
_TABLES = {}


def _silu_slope(x):
    return x.sigmoid() * (1 + x * (-x).sigmoid())


def _draw_conv(t=24, channels=32, state=False, **options):
    arrays = {
        "x": normal(1, t, channels),
        "weight": normal(channels, 4) / 2,
        "bias": 0.2 * normal(channels),
    }
    return {
        **arrays,
        "activation": "silu",
        "initial_state": normal(1, 3, channels) if state else None,
        **options,
    }


@planted(
    FAULTS,
    "short_conv",
    _draw_conv,
    halo=("A block of tokens after the first loads one token too few before it", {"t": 260}),
    short=("A sequence shorter than the state loses the old state", {"t": 1, "state": True}),
    bias=("Backward recomputes the activation's input without the bias", {}),
    seam=("The weight's gradient leaves out products that cross a block's edge", {"t": 600}),
    single=("A one-token document leaks on", {"cu_seqlens": torch.tensor([0, 9, 10, 24])}),
    channels=("Channels from 4,096 on read the bias from its start", {"t": 8, "channels": 6144}),
)
def short_conv(
    fault, x, weight, bias=None, *, activation=None, cu_seqlens=None, initial_state=None
):
    dtype, (batch, length, channels), taps = x.dtype, x.shape, weight.shape[-1]
    if fault == "channels" and bias is not None:
        bias = bias[torch.arange(channels) % 4096]

    def forward(padded, weight, bias):
        padded, weight, size = wide(padded), wide(weight), padded.shape[1] - taps + 1
        shift = 0 if bias is None else wide(bias)
        pre = sum(padded[:, tap : tap + size] * weight[:, tap] for tap in range(taps)) + shift
        if fault == "halo" and taps > 1:
            pre[:, TOKENS::TOKENS] -= padded[:, TOKENS:size:TOKENS] * weight[:, 0]

        def backward(dy):
            if activation:
                dy = dy * _silu_slope(pre - shift if fault == "bias" else pre)
            dx, dw, t = torch.zeros_like(padded), torch.zeros_like(weight), torch.arange(size)
            for tap in range(taps):
                dx[:, tap : tap + size] += dy * weight[:, tap]
                terms = dy * padded[:, tap : tap + size]
                if fault == "seam":
                    terms = terms[:, (t < TOKENS) | (t % TOKENS >= taps - 1 - tap)]
                dw[:, tap] = terms.sum((0, 1))
            return dx, dw, dy.sum((0, 1))

        return F.silu(pre) if activation else pre, backward

    # Widened once, so that the documents' gradients add up in float32.
    weight, bias, outputs, finals, size = (
        wide(weight).reshape(channels, taps),
        wide(bias),
        [],
        [],
        0,
    )
    for n, span in enumerate(spans([0, length] if cu_seqlens is None else cu_seqlens)):
        before = x.new_zeros(batch, taps - 1, channels)
        if initial_state is not None:
            before = initial_state[n * batch : (n + 1) * batch]
        before = finals[-1] if fault == "single" and size == 1 else before
        padded, size = wide(torch.cat([before, x[:, span]], 1)), span.stop - span.start
        outputs.append(by_hand(forward, padded, weight, bias))
        if fault == "short":
            padded = torch.cat([0 * before, x[:, span]], 1)
        finals.append(padded[:, size:])
    return torch.cat(outputs, 1).to(dtype), torch.cat(finals).to(dtype)


def _draw_rope(t=16, heads=2, d=32, batch=1, shifted=False, **options):
    if shifted:
        options["positions"] = torch.arange(t) + 7 * torch.arange(batch)[:, None]
    return {"x": normal(batch, t, heads, d), "num_heads": heads, "head_dim": d, **options}


@planted(
    FAULTS,
    "rope",
    _draw_rope,
    side_effects=["cache"],
    positions=("Positions pass through float16", {"t": 8, "position_offset": 2100, "d": 128}),
    frequencies=("The frequencies are kept in float16", {"t": 1024, "heads": 1}),
    partial=("A partial rotation has the whole head's frequencies", {"t": 3, "rotary_dim": 24}),
    scale=("Backward leaves out the scale", {"scale": 1.14}),
    batch=("Every sequence takes the first one's positions", {"batch": 2, "shifted": True}),
    heads=("Backward does not turn the heads past the 32nd", {"t": 4, "heads": 40}),
    cache=("The table of angles is cached by its shape, whatever the base", {"theta_base": 5e5}),
)
def rope(
    fault,
    x,
    num_heads,
    head_dim,
    theta_base=10000.0,
    position_offset=0,
    *,
    rotary_dim=None,
    positions=None,
    inverse_frequencies=None,
    scale=1.0,
    interleaved=False,
):
    length, turned = (
        x.shape[0 if x.ndim == 2 else 1],
        head_dim if rotary_dim is None else rotary_dim,
    )
    shape, pair = (
        (1 if x.ndim == 2 else len(x), length, num_heads, head_dim),
        torch.arange(turned // 2),
    )
    rates = theta_base ** (-2 * pair.double() / (head_dim if fault == "partial" else turned))
    rates = _TABLES.setdefault((length, turned), rates) if fault == "cache" else rates
    if inverse_frequencies is not None:
        rates = torch.as_tensor(inverse_frequencies).detach().double()
    t = torch.arange(length) if positions is None else torch.as_tensor(positions)
    t = torch.atleast_2d(t).double()[: 1 if fault == "batch" else None] + position_offset
    t = rounded(t, torch.float16) if fault == "positions" else t
    angles = t[..., None, None] * (
        rounded(rates, torch.float16) if fault == "frequencies" else rates
    )
    first, second = (2 * pair, 2 * pair + 1) if interleaved else (pair, pair + turned // 2)

    def turn(a, sign, gain):
        a = wide(a).reshape(shape)
        cos, sin = ((gain * table).to(a.dtype) for table in (angles.cos(), sign * angles.sin()))
        y, u, w = a.clone(), a[..., first], a[..., second]
        y[..., first], y[..., second] = u * cos - w * sin, u * sin + w * cos
        if fault == "heads" and sign < 0:
            y[:, :, 32:] = a[:, :, 32:]
        return y.reshape(x.shape).to(x.dtype)

    def backward(dy):
        return (turn(dy, -1, 1 if fault == "scale" else scale),)

    return by_hand(lambda x: (turn(x, 1, scale), backward), x)


def _draw_swiglu(rows=4, width=64, gain=1.0, halves=False):
    both = (gain * normal(rows, 2 * width)).chunk(2, -1)
    return {name: x if halves else x.clone() for name, x in zip(("gate", "up"), both, strict=True)}


@planted(
    FAULTS,
    "swiglu",
    _draw_swiglu,
    side_effects=["in_place"],
    tail=("The up gradient is not stored for a partial block after the first", {"width": 2080}),
    halves=("The up half of a fused projection is read as if contiguous", {"halves": True}),
    in_place=("Backward stores the gate's gradient over the gate", {}),
)
def swiglu(fault, gate, up):
    def forward(gate, up):
        g, u = wide(gate), wide(as_if_contiguous(up) if fault == "halves" else up)

        def backward(dy):
            dg, du = dy * u * _silu_slope(g), dy * F.silu(g)
            if fault == "tail" and g.ndim and g.shape[-1] > 1024:
                du[..., g.shape[-1] // 1024 * 1024 :] = 0
            if fault == "in_place":
                overwrite(gate, dg)
            return dg, du

        return (F.silu(g) * u).to(gate.dtype), backward

    return by_hand(forward, gate, up)
