"""What the commands make of data: epochs, tokenizers, hub names, and where documents begin."""

import json
import tomllib

import pytest
from tensorboardX.proto.event_pb2 import Event

from ruda_np import models
from tests.cli.support import BRIEF, TINY, column, metrics, refusal, run_cli, succeed
from tests.support.templates import save_tokenizer
from tests.training.support import as_lines, write

GREEDY = ("--temperature", 0, "--max-new-tokens", 12)


def settings_of(run):
    return tomllib.loads((run / "settings.toml").read_text())


def test_epochs_decide_the_steps_and_what_depends_on_them(tmp_path):
    write(tmp_path, {"a.jsonl": as_lines({"text": f"{n:020}"} for n in range(26))})
    run = ("train", "--out", tmp_path / "run")
    out = succeed(*run, "--data", tmp_path / "a.jsonl", *TINY, "--epochs", 2)
    # 546 tokens, less 27 held out, are 33 rows of 16, or 11 steps of 3.
    assert "Steps: 22 of 3 x 16 tokens, 2 epoch(s)" in out
    assert settings_of(tmp_path / "run")["warmup_steps"] == 1
    assert "a larger --epochs extends it" in succeed(*run, "--resume")
    succeed(*run, "--resume", "--epochs", 2.5)
    succeed(*run, "--resume", "--steps", 30)
    assert column(tmp_path / "run", "step") == list(range(1, 31))
    assert "epochs" not in settings_of(tmp_path / "run")
    assert "leave one out" in refusal(*run, "--resume", "--steps", 40, "--epochs", 3)


def test_warmup_stable_decay_ends_on_its_floor(tmp_path):
    flags = ("--lr", 1e-3, "--warmup-steps", 2, "--decay-share", 0.4, "--lr-floor", 0.2)
    succeed("train", "--out", tmp_path, *TINY, "--steps", 10, *flags)
    shares = [0.5, 1, 1, 1, 1, 1, 1, 0.8, 0.6, 0.4]
    assert column(tmp_path, "lr") == pytest.approx([1e-3 * share for share in shares])


def test_a_model_that_has_read_one_word_says_it_with_or_without_a_prompt(tmp_path):
    write(tmp_path, {"a.jsonl": as_lines([{"text": "Zebra"}] * 200)})
    flags = ("--data", tmp_path / "a.jsonl", "--layers", 2, "--steps", 40, "--lr", 0.02)
    succeed("train", "--out", tmp_path / "run", *TINY, *flags)
    for prompt in ("", "Z"):
        assert (
            succeed("generate", "--model", tmp_path / "run", "--prompt", prompt, *GREEDY)
            == "Zebra\n"
        )


def test_generation_and_the_export_stop_where_training_has_ended_documents(tmp_path):
    """The tokenizer's end token is 1, and the config's another."""
    model = models.Decoder(models.DecoderConfig(vocab_size=320, hidden_size=32, eos_token_id=4))
    model.tokenizer = models.load_tokenizer(save_tokenizer(tmp_path / "tokenizer"))
    models.save(model, tmp_path / "base")
    generation = {"eos_token_id": 4, "top_k": 7}
    write(tmp_path, {"base/generation_config.json": json.dumps(generation)})
    write(tmp_path, {"a.jsonl": as_lines([{"text": "Q: yes"}] * 200)})
    flags = ("--model", tmp_path / "base", "--data", tmp_path / "a.jsonl", "--lr", 0.02)
    succeed("train", "--out", tmp_path / "run", *flags, *BRIEF, "--steps", 40)
    succeed("export", "--model", tmp_path / "run", "--out", tmp_path / "export")
    for name in ("run", "export"):
        assert (
            succeed("generate", "--model", tmp_path / name, "--prompt", "Q:", *GREEDY) == "Q: yes\n"
        )
    written = json.loads((tmp_path / "export/generation_config.json").read_text())
    assert written == {"eos_token_id": [4, 1], "top_k": 7, "bos_token_id": 0}


@pytest.mark.parametrize("has_architecture", [False, True])
def test_a_new_model_takes_a_tokenizer(tmp_path, new_model, trained, has_architecture):
    tokenizer = save_tokenizer(tmp_path / "tokenizer")
    flags = ("--tokenizer", tokenizer, "--steps", 1, *BRIEF)
    shape = new_model if has_architecture else ("--hidden-size", 32)
    succeed("train", "--out", tmp_path / "run", *flags, *shape)
    expected = models.load_tokenizer(tokenizer).encode("the object").tolist()
    tokenizer.rename(tmp_path / "gone")
    succeed("train", "--out", tmp_path / "run", "--resume", "--steps", 2)
    model = models.load(tmp_path / "run")
    assert (model.config.vocab_size, model.tokenizer.encode("the object").tolist()) == (
        320,
        expected,
    )
    assert "--from-scratch" in refusal("train", "--out", tmp_path / "b", *flags, "--model", trained)


