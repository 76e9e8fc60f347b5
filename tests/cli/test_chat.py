import io
import json
import math
import tomllib

import pytest

from ruda_np import models
from tests.cli.support import column, refusal, run_cli, succeed
from tests.support.mpi import mpirun
from tests.support.templates import TEMPLATES, save_tokenizer
from tests.training.support import as_lines, write

QUICK = ("--batch-size", 4, "--sample-tokens", 0)
GREEDY = ("--temperature", 0, "--max-new-tokens", 12)
# The second answer depends on the first question, and the loss of both can reach zero.
TALKS = [["a", "one", "?", "1"], ["b", "two", "?", "2"]]
PAIRS = [
    {"prompt": prompt, "chosen": "two", "rejected": "one" + "!" * number}
    for number in range(7)
    for prompt in ("a", "aa")
]


def conversations(folder):
    roles = ["user", "assistant"] * 2
    records = [
        {"messages": [{"role": r, "content": text} for r, text in zip(roles, talk, strict=True)]}
        for talk in TALKS * 20
    ]
    write(folder, {"chat.jsonl": as_lines(records)})
    return folder / "chat.jsonl"


@pytest.fixture(scope="module")
def tuned(tmp_path_factory, new_model):
    folder = tmp_path_factory.mktemp("chat")
    flags = ("--data", conversations(folder), "--steps", 80, "--lr", 0.01, "--batch-size", 4)
    outcome = run_cli("train", "--out", folder / "run", *new_model, *flags, "--prompt", "b")
    assert "has no chat template, so it gets one" in outcome.err
    assert outcome.out.endswith("> b\ntwo\n")
    return folder / "run"


def test_only_the_answers_are_learnt_and_scored(tuned):
    score = json.loads(
        succeed("eval", "--model", tuned, "--data", tuned.parent / "chat.jsonl", "--json")
    )
    assert score["tokens"] == 40 * (len(" one") + len(" 1") + 2)
    assert score["loss"] < 0.1
    own = json.loads(succeed("eval", "--model", tuned, "--json"))
    assert own["loss"] == pytest.approx(column(tuned, "eval_loss")[-1], rel=1e-4)


def test_chat_remembers_its_turns_until_it_is_reset(tuned, monkeypatch):
    monkeypatch.setattr("sys.stdin", io.StringIO("\ufeffa\r\n\n?\n/reset\nb\n?\n/exit\na\n"))
    assert succeed("chat", "--model", tuned, *GREEDY) == "one\n1\ntwo\n2\n"
    assert succeed("chat", "--model", tuned, "--prompt", "b", *GREEDY) == "two\n"


def test_a_message_goes_on_after_a_backslash(tuned, monkeypatch):
    asked = []
    monkeypatch.setattr(models, "chat", lambda _, turns, *a, **k: asked.append(turns) or [])
    monkeypatch.setattr("sys.stdin", io.StringIO("a\\\n\\\nb\n"))
    succeed("chat", "--model", tuned, "--system", "s")
    assert [[turn["content"] for turn in turns] for turns in asked] == [["s", "a\n\nb"]]


def test_ranks_chat_as_one(tuned):
    flags = map(str, ("--model", tuned, "--prompt", "b", *GREEDY))
    assert mpirun(2, "-m", "ruda_np", "chat", *flags).stdout == "two\n"


@pytest.mark.parametrize("lora", [(), ("--lora-rank", 8, "--lora-alpha", 32)], ids=["full", "LoRA"])
def test_a_template_that_is_given_goes_with_the_run_and_its_export(tmp_path, lora):
    config = models.DecoderConfig(vocab_size=320, hidden_size=64, initializer_range=0.1)
    model = models.Decoder(config)
    model.tokenizer = models.load_tokenizer(save_tokenizer(tmp_path / "tokenizer"))
    models.save(model, tmp_path / "base")
    source = TEMPLATES["tools, a date and marked answers"]
    write(tmp_path, {"t.jinja": source.replace("\n", "\r\n").encode("utf-8-sig")})
    flags = ("--model", tmp_path / "base", "--data", conversations(tmp_path), *lora, *QUICK)
    flags += ("--chat-template", tmp_path / "t.jinja", "--steps", 60, "--lr", 0.005)
    succeed("train", "--out", tmp_path / "run", *flags, "--stop-after", 50)
    assert "chat_date" in tomllib.loads((tmp_path / "run/settings.toml").read_text())
    resume = ("train", "--out", tmp_path / "run", "--resume")
    assert "not what the run was trained on" in refusal(*resume, "--chat-date", "2001-02-03")
    (tmp_path / "t.jinja").unlink()
    succeed(*resume)
    succeed("export", "--model", tmp_path / "run", "--out", tmp_path / "export")
    assert (tmp_path / "export/chat_template.jinja").read_text() == source
    ends = json.loads((tmp_path / "export/generation_config.json").read_text())["eos_token_id"]
    assert ends == [1, 3]
    for name in ("run", "export"):
        assert succeed("chat", "--model", tmp_path / name, "--prompt", "a", *GREEDY) == "one\n"


