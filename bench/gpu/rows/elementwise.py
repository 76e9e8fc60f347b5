"""Gates, RoPE, the short convolution and a product, against eager and compiled PyTorch."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from bench.gpu.row import Op, Row, Setting, normals, torch
from ruda_np import ops
from ruda_np.backend import BFLOAT16


def rows(setting: Setting) -> Iterator[Row]:
    tokens, width, heads = (32, 64, 1) if setting.small else (8192, 4096, 16)
    hidden = (tokens, width)
    F = torch and torch.nn.functional

    yield from Op(
        setting,
        f"linear, {tokens} x {width} x {width}",
        normals(hidden, (width, width)),
        ops.linear,
    ).against("PyTorch", {"eager": lambda x, weight: F.linear(x, weight)})
    yield from Op(
        setting, f"SwiGLU, {tokens} x {width}", normals(hidden, hidden), ops.swiglu
    ).against_pytorch(lambda gate, up: F.silu(gate) * up)
    yield from Op(setting, f"GELU, {tokens} x {width}", normals(hidden), ops.gelu).against_pytorch(
        lambda x: F.gelu(x, approximate="tanh")
    )

    angles = np.arange(tokens)[:, None, None] * 1e4 ** (-np.arange(64) / 64)
    yield from Op(
        setting,
        f"RoPE, {tokens} tokens, {heads} heads of 128",
        normals((1, tokens, heads, 128)),
        lambda x: ops.rope(x, heads, 128),
        constants=lambda: [table(angles).astype(BFLOAT16) for table in (np.cos, np.sin)],
    ).against_pytorch(_rope)
    yield from Op(
        setting,
        f"short convolution, {tokens} x {width}",
        normals((1, *hidden), (width, 1, 4)),
        lambda x, weight: ops.short_conv(x, weight, activation="silu").output,
    ).against_pytorch(_short_conv, note="the peer is conv1d, and not causal-conv1d")


def _rope(x: Any, cos: Any, sin: Any) -> Any:
    first, second = x.chunk(2, -1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin], -1)


def _short_conv(x: Any, weight: Any) -> Any:
    y = torch.nn.functional.conv1d(x.mT, weight, padding=3, groups=len(weight))
    return torch.nn.functional.silu(y[..., :-3]).mT
