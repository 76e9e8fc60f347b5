"""The commands against tokenizers, transformers and PyTorch's optimizer."""

import json

import numpy as np
import pytest
import tokenizers
import torch
import transformers

from ruda_np import models
from ruda_np.data import tokenization
from ruda_np.data.cache import open_corpus
from ruda_np.data.dividing import split
from ruda_np.data.documents import builtin_text
from tests.cli.support import column, succeed

TEXT = builtin_text()[:20000] + "它是一种语言，可以写程序。" * 60 + "\n" + "3.14,15," * 90 + "\n"


def sentencepiece_style(folder):
    """Adds a space and a start token before each string, as Llama 2's does."""
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE())
    tokenizer.normalizer = tokenizers.normalizers.Prepend("▁")
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Sequence(
        [
            tokenizers.pre_tokenizers.Metaspace(prepend_scheme="never"),
            tokenizers.pre_tokenizers.Punctuation(),
            tokenizers.pre_tokenizers.Split("\n", "isolated"),
        ]
    )
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=600, special_tokens=["<s>"], show_progress=False
    )
    tokenizer.train_from_iterator([TEXT], trainer)
    tokenizer.post_processor = tokenizers.processors.TemplateProcessing(
        "<s> $A", special_tokens=[("<s>", 0)]
    )
    tokenizer.save(str(folder / "tokenizer.json"))
    return folder


@pytest.mark.parametrize("name", ["HuggingFaceTB/SmolLM2-135M", "distilbert/distilgpt2", None])
def test_a_file_read_in_pieces_has_the_tokens_of_the_whole_string(tmp_path, monkeypatch, name):
    monkeypatch.setattr(tokenization, "_SPAN_CHARACTERS", 300)
    tokenizer = models.load_tokenizer(name or sentencepiece_style(tmp_path))
    (tmp_path / "a.txt").write_text(TEXT, encoding="utf-8")
    corpus = open_corpus([str(tmp_path / "a.txt")], tokenizer, cache_dir=str(tmp_path))

    peer = tokenizers.Tokenizer.from_buffer(tokenizer.files["tokenizer.json"])
    assert corpus.tokens.tolist() == peer.encode(TEXT).ids + ([tokenizer.eos_id] if name else [])


@pytest.fixture
def llama(tmp_path):
    torch.manual_seed(0)
    config = transformers.LlamaConfig(
        vocab_size=257,
        hidden_size=32,
        intermediate_size=48,
        num_hidden_layers=2,
        num_attention_heads=4,
        initializer_range=0.1,
    )
    model = transformers.LlamaForCausalLM(config)
    model.save_pretrained(tmp_path / "llama")
    for name, content in models.ByteTokenizer().files.items():
        (tmp_path / "llama" / name).write_bytes(content)
    return model


def test_fine_tuning_follows_pytorch_on_documents_taken_one_by_one(tmp_path, llama):
    data = tmp_path / "a.jsonl"
    data.write_text("".join(json.dumps({"text": line}) + "\n" for line in TEXT.splitlines()[:200]))
    flags = ("--model", tmp_path / "llama", "--data", data, "--cache-dir", tmp_path)
    flags += ("--optimizer", "adamw", "--lr", 0.01, "--warmup-steps", 2, "--steps", 10)
    flags += ("--batch-size", 3, "--micro-batch-size", 2, "--seq-len", 48, "--sample-tokens", 0)
    succeed("train", "--out", tmp_path / "run", *flags)

    groups = [
        {"params": [p for p in llama.parameters() if p.ndim == ndim], "weight_decay": decay}
        for ndim, decay in ((2, 0.1), (1, 0.0))
    ]
    optimizer = torch.optim.AdamW(groups, betas=(0.9, 0.95))
    corpus = open_corpus([str(data)], models.ByteTokenizer(), cache_dir=str(tmp_path))
    windows, expected = split(corpus, 48, 0.05)[0], []
    for step, share in enumerate([0.5, 1, *np.arange(8, 0, -1) / 8]):
        losses = []
        batch = windows.training_batch(0, step, 3, range(3))
        pieces = (np.split(x.reshape(-1), batch.cu_seqlens[1:-1]) for x in batch[:2])
        for ids, labels in zip(*pieces, strict=True):
            logits, labels = llama(torch.tensor(ids[None])).logits[0], torch.tensor(labels)
            each = torch.nn.functional.cross_entropy(logits, labels, reduction="none")
            losses.append(each[labels != -100])
        loss = torch.cat(losses).mean()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(llama.parameters(), 1.0)
        for group in optimizer.param_groups:
            group["lr"] = 0.01 * share
        optimizer.step()
        optimizer.zero_grad()
        expected.append(loss.item())
    assert column(tmp_path / "run", "loss") == pytest.approx(expected, rel=1e-4)
