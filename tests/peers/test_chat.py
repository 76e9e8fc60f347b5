import copy

import numpy as np
import pytest
import torch
import transformers
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from ruda_np import models, training
from tests.cli.support import TINY, column, succeed
from tests.support.templates import TEMPLATES, save_tokenizer
from tests.training.support import as_lines, write
from tests.training.test_stopping import check_a_full_log

INSTRUCT = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEXTS = ["Be kind.", " What is {{ 2 }} < 3?\n", "\nYes: 日本語 🙂 ", "Why?", "Because."]
ROLES = ["system", *["user", "assistant"] * 2]
MESSAGES = [{"role": role, "content": text} for role, text in zip(ROLES, TEXTS, strict=True)]
TOOLS = [{"type": "function", "function": {"name": "é<", "parameters": {}}}]


@pytest.mark.parametrize("name", [INSTRUCT, *TEMPLATES])
def test_a_conversation_has_the_text_and_the_ids_of_transformers(tmp_path, name):
    source = name if name == INSTRUCT else save_tokenizer(tmp_path, TEMPLATES[name])
    peer = transformers.AutoTokenizer.from_pretrained(source)
    template = models.ChatTemplate.of(models.load_tokenizer(source))
    for messages, prompts in [(MESSAGES, False), (MESSAGES[1:], False), (MESSAGES[:4], True)]:
        for tools in (None, TOOLS):
            options = {"add_generation_prompt": prompts, "tools": tools}
            expected = peer.apply_chat_template(messages, tokenize=False, **options)
            assert template.render(messages, **options) == expected
            expected = peer.apply_chat_template(messages, **options)["input_ids"]
            assert template.encode(messages, **options).tolist() == expected
    expected = peer.apply_chat_template(MESSAGES, tokenize=False, continue_final_message=True)
    assert template.render(MESSAGES, continue_final_message=True) == expected


def test_the_targets_are_those_that_a_template_marks_itself(tmp_path):
    folder = save_tokenizer(tmp_path / "tokenizer", TEMPLATES["tools, a date and marked answers"])
    peer = transformers.AutoTokenizer.from_pretrained(folder)
    expected = peer.apply_chat_template(MESSAGES, return_assistant_tokens_mask=True)
    write(tmp_path, {"a.jsonl": as_lines([{"messages": MESSAGES}])})
    options = {"held_out": 0, "cache_dir": tmp_path}
    data, _ = training.load_text(
        tmp_path / "a.jsonl", models.load_tokenizer(folder), None, **options
    )
    assert data.corpus.tokens.tolist() == expected["input_ids"]
    assert (~data.corpus.ignored).tolist() == expected["assistant_masks"]


def test_an_instruction_tuned_model_answers_as_in_transformers():
    question = [{"role": "user", "content": "What is the capital of France?"}]
    tokenizer = transformers.AutoTokenizer.from_pretrained(INSTRUCT)
    peer = transformers.AutoModelForCausalLM.from_pretrained(INSTRUCT, dtype=torch.float32)
    prompt = tokenizer.apply_chat_template(
        question, add_generation_prompt=True, return_tensors="pt"
    )
    ids = peer.generate(**prompt, max_new_tokens=12, do_sample=False)[
        0, prompt["input_ids"].shape[1] :
    ]
    flags = ("--prompt", question[0]["content"], "--temperature", 0, "--max-new-tokens", 12)
    expected = tokenizer.decode(ids, skip_special_tokens=True)
    assert succeed("chat", "--model", INSTRUCT, *flags) == f"{expected}\n"


