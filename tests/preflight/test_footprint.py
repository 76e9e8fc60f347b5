"""The bound against the arrays that a real step holds, as tracemalloc counts them."""

import tracemalloc
from dataclasses import replace
from unittest import mock

import pytest

import ruda_np as rn
from ruda_np import models, nn, optim, training
from ruda_np.training.preflight import footprint

BASE = models.DecoderConfig(layer_types=("full_attention",) * 2)
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 64}
OPTIMIZERS = {
    "adamw": lambda model: optim.AdamW(p for p in model.parameters() if p.requires_grad),
    "muon": lambda model: optim.MuonAdamW(*models.muon_split(model), 0.01),
    "sgd": lambda model: optim.SGD(model.parameters()),
}
CASES = {
    "attention": {},
    "plain attention": {"attention_gate": False, "qk_norm": False, "gated_mlp": False},
    "post-norm": {"post_norm_layers": (0, 1), "tie_word_embeddings": False},
    **{name: {"layer_types": (name,)} for name in ("linear_attention", "kda", "mamba2", "mamba3")},
    "experts": EXPERTS | {"shared_expert_intermediate_size": 64},
    "bfloat16": {"dtype": "bfloat16", "optimizer": "muon"},
    "float64": {"dtype": "float64", "optimizer": "sgd"},
    "micro-batches": {"micro_batch_size": 2},
    "recompute": {"recompute": True},
    "lora": {"lora": True},
}


@pytest.mark.parametrize("case", CASES)
def test_a_step_holds_the_bound_and_not_far_more(case):
    options = dict(CASES[case])
    dtype, optimizer = options.pop("dtype", "float32"), options.pop("optimizer", "adamw")
    rows, recompute, lora = (
        options.pop(x, None) for x in ("micro_batch_size", "recompute", "lora")
    )
    model = models.Decoder(replace(BASE, **options), dtype=dtype)
    model.recompute = bool(recompute)
    if lora:
        nn.attach_lora(model, ["up_proj"], 4, 8.0)
    data, _ = training.load_text(None, model.tokenizer, 64)
    held, bounds, of_training = {}, [], footprint.of_training

    def noting(owner, name):
        call = getattr(owner, name)

        def noted(*arguments):
            held[name] = tracemalloc.get_traced_memory()[0]
            return call(*arguments)

        return mock.patch.object(owner, name, noted)

    def bound(*arguments, **known):
        bounds.extend(sum(moment.values()) for moment in of_training(*arguments, **known))
        return [{}]

    with (
        rn.use_backend("portable"),
        mock.patch.object(footprint, "of_training", bound),
        noting(rn.Tape, "backward"),
        noting(optim.Optimizer, "step"),
    ):
        tracemalloc.start()
        try:
            sizes = {"steps": 2, "batch_size": 4, "micro_batch_size": rows, "progress": False}
            loss = training.next_token_loss
            training.Trainer(model, loss, data, OPTIMIZERS[optimizer], **sizes).run()
            peak = tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()
    at_update, after_forward, _ = bounds
    assert 0.8 < at_update / held["step"] <= 1
    assert 0.5 < after_forward / (peak if recompute else held["backward"]) <= 1
