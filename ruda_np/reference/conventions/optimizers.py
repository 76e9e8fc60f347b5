"""Other forms of Muon and Adam, and other libraries' defaults."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from ruda_np.backend import BFLOAT16, HostArray, work_dtype
from ruda_np.optim.adamw import AdamWRule
from ruda_np.optim.muon import MuonRule
from ruda_np.optim.muon_polynomials import JORDAN
from ruda_np.reference.conventions.forms import Convention, Op, setting

# Each step's update is found by running all steps up to it.
_MOST_STEPS = 16


def _corrected_nesterov(gradients: HostArray, beta: float) -> Iterator[tuple[HostArray, HostArray]]:
    """For each step t, the moving average m and βm/(1 − βᵗ⁺¹) + (1 − β)g/(1 − βᵗ).

    Dozat 2016, "Incorporating Nesterov Momentum into Adam", with a constant β.
    """
    mean = np.zeros(gradients.shape[1:], work_dtype(gradients.dtype))
    for step, gradient in enumerate(gradients.astype(mean.dtype), 1):
        inflow = (1 - beta) * gradient
        mean = beta * mean + inflow
        yield mean, beta * mean / (1 - beta ** (step + 1)) + inflow / (1 - beta**step)


def _optax_muon(op: Op, weight: HostArray, gradients: HostArray, **options: Any) -> Any:
    """With no momentum of its own, our Muon orthogonalises whatever direction it is handed."""
    beta = options.get("momentum", MuonRule.momentum)
    if options.get("dampening"):
        raise ValueError("optax has no dampening")
    means, directions = zip(*_corrected_nesterov(gradients, beta), strict=True)
    direct = options | {"momentum": 0.0, "nesterov": False}
    result = op(weight=weight, gradients=np.stack(directions).astype(weight.dtype), **direct)
    state = means[-1] if options.get("momentum_mode") == "ema" else means[-1] / (1 - beta)
    return result | {"momentum": state.astype(result["momentum"].dtype)}


def _coefficients_in_bfloat16(op: Op, **arguments: Any) -> Any:
    """They are shifted and not set, so that a slight change of them keeps its effect."""
    given, usual = arguments.get("ns_coefficients", JORDAN), np.array(JORDAN)
    if isinstance(given, str) or not np.allclose(given, usual, rtol=1e-4):
        raise ValueError("the case has other coefficients than optax")
    shifted = np.array(given) + (usual.astype(BFLOAT16).astype(float) - usual)
    return op(**(arguments | {"ns_coefficients": shifted.tolist()}))


def _optax_nadam(default_decay: float) -> Convention:
    def apply(_: Op, weight: HostArray, gradients: HostArray, lr: float, **options: Any) -> Any:
        (beta1, beta2), eps = (
            options.pop("betas", AdamWRule.betas),
            options.pop("eps", AdamWRule.eps),
        )
        decay = options.pop("weight_decay", default_decay)
        if any(options.values()):
            raise ValueError("optax's NAdam has none of these options")
        steps = zip(gradients, _corrected_nesterov(gradients, beta1), strict=True)
        square: Any = 0.0
        for step, (gradient, (mean, direction)) in enumerate(steps, 1):
            square = beta2 * square + (1 - beta2) * gradient.astype(mean.dtype) ** 2
            update = direction / (np.sqrt(square / (1 - beta2**step)) + eps)
            weight = np.asarray(
                (1 - lr * decay) * weight.astype(mean.dtype) - lr * update, weight.dtype
            )
        states = {"exp_avg": mean, "exp_avg_sq": square}
        return {"weight": weight} | {n: np.asarray(x, weight.dtype) for n, x in states.items()}

    return Convention(
        "Nesterov momentum with bias correction, as in optax's nadam and nadamw (nesterov=True)",
        apply,
    )


def _float32_correction(default_decay: float | None) -> Convention:
    """1 − 0.999 in float32 is off by 1.3e-5 of itself, and so each early update by half of that."""

    def apply(op: Op, weight: HostArray, gradients: HostArray, **options: Any) -> Any:
        if len(gradients) > _MOST_STEPS:
            raise ValueError("the steps are too many to take apart")
        beta2, wide = options.get("betas", AdamWRule.betas)[1], work_dtype(weight.dtype)
        decay = 0.0 if default_decay is None else options.get("weight_decay", default_decay)
        keep = 1 - options["lr"] * decay
        before = moved = weight.astype(wide)
        for step in range(1, len(gradients) + 1):
            result = op(weight=weight.copy(), gradients=gradients[:step], **options)
            coarse = 1 - float(np.float32(float(np.float32(beta2)) ** step))
            after = result["weight"].astype(wide)
            moved = keep * moved + (after - keep * before) * (coarse / (1 - beta2**step)) ** 0.5
            before = after
        return result | {"weight": np.asarray(moved, weight.dtype)}

    return Convention("the bias correction 1 − β₂ᵗ is formed in float32, as in optax", apply)


_MUON = [
    setting('Muon\'s momentum is a moving average (momentum_mode="ema")', momentum_mode="ema"),
    setting('Muon\'s momentum is a plain sum (momentum_mode="sgd")', momentum_mode="sgd"),
    setting("Muon's momentum is not Nesterov's (nesterov=False)", nesterov=False),
    setting(
        'Muon scales by √max(1, rows/columns) (adjust_lr_fn="original")', adjust_lr_fn="original"
    ),
    setting(
        'Muon scales by 0.2·√max(rows, columns) (adjust_lr_fn="match_rms_adamw")',
        adjust_lr_fn="match_rms_adamw",
    ),
    setting(
        'Muon scales for an [in, out] weight (matrix_layout="input_output")',
        matrix_layout="input_output",
    ),
    setting("torch.optim.Muon's default weight decay (weight_decay=0.1)", weight_decay=0.1),
    Convention(
        "the iteration's coefficients are rounded to bfloat16, as optax does for such weights",
        _coefficients_in_bfloat16,
    ),
    Convention("Nesterov momentum with bias correction, as in optax.contrib.muon", _optax_muon),
]

_ADAMW = [
    setting("RUDA's defaults (eps=1e-5, weight_decay=1e-4)", eps=1e-5, weight_decay=1e-4),
    setting("no weight decay (weight_decay=0)", weight_decay=0.0),
    setting("optax's default weight decay (weight_decay=1e-4)", weight_decay=1e-4),
    _float32_correction(AdamWRule.weight_decay),
    _optax_nadam(AdamWRule.weight_decay),
]

CONVENTIONS = {
    "muon_steps": _MUON,
    "adamw_steps": _ADAMW,
    "adam_steps": [_float32_correction(None), _optax_nadam(0.0)],
}
