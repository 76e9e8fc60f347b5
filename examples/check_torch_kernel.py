"""Check a PyTorch gated delta kernel, forward and backward, against float64."""

import torch

from ruda_np import reference


def my_kernel(query, key, value, *, beta, log_decay, initial_state):
    """Token by token, head-major: [B, H, T, ·]. Put your own kernel here."""
    state, outputs = initial_state, []
    for t in range(query.shape[2]):
        q, k, v = (x[:, :, t, None].float() for x in (query, key, value))
        state = state * log_decay[:, :, t, None, None].exp()
        state = state + k.mT * beta[:, :, t, None, None] * (v - k @ state)
        outputs.append(q @ state * query.shape[-1] ** -0.5)
    return torch.cat(outputs, 2).to(query.dtype), state


for dtype in ("float32", "bfloat16"):
    # A loop over tokens is slow, so the sweep stops short of its usual 4,097.
    limits = {"tokens": range(1, 200), "key_size": [16, 64]}
    report = reference.check(
        "gated_delta_rule", my_kernel, framework="torch", dtype=dtype, limits=limits
    )
    print(report, end="\n\n")
    if not report.passed:
        raise SystemExit(1)
