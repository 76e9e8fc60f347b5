"""`ruda-np diff`. tests/exact/test_ranks.py hunts a flipped bit with it."""

import json
import shutil
from pathlib import Path

import pytest

from tests.cli.support import TINY, metrics, refusal, run_cli, succeed


def train(out, *flags):
    succeed("train", "--out", out, *TINY, "--layers", 1, "--steps", 4, "--exact", *flags)
    return out


@pytest.fixture(scope="module")
def exact(tmp_path_factory):
    return train(tmp_path_factory.mktemp("exact") / "run")


def differences(*arguments):
    outcome = run_cli("diff", *arguments)
    assert outcome.code == 1, outcome
    return outcome.out


def test_runs_that_agree_as_far_as_both_go(tmp_path, exact):
    out = succeed("diff", exact, train(tmp_path, "--stop-after", 2, "--recompute"))
    assert "Steps 1 to 2 are the same" in out
    assert "the checkpoints are of steps 4 and 2" in out


def test_another_setting_is_named_with_the_step_and_the_tensors(tmp_path, exact):
    out = differences(exact, train(tmp_path, "--decay", "constant", "--eval-every", 1))
    assert out.startswith("Step 2 is the first that differs.\n  lr: 0.0045000000000000005 against")
    assert "decay: 'linear' against 'constant'" in out
    assert "eval_every" not in out
    assert "model.embed_tokens.weight, its exp_avg: " in out
    assert "more, which --all lists" in out
    assert "lm_head" not in out
    assert "model.norm.weight: " in differences(exact, tmp_path, "--all")


def test_another_model(tmp_path, exact):
    out = differences(exact, train(tmp_path, "--layers", 2, "--dtype", "bfloat16"), "--all")
    assert "float32[32] against bfloat16[32]" in out
    assert "only in the second" in out


def test_an_ordinary_run_is_said_to_be_one(tmp_path, exact):
    assert f"{tmp_path} took step 1 without --exact" in differences(
        exact, train(tmp_path, "--no-exact")
    )


def test_a_released_run_agrees_with_itself():
    run = next(Path(__file__).with_name("format_1").glob("*/metrics.jsonl")).parent
    assert "arrays of the checkpoints" in succeed("diff", run, run / "checkpoint")


def test_a_run_that_has_not_saved_and_was_killed_in_a_line(tmp_path, exact):
    lines = metrics(exact)
    lines[2]["weight_digest"] = "\x1b[2J[bold]"
    text = "\r\n".join(map(json.dumps, lines))
    (tmp_path / "metrics.jsonl").write_text(text[:-9], encoding="utf-8-sig")
    out = differences(exact, tmp_path)
    assert out.startswith("Step 3 ")
    assert "\x1b" not in out
    assert f"for want of a checkpoint in {tmp_path}" in out


def test_held_out_losses_count_and_missing_steps_are_said(tmp_path, exact):
    first, *_, last = metrics(exact)
    log = tmp_path / "metrics.jsonl"
    log.write_text(f"{json.dumps(first)}\n{json.dumps(last)}\n")
    assert "are the same, but for 2 that a log lacks" in succeed("diff", exact, tmp_path)
    log.write_text(json.dumps(last | {"eval_loss": 1.5}))
    assert "eval_loss: " in differences(exact, tmp_path)


def test_bad_input(tmp_path, exact):
    assert "expected the folder of a run" in refusal("diff", exact, tmp_path / "none")
    (tmp_path / "metrics.jsonl").touch()
    assert "no step in common" in refusal("diff", exact, tmp_path)
    shutil.copytree(exact, tmp_path / "copy")
    (shard,) = (tmp_path / "copy/checkpoint").glob("*.safetensors")
    shard.write_bytes(shard.read_bytes()[:-1] + b"?")
    assert "is damaged" in refusal("diff", exact, tmp_path / "copy")
