"""Norms, activations and attention, each with its backward."""

from collections.abc import Mapping
from typing import Any

import numpy as np

import ruda_np as rn
from bench.memory import extra_memory
from bench.row import Comparison, Measurement
from bench.rows._nodes import node_row
from ruda_np import ops

_TOKENS, _WIDTH = (8, 512, 768), (768,)
_WIDE = (8, 512, 1536)


def _activation(op: str, **options: str) -> Comparison:
    name = "_".join([op, *options.values()])
    return node_row(
        name,
        f"{' '.join([op, *options.values()])}, 4096×1536",
        [_WIDE],
        lambda x: getattr(ops, op)(x, **options),
        lambda torch, x: getattr(torch.nn.functional, op)(x, **options),
    )


def _attention(name: str, heads: int, groups: int, length: int, *, causal: bool) -> Comparison:
    keys = (2, groups, length, 64)
    return node_row(
        name,
        f"flash_attention, B=2 H={heads}/{groups} S={length} D=64" + ", causal" * causal,
        [(2, heads, length, 64), keys, keys],
        lambda q, k, v: ops.flash_attention(q, k, v, causal=causal),
        lambda torch, q, k, v: torch.nn.functional.scaled_dot_product_attention(
            q, k, v, is_causal=causal, enable_gqa=True
        ),
        flops=14 * 2 * heads * length**2 * 64 / (2 if causal else 1),
        compiles=False,
    )


def _short_conv_in_torch(torch: Any, x: Any, weight: Any) -> Any:
    y = torch.nn.functional.conv1d(x.mT, weight, padding=weight.shape[2] - 1, groups=len(weight))
    return torch.nn.functional.silu(y[..., : x.shape[1]]).mT


def _flash_memory(small: bool) -> Mapping[str, float]:
    for length in (128, 256 if small else 8192):  # the first pass loads the kernels
        shape = (4, 1, 4, length, 64)
        *inputs, cotangent = np.random.default_rng(0).standard_normal(shape, np.float32)
        with extra_memory() as memory:
            _, pullback = rn.vjp(lambda *qkv: ops.flash_attention(*qkv, causal=True), *inputs)
            pullback(cotangent)
    return {"extra memory, MB": memory.bytes / 1e6}


ROWS = [
    node_row(
        "layer_norm",
        "layer_norm, 4096×768",
        [_TOKENS, _WIDTH, _WIDTH],
        ops.layer_norm,
        lambda torch, x, *affine: torch.nn.functional.layer_norm(x, _WIDTH, *affine),
    ),
    node_row(
        "rms_norm",
        "rms_norm, 4096×768",
        [_TOKENS, _WIDTH],
        ops.rms_norm,
        lambda torch, x, weight: torch.nn.functional.rms_norm(x, _WIDTH, weight, 1e-5),
    ),
    node_row(
        "channel_norm",
        "channel_norm, 8×256×1024",
        [(8, 256, 1024), (256,), (256,)],
        ops.channel_norm,
        lambda torch, x, *affine: torch.nn.functional.layer_norm(x.mT, (256,), *affine).mT,
    ),
    node_row(
        "batch_norm2d",
        "batch_norm2d, 16×64×56×56",
        [(16, 64, 56, 56), (64,), (64,)],
        ops.batch_norm2d,
        lambda torch, x, *affine: torch.nn.functional.batch_norm(x, None, None, *affine, True),
    ),
    _attention("flash_attention", 8, 8, 2048, causal=True),
    _attention("flash_attention_full", 12, 12, 512, causal=False),
    _attention("flash_attention_grouped", 9, 3, 256, causal=True),
    node_row(
        "short_conv",
        "short_conv with SiLU, 8×512×1536, 4 taps",
        [_WIDE, (1536, 1, 4)],
        lambda x, weight: ops.short_conv(x, weight, activation="silu").output,
        _short_conv_in_torch,
    ),
    node_row(
        "softmax",
        "softmax, 4096×1536",
        [_WIDE],
        ops.softmax,
        lambda torch, x: torch.softmax(x, -1),
    ),
    node_row(
        "silu_mul",
        "silu_mul, 4096×1536",
        [_WIDE],
        ops.silu_mul,
        lambda torch, x: torch.mul(torch.nn.functional.silu((pair := x.chunk(2, -1))[0]), pair[1]),
    ),
    _activation("gelu", approximate="tanh"),
    _activation("gelu", approximate="none"),
    *map(_activation, ("relu", "silu", "tanh", "mish")),
    Measurement(
        "flash_memory", "Flash attention, S=8192, 4 heads of 64, with backward", _flash_memory
    ),
]
