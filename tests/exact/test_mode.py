"""What exact mode says, what it refuses, and that it trains as the ordinary mode does."""

import re
import shutil
import threading
from dataclasses import replace
from unittest import mock

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import ruda_np as rn
from ruda_np import distributed as dist
from ruda_np import models, nn, optim, training
from ruda_np.backend import BFLOAT16, FLOAT32, FLOAT64, get_backend, host_backend, is_exact
from ruda_np.training import exactness
from ruda_np_cpu.units import choice, kinds
from tests.cli.support import TINY, column, refusal, succeed
from tests.exact import pinned
from tests.support.configs import HYBRID


@pytest.fixture(autouse=True)
def _own_token_cache(monkeypatch, tmp_path_factory):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.getbasetemp() / "tokens"))


def train(out, *flags):
    return succeed("train", "--out", out, *TINY, "--layers", 1, "--steps", 4, *flags)


def test_the_mode_holds_for_a_block_or_from_a_call_on_and_on_one_thread():
    with rn.exact_mode():
        with rn.exact_mode(False):
            assert host_backend() is get_backend("cpu")
        with rn.use_backend("cpu"):
            assert is_exact()
    assert not is_exact()

    seen = []
    thread = threading.Thread(target=lambda: seen.append(rn.exact_mode() and is_exact()))
    thread.start()
    thread.join()
    assert (seen, is_exact()) == ([True], False)


def test_a_backend_with_no_exact_form_is_refused():
    with rn.use_backend("portable"), pytest.raises(rn.BackendError, match="cannot promise"):
        rn.exact_mode()
    with rn.exact_mode(), pytest.raises(rn.BackendError, match="cannot promise"):
        rn.use_backend("portable").__enter__()


@given(st.integers(0, 40), st.integers(1, 12), st.integers(1, 9))
def test_micro_batches_are_the_same_pieces_on_any_ranks(count, size, ranks):
    comm, dealt = dist.Communicator(), []
    for rank in range(ranks):
        comm.rank, comm.size = rank, ranks
        dealt.append(comm.micro_batches(count, size))
    pieces = [list(rows) for turn in zip(*dealt, strict=True) for rows in turn if rows]
    assert pieces == [list(range(count))[first : first + size] for first in range(0, count, size)]


@pytest.mark.parametrize("name", ["mixers", "experts", "gpt2"])
def test_in_float64_it_is_the_ordinary_run(tmp_path, name):
    pinned.prepare(tmp_path)
    arguments = (*pinned.jobs(tmp_path, tmp_path)[name], "--dtype", "float64")
    succeed(*arguments, "--out", tmp_path / "exact")
    succeed(*arguments, "--out", tmp_path / "plain", "--no-exact", "--micro-batch-size", 5)
    assert not column(tmp_path / "plain", "weight_digest")
    for key in ("loss", "grad_norm", "eval_loss", "balance_loss"):
        expected = pytest.approx(column(tmp_path / "plain", key), rel=1e-10)
        assert column(tmp_path / "exact", key) == expected, key


@pytest.mark.parametrize("config", [pinned.MIXERS, pinned.EXPERTS], ids=["mixers", "experts"])
def test_a_pass_without_a_tape_has_the_same_bits(config):
    """Which micro-batches such a pass counts the experts' tokens of depends on the ranks."""
    model, ids = models.Decoder(replace(config, residual_dropout=0)), np.arange(140).reshape(2, 70)
    with rn.exact_mode():
        with rn.Tape():
            recorded = model(ids)
        with rn.no_grad():
            assert model(ids).numpy().tobytes() == recorded.detach().numpy().tobytes()


def test_the_banner_and_the_digests(tmp_path):
    out = train(tmp_path, "--exact", "--batch-size", 10)
    assert "Exact: 4 micro-batches of up to 3 rows, enough to keep 4 ranks busy" in out
    assert "on any AVX2, AVX-512 or NEON processor" in out
    digests = column(tmp_path, "weight_digest")
    assert len(set(digests)) == 4
    assert f"digest {digests[-1]}" in out
    succeed("plot", tmp_path, "--out", tmp_path / "plot.png")


def test_the_promise_names_a_matrix_unit_and_float64():
    backend = get_backend("cpu").exact_form()
    with mock.patch.object(choice, "chosen_unit", return_value=kinds.AMX):
        assert "AMX" in backend.same_bits_on({FLOAT32, BFLOAT16})
        assert "any AVX2" in backend.same_bits_on({FLOAT32})
    assert "only, as it works in float64" in backend.same_bits_on({FLOAT64})


