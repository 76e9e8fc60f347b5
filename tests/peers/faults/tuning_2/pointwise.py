"""SwiGLU and GELU, each of which works its activation out again in backward."""

import math

import torch
import torch.nn.functional as F

from .machine import in_whole_tiles, overwrite, read_as_contiguous, widened
from .tables import SIDE_EFFECT, planted, witnesses

CUBIC = 0.044715
ROOT = math.sqrt(2 / math.pi)


def silu_slope(x):
    return x.sigmoid() * (1 + x * (-x).sigmoid())


class _SwiGlu(torch.autograd.Function):
    @staticmethod
    def forward(ctx, gate, up, fault):
        ctx.save_for_backward(gate, up)
        ctx.fault = fault
        wide = widened(gate)
        if fault == "gate_limit":
            wide = wide.clamp_max(7)
        active = F.silu(wide)
        if fault == "half_exp":
            grown = wide.exp().half().to(wide.dtype)
            active = wide * grown / (1 + grown)
        return (active * widened(up)).to(gate.dtype)

    @staticmethod
    def backward(ctx, dy):
        gate, up, dy = map(widened, (*ctx.saved_tensors, dy))
        dgate, dup = dy * up * silu_slope(gate), dy * F.silu(gate)
        if ctx.fault == "column_tail" and dup.ndim:
            dup[..., in_whole_tiles(dup.shape[-1], 1024) :] = 0
        if ctx.fault == "reused_inputs":
            for saved, gradient in zip(ctx.saved_tensors, (dgate, dup), strict=True):
                overwrite(saved, gradient)
        return dgate, dup, None


def swiglu(fault, gate, up):
    if fault == "fused_halves":
        gate, up = read_as_contiguous(gate), read_as_contiguous(up)
    return _SwiGlu.apply(gate, up, fault)


def _share(fault, x, approximate):
    """Φ(x), or its approximation."""
    if approximate == "none":
        return 0.5 * torch.erfc(-x / math.sqrt(2))
    twice = 2 * ROOT * (x + CUBIC * x**3)
    if fault == "tanh_by_exp":
        grown = twice.float().exp()
        return 0.5 + 0.5 * (grown - 1) / (grown + 1)
    return twice.sigmoid()


class _Gelu(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, fault, approximate):
        ctx.save_for_backward(x)
        ctx.options = fault, approximate
        return (widened(x) * _share(fault, widened(x), approximate)).to(x.dtype)

    @staticmethod
    def backward(ctx, dy):
        fault, approximate = ctx.options
        # The slope is 0 or 1 out there, and x³ would overflow.
        x = widened(ctx.saved_tensors[0]).clamp(-40, 40)
        if fault == "tanh_slope":
            approximate = "tanh"
        share = _share(None, x, approximate)
        if approximate == "none":
            density = (-x * x / 2).exp() / math.sqrt(math.tau)
        else:
            inner = ROOT * (1 + (1 if fault == "cubic_slope" else 3) * CUBIC * x * x)
            density = 2 * share * _share(None, -x, approximate) * inner
        return dy * (share + x * density), None, None


def gelu(fault, x, approximate="tanh"):
    return _Gelu.apply(x, fault, approximate)


@witnesses
def _gated(draw, width, *, spread=1.0, views=False):
    halves = (spread * draw.normal(8, 2 * width)).chunk(2, -1)
    gate, up = halves if views else (half.contiguous() for half in halves)
    return {"gate": gate, "up": up}


@witnesses
def _plain(draw, *, spread=1.0, **options):
    return {"x": spread * draw.normal(16, 128), **options}


FAULTS = [
    *planted(
        "swiglu",
        swiglu,
        column_tail=("up's gradient lacks the columns past the last whole 1,024", _gated(4224)),
        fused_halves=("halves of one projection are read as if contiguous", _gated(64, views=True)),
        half_exp=("σ is eˣ/(1 + eˣ) with a float16 exponential", _gated(256, spread=5.0)),
        gate_limit=("the gate is clamped at 7", _gated(1024, spread=3.0)),
        reused_inputs=("backward writes its results over gate and up", _gated(64), SIDE_EFFECT),
    ),
    *planted(
        "gelu",
        gelu,
        tanh_slope=("the exact form takes the tanh form's slope", _plain(approximate="none")),
        cubic_slope=("the cubic's slope lacks its factor of 3", _plain()),
        tanh_by_exp=("tanh is a ratio of exponentials, which is NaN past 10", _plain(spread=4.0)),
    ),
]
