"""Causal attention, against the fastest backend of PyTorch's scaled_dot_product_attention."""

import functools
from collections.abc import Iterator
from typing import Any

from bench.gpu.row import Op, Row, Setting, normals, torch
from ruda_np import ops

_BACKENDS = {"cuDNN": "CUDNN_ATTENTION", "FlashAttention-2": "FLASH_ATTENTION"}


def rows(setting: Setting) -> Iterator[Row]:
    for batch, length, heads, key_heads, size, rate in (
        (8, 1024, 12, 12, 64, 0.0),
        (8, 1024, 12, 12, 64, 0.1),
        (1, 8192, 16, 16, 128, 0.0),
        (4, 2048, 8, 2, 256, 0.0),
    ):
        if setting.small:
            batch, length, heads, key_heads = 1, 24, heads // key_heads, 1
        name = f"attention, {batch} x {length}, {heads} heads of {size}" + ", dropout" * bool(rate)
        keys = (batch, length, key_heads, size)
        yield from Op(
            setting,
            name,
            normals((batch, length, heads, size), keys, keys),
            functools.partial(_ours, dropout=rate),
            check_options={"dropout": 0.0},
        ).against(
            "PyTorch",
            {x: functools.partial(_theirs, _BACKENDS[x], dropout=rate) for x in _BACKENDS},
            note="compared with dropout off" if rate else "",
        )


def _ours(*arrays: Any, dropout: float) -> Any:
    """Token-major, as a model has them."""
    heads = (ops.transpose(x, 1, 2) for x in arrays)
    return ops.transpose(ops.flash_attention(*heads, causal=True, dropout=dropout), 1, 2)


def _theirs(backend: str, *arrays: Any, dropout: float) -> Any:
    from torch.nn.attention import SDPBackend, sdpa_kernel

    q, k, v = (x.transpose(1, 2) for x in arrays)
    with sdpa_kernel(getattr(SDPBackend, backend)):
        return torch.nn.functional.scaled_dot_product_attention(
            q, k, v, dropout_p=dropout, is_causal=True, enable_gqa=q.shape != k.shape
        ).transpose(1, 2)
