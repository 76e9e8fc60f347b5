"""Windows, post-norm blocks and blocks without an MLP, with all that a decoder can do."""

import dataclasses
import json

import numpy as np
import pytest

from ruda_np import distributed as dist
from ruda_np import models, nn
from ruda_np.nn.mixers import base
from tests.models.support import IDS, adapted, gradients, tiny
from tests.models.variants import VARIANTS, any_tiny
from tests.support.compare import assert_all_close, assert_close
from tests.support.mpi import run_on_ranks


def loss_and_gradients(model, **options):
    return gradients(model, lambda: model(IDS, labels=IDS, **options).loss_sum())


@pytest.mark.parametrize("kind", VARIANTS)
def test_lora_merges_into_an_export_of_that_model_type(kind, tmp_path):
    model = adapted(any_tiny(kind), ["in_proj"] if kind == "mamba2" else ["q_proj", "o_proj"])
    assert np.abs(model(IDS).numpy() - any_tiny(kind)(IDS).numpy()).max() > 0.01
    models.save(model, tmp_path)
    assert json.loads((tmp_path / "config.json").read_text())["model_type"] == kind
    assert_close(models.load(tmp_path, dtype="float64")(IDS), model(IDS), 1e-12)


@pytest.mark.parametrize("kind", VARIANTS)
def test_packing_and_recomputation_give_the_gradients_of_separate_calls(kind):
    model, documents = any_tiny(kind), np.split(IDS.reshape(1, -1), [2, 11, 17], axis=1)
    apart = gradients(model, lambda: sum(model(d, labels=d).loss_sum() for d in documents))
    model.recompute = True
    assert_all_close(loss_and_gradients(model, cu_seqlens=[0, 2, 11, 17, 22]), apart, 1e-10)


@pytest.mark.parametrize("kind", VARIANTS)
def test_cached_rows_of_unequal_lengths_equal_the_full_pass(kind):
    model = any_tiny(kind)
    whole, cache = model(IDS).numpy(), model.new_cache(2)
    model(np.concatenate([IDS[0, :1], IDS[1, :6]])[None], cu_seqlens=[0, 1, 7], cache=cache)
    for first, last in ((0, 1), (1, 5)):
        places = np.array([[1], [6]]) + np.arange(first, last)
        found = model(np.take_along_axis(IDS, places, 1), cache=cache)
        assert_close(found, np.take_along_axis(whole, places[..., None], 1), 1e-12)


def test_a_window_reaches_exactly_that_many_tokens():
    model, other = any_tiny("mistral", layer_types=("full_attention",)), IDS.copy()
    other[:, 4] += 1
    moved = np.abs(model(other).numpy() - model(IDS).numpy()).max((0, 2)) > 0
    assert np.flatnonzero(moved).tolist() == [4, 5, 6]


def test_a_subclass_keeps_an_option_of_its_own_called_window(monkeypatch):
    monkeypatch.setattr(base, "_registry", dict(base._registry))

    @nn.register_mixer("own_window")
    class OwnWindow(nn.Attention):
        @dataclasses.dataclass
        class Options:
            window: int = 2

        def __init__(self, *sizes, window, **options):
            super().__init__(*sizes, **options)
            self.window = window

    assert np.array_equal(tiny("llama", layer_types=("own_window",) * 2)(IDS), tiny("llama")(IDS))


@pytest.mark.parametrize("kind", VARIANTS)
def test_bfloat16_stays_bfloat16(kind):
    model = any_tiny(kind, "bfloat16")
    assert model(IDS).dtype == model(IDS, cache=model.new_cache()).dtype == "bfloat16"
    loss_and_gradients(model)
    assert all(parameter.grad.dtype == "bfloat16" for parameter in model.parameters())


def test_a_float32_residual_keeps_what_bfloat16_would_round_away():
    found = {}
    for is_wide in (False, True):
        model = any_tiny("mamba2", "bfloat16", residual_in_fp32=is_wide)
        x = model.model.embed_tokens(IDS) * 0 + 4096
        found[is_wide] = model.blocks[0](x, None, None).numpy().astype(float) - 4096
    assert not found[False].any()
    assert found[True].all()


def test_a_config_that_uses_no_later_field_stores_none(tmp_path):
    models.save_config(tiny("ruda_np"), tmp_path)
    stored = json.loads((tmp_path / "config.json").read_text())
    assert not {"sliding_window", "has_mlp", "nope_layers", "mixer_options"} & stored.keys()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"has_mlp": False, "num_experts": 2}, "has_mlp is False, expected true in a model with"),
        ({"residual_in_fp32": True}, "expected false in a model with MLPs"),
    ],
)
def test_settings_that_exclude_each_other(changes, message):
    with pytest.raises(ValueError, match=message):
        models.DecoderConfig(**changes)


def test_on_three_ranks():
    run_on_ranks(3, on_each_rank)


def on_each_rank():
    """Three ranks share two key heads unevenly, which a norm across heads must count once."""
    comm = dist.world()
    gated = {"attention_gate": True, "norm": "zero_centered_rms", "num_key_value_heads": 4}
    for kind, changes in [*((kind, {}) for kind in VARIANTS), ("olmo_hybrid", gated)]:
        dense = any_tiny(kind, **changes)
        expected = loss_and_gradients(dense)
        for mesh in (dist.Mesh(comm, data=3), dist.Mesh(comm, tensor=3)):
            model = models.parallelize(any_tiny(kind, **changes), mesh)
            assert_close(loss_and_gradients(model)["loss"], expected["loss"], 1e-12)
            for name, parameter in model.named_parameters():
                found = parameter.placement.gather(parameter.grad) / mesh.data.size
                assert_close(found, expected[name], 1e-10)
            assert [*models.generate(model, [1], 5)] == [*models.generate(dense, [1], 5)]
