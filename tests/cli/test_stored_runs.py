"""Stored runs, stopped at step 2 of 5. Never write format_*/ again.

format_1/ has runs of version 1 on two ranks.
format_1_bfloat16/ is such a run on one rank, from before Muon had an iteration dtype.
format_1_moe/ is one with experts, from before they were balanced and decayed.
format_1_files/ has a command's and a script's, on files that version 2 reads otherwise.
format_2/ has runs of version 2: on text, on conversations, and of DPO.
format_2_kept/ has one with kept checkpoints and checksums, for test_run_files.py.
"""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import ruda_np as rn
from ruda_np import models, optim, training
from ruda_np.checkpoint.manifest import seal
from ruda_np.cli._differences import report
from tests.cli.support import column, refusal, succeed

# The losses of steps 3 to 5 and the last held-out loss, from runs that were not stopped.
UNBROKEN = {
    "run": [5.587492, 5.771934, 5.465312, 5.373121],
    "lora": [5.542085, 5.832200, 5.550209, 5.506398],
}
LOSS_WHEN_STOPPED = {"run": 5.621030, "lora": 5.564350}


@pytest.fixture(autouse=True)
def _in_a_copy(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(Path(__file__).with_name("format_1"), tmp_path / "copy"))


@pytest.mark.parametrize(("name", "flags"), [("run", ()), ("lora", ("--model", "run"))])
def test_it_resumes_as_it_would_have_gone_on(name, flags):
    succeed("train", "--out", name, "--resume", "--data", "text.jsonl", *flags)
    assert column(name, "step") == [1, 2, 3, 4, 5]
    found = column(name, "loss")[2:] + column(name, "eval_loss")
    assert found == pytest.approx(UNBROKEN[name], abs=1e-4)


def _enter(name, monkeypatch):
    monkeypatch.chdir(shutil.copytree(Path(__file__).with_name(name), name))


def version(run):
    return json.loads(Path(run, "checkpoint/manifest.json").read_text())["extra"]["version"]


def test_it_keeps_the_tokens_that_its_files_gave(monkeypatch):
    """A table as raw text, the held-out file, no conversation, and a doubled end token."""
    _enter("format_1_files", monkeypatch)
    resume = ("train", "--out", "run", "--resume")
    assert "format 1" in refusal(*resume, "--epochs", 1)
    succeed(*resume, "--data", "data", "--eval-data", "data/valid.jsonl", "--steps", 3)
    succeed(*resume, "--steps", 5)
    found = column("run", "loss")[2:] + column("run", "eval_loss")[-1:]
    assert found == pytest.approx([5.569421, 5.892014, 5.557720, 5.506120], abs=1e-4)
    assert version("run") == 1
    assert json.loads(succeed("eval", "--model", "run", "--json"))["loss"] == pytest.approx(
        found[-1]
    )


def test_a_script_s_run_keeps_them_too(monkeypatch):
    _enter("format_1_files", monkeypatch)
    model, options = models.load("run"), {"special_tokens": True, "eval_data": "data/valid.jsonl"}
    data, held_out = training.load_text(
        "data/train.jsonl", model.tokenizer, 8, chat=False, **options
    )
    rn.manual_seed(0)
    options = {"steps": 5, "batch_size": 3, "eval_data": held_out, "out": "script", "resume": True}
    optimizer = optim.SGD(model.parameters(), 0.1)
    training.Trainer(model, training.next_token_loss, data, optimizer, **options).run()
    found = column("script", "loss")[2:] + column("script", "eval_loss")
    assert found == pytest.approx([5.674381, 5.608662, 5.563433, 5.617975], abs=1e-4)
    assert version("script") == 1


@pytest.mark.parametrize(
    ("name", "flags", "expected"),
    [
        ("text", "train --data text.jsonl", [5.682726, 5.846790, 5.730349, 5.801597]),
        ("chat", "train --data pairs.jsonl", [5.872861, 5.786694, 5.634068, 5.601357]),
        ("dpo", "dpo --data pairs.jsonl --model text", [0.662941, 0.651799, 0.638824, 0.633420]),
    ],
)
def test_a_run_of_version_2_resumes_as_it_would_have_gone_on(monkeypatch, name, flags, expected):
    _enter("format_2", monkeypatch)
    succeed(*flags.split(), "--out", name, "--resume")
    assert column(name, "loss")[2:] + column(name, "eval_loss") == pytest.approx(expected, abs=1e-4)
    assert version(name) == 2


def test_a_run_with_experts_goes_on_without_their_balance_loss_and_decay():
    run = shutil.copytree(Path(__file__).with_name("format_1_moe"), "moe")
    resume = ("train", "--out", run, "--resume", "--data", "text.jsonl")
    assert "the run to resume has none" in refusal(*resume, "--balance-weight", 0.01)
    succeed(*resume)
    found = column(run, "loss")[2:] + column(run, "eval_loss") + column(run, "grad_norm")[2:]
    expected = [5.421062, 5.381337, 4.955005, 4.917496, 1.755923, 2.101627, 0.681150]
    assert found == pytest.approx(expected, abs=1e-4)
    succeed(*resume, "--steps", 6)
    assert "balance_weight" not in Path(run, "settings.toml").read_text()


