"""The trainer as a script uses it."""

import os
import signal
import tomllib
from pathlib import Path

import numpy as np
import pytest

import ruda_np as rn
from ruda_np import distributed as dist
from ruda_np import nn, optim, training
from tests.cli.support import snapshot
from tests.training import rank_checks, support
from tests.training.support import X, Y, adamw, errors, line


def trainer(model=None, loss=errors, data=(X, Y), optimizer=adamw, **options):
    options = {"steps": 4, "batch_size": 3, "progress": False, **options}
    return training.Trainer(model or line(), loss, data, optimizer, **options)


def column(out, name):
    return [metrics[name] for metrics in training.read_metrics(out) if name in metrics]


@pytest.mark.parametrize("size", [None, 1, 2, 3])
@pytest.mark.parametrize("form", support.FORMS)
def test_a_step_has_the_whole_batch_s_means_and_gradient(form, size):
    support.check_the_mean(form, micro_batch_size=size)


def test_it_equals_a_loop_written_by_hand():
    def schedule(step):
        return 0.1 / (step + 1)

    expected, model = line(), line()
    optimizer = adamw(expected)
    for step in range(4):
        with rn.Tape() as tape:
            loss = errors(expected, (X, Y)).mean()
        tape.backward(loss)
        optimizer.step(schedule(step))
        optimizer.zero_grad()
    last = trainer(model, optimizer=adamw(model), batch_size=7, schedule=schedule).run()
    np.testing.assert_allclose(model.weight.data, expected.weight.data, rtol=1e-12)
    assert (last["step"], last["lr"], last["loss"]) == (4, 0.025, pytest.approx(loss.item()))


def test_progress_shows_a_script_s_own_metrics(capsys):
    def loss(model, batch):
        return errors(model, batch), {"accuracy": 0.5}

    def add_norm(trainer, metrics):
        metrics["norm"] = np.float32(2)

    last = trainer(loss=loss, eval_data=(X, Y), on_step=add_norm, progress=True).run()
    shown = capsys.readouterr().out
    assert "Data:  7 rows, and 7 held out\nSteps: 4 of 3 rows\n" in shown
    assert f"step 4/4  loss {last['loss']:.4f}  accuracy 0.5  norm 2  " in shown
    assert shown.endswith(f"rows/s  held-out loss {last['eval_loss']:.4f}, accuracy 0.5\n")
    trainer().run()
    assert not capsys.readouterr().out


def test_evaluation_has_no_dropout_and_leaves_each_module_s_mode():
    model = nn.Sequential(nn.Dropout(0.5), line(), nn.Dropout(0.5))
    model[2].eval()
    found = training.evaluate(model, lambda model, x: model(x)[:, 0], X, micro_batch_size=2, rows=3)
    expected = (X[[0, 2, 4]] @ line().weight.data[0]).mean()
    assert found == {"loss": pytest.approx(expected), "count": 3}
    assert [layer.training for layer in model] == [True, True, False]


def test_a_signal_saves_and_ends_the_script_which_then_resumes(tmp_path):
    def script(out, on_step=None):
        rn.manual_seed(3)
        model = nn.Sequential(nn.Dropout(0.3), nn.Linear(3, 1, dtype="float64"))
        loss = lambda model, batch: (model(batch[0])[:, 0] - batch[1]) ** 2  # noqa: E731
        options = {"eval_data": (X, Y), "eval_first": True, "on_step": on_step}
        return trainer(model, loss, out=tmp_path / out, resume=True, **options).run()

    def interrupt(trainer, metrics):
        if trainer.step == 2:
            os.kill(os.getpid(), signal.SIGTERM)

    with pytest.raises(SystemExit) as stop:
        script("parts", interrupt)
    assert (stop.type, stop.value.code) == (training.Interrupted, 128 + signal.SIGTERM)
    assert column(tmp_path / "parts", "step") == [1, 2]
    last, _ = script("parts"), script("whole")
    for name in ("step", "loss", "eval_loss", "initial_eval_loss"):
        assert column(tmp_path / "parts", name) == column(tmp_path / "whole", name) != []
    assert script("parts") == last


def test_a_stopped_run_goes_on_unless_another_has_in_the_meantime(tmp_path):
    first = trainer(out=tmp_path, steps=5, on_step=lambda trainer, _: trainer.stop())
    assert [first.run()["step"], first.run()["step"], first.saved_step] == [1, 2, 2]
    trainer(out=tmp_path, resume=True).run()
    with pytest.raises(training.TrainingFailed, match="another job has trained"):
        first.run()
    assert column(tmp_path, "step") == [1, 2, 3, 4]


def test_a_part_in_eval_mode_stays_so_unless_the_whole_model_is():
    model = nn.Sequential(nn.Dropout(0.5).eval(), line())
    options = {"loss": lambda model, x: model(x).mean(), "data": X, "eval_data": X}
    trainer(model, **options).run()
    assert [layer.training for layer in model] == [False, True]
    trainer(model.eval(), **options)
    assert [layer.training for layer in model] == [True, True]


def test_held_out_data_is_tried_on_a_whole_micro_batch():
    def loss(model, batch):
        sizes.append(len(batch[0]))
        return errors(model, batch)

    sizes = []
    trainer(loss=loss, eval_data=(X[:6], Y[:6]), steps=1).run()
    assert sizes == [3, 3, 3, 3]


