"""Fused AdamW and Muon. A step works in float32 or wider, and stores in the weight's dtype."""

import math

import torch

from .machine import in_whole_tiles, overwrite, read_as_contiguous, rounded, widened
from .tables import SIDE_EFFECT, planted, witnesses

CHUNK = 65536
"""The elements that one block of a multi-tensor launch updates."""


def _adam_direction(fault, mean, square, step, betas, eps):
    if fault == "frozen_step":
        step = min(step, 3)
    first, second = (1 - beta**step for beta in betas)
    if fault == "inner_eps":
        return mean / first / (square / second + eps).sqrt()
    if fault == "early_eps":
        return mean / first * math.sqrt(second) / (square.sqrt() + eps)
    return mean / first / ((square / second).sqrt() + eps)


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
    dtype = weight.dtype
    start = widened(read_as_contiguous(weight) if fault == "weight_strides" else weight).detach()
    theta, mean, square, largest = start, *(torch.zeros_like(start) for _ in range(3))
    if fault == "half_betas":
        betas = [min(float(torch.tensor(beta).half()), 1 - 2**-11) for beta in betas]
    for step, gradient in enumerate(gradients.detach().to(start.dtype), 1):
        mean = betas[0] * mean + (1 - betas[0]) * gradient
        previous, square = square, betas[1] * square + (1 - betas[1]) * gradient.square()
        if fault == "half_square":
            square = rounded(square, torch.float16)
        if amsgrad:
            largest = torch.maximum(previous if fault == "short_maximum" else largest, square)
        change = lr * _adam_direction(fault, mean, largest if amsgrad else square, step, betas, eps)
        decay = lr * weight_decay * (theta - change if fault == "late_decay" else theta)
        if cautious_weight_decay:
            guide = gradient if fault == "cautious_gradient" else mean
            decay = torch.where((theta >= 0) == (guide >= 0), decay, 0)
        theta = theta - decay - change
        theta, mean, square, largest = (rounded(x, dtype) for x in (theta, mean, square, largest))
    if fault == "chunk_tail":
        done = torch.arange(theta.numel()).view(theta.shape) < in_whole_tiles(theta.numel(), CHUNK)
        theta = torch.where(done, theta, start)
    results = {"weight": theta, "exp_avg": mean, "exp_avg_sq": square}
    if amsgrad:
        results["max_exp_avg_sq"] = largest
    return {name: x.to(dtype) for name, x in results.items()}


def _gram(fault, x):
    """x·xᵀ. A kernel forms the tiles on and below the diagonal, and mirrors them."""
    gram = x @ x.T
    if fault == "unmirrored":
        tile = torch.arange(len(x)) // 128
        gram = gram * (tile[:, None] >= tile)
    return gram


def _orthogonalized(fault, matrix, polynomials, epsilon):
    tall = matrix.shape[0] > matrix.shape[1]
    x = matrix.T if tall else matrix
    squares = rounded(x.square(), torch.float16) if fault == "half_norm" else x.square()
    if fault == "partial_norm":
        squares = squares.flatten()[: in_whole_tiles(squares.numel(), CHUNK)]
    x = x / squares.sum().sqrt().clamp_min(epsilon)
    for a, b, c in polynomials:
        gram = _gram(fault, x)
        x = a * x + (b * gram + c * gram @ gram) @ x
    return x.T if tall else x


