"""Exact mode against the ordinary one, in the loop and with the optimizer of `ruda-np train`."""

import functools

from bench.row import Comparison, Run
from bench.rows.models import our_model, token_ids
from ruda_np import models, optim, training


def _optimizer(model: models.Decoder) -> optim.Optimizer:
    return optim.MuonAdamW(*models.muon_split(model), 1e-4, clipping=optim.ClipByGlobalNorm(1.0))


def _step(pretrained: bool, exact: bool, small: bool) -> Run:
    """Four micro-batches, as `--exact` has by default. Its time includes the digest."""
    model, batch = our_model(pretrained, small), 4 if pretrained or small else 12
    trainer = training.Trainer(
        model,
        lambda model, ids: model(ids, labels=ids),
        token_ids((batch, 40 if small else 128), model.config.vocab_size),
        _optimizer,
        steps=10**6,
        batch_size=batch,
        micro_batch_size=batch // 4,
        on_step=lambda trainer, _: trainer.stop(),
        progress=False,
        exact=exact,
    )
    return lambda: {"loss": trainer.run()["loss"]}


def _row(name: str, work: str, *, pretrained: bool, ranks: int = 1) -> Comparison:
    return Comparison(
        name,
        f"Exact training step, {work}, Muon" + f", on {ranks} ranks" * (ranks > 1),
        functools.partial(_step, pretrained, True),
        functools.partial(_step, pretrained, False),
        "our ordinary step",
        must=0.85,
        aim=0.95,
        ranks=ranks,
        peer_is_torch=False,
    )


_DEFAULT, _SMOLLM = "default model, 4×3×128", "SmolLM2-135M, 4×1×128"

ROWS = [
    _row("exact_default_model_step", _DEFAULT, pretrained=False),
    _row("exact_default_model_step_2_ranks", _DEFAULT, pretrained=False, ranks=2),
    _row("exact_smollm2_step", _SMOLLM, pretrained=True),
    _row("exact_smollm2_step_2_ranks", _SMOLLM, pretrained=True, ranks=2),
]
