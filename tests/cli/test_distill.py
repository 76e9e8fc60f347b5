import os
import re
import shutil
import signal
import tomllib
from dataclasses import replace
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
from scipy.special import log_softmax

import ruda_np as rn
from ruda_np import distributed as dist
from ruda_np import models, nn, ops
from ruda_np.cli._runs.opening import open_model
from ruda_np.training import alignment, teacher_states
from tests.cli.support import BRIEF, column, refusal, run_cli, snapshot, succeed, weights
from tests.support.configs import WIDER
from tests.support.mpi import run_on_ranks


@pytest.fixture(scope="module")
def words(tmp_path_factory):
    """Text in which a letter does not tell the next, so that a model must look further back."""
    path = tmp_path_factory.mktemp("words") / "words.txt"
    path.write_text(" ".join(np.random.default_rng(0).choice(["axb", "cxd", "exf", "gxh"], 2000)))
    return path


@pytest.fixture(scope="module")
def teacher(tmp_path_factory, words):
    """A trained model of attention layers only."""
    folder = tmp_path_factory.mktemp("teacher")
    config = replace(WIDER, layer_types=("full_attention",) * 2)
    models.save_config(models.Decoder(config), folder / "config")
    flags = ("--model", folder / "config", "--from-scratch", "--batch-size", 8, "--lr", 0.02)
    succeed("train", "--out", folder / "run", *BRIEF, *flags, "--data", words, "--steps", 60)
    return str(folder / "run")


def test_the_student_nears_the_teacher_through_its_new_layers_alone(tmp_path, teacher, words):
    flags = ("--teacher", teacher, "--replace-layers", 0, "--batch-size", 8, "--lr", 0.02)
    flags += ("--align-steps", 0)
    out = succeed("distill", "--out", tmp_path, *BRIEF, *flags, "--data", words, "--steps", 30)
    assert "step  0/30  held-out divergence" in out
    assert column(tmp_path, "eval_loss")[-1] < column(tmp_path, "initial_eval_loss")[0] / 2

    student, original = open_model(str(tmp_path)).model, open_model(teacher).model.state_dict()
    assert student.config.layer_types == ("linear_attention", "full_attention")
    for name, values in student.state_dict().items():
        assert ".linear_attn." in name or np.array_equal(values, original[name])


def settings_of(run):
    return tomllib.loads((run / "settings.toml").read_text())


class Shift(nn.Mixer):
    """A user's mixer, with no tensor plan, that sees the token before."""

    def __init__(self, hidden_size):
        self.now, self.before = (nn.Linear(hidden_size, hidden_size) for _ in range(2))

    def forward(self, x, sequence, cache):
        return self.now(x) + self.before(ops.pad(x, (0, 0, 1, 0))[:, :-1])


@pytest.fixture
def with_shift():
    with mock.patch.dict("ruda_np.nn.mixers.base._registry"):
        yield nn.register_mixer("shift")(Shift)


@pytest.mark.usefixtures("with_shift")
@pytest.mark.parametrize("mixer", ["linear_attention", "kda", "mamba2", "mamba3", "shift"])
def test_alignment_does_most_of_the_work_for_any_mixer(tmp_path, teacher, words, mixer):
    flags = ("--teacher", teacher, "--replace-layers", 0, "--mixer", mixer, "--steps", 1)
    first = {}
    for steps in (0, 40):
        run = tmp_path / str(steps)
        out = succeed(
            "distill", "--out", run, *BRIEF, *flags, "--data", words, "--align-steps", steps
        )
        assert ("layer  0  relative squared error" in out) == bool(steps)
        first[steps] = column(run, "initial_eval_loss")[0]
    assert first[40] < first[0] / 10
    assert models.load(run).config.layer_types == (mixer, "full_attention")


