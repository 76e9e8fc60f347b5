"""Other forms of activations, rotary embeddings and norms."""

from ruda_np import ops
from ruda_np.autograd import Operand, data_of
from ruda_np.backend import FLOAT64
from ruda_np.reference.conventions.forms import Convention, Op, changing, setting

_GELU = [
    setting('GELU in the erf form (approximate="none")', approximate="none"),
    setting('GELU in the tanh form (approximate="tanh")', approximate="tanh"),
    Convention(
        "GELU as x·sigmoid(1.702x)",
        lambda _, x, approximate: ops.sigmoid_gate(x, ops.scale(x, 1.702)),
    ),
]

_ROPE = [
    setting("RoPE pairing of neighbours (interleaved=True)", interleaved=True),
    setting("RoPE pairing of split halves (interleaved=False)", interleaved=False),
    changing("RoPE positions that start at 1", "position_offset", lambda offset: offset + 1),
]


def _rms_norm_rounding_to(dtype: str) -> Convention:
    def apply(_: Op, x: Operand, weight: Operand, eps: float, weight_offset: float) -> Operand:
        ones = ops.add(ops.scale(data_of(weight), 0.0), 1.0)
        normalized = ops.cast(ops.cast(ops.rms_norm(x, ones, eps), dtype), x.dtype)
        return ops.mul(normalized, ops.add(weight, weight_offset))

    return Convention(f"RMSNorm rounds to {dtype} before the weight, as Llama does", apply, dtype)


def _rms_norm_eps_outside(
    _: Op, x: Operand, weight: Operand, eps: float, weight_offset: float
) -> Operand:
    wide = ops.cast(x, FLOAT64)
    root = ops.sqrt(ops.mean(ops.mul(wide, wide), -1, keepdim=True))
    return ops.mul(
        ops.cast(ops.div(wide, ops.add(root, eps)), x.dtype), ops.add(weight, weight_offset)
    )


_SMALLER_EPS = setting("eps is 1e-6", eps=1e-6)

_RMS_NORM = [
    _SMALLER_EPS,
    setting("RMSNorm scales by 1 + weight (weight_offset=1)", weight_offset=1.0),
    *map(_rms_norm_rounding_to, ("bfloat16", "float16")),
    Convention("RMSNorm adds eps outside the root", _rms_norm_eps_outside),
]


def _gate_before_norm(
    _: Op, x: Operand, weight: Operand, bias: Operand | None, gate: Operand, eps: float
) -> Operand:
    y = ops.rms_norm(ops.swiglu(gate, x), weight, eps)
    return y if bias is None else ops.add(y, bias)


def _halves_swapped(x: Operand) -> Operand:
    return ops.concat(ops.split(x, x.shape[-1] // 2, -1)[::-1], -1)


CONVENTIONS = {
    "gelu": _GELU,
    "rope": _ROPE,
    "rms_norm": _RMS_NORM,
    "layer_norm": [_SMALLER_EPS],
    "rms_norm_gated": [
        _SMALLER_EPS,
        Convention("the gate comes before the norm", _gate_before_norm),
    ],
    "silu_mul": [changing("the gate is the second half", "x", _halves_swapped)],
}
