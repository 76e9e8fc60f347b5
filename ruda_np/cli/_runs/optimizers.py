"""The optimizer and the schedule that settings stand for."""

from typing import Any

from ruda_np import models, optim
from ruda_np.autograd import Role
from ruda_np.backend import as_dtype, work_dtype
from ruda_np.cli._runs.settings import RunSettings
from ruda_np.training.preparation import with_masters

_BETAS = (0.9, 0.95)


def build_optimizer(model: models.Decoder, settings: RunSettings) -> optim.Optimizer:
    return with_masters(_inner_optimizer(model, settings), settings.weight_rounding or "nearest")


def _inner_optimizer(model: models.Decoder, settings: RunSettings) -> optim.Optimizer:
    """Muon's updates are scaled to the size of AdamW's, so that one learning rate serves both."""
    hidden, rest = models.muon_split(model)
    if settings.optimizer == "adamw":
        hidden, rest = [], [*hidden, *rest]
    decayed: list[Role] = ["matrix", "table"]
    # A run with experts and no balance weight never decayed them, and its checkpoint says so.
    if settings.balance_weight is not None:
        decayed.append("stack")
    groups = optim.decay_groups(rest, decayed)
    options: dict[str, Any] = {
        "betas": _BETAS,
        "weight_decay": settings.weight_decay,
        "clipping": optim.ClipByGlobalNorm(settings.clip) if settings.clip else None,
    }
    if hidden:
        options |= {"adamw_lr_ratio": 1.0, "adjust_lr_fn": "match_rms_adamw"}
        # The library's default goes unnamed, as in the checkpoints of runs that never chose.
        if settings.muon_dtype not in (None, work_dtype(as_dtype(settings.dtype)).name):
            options["ns_dtype"] = settings.muon_dtype
        if settings.muon_coefficients == "polar_express":
            options["ns_coefficients"] = "polar_express"
        return optim.MuonAdamW(hidden, groups, 1.0, **options)
    return optim.AdamW(groups, 1.0, **options)


def build_schedule(settings: RunSettings) -> optim.WarmupDecay:
    warmup_steps = min(settings.warmup_steps, settings.steps)
    share = 1 if settings.decay_share is None else settings.decay_share
    return optim.WarmupDecay(
        settings.lr,
        settings.steps,
        warmup_steps=warmup_steps,
        decay=settings.decay,
        decay_steps=min(round(share * settings.steps), settings.steps - warmup_steps),
        final_ratio=settings.lr_floor,
    )