@pytest.mark.parametrize("idle", [0, 1])
def test_the_layer_that_does_least_is_chosen_and_recorded(tmp_path, teacher, words, idle):
    model = models.Decoder(replace(models.load(teacher).config, initializer_range=0.3))
    model.blocks[idle].self_attn.o_proj.weight.data[...] *= 1e-3
    models.save(model, tmp_path / "teacher")
    run, flags = tmp_path / "run", ("--teacher", tmp_path / "teacher", "--replace-share", 0.5)
    flags += (*BRIEF, "--data", words, "--mixer", "kda", "--steps", 2)
    assert f"replace {idle} (0.0" in succeed("distill", "--out", run, *flags)
    assert settings_of(run)["replace_layers"] == str(idle)
    assert settings_of(run)["lr"] == pytest.approx(0.005 * 0.3 * 3 / 4, 0.1)

    again = ("--config", run / "settings.toml", "--out", tmp_path / "again")
    assert "Choosing" not in succeed("distill", *again)
    assert weights(tmp_path / "again") == weights(run)
    resumed = succeed("distill", "--out", run, *flags, "--resume", "--steps", 3)
    assert "Choosing" not in resumed
    assert "Aligning" not in resumed


def test_held_out_text_informs_neither_the_choice_nor_the_student(tmp_path, teacher, words):
    outs = []
    for name, text in {"a": "axb cxd ", "b": "other text "}.items():
        (tmp_path / f"{name}.txt").write_text(text * 20)
        flags = ("--teacher", teacher, "--data", words, "--eval-data", tmp_path / f"{name}.txt")
        outs.append(succeed("distill", "--out", tmp_path / name, *BRIEF, *flags, "--steps", 2))
    assert outs[0].split("Distilling")[0] == outs[1].split("Distilling")[0]
    assert weights(tmp_path / "a") == weights(tmp_path / "b")


def test_an_aligned_student_has_no_dropout(tmp_path, with_dropout, trained):
    for name, source in {"with": with_dropout, "without": trained}.items():
        succeed("distill", "--out", tmp_path / name, "--teacher", source, *BRIEF, "--steps", 2)
    assert column(tmp_path / "with", "loss") == column(tmp_path / "without", "loss")


STAGED = (*BRIEF, "--steps", 2, "--align-steps", 12, "--replace-share", 1.0, "--overwrite")


def distil(run, *flags, at=0, number=signal.SIGTERM, watching=(alignment._Fit, "step")):
    """With how often a function was called. The last rank alone gets a signal `at` that call."""
    function, comm, seen = getattr(*watching), dist.world(), []

    def signalling(*arguments, **options):
        seen.append(None)
        if len(seen) == at and comm.rank == comm.size - 1:
            os.kill(os.getpid(), number)
        function(*arguments, **options)

    # Three rounds, so that a stop finds each layer in the middle of its steps.
    with mock.patch.object(*watching, signalling), mock.patch.object(alignment, "_TOKENS_HELD", 1):
        return run_cli("distill", "--out", run, *flags), len(seen)


def stop_and_go_on(folder, teacher, *flags):
    flags, whole, run = ("--teacher", teacher, *STAGED, *flags), folder / "whole", folder / "run"
    assert distil(whole, *flags)[1] == 24
    for at in (6, 15):  # the second stop finds one layer finished
        outcome, steps = distil(run, *flags, at=at)
        assert (outcome.code, outcome.err, steps) == (128 + signal.SIGTERM, "", at)
        assert dist.world().rank or "the same command goes on from there" in outcome.out
    outcome, steps = distil(run, *flags)
    assert (outcome.code, outcome.err, steps) == (0, "", 3)
    assert weights(run) == weights(whole)
    assert dist.world().rank or not (run / "distill-stages").exists()


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_stopped_alignment_goes_on_to_the_same_bits(tmp_path, teacher, dtype):
    stop_and_go_on(tmp_path, teacher, "--dtype", dtype)


def on_meshes(folder, teacher):
    stop_and_go_on(folder := Path(folder), teacher)
    flags = ("--teacher", teacher, *STAGED)
    distil(folder / "moved", *flags, "--replicas", 2, at=6)
    distil(folder / "moved", *flags, "--tensor-parallel", 2, at=6)


def test_a_signal_to_one_rank_saves_the_alignment_for_any_mesh(tmp_path, teacher):
    run_on_ranks(2, on_meshes, tmp_path, teacher)
    outcome, steps = distil(tmp_path / "moved", "--teacher", teacher, *STAGED)
    assert (outcome.err, steps) == ("", 12)
    expected = column(tmp_path / "whole", "loss")
    assert column(tmp_path / "moved", "loss") == pytest.approx(expected, rel=1e-3)