@pytest.fixture
def llama(tmp_path):
    torch.manual_seed(0)
    sizes = {"vocab_size": 320, "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2}
    config = transformers.LlamaConfig(**sizes, num_attention_heads=4, initializer_range=0.1)
    model = transformers.LlamaForCausalLM(config)
    model.save_pretrained(tmp_path / "llama")
    save_tokenizer(tmp_path / "llama", TEMPLATES["tools, a date and marked answers"])
    return model, transformers.AutoTokenizer.from_pretrained(tmp_path / "llama")


def surprisals(model, tokenizer, prompt, answer):
    """Of one conversation alone, with no packing."""
    messages = [{"role": "user", "content": prompt}, {"role": "assistant", "content": answer}]
    found = tokenizer.apply_chat_template(
        messages, return_assistant_tokens_mask=True, return_tensors="pt"
    )
    ids, targets = found["input_ids"][0], found["assistant_masks"][0, 1:].bool()
    logits = model(ids[None]).logits[0, :-1]
    return torch.nn.functional.cross_entropy(logits, ids[1:], reduction="none")[targets]


@pytest.mark.parametrize("command", ["train", "dpo"])
def test_tuning_follows_pytorch_on_conversations_taken_one_by_one(tmp_path, llama, command):
    pairs = [("a" * n, "the " * n + "end", "no" * (7 - n)) for n in range(1, 6)]
    records = [dict(zip(("prompt", "chosen", "rejected"), pair, strict=True)) for pair in pairs]
    write(tmp_path, {"a.jsonl": as_lines(records), "b.jsonl": as_lines(records[:1])})
    flags = ("--model", tmp_path / "llama", "--cache-dir", tmp_path, "--sample-tokens", 0)
    flags += ("--data", tmp_path / "a.jsonl", "--eval-data", tmp_path / "b.jsonl", "--epochs", 5)
    flags += ("--optimizer", "adamw", "--lr", 1e-3, "--decay", "constant", "--weight-decay", 0)
    succeed(command, "--out", tmp_path / "run", *flags, "--batch-size", 6, "--micro-batch-size", 2)

    model, tokenizer = llama
    reference, expected = copy.deepcopy(model).requires_grad_(False), []
    optimizer = torch.optim.AdamW(model.parameters(), 1e-3, (0.9, 0.95), weight_decay=0)

    def reward(*texts):
        return (
            0.1
            * (
                surprisals(reference, tokenizer, *texts) - surprisals(model, tokenizer, *texts)
            ).sum()
        )

    for _ in range(5):
        if command == "train":
            loss = torch.cat([surprisals(model, tokenizer, *pair[:2]) for pair in pairs]).mean()
        else:
            margins = torch.stack([reward(x, won) - reward(x, lost) for x, won, lost in pairs])
            loss = -torch.nn.functional.logsigmoid(margins).mean()
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        expected.append([loss.item(), norm.item()])
    found = np.transpose([column(tmp_path / "run", name) for name in ("loss", "grad_norm")])
    np.testing.assert_allclose(found, expected, rtol=1e-4)


def test_transformers_starts_stops_and_chats_with_a_new_model_as_we_do(tmp_path):
    records = [{"text": "Zebra"}] * 200, [{"prompt": "a", "completion": "yes"}] * 50
    for name, data in zip(("text", "chat"), records, strict=True):
        write(tmp_path, {"a.jsonl": as_lines(data)})
        flags = ("--data", tmp_path / "a.jsonl", "--cache-dir", tmp_path, "--steps", 40, *TINY)
        succeed("train", "--out", tmp_path / name, *flags, "--lr", 0.02, "--seq-len", 32)
        succeed("export", "--model", tmp_path / name, "--out", tmp_path / "export", "--overwrite")
        model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "export")
        tokenizer, prompt = transformers.AutoTokenizer.from_pretrained(tmp_path / "export"), {}
        if name == "chat":
            question = [{"role": "user", "content": "a"}]
            prompt = tokenizer.apply_chat_template(
                question, add_generation_prompt=True, return_tensors="pt"
            )
        text = tokenizer.decode(model.generate(**prompt, max_new_tokens=20)[0])
        start = "User: a\nAssistant: yes" if prompt else "<|endoftext|>Zebra"
        assert text == f"{start}<|endoftext|>"


def test_an_event_file_that_cannot_be_written_saves_the_run(tmp_path):
    check_a_full_log(tmp_path, "events", tensorboard=True)
    events = EventAccumulator(str(tmp_path / "run")).Reload().Scalars("train/loss")
    assert [event.step for event in events] == [1, 2, 3, 4]


def test_tensorboard_follows_a_run_back_to_an_earlier_step(tmp_path):
    run = ("train", "--out", tmp_path)
    succeed(*run, *TINY, "--steps", 4, "--save-every", 1, "--tensorboard")
    earlier = column(tmp_path, "loss")
    succeed(*run, "--resume-from", 2, "--lr", 0.1)
    assert column(tmp_path, "loss") != earlier
    for folder, losses in [
        (tmp_path, column(tmp_path, "loss")),
        (tmp_path / "abandoned-1", earlier),
    ]:
        events = EventAccumulator(str(folder)).Reload().Scalars("train/loss")
        assert [event.value for event in events] == pytest.approx(losses)


def test_tensorboard_forgets_the_steps_that_a_resume_takes_again(tmp_path):
    run = ("train", "--out", tmp_path / "run")
    succeed(*run, *TINY, "--steps", 5, "--stop-after", 2, "--tensorboard")
    saved = {path: path.read_bytes() for path in tmp_path.glob("run/checkpoint/*")}
    succeed(*run, "--resume", "--stop-after", 4)
    for path, content in saved.items():  # as if that job had been killed before it saved
        path.write_bytes(content)
    succeed(*run, "--resume", "--lr", 0.1)
    events = EventAccumulator(str(tmp_path / "run")).Reload().Scalars("train/loss")
    assert [event.step for event in events] == [1, 2, 3, 4, 5]
    assert [event.value for event in events] == pytest.approx(column(tmp_path / "run", "loss"))
