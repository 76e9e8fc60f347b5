"""Rotary positions (Su et al., arXiv 2104.09864). Backward turns the other way."""

import torch

from .machine import in_whole_tiles, overwrite, rounded, widened
from .tables import SIDE_EFFECT, given, planted, witnesses

_frequencies_by_width = {}


def _turn(fault, x, cos, sin, scale, interleaved):
    """x is [B, T, H, D], and the tables are [B or 1, T, 1, R/2]."""
    half, wide = cos.shape[-1], widened(x)
    left, right = slice(half), slice(half, 2 * half)
    if interleaved:
        left, right = slice(0, 2 * half, 2), slice(1, 2 * half, 2)
    cos, sin = (cos * scale).to(wide.dtype), (sin * scale).to(wide.dtype)
    y = wide * scale if fault == "scaled_rest" else wide.clone()
    y[..., left] = wide[..., left] * cos - wide[..., right] * sin
    y[..., right] = wide[..., left] * sin + wide[..., right] * cos
    if fault == "head_tail":
        done = in_whole_tiles(x.shape[2], 8)
        y[:, :, done:] = wide[:, :, done:]
    return y.to(x.dtype)


class _Rope(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, fault, cos, sin, scale, interleaved):
        ctx.options = fault, cos, sin, scale, interleaved
        return _turn(fault, x, cos, sin, scale, interleaved)

    @staticmethod
    def backward(ctx, dy):
        fault, cos, sin, scale, interleaved = ctx.options
        if fault == "backward_scale":
            scale = 1.0
        return _turn(fault, dy, cos, -sin, scale, interleaved), *[None] * 5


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
    batch, length = (1, len(x)) if x.ndim == 2 else x.shape[:2]
    turned = head_dim if rotary_dim is None else rotary_dim
    if inverse_frequencies is None:
        span = head_dim if fault == "whole_head" else turned
        frequencies = theta_base ** (-torch.arange(0, turned, 2, dtype=torch.float64) / span)
        if fault == "cached_base":
            frequencies = _frequencies_by_width.setdefault(turned, frequencies)
    else:
        frequencies = torch.as_tensor(inverse_frequencies, dtype=torch.float64).detach()
    if fault == "half_frequencies":
        frequencies = rounded(frequencies, torch.bfloat16)
    places = torch.arange(length) if positions is None else torch.as_tensor(positions)
    places = torch.atleast_2d(places).double() + position_offset
    if fault == "first_row":
        places = places[:1]
    if fault == "half_positions":
        places = rounded(places, torch.bfloat16)
    if fault == "short_table":
        places = places.clamp_max(2047)
    angles = places[:, :, None, None] * frequencies
    heads = x.reshape(batch, length, num_heads, head_dim)
    y = _Rope.apply(heads, fault, angles.cos(), angles.sin(), scale, interleaved).reshape(x.shape)
    if fault == "in_place":
        overwrite(x, y)
    return y


@witnesses
def _inputs(draw, length, *, heads=2, starts=None, **options):
    positions = None if starts is None else torch.tensor(starts)[:, None] + torch.arange(length)
    x = draw.normal(len(starts) if starts else 1, length, heads, 64)
    return given(x=x, num_heads=heads, head_dim=64, positions=positions, **options)


FAULTS = planted(
    "rope",
    rope,
    half_positions=("positions pass through bfloat16, which counts only to 256", _inputs(300)),
    half_frequencies=("the frequencies are stored in bfloat16", _inputs(512)),
    short_table=("positions past a table of 2,048 read its last row", _inputs(2056, heads=1)),
    first_row=("every row takes the first row's positions", _inputs(16, starts=[0, 7])),
    whole_head=(
        "a partial rotation takes its frequencies from the whole head's width",
        _inputs(16, rotary_dim=16),
    ),
    backward_scale=("backward leaves out the scale", _inputs(16, scale=1.1386)),
    scaled_rest=(
        "the scale also multiplies the elements that do not turn",
        _inputs(16, rotary_dim=32, scale=1.1386),
    ),
    head_tail=("heads past the last whole tile of 8 do not turn", _inputs(8, heads=14)),
    cached_base=(
        "frequencies are cached by width, so a layer with another base gets the first one's",
        _inputs(16, theta_base=1e6),
        SIDE_EFFECT,
    ),
    in_place=("the result is also written over x", _inputs(16), SIDE_EFFECT),
)