def test_a_resume_keeps_a_new_rate_and_otherwise_the_saved_one(tmp_path):
    def halve(trainer, metrics):
        trainer.optimizer.param_groups[0]["lr"] /= 2

    for steps, lr in [(1, 0.4), (2, 0.4), (3, 0.01), (4, 0.01)]:
        optimizer = optim.AdamW((model := line()).parameters(), lr=lr)
        options = {"out": tmp_path, "resume": True, "on_step": halve}
        trainer(model, optimizer=optimizer, steps=steps, **options).run()
    assert column(tmp_path, "lr") == [0.4, 0.2, 0.01, 0.005]


def test_a_checkpoint_without_its_manifest_is_set_aside(tmp_path, caplog):
    trainer(out=tmp_path).run()
    for name in ("incomplete-1", "incomplete-2"):
        (tmp_path / "checkpoint/manifest.json").unlink()
        before = snapshot(tmp_path)
        assert trainer(out=tmp_path, resume=True, steps=2).run()["step"] == 2
        for path, data in before.items():
            if "incomplete-1" not in path.parts:
                assert (tmp_path / name / path.relative_to(tmp_path)).read_bytes() == data
        assert name in caplog.text


def test_an_error_after_a_step_saves_it(tmp_path):
    rank_checks.check_rescues(tmp_path)


def test_settings_are_recorded(tmp_path):
    settings = {"a b": Path("x"), "sizes": (np.int64(1), 2), "rule": {"beta": 0.5, "no": None}}
    trainer(out=tmp_path, settings=settings).run()
    assert tomllib.loads((tmp_path / "settings.toml").read_text()) == {
        "a b": "x",
        "sizes": [1, 2],
        "rule": {"beta": 0.5},
        "steps": 4,
        "batch_size": 3,
        "seed": 0,
        "dtype": "float64",
    }


def test_float16_gets_masters_and_a_loss_scale_that_backs_off(tmp_path):
    def clipped(model):
        return optim.AdamW(model.parameters(), lr=1e-6, clipping=optim.ClipByGlobalNorm(1.0))

    data, weight = (X, 100 * Y), line("float16").weight.data[0].astype(float)
    half = trainer(
        line("float16"), data=data, optimizer=clipped, out=tmp_path, steps=9, batch_size=7
    )
    last = half.run()
    assert 1 <= len(column(tmp_path, "skipped")) < 9
    assert half.optimizer.gradient_scale == 4096 / 2 ** len(column(tmp_path, "skipped"))
    norm = np.linalg.norm(2 * (X @ weight - 100 * Y) @ X / 7)
    assert last["grad_norm"] == pytest.approx(norm, rel=5e-3)
    (state,) = half.optimizer.state.values()
    assert 0 < np.abs(state.arrays["master"] - weight).max() < 1e-5


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({}, "holds a run already; add `resume=True` to go on with it or `overwrite=True`"),
        ({"resume": True, "overwrite": True}, "does not go with"),
        ({"resume": True, "data": (X, -Y)}, "the data is not what the run was trained on"),
        ({"resume": True, "batch_size": 2}, "`batch_size` is 2, but the run to resume has 3"),
        ({"resume": True, "steps": 3}, "the run is at step 4"),
        ({"resume": True, "model": nn.Linear(3, 1)}, "is of another model"),
        ({"resume": True, "optimizer": lambda m: optim.Muon(m.parameters(), 1)}, "as it was"),
        ({"overwrite": True, "loss": lambda model, batch: 1.0}, "returned a float, expected"),
        ({"overwrite": True, "loss": lambda m, b: m(b[0])}, r"a Tensor of shape \[3, 1\]"),
        ({"overwrite": True, "loss": lambda m, b: errors(m, b).detach()}, "no trained parameter"),
        ({"overwrite": True, "loss": lambda m, b: (errors(m, b), {"lr": 1})}, "named 'lr'"),
        ({"overwrite": True, "loss": lambda m, b: (errors(m, b), {"a": "b"})}, "'a' is 'b'"),
        ({"overwrite": True, "eval_data": (X[:, :2], Y)}, "linear"),
        ({"overwrite": True, "schedule": lambda step: -1}, r"schedule\(0\) is -1"),
        ({"overwrite": True, "on_step": lambda t, m: m.update(a="b")}, "'a' is 'b'"),
        ({"overwrite": True, "schedule": 0.1}, "expected a function of the step"),
        ({"overwrite": True, "optimizer": adamw(line())}, "which is not in the model"),
        ({"overwrite": True, "optimizer": lambda model: None}, "optimizer is a NoneType"),
        ({"overwrite": True, "settings": {"f": print}}, "settings cannot be recorded"),
        ({"overwrite": True, "mesh": dist.Communicator()}, "expected a Mesh"),
        ({"overwrite": True, "eval_every": 2}, "need `eval_data`"),
    ],
)
def test_bad_input_is_named_and_loses_nothing(tmp_path, changes, message):
    trainer(out=tmp_path).run()
    before = snapshot(tmp_path)
    with pytest.raises(ValueError, match=message):
        trainer(out=tmp_path, **changes).run()
    assert snapshot(tmp_path) == before


def test_a_loss_that_is_never_finite_replaces_no_run(tmp_path):
    trainer(out=tmp_path).run()
    before = snapshot(tmp_path)
    with pytest.raises(training.TrainingFailed, match="loss is nan at step 1"):
        trainer(data=(X, Y * np.nan), out=tmp_path, overwrite=True).run()
    assert snapshot(tmp_path) == before


def test_an_optimizer_built_before_sharding_is_refused(tmp_path):
    model = line()
    optimizer = adamw(model)
    with pytest.raises(ValueError, match="shard and convert the model first"):
        trainer(dist.fully_shard(model, dist.world()), optimizer=optimizer, out=tmp_path).run()
    assert not snapshot(tmp_path)
