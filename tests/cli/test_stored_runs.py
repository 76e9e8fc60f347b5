"""Runs of version 1, stopped at step 2 of 5 on two ranks. Never write format_1*/ again.

format_1_bfloat16/ is such a run on one rank, from before Muon had an iteration dtype.
format_1_moe/ is one with experts, from before they were balanced and decayed.
"""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

from ruda_np import models
from ruda_np.checkpoint.manifest import seal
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
    assert "the run to resume has jordan" in refusal(
        *resume, "--muon-coefficients", "polar_express"
    )
    succeed(*resume)
    found = column(run, "loss")[2:] + column(run, "eval_loss")
    # bfloat16 activations round differently from kernel to kernel.
    assert found == pytest.approx([5.589629, 5.784040, 5.474622, 5.396676], abs=1e-2)
    succeed(*resume, "--steps", 6, "--muon-dtype", "float32", "--muon-coefficients", "jordan")
    assert muon_options(run) == before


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
