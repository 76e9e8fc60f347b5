"""Our backend of lm-evaluation-harness, judged by its transformers backend."""

import json
import random
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
import tokenizers
import torch
import transformers as hf
from lm_eval.api.instance import Instance
from lm_eval.models.huggingface import HFLM

from ruda_np import models
from ruda_np.harness import HarnessModel
from tests.cli.support import BRIEF, succeed
from tests.peers.harness.local_tasks import WORDS, evaluate, write_tasks
from tests.peers.models.checkpoints import DECODERS, shaken
from tests.support.configs import HYBRID, WIDER
from tests.support.mpi import environment

POSITIONS = 96
TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}<turn>{{ m.role }}: {{ m.content }}</s>{% endfor %}"
    "{{ '<turn>assistant: ' if add_generation_prompt }}"
)
NO_SYSTEM = "{{ raise_exception('No system') if messages[0].role == 'system' }}"
WITHOUT_TORCH = """
import runpy
from importlib.machinery import PathFinder

find, hidden = PathFinder.find_spec, ("torch", "transformers")
PathFinder.find_spec = lambda name, *rest: None if name in hidden else find(name, *rest)
runpy.run_module("ruda_np.harness", run_name="__main__", alter_sys=True)
"""


@pytest.fixture(scope="module")
def tasks(tmp_path_factory):
    return write_tasks(tmp_path_factory.mktemp("tasks"))


def save_tiny(folder, architecture, *, adds_start, template=TEMPLATE):
    library = tokenizers.ByteLevelBPETokenizer()
    library.train_from_iterator([" ".join(WORDS)], 400, special_tokens=["<s>", "</s>", "<turn>"])
    if adds_start:
        start = tokenizers.processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
        library.post_processor = start
    names = {"bos_token": "<s>", "eos_token": "</s>", "chat_template": template}
    hf.PreTrainedTokenizerFast(tokenizer_object=library, **names).save_pretrained(folder)
    kind, settings = DECODERS[architecture]
    positions = "n_positions" if architecture == "gpt2" else "max_position_embeddings"
    own = {"vocab_size": 400, "bos_token_id": 0, "eos_token_id": 1, positions: POSITIONS}
    torch.manual_seed(0)
    shaken(kind(kind.config_class(**settings | own))).save_pretrained(folder)
    return str(folder)


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    return {
        name: save_tiny(tmp_path_factory.mktemp(name), name, adds_start=name == "qwen3")
        for name in ("qwen3", "gpt2")
    }


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """A byte-level hybrid that has learnt enough to write words."""
    folder = tmp_path_factory.mktemp("trained")
    models.save_config(models.Decoder(WIDER), folder / "new")
    (folder / "text.txt").write_text(" ".join(WORDS))
    flags = ("--model", folder / "new", "--from-scratch", *BRIEF, "--batch-size", 16, "--lr", 0.02)
    text = ("--data", folder / "text.txt", "--cache-dir", folder / "cache")
    succeed("train", "--out", folder / "run", *flags, *text, "--steps", 150)
    succeed("export", "--model", folder / "run", "--out", folder / "export")
    return folder / "run"


def peer(folder, **options):
    return HFLM(str(folder), device="cpu", dtype="float32", **options)


def ask(backend, kind, *arguments):
    return getattr(backend, kind)([Instance(kind, {}, each, 0) for each in arguments])


def assert_same_answers(found, expected):
    assert len(found) == len(expected) > 0
    for ours, theirs in zip(found, expected, strict=True):
        assert ours == (theirs if isinstance(theirs, str) else pytest.approx(theirs, rel=1e-5))


def assert_same_results(found, expected):
    for name, metrics in expected[0].items():
        assert found[0][name] == pytest.approx(metrics, rel=1e-4)
        assert_same_answers(found[1][name], expected[1][name])


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("qwen3", {}),
        ("qwen3", {"add_bos_token": False, "prefix_token_id": 2, "max_length": 50}),
        ("gpt2", {}),
        ("gpt2", {"add_bos_token": True}),
    ],
)
def test_tasks_score_as_with_transformers(tasks, folders, name, options, caplog):
    expected = evaluate(tasks, peer(folders[name], **options))
    found = evaluate(tasks, "ruda-np", model_args={"pretrained": folders[name], **options})
    assert_same_results(found, expected)
    assert "contexts lose their start" in caplog.text


