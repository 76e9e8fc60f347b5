import json
import math

import numpy as np
import pytest
from scipy.special import log_softmax

from ruda_np import distributed as dist
from ruda_np import models
from ruda_np.cli._runs.opening import open_model
from ruda_np.training import passkey_recall
from tests.cli.support import BRIEF, column, refusal, run_cli, succeed
from tests.support.configs import HYBRID
from tests.support.mpi import run_on_ranks

PASSKEY = ("--passkey", "--lengths", "300,1000", "--depths", "0,0.5", "--trials", 2, "--seed", 3)


def test_packed_documents_score_as_they_do_alone(tmp_path, trained):
    texts, path = ["One document", "and", "a third"], tmp_path / "a.jsonl"
    path.write_text("".join(json.dumps({"body": text}) + "\n" for text in texts))
    model, losses = open_model(str(trained), dtype="float64").model, []
    for text in texts:
        ids = np.array([*text.encode(), 256])
        scores = log_softmax(model(ids[None, :-1]).numpy()[0], axis=-1)
        losses += list(-scores[range(len(text)), ids[1:]])

    flags = ("--data", path, "--text-field", "body", "--seq-len", 64, "--dtype", "float64")
    score = json.loads(succeed("eval", "--model", trained, *flags, "--json"))
    expected = {"loss": np.mean(losses), "perplexity": math.exp(np.mean(losses)), "tokens": 22}
    assert score == pytest.approx(expected, 1e-10)


def test_a_run_is_scored_on_its_own_held_out_text(trained):
    loss = column(trained, "eval_loss")[-1]
    out = succeed("eval", "--model", trained, "--eval-rows", 5)
    assert out == f"loss {loss:.4f}  perplexity {math.exp(loss):.4f}  tokens 80\n"


def test_a_run_whose_text_has_changed_is_scored_with_a_warning(tmp_path, new_model):
    text, run = tmp_path / "a.txt", tmp_path / "run"
    text.write_text("Some words to learn. " * 9)
    succeed("train", "--out", run, *new_model, *BRIEF, "--data", text, "--steps", 1)
    assert run_cli("eval", "--model", run).err == ""
    text.write_text("Some words to learn. " * 5)
    assert "its end may not be held out" in run_cli("eval", "--model", run).err


def test_a_run_with_eval_data_needs_no_training_text(tmp_path, new_model, documents):
    text, run = tmp_path / "a.txt", tmp_path / "run"
    text.write_text("Some words to learn. " * 9)
    flags = ("--data", text, "--eval-data", documents, "--steps", 1)
    succeed("train", "--out", run, *new_model, *BRIEF, *flags)
    text.unlink()
    score = json.loads(succeed("eval", "--model", run, "--eval-rows", 5, "--json"))
    assert [score["loss"]] == pytest.approx(column(run, "eval_loss"))


def test_bad_input(tmp_path, trained):
    (tmp_path / "empty.txt").touch()
    assert "is empty" in refusal("eval", "--model", trained, "--data", tmp_path / "empty.txt")
    assert "--seq-len is 0" in refusal("eval", "--model", trained, "--seq-len", 0)
    assert "--model" in refusal("eval")


@pytest.mark.parametrize(
    ("weight", "flags", "message"),
    [
        (np.nan, (), "the loss is nan; the weights are damaged"),
        (np.inf, ("--json",), "the loss is nan; the weights are damaged"),
        (6e4, ("--dtype", "float16"), "their dtype is too narrow"),
        (6e4, ("--json",), "the perplexity is inf"),
        (np.nan, PASSKEY, "the loss of a passkey is nan; the weights are damaged"),
    ],
)
def test_a_broken_model_is_an_error(tmp_path, documents, weight, flags, message):
    model = models.Decoder(HYBRID)
    model.model.norm.weight.data[...] = weight
    models.save(model, tmp_path / "model")
    text = () if "--passkey" in flags else ("--data", documents, "--eval-rows", 2)
    assert message in refusal("eval", "--model", tmp_path / "model", *text, *flags)


def test_passkey_prints_what_the_function_finds(trained):
    expected = passkey_recall(models.load(trained), [300, 1000], [0, 0.5], trials=2, seed=3)
    found = json.loads(succeed("eval", "--model", trained, *PASSKEY, "--json"))
    assert found == {"trials": 2, "seed": 3, "results": [each._asdict() for each in expected]}
    a, b, c, d = (f"0% ({each.loss:.2f})" for each in expected)
    assert succeed("eval", "--model", trained, *PASSKEY).splitlines()[1:] == [
        "tokens     depth 0   depth 0.5",
        f"   300  {a}  {b}",
        f" 1,000  {c}  {d}",
    ]


@pytest.mark.parametrize(("ranks", "tensor"), [(3, 1), (4, 2)])
def test_passkey_on_ranks_finds_what_one_process_does(trained, ranks, tensor):
    run_on_ranks(ranks, compare_passkey_with_one_process, trained, tensor)


def compare_passkey_with_one_process(run, tensor):
    flags = ("--dtype", "float64", "--tensor-parallel", tensor, "--json")
    out = succeed("eval", "--model", run, *PASSKEY, *flags)
    assert bool(out) == (dist.world().rank == 0)
    if out:
        model, alone = models.load(run, dtype="float64"), dist.Mesh(dist.Communicator())
        expected = passkey_recall(model, [300, 1000], [0, 0.5], trials=2, seed=3, mesh=alone)
        assert json.loads(out)["results"] == [pytest.approx(e._asdict(), 1e-10) for e in expected]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (("--lengths", 512), "--lengths needs --passkey"),
        (("--seed", 0), "--seed needs --passkey"),
        (("--passkey", "--seq-len", 512), "--seq-len has no use with --passkey"),
        (("--passkey", "--lengths", "4k"), "--lengths is '4k', expected a list such as 512,1024"),
        (("--passkey", "--lengths", ""), "--lengths is ''"),
        (("--passkey", "--lengths", 64), "--lengths: a length is 64, expected at least"),
        (("--passkey", "--depths", "0,50"), "each item a number from 0 to 1"),
        (("--passkey", "--depths", "nan"), "--depths is 'nan'"),
        (("--passkey", "--trials", 0), "--trials"),
    ],
)
def test_bad_passkey_flags(trained, flags, message):
    assert message in refusal("eval", "--model", trained, *flags)