def test_distillation_reads_conversations(tmp_path, tuned):
    flags = ("--teacher", tuned, "--data", tuned.parent / "chat.jsonl", "--steps", 20, *QUICK)
    assert "38 examples" in succeed("distill", "--out", tmp_path, *flags)
    assert succeed("chat", "--model", tmp_path, "--prompt", "b", *GREEDY) == "two\n"


@pytest.mark.parametrize(
    "lora", [(), ("--lora-rank", 4, "--lora-dropout", 0.1)], ids=["full", "LoRA"]
)
def test_dpo_turns_a_model_to_the_chosen_answer(tmp_path, tuned, lora):
    write(tmp_path, {"pairs.jsonl": as_lines(PAIRS)})
    run = ("dpo", "--out", tmp_path / "run")
    flags = (
        "--model",
        tuned,
        "--data",
        tmp_path / "pairs.jsonl",
        "--lr",
        3e-3 if lora else 5e-4,
        *lora,
        *QUICK,
    )
    assert "13 pairs" in succeed(*run, *flags)
    assert column(tmp_path / "run", "step") == [1, 2, 3, 4]
    for name, start in [("loss", math.log(2)), ("accuracy", 0.5), ("initial_eval_margin", 0)]:
        assert column(tmp_path / "run", name)[0] == pytest.approx(start, abs=1e-6)
    succeed(*run, "--resume", "--epochs", 5)
    assert column(tmp_path / "run", "eval_accuracy")[-1] == 1
    answer = succeed("chat", "--model", tmp_path / "run", "--prompt", "a", *GREEDY)
    assert answer.startswith("two")
    assert json.loads(succeed("eval", "--model", tmp_path / "run", "--json"))["tokens"] == 5


@pytest.mark.parametrize(
    ("ranks", "flags"),
    [(3, ("--micro-batch-size", 1)), (2, ("--tensor-parallel", 2, "--recompute"))],
    ids=["data", "tensor"],
)
@pytest.mark.parametrize("command", ["train", "dpo", "dpo --lora-rank 2"])
def test_ranks_give_the_losses_of_one_process(tmp_path, tuned, command, ranks, flags):
    write(tmp_path, {"pairs.jsonl": as_lines(PAIRS)})
    start = (*command.split(), "--model", tuned, "--data", tmp_path / "pairs.jsonl", *QUICK)
    start += ("--dtype", "float64", "--lr", 1e-3, "--steps", 3, "--seq-len", 64)
    succeed(*start, "--out", tmp_path / "one")
    mpirun(ranks, "-m", "ruda_np", *start, *flags, "--out", tmp_path / "many")
    for name in ("loss", "grad_norm", "eval_loss"):
        assert column(tmp_path / "many", name) == pytest.approx(
            column(tmp_path / "one", name), 1e-8
        )


@pytest.mark.parametrize("command", ["train", "dpo --lora-rank 2 --lora-dropout 0.1"])
def test_an_exact_run_has_the_same_bits_on_more_ranks(tmp_path, tuned, command):
    write(tmp_path, {"pairs.jsonl": as_lines(PAIRS)})
    start = (*command.split(), "--model", tuned, "--data", tmp_path / "pairs.jsonl", *QUICK)
    start += ("--exact", "--dtype", "bfloat16", "--steps", 3, "--seq-len", 64)
    succeed(*start, "--out", tmp_path / "one")
    mpirun(3, "-m", "ruda_np", *start, "--out", tmp_path / "many")
    digests = column(tmp_path / "one", "weight_digest")
    assert column(tmp_path / "many", "weight_digest") == digests
    assert len(set(digests)) == 3


def test_what_dpo_lacks_is_named(tmp_path, tuned):
    run = ("dpo", "--out", tmp_path)
    assert "--model is missing" in refusal(*run)
    assert "--data is missing" in refusal(*run, "--model", tuned)
    found = refusal(*run, "--model", tuned, "--data", tuned.parent / "chat.jsonl")
    assert "expected prompt, chosen and rejected" in found