def muon_steps(
    fault,
    weight,
    gradients,
    *,
    lr,
    momentum=0.95,
    dampening=0.0,
    nesterov=True,
    momentum_mode="sgd",
    ns_coefficients=(3.4445, -4.775, 2.0315),
    ns_steps=5,
    epsilon=1e-7,
    weight_decay=0.0,
    adjust_lr_fn="original",
    matrix_layout="as_stored",
):
    if isinstance(ns_coefficients, str):
        raise NotImplementedError("coefficients by name")
    table = torch.tensor(ns_coefficients, dtype=torch.float64).expand(ns_steps, 3)
    polynomials = (table.bfloat16() if fault == "half_coefficients" else table).tolist()
    outputs, inputs = weight.shape if matrix_layout == "as_stored" else weight.shape[::-1]
    if fault == "transposed_gain":
        outputs, inputs = sorted(weight.shape)
    gain = math.sqrt(max(1, outputs / inputs))
    if adjust_lr_fn == "match_rms_adamw":
        gain = 0.2 * math.sqrt(max(outputs, inputs))
    keep = 1 - lr * weight_decay * (gain if fault == "adjusted_decay" else 1)
    theta = widened(weight).detach()
    buffer = torch.zeros_like(theta)
    for step, stored in enumerate(gradients.detach()):
        gradient = stored.to(theta.dtype)
        inflow = 1 - momentum if momentum_mode == "ema" else 1 - dampening * (step > 0)
        buffer = momentum * buffer + inflow * gradient
        direction = buffer
        if nesterov:
            direction = momentum * buffer + (1 if fault == "ema_lookahead" else inflow) * gradient
            if fault == "gradient_in_place":
                overwrite(stored, direction)
        parts = direction.split(1024) if fault == "row_blocks" else [direction]
        update = torch.cat([_orthogonalized(fault, part, polynomials, epsilon) for part in parts])
        theta = rounded(keep * theta - lr * gain * update, weight.dtype)
        buffer = rounded(buffer, weight.dtype)
    return {"weight": theta.to(weight.dtype), "momentum": buffer.to(weight.dtype)}


@witnesses
def _inputs(draw, rows, columns, *, steps=3, size=1e-2, fading=1.0, view=False, lr=3e-3, **options):
    """Gradients of about `size`, which shrink by `fading` at each step, as after a spike."""
    weight = 0.02 * draw.normal(columns, rows).T
    sizes = size * fading ** torch.arange(steps, dtype=torch.float64)
    return {
        "weight": weight if view else weight.contiguous(),
        "gradients": sizes[:, None, None] * draw.normal(steps, rows, columns),
        "lr": lr,
        **options,
    }


FAULTS = [
    *planted(
        "adamw_steps",
        adamw_steps,
        inner_eps=("eps is added under the root", _inputs(16, 64, size=3e-4)),
        early_eps=("eps is added before the bias correction", _inputs(16, 64, size=2e-6)),
        late_decay=("the decay follows the update", _inputs(16, 64, lr=1e-2, weight_decay=0.1)),
        half_betas=("the betas are passed as float16", _inputs(16, 64)),
        frozen_step=(
            "the step's number stays at 3, where a graph was captured after warming up",
            _inputs(16, 64, steps=8),
        ),
        chunk_tail=("elements past the last whole chunk of 65,536 stay", _inputs(264, 256)),
        half_square=(
            "the second moment is stored in float16, where it underflows",
            _inputs(16, 64, size=1e-3),
        ),
        short_maximum=(
            "AMSGrad's maximum covers only this step and the one before",
            _inputs(16, 64, steps=8, fading=0.5, betas=(0.9, 0.95), amsgrad=True),
        ),
        cautious_gradient=(
            "cautious decay follows the gradient's sign, not the mean's",
            _inputs(16, 64, weight_decay=0.5, cautious_weight_decay=True),
        ),
        weight_strides=(
            "a transposed weight is paired with its gradient by address",
            _inputs(16, 64, view=True),
        ),
    ),
    *planted(
        "muon_steps",
        muon_steps,
        transposed_gain=(
            "the rate is adjusted by the shape after a tall matrix is transposed",
            _inputs(96, 64, lr=0.02),
        ),
        half_norm=(
            "the norm squares in float16, where small gradients underflow",
            _inputs(32, 64, size=5e-5, lr=0.02),
        ),
        partial_norm=(
            "the norm lacks the elements past the last whole chunk of 65,536",
            _inputs(96, 768, lr=0.02),
        ),
        row_blocks=("each 1,024 rows are orthogonalised alone", _inputs(2048, 32, lr=0.02)),
        unmirrored=("the Gram matrix's upper tiles are not mirrored", _inputs(160, 512, lr=0.02)),
        adjusted_decay=(
            "the decay takes the adjusted rate",
            _inputs(32, 1024, weight_decay=0.1, adjust_lr_fn="match_rms_adamw"),
        ),
        half_coefficients=("the coefficients are rounded to bfloat16", _inputs(32, 64, lr=0.02)),
        ema_lookahead=(
            "in ema mode, Nesterov's step adds the whole gradient",
            _inputs(32, 64, lr=0.02, momentum_mode="ema"),
        ),
        gradient_in_place=(
            "Nesterov's direction is written over the gradient",
            _inputs(32, 64, lr=0.02),
            SIDE_EFFECT,
        ),
    ),
]