@pytest.mark.parametrize("template", [TEMPLATE, NO_SYSTEM + TEMPLATE], ids=["system", "no system"])
def test_chat_templates_score_as_with_transformers(tasks, folders, tmp_path, template):
    folder = save_tiny(tmp_path, "qwen3", adds_start=True, template=template)
    names = ["choice_few_shot", "begun_answer", "generation"]
    options = {"apply_chat_template": True, "system_instruction": "Be brief."}
    backend, judge = HarnessModel(folder, max_length=400), peer(folder, max_length=400)
    expected = evaluate(tasks, judge, names, **options)
    assert_same_results(evaluate(tasks, backend, names, **options), expected)
    assert backend.chat_template(True) == template
    is_same = backend.tokenizer_name == HarnessModel(folders["qwen3"]).tokenizer_name
    assert is_same == (template == TEMPLATE)
    with pytest.raises(ValueError, match="apply_chat_template is 'rag', expected no name"):
        backend.chat_template("rag")


def test_a_run_scores_as_its_export_does_with_transformers(tasks, run):
    expected = evaluate(tasks, peer(run.with_name("export"), max_length=200))
    backend = HarnessModel(run, max_length=200, tokens_at_once=500)
    assert_same_results(evaluate(tasks, backend), expected)
    assert len(set(expected[1]["generation"])) > 1


@pytest.mark.parametrize("name", ["qwen3", "gpt2"])
def test_awkward_requests(folders, name):
    # Its cache reads the wrong logits for two requests that cut the same tokens in other places.
    ours, theirs = HarnessModel(folders[name]), peer(folders[name], logits_cache=False)
    [greedy] = ask(theirs, "generate_until", ("The", {"until": [], "max_gen_toks": 1}))
    pairs = [("", "The name"), ("", "<s>The name"), ("<s>The", " name"), ("a</s>b\n\n", "<turn>é")]
    pairs += [("The", greedy), ("The", greedy), ("The", "~" * POSITIONS)]
    expected = ask(theirs, "loglikelihood", *pairs)
    assert_same_answers(ask(ours, "loglikelihood", *pairs), expected)
    assert {is_greedy for _, is_greedy in expected} == {True, False}

    texts = [("",), ("<s>a",), *(("~" * (POSITIONS + more),) for more in (-1, 0, 1, POSITIONS))]
    kind = "loglikelihood_rolling"
    assert_same_answers(ask(ours, kind, *texts), ask(theirs, kind, *texts))


def test_stop_strings_and_special_tokens_end_a_text_as_with_transformers(folders, tmp_path):
    # With large rows in the head, an end token and another special token come often.
    model = models.load(folders["qwen3"])
    model.lm_head.weight.data[1:3] *= 2.5
    models.save(model, tmp_path / "model")
    ours, theirs = HarnessModel(model), peer(tmp_path / "model")
    prompts = ["<s>A", *(" ".join(WORDS[n : 2 * n]) for n in range(1, 12))]
    raw = models.generate_batch(model, map(ours.tok_encode, prompts), 20)
    assert set(raw.stopped_by) == {1, None}
    assert any(2 in ids[:-1] for ids in raw.ids)

    requests = [(prompt, {"max_new_tokens": 20, "num_beams": 1}) for prompt in prompts]
    whole = ask(theirs, "generate_until", *requests)
    for prompt, text in zip(prompts, whole, strict=True):
        for until in (text[5:11] or "x", [text[9:12] or "x", "<turn>"]):
            requests.append((prompt, {"until": until, "max_gen_toks": 20}))
    assert ask(ours, "generate_until", *requests) == ask(theirs, "generate_until", *requests)


