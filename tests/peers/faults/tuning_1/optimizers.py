"""Fused steps, which compute in float32 and store the weight and the state in their own dtype."""

import math

import torch

from tests.peers.faults.planting import Registry
from tests.peers.faults.tuning_1.parts import overwrite, rounded, wide
from tests.peers.faults.tuning_1.witnesses import Draws, planter

CHUNK = 65536
_STEPS_TAKEN = {}


def adamw_steps(
    fault, weight, gradients, *, lr, betas=(0.9, 0.999), eps=1e-8, weight_decay=0.01,
    amsgrad=False, cautious_weight_decay=False,
):  # fmt: skip
    """Loshchilov and Hutter, arXiv 1711.05101."""
    dtype, w, (beta1, beta2) = weight.dtype, wide(weight), betas
    m = v = highest = torch.zeros_like(w)
    first = 1
    if fault == STEP_COUNT_SURVIVES:
        first += _STEPS_TAKEN.get(weight.shape, 0)
        _STEPS_TAKEN[weight.shape] = first - 1 + len(gradients)
    if fault == NO_DECAY_FOR_VECTORS and weight.ndim < 2:
        weight_decay = 0.0
    for step, g in enumerate(wide(gradients), first):
        m, v = beta1 * m + (1 - beta1) * g, beta2 * v + (1 - beta2) * g * g
        if fault == SECOND_MOMENT_IN_FLOAT16:
            v = rounded(v, torch.float16)
        highest = v if fault == AMSGRAD_FORGETS else torch.maximum(highest, v)
        count = step + 1 if fault == COUNTS_FROM_TWO else step
        correction = math.sqrt(1 - beta2**count)
        root = (highest if amsgrad else v).sqrt() / correction
        if fault == EPS_UNDER_ROOT:
            divisor = (root**2 + eps).sqrt()
        else:
            divisor = root + (eps / correction if fault == EPS_BEFORE_CORRECTION else eps)
        move = lr / (1 - beta1**count) * m / divisor
        decay = lr * weight_decay * (w - move if fault == DECAY_AFTER_STEP else w)
        if cautious_weight_decay:
            decay = decay * ((w >= 0) == ((g if fault == CAUTIOUS_BY_GRADIENT else m) >= 0))
        change = (decay + move).contiguous()
        if fault == LAST_CHUNK_SKIPPED and w.numel() > CHUNK:
            change.view(-1)[w.numel() // CHUNK * CHUNK :] = 0
        if fault == UNALIGNED_TAIL_SKIPPED:
            change.view(-1)[w.numel() // 4 * 4 :] = 0
        w, m, v, highest = (rounded(x, dtype) for x in (w - change, m, v, highest))
    results = {"weight": w, "exp_avg": m, "exp_avg_sq": v}
    if amsgrad:
        results["max_exp_avg_sq"] = highest
    return {name: x.to(dtype) for name, x in results.items()}


def muon_steps(
    fault, weight, gradients, *, lr, momentum=0.95, dampening=0.0, nesterov=True,
    momentum_mode="sgd", ns_coefficients=(3.4445, -4.775, 2.0315), ns_steps=5, epsilon=1e-7,
    weight_decay=0.0, adjust_lr_fn="original", matrix_layout="as_stored",
):  # fmt: skip
    """Jordan et al., 2024."""
    if isinstance(ns_coefficients, str):
        raise NotImplementedError("named coefficients")
    polynomials = torch.tensor(ns_coefficients, dtype=torch.float64).expand(ns_steps, 3)
    if fault == COEFFICIENTS_IN_BFLOAT16:
        polynomials = rounded(polynomials, torch.bfloat16)
    as_stored = matrix_layout == "as_stored" or fault == LAYOUT_IGNORED
    outputs, inputs = weight.shape if as_stored else weight.shape[::-1]
    gain = math.sqrt(max(1, outputs / inputs))
    if adjust_lr_fn == "match_rms_adamw":
        gain = 0.2 * math.sqrt(outputs if fault == RMS_BY_OUTPUTS else max(outputs, inputs))
    keep = 1 - lr * weight_decay * (gain if fault == DECAY_BY_ADJUSTED_RATE else 1)
    dtype, w = weight.dtype, wide(weight)
    m = torch.zeros_like(w)
    for step, g in enumerate(wide(gradients)):
        inflow = 1 - dampening if step or fault == FIRST_STEP_DAMPED else 1
        if momentum_mode == "ema":
            inflow = 1 - momentum
        before, m = m, momentum * m + inflow * g
        ahead = before if fault == NESTEROV_OF_OLD_MOMENTUM else m
        direction = momentum * ahead + inflow * g if nesterov else m
        if fault == DIRECTION_OVER_GRADIENT:
            overwrite(gradients[step], direction)
        shards = direction.split(1024) if fault == SHARDS_ORTHOGONALISED_ALONE else [direction]
        direction = torch.cat([_orthogonalized(fault, x, polynomials, epsilon) for x in shards])
        w, m = rounded(keep * w - lr * gain * direction, dtype), rounded(m, dtype)
    return {"weight": w.to(dtype), "momentum": m.to(dtype)}


def _orthogonalized(fault, matrix, polynomials, epsilon):
    is_tall = len(matrix) > matrix.shape[1]
    x = matrix.T if is_tall else matrix
    squares = x.square()
    if fault == NORM_SQUARED_IN_FLOAT16:
        squares = rounded(squares, torch.float16)
    x = x / squares.sum().sqrt().clamp_min(epsilon)
    for a, b, c in polynomials.tolist():
        gram = x[:, :4096] @ x[:, :4096].T if fault == GRAM_OF_4096_COLUMNS else x @ x.T
        x = a * x + (b * gram + c * gram @ gram) @ x
    return x.T if is_tall else x


def _inputs(shape=(32, 48), steps=3, spread=0.01, size=0.02, fading=1.0, lr=0.01, **options):
    draw = Draws()
    weight = size * draw.normal(*shape)
    gradients = torch.stack([spread * fading**step * draw.normal(*shape) for step in range(steps)])
    return {"weight": weight, "gradients": gradients, "lr": lr, **options}


FAULTS = Registry()
plant = planter(FAULTS, adamw_steps, _inputs)

STEP_COUNT_SURVIVES = plant("the step count goes on from the last call", side_effect=True)
NO_DECAY_FOR_VECTORS = plant("a vector does not decay", shape=(64,), size=1.0, weight_decay=0.1)
SECOND_MOMENT_IN_FLOAT16 = plant("the second moment underflows in float16", spread=1e-3)
AMSGRAD_FORGETS = plant(
    "amsgrad takes the latest second moment", steps=6, fading=0.5, betas=(0.9, 0.95), amsgrad=True
)
COUNTS_FROM_TWO = plant("the bias corrections count from step 2")
EPS_UNDER_ROOT = plant("eps is added under the root", spread=1e-3)
EPS_BEFORE_CORRECTION = plant("eps is added before the bias correction", spread=1e-5)
DECAY_AFTER_STEP = plant("the weight decays after the step", weight_decay=0.1)
CAUTIOUS_BY_GRADIENT = plant(
    "cautious decay follows the gradient's sign",
    size=1.0,
    weight_decay=0.1,
    cautious_weight_decay=True,
)
LAST_CHUNK_SKIPPED = plant("a large weight's last, partial chunk stays", shape=(100, 768), steps=1)
UNALIGNED_TAIL_SKIPPED = plant("elements after the last whole four stay", shape=(197,))

plant = planter(FAULTS, muon_steps, _inputs)

COEFFICIENTS_IN_BFLOAT16 = plant("the coefficients are rounded to bfloat16")
LAYOUT_IGNORED = plant("the rate ignores the layout", matrix_layout="input_output")
RMS_BY_OUTPUTS = plant("AdamW's RMS is matched by the outputs", adjust_lr_fn="match_rms_adamw")
DECAY_BY_ADJUSTED_RATE = plant(
    "the decay takes the adjusted rate", shape=(128, 32), weight_decay=0.1
)
FIRST_STEP_DAMPED = plant("the first gradient is damped too", dampening=0.1, nesterov=False)
NESTEROV_OF_OLD_MOMENTUM = plant("Nesterov's step looks from the old momentum")
DIRECTION_OVER_GRADIENT = plant("the direction is stored over the gradient", side_effect=True)
SHARDS_ORTHOGONALISED_ALONE = plant(
    "each 1,024 rows are orthogonalised by themselves", shape=(2048, 32), steps=1
)
NORM_SQUARED_IN_FLOAT16 = plant("the norm's squares underflow in float16", spread=5e-5)
GRAM_OF_4096_COLUMNS = plant(
    "the Gram matrix sums 4,096 columns at most", shape=(16, 5120), steps=1
)
