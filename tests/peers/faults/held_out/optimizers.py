"""Fused optimizer steps, which keep the state wide and round the weight after each step."""

import torch

from ..planting import Registry
from .parts import BF16, normal, overwrite, planted, rounded, wide

FAULTS = Registry()


def _draw(steps=3, shape=(16, 32), gain=0.01, lr=1e-3, **options):
    gradients = gain * normal(steps, *shape)
    return {"weight": 0.05 * normal(*shape), "gradients": gradients, "lr": lr, **options}


@planted(
    FAULTS,
    "adamw_steps",
    _draw,
    eps=("Epsilon is added before the second moment's bias correction", {"gain": 3e-6}),
    moment=("The second moment is stored in bfloat16", {"steps": 100}),
    counter=("The step count for bias correction stops at 127", {"steps": 200}),
    chunk=(
        "Elements of a partial chunk after the first 65,536 get no decay",
        {"shape": (260, 256), "weight_decay": 1.0},
    ),
    cautious=(
        "Cautious decay compares the weight's sign with the gradient's",
        {"cautious_weight_decay": True, "weight_decay": 0.1},
    ),
)
def adamw_steps(
    fault,
    weight,
    gradients,
    *,
    lr,
    betas=(0.9, 0.999),
    eps=1e-8,
    weight_decay=0.01,
    amsgrad=False,
    cautious_weight_decay=False,
):
    w, (b1, b2), size = wide(weight), betas, weight.numel()
    m, v, most = (torch.zeros_like(w) for _ in range(3))
    for step, g in enumerate(wide(gradients), 1):
        step = min(step, 127) if fault == "counter" else step
        m, v = b1 * m + (1 - b1) * g, b2 * v + (1 - b2) * g * g
        v = rounded(v, BF16) if fault == "moment" else v
        most = torch.maximum(most, v)
        root, correction = (most if amsgrad else v).sqrt(), (1 - b2**step) ** 0.5
        below = (root + eps) / correction if fault == "eps" else root / correction + eps
        update = lr / (1 - b1**step) * m / below
        decay = lr * weight_decay * w
        if cautious_weight_decay:
            decay = decay * ((w < 0) == ((g if fault == "cautious" else m) < 0))
        if fault == "chunk" and size > 65536:
            decay = decay * (torch.arange(size) < size - size % 65536).view(w.shape)
        w = rounded(w - decay - update, weight.dtype)
    state = {"exp_avg": m, "exp_avg_sq": v} | ({"max_exp_avg_sq": most} if amsgrad else {})
    return {name: x.to(weight.dtype) for name, x in {"weight": w, **state}.items()}


@planted(
    FAULTS,
    "muon_steps",
    _draw,
    side_effects=["in_place"],
    decay=("Decay uses the adjusted rate", {"shape": (96, 16), "weight_decay": 0.1}),
    gram=("The Gram matrix sums only the first 2,048 columns", {"shape": (16, 2304), "steps": 1}),
    slabs=("Over 512 rows are orthogonalised in two halves", {"shape": (576, 32), "steps": 1}),
    nesterov=("In ema mode, Nesterov's gradient lacks its factor 1 − μ", {"momentum_mode": "ema"}),
    coefficients=("The default coefficients are cut to two decimals", {}),
    in_place=("Nesterov's sum is formed in the gradient's memory", {}),
)
def muon_steps(
    fault,
    weight,
    gradients,
    *,
    lr,
    momentum=0.95,
    nesterov=True,
    momentum_mode="sgd",
    ns_steps=5,
    epsilon=1e-7,
    weight_decay=0.0,
    adjust_lr_fn="original",
):
    a, b, c = (3.44, -4.77, 2.03) if fault == "coefficients" else (3.4445, -4.775, 2.0315)

    def orthogonalised(x):
        if len(x) > x.shape[1]:
            return orthogonalised(x.T).T
        x = x / x.square().sum().sqrt().clamp_min(epsilon)
        for _ in range(ns_steps):
            read = x[:, : 2048 if fault == "gram" else None]
            gram = read @ read.T
            x = a * x + (b * gram + c * gram @ gram) @ x
        return x

    p, q = weight.shape
    rate = lr * (max(1, p / q) ** 0.5 if adjust_lr_fn == "original" else 0.2 * max(p, q) ** 0.5)
    w, share = wide(weight), 1 - momentum if momentum_mode == "ema" else 1
    m = torch.zeros_like(w)
    for stored in gradients:
        g = wide(stored)
        m = momentum * m + share * g
        x = (1 if fault == "nesterov" else share) * g + momentum * m if nesterov else m
        if fault == "in_place" and nesterov:
            overwrite(stored, x)
        slabs = x.chunk(2 if fault == "slabs" and len(x) > 512 else 1)
        w = w * (1 - (rate if fault == "decay" else lr) * weight_decay)
        w = rounded(w - rate * torch.cat([orthogonalised(slab) for slab in slabs]), weight.dtype)
    return {"weight": w.to(weight.dtype), "momentum": m.to(weight.dtype)}
