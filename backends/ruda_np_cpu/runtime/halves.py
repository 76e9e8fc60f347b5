"""Conversions between float32 and the 16-bit floats, in integer arithmetic that any CPU has.

Numba has neither type, so kernels see bfloat16 as uint16 and float16 as int16. Narrowing rounds
to nearest even.
"""

from numba import types

from ruda_np_cpu.runtime.expressions import F32, I16, I32, Value

_INFINITY_BITS = 0x7F800000
_MAGNITUDE = 0x7FFFFFFF
_FLOAT16_REBIAS = (127 - 15) << 23


def _widen_bfloat16(bits: Value) -> Value:
    return (bits.convert("zext", I32) << 16).convert("bitcast", F32)


def _narrow_bfloat16(x: Value) -> Value:
    bits = x.convert("bitcast", I32)
    rounded = bits + 0x7FFF + ((bits >> 16) & 1)
    return (rounded.unless(x.is_nan(), bits | 0x400000) >> 16).convert("trunc", I16)


def _widen_float16(half: Value) -> Value:
    bits = half.convert("zext", I32)
    magnitude = bits & 0x7FFF
    normal = (magnitude << 13) + _FLOAT16_REBIAS
    subnormal = (magnitude.convert("sitofp", F32) * 2.0**-24).convert("bitcast", I32)
    wide = normal.unless(magnitude > 0x7BFF, normal | _INFINITY_BITS)
    wide = wide.unless(magnitude < 0x400, subnormal)
    return (wide | ((bits & 0x8000) << 16)).convert("bitcast", F32)


def _narrow_float16(x: Value) -> Value:
    bits = x.convert("bitcast", I32)
    magnitude = bits & _MAGNITUDE
    normal = (magnitude - _FLOAT16_REBIAS + 0xFFF + ((magnitude >> 13) & 1)) >> 13
    # Adding ½ leaves the value's multiple of 2⁻²⁴, rounded, in the low bits.
    subnormal = (abs(x) + 0.5).convert("bitcast", I32) & 0xFFFF
    half = normal.unless(abs(x) < 2.0**-14, subnormal).unless(abs(x) > 65520.0, 0x7C00)
    half = half.unless(magnitude > _INFINITY_BITS, 0x7E00)
    return (half | ((bits >> 16) & 0x8000)).convert("trunc", I16)


WIDEN = {types.uint16: _widen_bfloat16, types.int16: _widen_float16}
NARROW = {types.uint16: _narrow_bfloat16, types.int16: _narrow_float16}