def test_rows_leave_their_batch_at_a_stop_string(run):
    backend, shapes = HarnessModel(run), []
    backend.model.wrap_calls(lambda call, ids, **kw: shapes.append(ids.shape) or call(ids, **kw))
    prompts = ["The", "The o", "A class is a"]
    texts = ask(backend, "generate_until", *((prompt, {"until": " "}) for prompt in prompts))
    assert shapes[0] == (1, len("".join(prompts)))
    assert sum(rows for rows, _ in shapes[1:]) == len("".join(texts))
    assert len(shapes) == 1 + max(map(len, texts))


def test_samples_differ_and_follow_the_harness_s_seed():
    backend = HarnessModel(models.Decoder(replace(HYBRID, residual_dropout=0.5)))

    def samples(seed, **options):
        random.seed(seed)
        return ask(backend, "generate_until", *[("A", {"max_gen_toks": 8, **options})] * 3)

    assert samples(0, do_sample=True) == samples(0, temperature=1.0) != samples(1, do_sample=True)
    assert len(set(samples(0, do_sample=True))) == 3
    assert samples(0, do_sample=True, top_k=1) == samples(1, do_sample=False, temperature=2.0)
    assert (
        len(
            set(
                ask(backend, "loglikelihood", ("a", "b"))
                + ask(backend, "loglikelihood", ("a", "b"))
            )
        )
        == 1
    )
    assert backend.model.training


def test_a_context_with_no_tokens_is_the_prefix_token():
    backend = HarnessModel(models.Decoder(HYBRID))
    assert ask(backend, "loglikelihood", (" ", "a")) == ask(backend, "loglikelihood", ("", " a"))
    empty, ended = (((text, {"max_gen_toks": 5}),) for text in ("", "<|endoftext|>"))
    assert ask(backend, "generate_until", *empty) == ask(backend, "generate_until", *ended)


def test_bad_input(folders):
    with pytest.raises(ValueError, match="max_length is 97, expected an integer from 1 to 96"):
        HarnessModel(folders["gpt2"], max_length=97)
    with pytest.raises(ValueError, match="the model has no tokenizer"):
        HarnessModel(models.Decoder(replace(HYBRID, vocab_size=9)))
    backend = HarnessModel(models.Decoder(HYBRID), max_length=8)
    for kind, request, message in [
        ("loglikelihood", ("a", ""), "adds 0 tokens"),
        ("loglikelihood", ("a", "b" * 9), "adds 9 tokens"),
        ("generate_until", ("a", {}), "max_gen_toks is 256, expected less than"),
        ("generate_until", ("a", {"num_beams": 4}), "num_beams is 4, which is not supported"),
    ]:
        with pytest.raises(ValueError, match=message):
            ask(backend, kind, request)

    backend.model.model.norm.weight.data[...] = np.nan
    for kind, request in [
        ("loglikelihood", ("a", "b")),
        ("loglikelihood_rolling", ("a",)),
        ("generate_until", ("a", {"max_gen_toks": 2})),
    ]:
        with pytest.raises(FloatingPointError, match="the weights are damaged"):
            ask(backend, kind, request)


def test_the_command_line_needs_neither_torch_nor_transformers(tasks, run, tmp_path):
    names = ["choice", "perplexity", "generation"]
    flags = ["--model_args", f"pretrained={run}", "--include_path", tasks, "--tasks", *names]
    flags += ["--output_path", tmp_path, "--use_cache", tmp_path / "cache"]
    done = subprocess.run(
        [sys.executable, "-c", WITHOUT_TORCH, *map(str, flags)],
        env=environment(),
        cwd=tmp_path,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    [found] = (json.loads(path.read_text())["results"] for path in tmp_path.rglob("results*.json"))
    expected, _ = evaluate(tasks, HarnessModel(run), names)
    for name, metric in zip(names, ["acc_norm", "bits_per_byte", "exact_match"], strict=True):
        assert found[name][f"{metric},none"] == pytest.approx(expected[name][f"{metric},none"])