def test_muon_in_bfloat16_counts_as_work_in_bfloat16(tmp_path):
    out = train(tmp_path, "--exact", "--muon-dtype", "bfloat16")
    assert re.search("Exact.*(matrix unit|bfloat16)", out, re.DOTALL)


def test_a_teacher_in_bfloat16_does_too(tmp_path, capsys):
    models.save(models.Decoder(HYBRID), tmp_path)
    frozen = training.load_frozen(tmp_path, dtype="bfloat16")
    scripted(nn.Linear(3, 2), adamw, exact=True, frozen=frozen).run()
    assert re.search("Exact.*(matrix unit|bfloat16)", capsys.readouterr().out, re.DOTALL)


def test_adapters_are_merged_alike_in_either_mode():
    layer = nn.LoRALinear(nn.Linear(40, 30), 20, 3.0)
    layer.lora_b.data = np.random.default_rng(0).standard_normal(layer.lora_b.shape, np.float32)
    with mock.patch.object(type(get_backend("cpu")), "matmul", side_effect=AssertionError("BLAS")):
        ordinary = layer.merged().weight.numpy()
    with rn.exact_mode():
        assert layer.merged().weight.numpy().tobytes() == ordinary.tobytes()


def test_first_weights_in_bfloat16_are_the_float32_ones_rounded():
    """Rounding straight from float64 would give the next number up."""
    weight = nn.init.constant([1], 1 + 2**-8 + 2**-40, dtype="bfloat16")
    assert weight.item() == 1


def test_a_gpu_is_refused(tmp_path):
    assert "--device cuda" in refusal("train", "--out", tmp_path, "--exact", "--device", "cuda")
    assert not list(tmp_path.iterdir())


def test_an_ordinary_run_may_go_on_as_an_exact_one_which_then_stays_as_it_is(tmp_path):
    first, copy = tmp_path / "first", tmp_path / "copy"
    assert "--resume" in train(first, "--stop-after", 2)
    assert "run is at step 2" in refusal("train", "--out", first, "--resume", "--stop-after", 2)
    shutil.copytree(first, copy)
    succeed("train", "--out", first, "--resume", "--exact", "--stop-after", 3)
    assert "keep --exact" in refusal("train", "--out", first, "--resume", "--no-exact")
    message = refusal("train", "--out", first, "--resume", "--micro-batch-size", 2)
    assert "--micro-batch-size is 2, but the exact run to resume has 1" in message

    with mock.patch.object(exactness, "__version__", "99.0"):
        out = succeed("train", "--out", first, "--resume")
    assert f"the steps so far were of ruda-np {rn.__version__}" in out
    succeed("train", "--out", copy, "--resume", "--exact")
    assert len(column(first, "weight_digest")) == 2
    assert "Steps 1 to 4 are the same" in succeed("diff", first, copy)


def scripted(model, optimizer, **options):
    x = np.linspace(-1, 1, 24, dtype=np.float32).reshape(8, 3)
    return training.Trainer(
        model,
        lambda model, x: (model(x) ** 2).mean(),
        x,
        optimizer,
        steps=2,
        batch_size=8,
        **options,
    )


def adamw(model):
    return optim.AdamW(model.parameters())


def test_a_trainer_takes_the_mode_that_it_is_built_in():
    with rn.exact_mode():
        inside = scripted(nn.Linear(3, 2), adamw, on_step=lambda *_: None)
    rn.manual_seed(0)
    asked, ordinary = (scripted(nn.Linear(3, 2), adamw, exact=exact) for exact in (True, False))
    assert inside.run()["weight_digest"] == asked.run()["weight_digest"]
    assert not is_exact()
    with rn.exact_mode(), pytest.raises(ValueError, match="was off when the trainer was built"):
        ordinary.run()
    assert "weight_digest" not in ordinary.run()


def test_a_trainer_refuses_an_unsharded_model_and_names_buffers(capsys):
    model = nn.Linear(3, 2)
    with pytest.raises(ValueError, match="an exact run needs a sharded model"):
        scripted(model, adamw(model), exact=True)
    with pytest.warns(RuntimeWarning, match="running statistics"):
        scripted(nn.BatchNorm1d(3), adamw, exact=True).run()
    assert "not in buffers that training changes" in capsys.readouterr().out
