"""Element-wise activations, which recompute their slopes in backward."""

import math

import torch

from tests.peers.faults.planting import Registry
from tests.peers.faults.tuning_1.parts import (
    overwrite,
    read_as_contiguous,
    rounded,
    silu_slope,
    wide,
)
from tests.peers.faults.tuning_1.witnesses import Draws, planter, stored_transposed

BLOCK = 1024
ROOT, CUBIC = math.sqrt(2 / math.pi), 0.044715


def swiglu(fault, gate, up):
    return _SwiGLU.apply(fault, gate, up)


def gelu(fault, x, approximate="tanh"):
    return _GELU.apply(fault, x, approximate == "tanh" or fault == ALWAYS_TANH)


class _SwiGLU(torch.autograd.Function):
    @staticmethod
    def forward(ctx, fault, gate, up):
        if fault == INPUTS_TAKEN_AS_CONTIGUOUS:
            gate, up = read_as_contiguous(gate), read_as_contiguous(up)
        ctx.save_for_backward(gate, up)
        ctx.fault, x = fault, wide(gate)
        if fault == GATE_CLAMPED:
            x = x.clamp_max(7)
        sigmoid = x.sigmoid()
        if fault == SIGMOID_OVERFLOWS:
            power = rounded(x.exp(), torch.float16)
            sigmoid = power / (1 + power)
        return (x * sigmoid * wide(up)).to(gate.dtype)

    @staticmethod
    def backward(ctx, grad):
        gate, up, dy = map(wide, (*ctx.saved_tensors, grad))
        dgate, dup = dy * up * silu_slope(gate), dy * gate * gate.sigmoid()
        if ctx.fault == BACKWARD_OF_WHOLE_BLOCKS and gate.ndim and gate.shape[-1] > BLOCK:
            dup[..., gate.shape[-1] // BLOCK * BLOCK :] = 0
        if ctx.fault == GRADIENTS_OVER_INPUTS:
            for saved, values in zip(ctx.saved_tensors, (dgate, dup), strict=True):
                overwrite(saved, values)
        return None, dgate.to(grad.dtype), dup.to(grad.dtype)


def _tanh(fault, x):
    inner = ROOT * (x + (0.04715 if fault == CUBIC_MISTYPED else CUBIC) * x**3)
    if fault == TANH_OVERFLOWS:
        power = (2 * inner).float().exp().to(x.dtype)
        return (power - 1) / (power + 1)
    return inner.tanh()


class _GELU(torch.autograd.Function):
    @staticmethod
    def forward(ctx, fault, x, by_tanh):
        ctx.save_for_backward(x)
        ctx.settings, dtype, x = (fault, by_tanh), x.dtype, wide(x)
        twice = 1 + _tanh(fault, x) if by_tanh else torch.erfc(-x / math.sqrt(2))
        return (0.5 * x * twice).to(dtype)

    @staticmethod
    def backward(ctx, grad):
        # The slope is 0 or 1 long before this bound, which keeps x² finite.
        (fault, by_tanh), x = ctx.settings, wide(ctx.saved_tensors[0]).clamp(-1e4, 1e4)
        if by_tanh:
            tanh, power = _tanh(fault, x), 1 if fault == SLOPE_WITHOUT_THREE else 3
            slope = 1 + tanh + x * (1 - tanh**2) * ROOT * (1 + power * CUBIC * x**2)
        else:
            slope = torch.erfc(-x / math.sqrt(2)) + x * ROOT * (-0.5 * x**2).exp()
        return None, (0.5 * slope * wide(grad)).to(grad.dtype), None


def _gated_inputs(width=256, spread=1.0, transposed=False):
    gate, up = spread * Draws().normal(2, 4, width)
    return {"gate": stored_transposed(gate, 0, 1) if transposed else gate, "up": up}


def _inputs(spread=1.5, **options):
    return {"x": spread * Draws().normal(4, 256), **options}


FAULTS = Registry()
plant = planter(FAULTS, swiglu, _gated_inputs)

INPUTS_TAKEN_AS_CONTIGUOUS = plant("the inputs' strides are ignored", transposed=True)
GATE_CLAMPED = plant("the gate is clamped at 7", spread=3.0)
SIGMOID_OVERFLOWS = plant("the sigmoid is eˣ/(1 + eˣ) in float16", spread=5.0)
BACKWARD_OF_WHOLE_BLOCKS = plant("up's gradient omits a wide row's last block", width=4224)
GRADIENTS_OVER_INPUTS = plant("backward stores the gradients over the inputs", side_effect=True)

plant = planter(FAULTS, gelu, _inputs)

ALWAYS_TANH = plant("the exact form is computed by tanh", approximate="none", spread=2.0)
CUBIC_MISTYPED = plant("the cubic's coefficient is 0.04715")
TANH_OVERFLOWS = plant("tanh is a quotient of float32 exponentials", spread=4.0)
SLOPE_WITHOUT_THREE = plant("the cubic's derivative lacks its factor of 3")
