"""On PyTorch's E4M3 cast, a table of E2M1, and logarithms. Scales multiply as reciprocals."""

import torch
from torch.nn import functional as F

from ruda_np.reference.functional.block_quantizers import Quantized

# The codes that end in 0 come first, so that the first of two nearest is the even one.
_E2M1 = torch.tensor([0, 1, 2, 4, 0.5, 1.5, 3, 6])


def e4m3(x):
    return x.clamp(-448, 448).to(torch.float8_e4m3fn).float()


def e2m1(x):
    return _E2M1[(x.abs().clamp(max=6)[..., None] - _E2M1).abs().argmin(-1)].copysign(x)


def quantize(x, block, scales_of, round_off, tensor_scale=1.0):
    (rows, columns), (height, width) = x.shape, block
    padded = F.pad(x.float(), (0, -columns % width, 0, -rows % height))
    blocks = padded.reshape(len(padded) // height, height, padded.shape[1] // width, width)
    scales = scales_of(blocks.abs().amax((1, 3), keepdim=True))
    values = round_off(blocks * torch.where(scales > 0, 1 / (scales * tensor_scale), 0))
    values = values.reshape(padded.shape)[:rows, :columns]
    return Quantized(values.to(x.dtype), scales[:, 0, :, 0].to(x.dtype))


def _power(exponent):
    return exponent.clamp(-127, 127).exp2().float()


def microscale(amax, rule, largest, top_exponent, mantissa_bits):
    amax = amax.double()
    if rule == "ceil":
        return _power((amax / largest).log2().ceil())
    if rule == "even":
        step = (amax.log2().floor().clamp(min=-200) - mantissa_bits).exp2()
        amax = (amax / step).round() * step
    return _power(amax.log2().floor() - top_exponent)


def fp8_block_quantize(x, *, block_rows=1, power_of_two=False, min_scale=0.0):
    def scales_of(amax):
        scales = (amax / 448).clamp(min=min_scale)
        return _power(scales.double().log2().ceil()) if power_of_two else scales

    return quantize(x, (block_rows, 128), scales_of, e4m3)


def mxfp8_quantize(x, *, scale_rule="floor"):
    return quantize(x, (1, 32), lambda amax: microscale(amax, scale_rule, 448, 8, 3), e4m3)


def mxfp4_quantize(x, *, scale_rule="floor"):
    return quantize(x, (1, 32), lambda amax: microscale(amax, scale_rule, 6, 2, 1), e2m1)


def nvfp4_quantize(x, *, tensor_scale=1.0, min_scale=0.0):
    def scales_of(amax):
        return e4m3((amax / (6 * tensor_scale)).clamp(min=min_scale))

    return quantize(x, (1, 16), scales_of, e2m1, tensor_scale)