def muon_options(run):
    manifest = json.loads(Path(run, "checkpoint/manifest.json").read_text())
    return manifest["optimizer"]["record"]["configuration"]["groups"][0]["options"]


def test_a_bfloat16_run_goes_on_iterating_in_float32():
    run = shutil.copytree(Path(__file__).with_name("format_1_bfloat16"), "half")
    before, resume = muon_options(run), ("train", "--out", run, "--resume", "--data", "text.jsonl")
    assert "the run to resume has float32" in refusal(*resume, "--muon-dtype", "bfloat16")
    assert "the run to resume has nearest" in refusal(*resume, "--weight-rounding", "dithered")
    assert "the run to resume has jordan" in refusal(
        *resume, "--muon-coefficients", "polar_express"
    )
    succeed(*resume)
    found = column(run, "loss")[2:] + column(run, "eval_loss")
    # bfloat16 activations round differently from kernel to kernel.
    assert found == pytest.approx([5.589629, 5.784040, 5.474622, 5.396676], abs=1e-2)
    succeed(*resume, "--steps", 6, "--muon-dtype", "float32", "--muon-coefficients", "jordan")
    assert muon_options(run) == before


def test_what_an_earlier_bfloat16_run_did_unasked_is_no_difference():
    earlier = Path(__file__).with_name("format_1_bfloat16")
    run = shutil.copytree(earlier, "half")
    succeed("train", "--out", run, "--resume", "--data", "text.jsonl")
    lines, _ = report(earlier, Path(run), everything=False)
    assert not [line for line in lines if "weight_rounding" in line or "muon_dtype" in line]


def test_a_resume_with_another_dtype_is_refused_by_that_name():
    resume = ("train", "--out", "run", "--resume", "--data", "text.jsonl")
    assert "error: --dtype is bfloat16" in refusal(*resume, "--dtype", "bfloat16")


@pytest.mark.parametrize(
    ("flags", "changes"),
    [
        ("", {}),
        ("--dtype float16", {}),
        ("--dtype bfloat16", {"ns_dtype": "bfloat16"}),
        ("--dtype bfloat16 --muon-dtype float32", {}),
        ("--dtype float64 --muon-dtype float32", {"ns_dtype": "float32"}),
        ("--muon-dtype bfloat16", {"ns_dtype": "bfloat16"}),
        ("--muon-coefficients polar_express", {"ns_coefficients": "polar_express"}),
    ],
)
def test_how_a_new_run_iterates_and_that_a_resume_keeps_it(flags, changes):
    start = ("--model", "run/model", "--from-scratch", "--data", "text.jsonl", "--seq-len", 8)
    succeed("train", "--out", "new", *start, "--steps", 1, "--sample-tokens", 0, *flags.split())
    succeed("train", "--out", "new", "--resume", "--steps", 2)
    expected = muon_options("run") | changes
    assert muon_options("new") | {"clipping": None} == expected | {"clipping": None}


@pytest.mark.parametrize("name", ["run", "lora"])
def test_it_exports_scores_and_generates(name):
    settings = Path("lora/settings.toml")
    settings.write_text(settings.read_text().replace("/tmp/cli/format_1/", ""))
    succeed("export", "--model", name, "--out", "exported")
    ids = [[*b"A run"]]
    assert np.array_equal(models.load(name)(ids), models.load("exported")(ids))
    assert models.load_tokenizer(name).encode("A run").tolist() == ids[0]
    for model in (name, "exported"):
        score = succeed("eval", "--model", model, "--data", "text.jsonl", "--seq-len", 8, "--json")
        assert json.loads(score)["loss"] == pytest.approx(LOSS_WHEN_STOPPED[name], abs=1e-4)
        flags = ("--prompt", "A run", "--max-new-tokens", 3, "--temperature", 0)
        assert succeed("generate", "--model", model, *flags) == "A runsss\n"


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"version": 3}, "run is a run of version 3, expected 1 or 2; a newer ruda-np"),
        ({"step": "2"}, "manifest.json was not written by `ruda-np train`"),
        ({"settings": {"lr": -1}}, "manifest.json: lr is -1"),
    ],
)
def test_what_this_version_did_not_write_is_refused(changes, message):
    path = Path("run/checkpoint/manifest.json")
    manifest = json.loads(path.read_text())
    path.write_bytes(seal(manifest | {"extra": manifest["extra"] | changes}))
    assert message in refusal("generate", "--model", "run")
    assert message in refusal("train", "--out", "run", "--resume")