def test_the_choice_is_kept_and_an_earlier_run_is_left_as_it_was(tmp_path, teacher, trained):
    run = shutil.copytree(trained, tmp_path / "run")
    before, handler = snapshot(run), signal.getsignal(signal.SIGTERM)
    flags = ("--teacher", teacher, *STAGED, "--replace-share", 0.5)
    outcome, _ = distil(run, *flags, at=1, watching=(teacher_states, "advance"))
    assert "Stopped before the first step. This stage is not saved." in outcome.out
    assert (snapshot(run), signal.getsignal(signal.SIGTERM)) == (before, handler)

    first, _ = distil(run, *flags, at=2 * 12 + 5)
    assert snapshot(run).items() > before.items()
    again, steps = distil(run, *flags)
    assert (again.code, steps) == (0, 7)
    assert re.findall("  replace .*", again.out) == re.findall("  replace .*", first.out) != []


@pytest.mark.parametrize(
    "other", [("--seed", 1), ("--align-lr", 0.01), ("--seq-len", 8), ("--mixer", "kda")]
)
def test_an_alignment_serves_only_its_own_settings_and_outlasts_others(tmp_path, teacher, other):
    flags = ("--teacher", teacher, *STAGED)
    distil(tmp_path, *flags, at=6)
    assert "going on" not in distil(tmp_path, *flags, *other, at=1)[0].out
    assert distil(tmp_path, *flags, "--lr", 1e-4)[1] == 18


def test_a_finished_alignment_outlasts_a_failed_first_step(tmp_path, teacher):
    flags = ("--teacher", teacher, *STAGED)
    with mock.patch("ruda_np.training.Trainer._train_step", side_effect=MemoryError):
        assert distil(tmp_path, *flags)[0].code == 1
    outcome, steps = distil(tmp_path, *flags, "--micro-batch-size", 1)
    assert (outcome.code, steps) == (0, 0)


def test_a_damaged_layer_is_aligned_again(tmp_path, teacher):
    flags = ("--teacher", teacher, *STAGED)
    distil(tmp_path / "whole", *flags)
    distil(tmp_path / "run", *flags, at=6)
    (shard,) = tmp_path.glob("run/distill-stages/*/layer-0/shard-*")
    shard.write_bytes(shard.read_bytes()[:-8] + b"damaged!")
    outcome, steps = distil(tmp_path / "run", *flags)
    assert (shard.name in outcome.err, steps) == (True, 22)
    assert weights(tmp_path / "run") == weights(tmp_path / "whole")


def test_a_stage_that_cannot_be_saved_goes_on(tmp_path, teacher):
    (tmp_path / "distill-stages").touch()
    outcome, _ = distil(tmp_path, "--teacher", teacher, *STAGED, at=3, number=signal.SIGUSR1)
    assert (outcome.code, "a save has failed" in outcome.err) == (0, True)
    assert "This stage is not saved." in outcome.out


def test_a_run_from_before_alignment_goes_on_as_it_began(tmp_path, monkeypatch):
    """It is of version 1, stopped at step 2 of 5. Never write format_1_distill/ again."""
    here = Path(__file__).parent
    monkeypatch.chdir(shutil.copytree(here / "format_1_distill", tmp_path / "copy"))
    resume = ("distill", "--out", "run", "--resume", "--teacher", "teacher")
    resume += ("--data", here / "format_1/text.jsonl")
    assert "the run to resume has 0" in refusal(*resume, "--align-steps", 5)
    succeed(*resume)
    found = column("run", "loss")[2:] + column("run", "eval_loss")
    assert found == pytest.approx([0.230362, 0.191429, 0.174336, 0.153326], abs=1e-5)
    succeed(*resume, "--steps", 6)


def with_table(folder, rows, seed):
    """A model with the byte tokenizer, and rows in its table that stand for no token."""
    rn.manual_seed(seed)
    model = models.Decoder(replace(WIDER, vocab_size=rows, initializer_range=0.2))
    model.tokenizer = models.ByteTokenizer()
    models.save(model, folder / str(rows))
    return model


