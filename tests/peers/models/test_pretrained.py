"""Real models from the Hugging Face Hub against transformers."""

import pydoc_data.topics
import subprocess
import sys

import numpy as np
import pytest
import tokenizers
import torch
import transformers as hf

import ruda_np as rn
from ruda_np import models, optim
from tests.peers.models.checkpoints import logits_of, opened
from tests.support.compare import assert_close

SMOLLM = "HuggingFaceTB/SmolLM2-135M"
GPT2 = "distilbert/distilgpt2"
MINILM = "sentence-transformers/all-MiniLM-L6-v2"
TEXT = "The naïve capital of France, 東京 or not, is"


@pytest.mark.parametrize("name", [SMOLLM, GPT2])
def test_decoder_logits_generation_and_export(name, tmp_path):
    model, tokenizer = models.load(name), hf.AutoTokenizer.from_pretrained(name)
    peer = hf.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    ids = model.tokenizer.encode(TEXT)[None]
    assert ids[0].tolist() == tokenizer.encode(TEXT)
    expected = logits_of(peer, ids)
    assert_close(model(ids), expected, 1e-4)

    new = peer.generate(torch.tensor(ids), max_new_tokens=32, do_sample=False)[0, ids.size :]
    assert len(new) == 32
    assert "".join(models.generate_text(model, TEXT, 32)) == tokenizer.decode(new)

    models.save(model, tmp_path)
    assert np.array_equal(logits_of(opened(hf.AutoModelForCausalLM, tmp_path), ids), expected)
    assert hf.AutoTokenizer.from_pretrained(tmp_path).encode(TEXT) == ids[0].tolist()


@pytest.mark.parametrize("name", [SMOLLM, GPT2])
def test_special_tokens_stay_text_and_streams_keep_characters_whole(name):
    tokenizer, text = models.load_tokenizer(name), "a<|endoftext|> 🦀🙂 ∰ end"
    assert tokenizer.bos_id is None
    assert tokenizer.eos_id in tokenizer.encode(text, special_tokens=True)
    ids = tokenizer.encode(text)
    assert tokenizer.eos_id not in ids
    assert "\N{REPLACEMENT CHARACTER}" in "".join(tokenizer.decode([token]) for token in ids)
    assert "".join(tokenizer.stream(ids)) == text


def test_encoder_states_and_sentence_embedding(tmp_path):
    model, texts = models.load(MINILM), [TEXT, "Short.", "word " * 140]
    batch = hf.AutoTokenizer.from_pretrained(MINILM)(texts, padding=True, return_tensors="pt")
    ids, mask = batch["input_ids"].numpy(), batch["attention_mask"].numpy()
    for row, encoded in enumerate(model.tokenizer.encode_batch(texts, framed=True)):
        assert encoded.tolist() == ids[row, mask[row] == 1].tolist()

    with torch.no_grad():
        expected = hf.AutoModel.from_pretrained(MINILM)(**batch)
    hidden = expected.last_hidden_state.numpy()
    assert_close(model(ids, mask), hidden, 1e-4)
    assert_close(model(ids, mask, output="pooler"), expected.pooler_output, 1e-4)
    assert_close(model(ids, mask, output="mean"), hidden.mean(1, where=mask[..., None] == 1), 1e-4)

    models.save(model, tmp_path)
    assert (tmp_path / "1_Pooling/config.json").exists()
    with torch.no_grad():
        assert np.array_equal(opened(hf.AutoModel, tmp_path)(**batch).last_hidden_state, hidden)


def test_ten_adamw_steps_follow_pytorch():
    model, peer = models.load(GPT2), hf.AutoModelForCausalLM.from_pretrained(GPT2)
    batches = model.tokenizer.encode(pydoc_data.topics.topics["with"])[:160].reshape(10, 1, 16)
    optimizer = optim.AdamW(model.parameters(), lr=1e-4)
    peer_optimizer = torch.optim.AdamW(peer.parameters(), lr=1e-4, fused=True)
    for ids in batches:
        with rn.Tape() as tape:
            loss = model(ids, labels=ids).mean()
        tape.backward(loss)
        expected = peer(torch.tensor(ids), labels=torch.tensor(ids)).loss
        expected.backward()
        for each in (optimizer, peer_optimizer):
            each.step()
            each.zero_grad()
        assert loss.item() == pytest.approx(expected.item(), abs=1e-3)


def test_a_hub_name_loads_in_a_process_without_torch():
    script = f"""
import sys
sys.modules.update(torch=None, transformers=None)
from ruda_np import models
print(models.load({MINILM!r}).tokenizer.encode("hello", framed=True))
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.stdout == "[ 101 7592  102]\n", done.stderr


def test_a_unigram_tokenizer_leaves_a_spelled_special_token_as_text(tmp_path):
    pieces = [("<unk>", 0.0), ("</s>", 0.0), *((letter, -5.0) for letter in "</s>")]
    library = tokenizers.Tokenizer(tokenizers.models.Unigram(pieces, unk_id=0))
    library.add_special_tokens(["<unk>", "</s>"])
    library.add_tokens(["word"])
    library.save(str(tmp_path / "tokenizer.json"))
    tokenizer = models.load_tokenizer(tmp_path)
    assert tokenizer.encode("</s>word?").tolist() == [2, 3, 4, 5, 6, 0]
    assert tokenizer.encode("</s>word?", special_tokens=True).tolist() == [1, 6, 0]
    assert tokenizer.decode([1]) == "</s>"


def test_a_tokenizer_that_starts_texts_and_marks_spaces_as_llama_s_does(tmp_path):
    library = tokenizers.Tokenizer(tokenizers.models.WordLevel({"<s>": 0, "▁a": 1, "▁b": 2}))
    library.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace()
    library.decoder = tokenizers.decoders.Metaspace()
    library.post_processor = tokenizers.processors.TemplateProcessing(
        single="<s> $A", special_tokens=[("<s>", 0)]
    )
    library.save(str(tmp_path / "tokenizer.json"))
    tokenizer = models.load_tokenizer(tmp_path)
    assert (tokenizer.bos_id, tokenizer.eos_id, tokenizer.vocab_size) == (0, None, 3)
    assert tokenizer.encode("a b").tolist() == [1, 2]
    assert list(tokenizer.stream([2, 1], after=[1])) == [" b", " a"]