@pytest.mark.parametrize("lora", [(), ("--lora-rank", 2)], ids=["full", "LoRA"])
def test_a_run_keeps_to_the_commits_that_its_hub_names_stood_for(tmp_path, hub, trained, lora):
    succeed("export", "--model", trained, "--out", tmp_path / "model")
    model = hub.publish("owner/model", tmp_path / "model")
    data = hub.publish("owner/set", {"train.txt": "one " * 99}, repo_type="dataset", branch="v1")
    start = ("train", "--out", tmp_path / "run", "--model", "owner/model", "--data", "owner/set@v1")
    succeed(*start, *lora, *BRIEF, "--steps", 1)
    recorded = settings_of(tmp_path / "run")
    assert recorded["model"] == f"owner/model@{model}"
    assert recorded["data"] == [f"hf://datasets/owner/set@{data}"]

    hub.publish("owner/model", {"config.json": "{}"})
    hub.publish("owner/set", {"train.txt": "two " * 99}, repo_type="dataset", branch="v1")
    succeed(*start, "--resume", "--steps", 2)
    hub.go_offline()
    succeed("train", "--out", tmp_path / "run", "--resume", "--steps", 3)
    succeed("eval", "--model", tmp_path / "run")


def test_a_run_records_the_commits_of_its_tokenizer_and_its_template(tmp_path, hub, documents):
    commit = hub.publish("owner/words", save_tokenizer(tmp_path / "tokenizer", "{{ messages }}"))
    start = ("train", "--out", tmp_path / "run", "--data", documents, *TINY)
    start += ("--tokenizer", "owner/words", "--chat-template", "owner/words")
    succeed(*start, "--steps", 1)
    recorded = settings_of(tmp_path / "run")
    assert recorded["tokenizer"] == recorded["chat_template"] == f"owner/words@{commit}"
    hub.repositories.clear()
    succeed(*start, "--steps", 2, "--resume")


def test_the_flags_of_a_file_s_format_serve_training_and_evaluation(tmp_path):
    write(
        tmp_path,
        {"d/dump": ("id;body\n" + "1;café au lait\n" * 40).encode("cp1252"), "d/_SUCCESS": ""},
    )
    data = ("--data", tmp_path / "d", "--text-field", "body", "--data-format", "semicolon-csv")
    assert "--encoding" in refusal("train", "--out", tmp_path / "run", *data, *TINY)
    data += ("--encoding", "cp1252")
    outcome = run_cli("train", "--out", tmp_path / "run", *data, *TINY, "--steps", 1)
    assert "_SUCCESS is empty" in outcome.err
    scores = [succeed("eval", "--model", tmp_path / "run", "--json", *x) for x in ((), data)]
    assert json.loads(scores[0])["loss"] == pytest.approx(column(tmp_path / "run", "eval_loss")[0])
    assert json.loads(scores[1])["tokens"] == 40 * len("café au lait".encode())
    assert "name of an encoding" in refusal("eval", "--model", "x", "--encoding", "base64")


def scalars(run):
    """As TensorBoard reads them: a record is its length, its bytes, and a checksum after each."""
    found = {}
    for path in sorted(run.glob("events.*")):
        data = path.read_bytes()
        while data:
            end = 12 + int.from_bytes(data[:8], "little")
            event, data = Event.FromString(data[12:end]), data[end + 4 :]
            for value in event.summary.value:
                found.setdefault(value.tag, []).append((event.step, value.simple_value))
    return found


def test_tensorboard_gets_each_step_once_whenever_it_is_turned_on(tmp_path):
    run = ("train", "--out", tmp_path)
    succeed(*run, *TINY, "--steps", 2)
    succeed(*run, "--resume", "--steps", 3, "--tensorboard")
    succeed(*run, "--resume", "--steps", 4)
    for tag, name in [("train/loss", "loss"), ("eval/loss", "eval_loss"), ("train/lr", "lr")]:
        expected = [(x["step"], pytest.approx(x[name])) for x in metrics(tmp_path) if name in x]
        assert scalars(tmp_path)[tag] == expected
    succeed(*run, *TINY, "--steps", 1, "--overwrite")
    assert not scalars(tmp_path)