def distil_tables(folder, teacher, student, *flags):
    flags += ("--teacher", f"{folder}/{teacher}", "--student", f"{folder}/{student}", *BRIEF)
    flags += ("--eval-data", f"{folder}/held.txt", "--steps", 3, "--dtype", "float64")
    succeed("distill", *flags, "--cross-entropy", 0.25, "--lr", 0.01)


def distil_split_tables(folder):
    for pair in ((320, 272), (272, 320)):
        distil_tables(folder, *pair, "--out", f"{folder}/split{pair[0]}", "--tensor-parallel", 2)


def test_tables_of_other_sizes_distil_with_a_share_of_cross_entropy(tmp_path):
    (tmp_path / "held.txt").write_text("A short text\n")
    ids = np.array([[*b"A short text\n"]])
    logits = {n: with_table(tmp_path, n, n)(ids).numpy().astype(float)[0] for n in (320, 272)}
    run_on_ranks(4, distil_split_tables, tmp_path)
    for teacher, student in ((320, 272), (272, 320)):
        run = tmp_path / f"whole{teacher}"
        distil_tables(tmp_path, teacher, student, "--out", run)
        p, q = (log_softmax(logits[n][:, :272], axis=-1) for n in (teacher, student))
        kl = (np.exp(p) * (p - q)).sum(-1).mean()
        labels = [*ids[0, 1:], models.ByteTokenizer().eos_id]
        nll = -log_softmax(logits[student], axis=-1)[range(len(labels)), labels].mean()
        expected = {"divergence": kl, "cross_entropy": nll, "loss": 0.75 * kl + 0.25 * nll}
        for name, value in expected.items():
            assert column(run, f"initial_eval_{name}") == [pytest.approx(value, 1e-4)]
            assert column(run, f"eval_{name}")[-1] < value
            assert column(tmp_path / f"split{teacher}", name) == pytest.approx(column(run, name))


@pytest.mark.parametrize("divergence", ["forward_kl", "reverse_kl"])
def test_the_loss_is_the_divergence_of_the_two_models_logits(
    tmp_path, teacher, trained, divergence
):
    (tmp_path / "held.txt").write_text("A short text\n")
    flags = ("--teacher", teacher, "--student", trained, "--eval-data", tmp_path / "held.txt")
    flags += ("--divergence", divergence, "--temperature", 2, "--steps", 1)
    succeed("distill", "--out", tmp_path / "run", *BRIEF, *flags)

    ids = np.array([list(b"A short text\n")])
    logits = [open_model(str(name)).model(ids).numpy().astype(float) for name in (teacher, trained)]
    p, q = (log_softmax(x / 2, axis=-1) for x in logits[:: 1 if divergence == "forward_kl" else -1])
    expected = (np.exp(p) * (p - q)).sum(-1).mean()
    assert column(tmp_path / "run", "initial_eval_loss") == [pytest.approx(expected, 1e-4)]


def test_bad_models_are_refused(tmp_path, teacher, trained):
    models.save(models.Decoder(models.DecoderConfig(vocab_size=300, hidden_size=8)), tmp_path / "m")
    for *flags, message in [
        ("--teacher is missing",),
        ("--teacher", trained, "--replace-layers", "0,1", "--replace-layers: layers is [0, 1]"),
        ("--teacher", teacher, "--replace-layers", "first", 'such as "3,7,11"'),
        ("--teacher", teacher, "--student", tmp_path / "m", "tokenizer"),
        (
            "--teacher",
            teacher,
            "--mixer",
            "full_attention",
            "--mixer is 'full_attention', expected",
        ),
        ("--teacher", teacher, "--student", trained, "--mixer", "kda", "--mixer does not go"),
        ("--teacher", teacher, "--student", trained, "--align-steps", 1, "--align-steps does not"),
        ("--teacher", teacher, "--replace-share", 1, "--replace-layers", 0, "is 2 of the teacher"),
        ("--teacher", teacher, "--replace-share", 0, "--replace-share is 0"),
    ]:
        assert message in refusal("distill", "--out", tmp_path / "run", *flags)
    assert not (tmp_path / "run").exists()
