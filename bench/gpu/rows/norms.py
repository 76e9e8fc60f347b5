"""Norms and the cross entropy, which reduce each row, against eager and compiled PyTorch."""

from collections.abc import Iterator

import numpy as np

from bench.gpu.row import Op, Row, Setting, normals, torch
from ruda_np import losses, ops


def rows(setting: Setting) -> Iterator[Row]:
    tokens, width, heads, vocabulary = (
        (32, 64, 1, 512) if setting.small else (8192, 4096, 16, 65536)
    )
    hidden, by_head = (tokens, width), (tokens * heads, 128)
    F = torch and torch.nn.functional

    yield from Op(
        setting, f"RMSNorm, {tokens} x {width}", normals(hidden, (width,)), ops.rms_norm
    ).against_pytorch(lambda x, weight: F.rms_norm(x, (width,), weight, 1e-5))
    yield from Op(
        setting,
        f"LayerNorm, {tokens} x {width}",
        normals(hidden, (width,), (width,)),
        ops.layer_norm,
    ).against_pytorch(lambda x, weight, bias: F.layer_norm(x, (width,), weight, bias))
    yield from Op(
        setting,
        f"gated RMSNorm, {tokens * heads} x 128",
        normals(by_head, (128,), by_head),
        lambda x, weight, gate: ops.rms_norm_gated(x, weight, None, gate),
    ).against_pytorch(lambda x, weight, gate: F.rms_norm(x, (128,), weight, 1e-5) * F.silu(gate))

    labels = np.arange(tokens // 4) % vocabulary
    yield from Op(
        setting,
        f"cross entropy, {len(labels)} x {vocabulary}",
        normals((len(labels), vocabulary)),
        lambda logits: losses.CrossEntropyLoss().forward_terms(logits, labels).values,
        constants=lambda: [labels],
    ).against_pytorch(lambda logits, labels: F.cross_entropy(logits, labels, reduction="none"))
