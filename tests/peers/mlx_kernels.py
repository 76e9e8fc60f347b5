"""MLX's own ops, under the signatures of ours."""

import ml_dtypes
import mlx.core as mx
import numpy as np
from mlx import nn


def rms_norm(x, weight, eps):
    return mx.fast.rms_norm(x, weight, eps)


def layer_norm(x, weight, bias=None, eps=1e-5):
    return mx.fast.layer_norm(x, weight, bias, eps)


def rope(x, num_heads, head_dim, theta_base, position_offset, *, interleaved, rotary_dim=None):
    length = x.shape[1 if x.ndim > 2 else 0]
    heads = x.reshape(-1, length, num_heads, head_dim).swapaxes(1, 2)
    options = {"traditional": interleaved, "base": theta_base, "offset": position_offset}
    rotated = mx.fast.rope(heads, rotary_dim or head_dim, scale=1.0, **options)
    return rotated.swapaxes(1, 2).reshape(x.shape)


def attention(q, k, v, scale=None, *, causal, query_offset, sinks=None):
    # MLX's causal mask puts the last query at the last key.
    if q.ndim != 4 or (causal and query_offset != k.shape[2] - q.shape[2]):
        raise NotImplementedError
    scale = q.shape[-1] ** -0.5 if scale is None else scale
    mask = "causal" if causal else None
    return mx.fast.scaled_dot_product_attention(q, k, v, scale=scale, mask=mask, sinks=sinks)


def softmax(x, dim):
    return mx.softmax(x, dim, precise=True)


def logsumexp(x, dim=None, keepdim=False):
    return mx.logsumexp(x, dim, keepdim)


def matmul(a, b):
    return a @ b


def cross_entropy_terms(logits, labels, *, label_smoothing):
    if label_smoothing == 1 or (labels < 0).any():
        raise NotImplementedError
    wide = logits.astype(mx.float32)
    return nn.losses.cross_entropy(wide, labels, label_smoothing=label_smoothing)


def kl_terms(predictions, targets, *, log_target):
    if not log_target:
        raise NotImplementedError
    return nn.losses.kl_div_loss(predictions.astype(mx.float32), targets.astype(mx.float32))


FORMATS = {
    "mxfp8": (ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e8m0fnu),
    "mxfp4": (ml_dtypes.float4_e2m1fn, ml_dtypes.float8_e8m0fnu),
    "nvfp4": (ml_dtypes.float4_e2m1fn, ml_dtypes.float8_e4m3fn),
}


def _packed(mode, values, scales):
    codes, scale_codes = (
        np.array(x.astype(mx.float32)).astype(dtype).view(np.uint8)
        for x, dtype in zip((values, scales), FORMATS[mode], strict=True)
    )
    if mode != "mxfp8":
        codes = codes[:, ::2] | codes[:, 1::2] << 4
    return mx.array(np.ascontiguousarray(codes).view(np.uint32)), mx.array(scale_codes)


def quantized_matmul(mode, a, a_scales, b, b_scales):
    """MLX's product takes one operand quantized, so MLX first dequantizes the other."""
    left = mx.dequantize(*_packed(mode, a, a_scales), mode=mode, dtype=a.dtype)
    return mx.quantized_matmul(left, *_packed(mode, b, b_scales), mode=mode)


def quantize(mode, x):
    codes, scales = (np.array(y).view(np.uint8) for y in mx.quantize(x, mode=mode))
    if mode != "mxfp8":
        codes = np.stack([codes & 15, codes >> 4], -1).reshape(x.shape)
    return [
        mx.array(y.view(dtype).astype(np.float32))
        for y, dtype in zip((codes, scales), FORMATS[mode], strict=True)
    ]


def microscaled(mode, x, *, scale_rule):
    if scale_rule != "ceil":
        raise NotImplementedError
    return quantize(mode, x)
