"""Tokenizers from every kind of folder against transformers' AutoTokenizer."""

import functools
import io
import json
import pydoc_data.topics

import pytest
import sentencepiece
import tokenizers
import transformers as hf

from ruda_np import models
from tests.models.support import tiny

PROSE = pydoc_data.topics.topics["with"] + "\nx = 12345 + (y).\n नमस्ते café Don't\n" * 40
TEXTS = [
    "",
    "x = 12345 + (y).",
    " The  Statement\n\n\tis   1 , isn ' t it ? I do n't",
    "cafe\u0301 Café 東京 नमस्ते 🦀",
    "<s>the</s> with <s> a<unk>b",
    "a<|endoftext|>the <|endoftext|> with<|padding|>",
    "[CLS]the [SEP] With[MASK] [mask]",
    "the <new> with<New>a <other>  a<image>the <|end|> with",
]


def byte_level():
    """It splits off digits, which no class of transformers does."""
    library, steps = tokenizers.Tokenizer(tokenizers.models.BPE()), tokenizers.pre_tokenizers
    library.pre_tokenizer = steps.ByteLevel(add_prefix_space=False)
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=700,
        special_tokens=["<|endoftext|>", "<s>"],
        initial_alphabet=steps.ByteLevel.alphabet(),
    )
    library.train_from_iterator([PROSE], trainer)
    library.pre_tokenizer = steps.Sequence([steps.Digits(True), library.pre_tokenizer])
    library.decoder = tokenizers.decoders.ByteLevel()
    library.post_processor = starting_with(1)
    model = json.loads(library.to_str())["model"]
    return {
        "tokenizer.json": library.to_str(),
        "vocab.json": model["vocab"],
        "merges.txt": "#version: 0.2\n" + "".join(f"{a} {b}\n" for a, b in model["merges"]),
    }


def starting_with(token):
    return tokenizers.processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", token)])


def llama_2():
    """As transformers 4 wrote it, with a space put before each stretch of text."""
    trained = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(PROSE.splitlines()),
        model_writer=trained,
        model_type="bpe",
        vocab_size=600,
        byte_fallback=True,
        user_defined_symbols=["<other>"],
        minloglevel=2,
    )
    processor = sentencepiece.SentencePieceProcessor(model_proto=trained.getvalue())
    ids = {processor.id_to_piece(token): token for token in range(600)}
    cuts = [(piece[:cut], piece[cut:]) for piece in ids for cut in range(1, len(piece))]
    merges = [(a, b) for a, b in cuts if a in ids and b in ids]
    library = tokenizers.Tokenizer(tokenizers.models.BPE(ids, merges, byte_fallback=True))
    steps = tokenizers.normalizers
    library.normalizer = steps.Sequence([steps.Prepend("▁"), steps.Replace(" ", "▁")])
    library.add_special_tokens(["<unk>", "<s>", "</s>"])
    library.post_processor = starting_with(1)
    return {"tokenizer.json": library.to_str(), "tokenizer.model": trained.getvalue()}


def word_pieces():
    library = tokenizers.BertWordPieceTokenizer(lowercase=False)
    library.train_from_iterator([PROSE], vocab_size=400, min_frequency=1, show_progress=False)
    pieces = sorted(library.get_vocab(), key=library.token_to_id)
    return {"tokenizer.json": library.to_str(), "vocab.txt": "\n".join(pieces) + "\n"}


@functools.cache
def files_of(family):
    return family()


def write(folder, family, model_type, settings, without=None, others=()):
    files = {"config.json": {"model_type": model_type}, "tokenizer_config.json": settings}
    for name, data in (files_of(family) | files | dict(others)).items():
        if name != without:
            data = json.dumps(data) if isinstance(data, dict) else data
            (folder / name).write_bytes(data.encode() if isinstance(data, str) else data)
    return folder


def assert_alike(ours, folder):
    peer = hf.AutoTokenizer.from_pretrained(folder)
    for text in TEXTS:
        ids = peer.encode(text, add_special_tokens=False)
        assert ours.encode(text, special_tokens=True).tolist() == ids, text
        assert ours.encode(text, special_tokens=True, framed=True).tolist() == peer.encode(text)
        assert ours._encode_marked([text], [[]])[0].ids.tolist() == ids
        assert ours.decode(ids) == "".join(ours.stream(ids)) == peer.decode(ids)
    assert ours.vocab_size == len(peer)
    assert ours._special_tokens == peer.special_tokens_map
    special = {x.content: token for token, x in peer.added_tokens_decoder.items() if x.special}
    assert ours._markers == special
    for text in TEXTS:
        ids = peer.encode(text, add_special_tokens=False, split_special_tokens=True)
        assert ours.encode(text).tolist() == ids, text
        assert ours._encode_marked([text], [[(0, len(text))]])[0].ids.tolist() == ids
    return peer


def token(content, special=True, **flags):
    return {"content": content, "special": special, "normalized": not special, **flags}


CLASSES = [
    (byte_level, "gpt2", None),
    (byte_level, "llama", None),
    (byte_level, "llama", "GPT2Tokenizer"),
    (byte_level, "llama", "LlamaTokenizerFast"),
    (byte_level, "llama", "PreTrainedTokenizerFast"),
    (byte_level, "mamba2", "GPTNeoXTokenizer"),
    (byte_level, "mistral", "GPT2Tokenizer"),
    (byte_level, "olmo_hybrid", "GPT2Tokenizer"),
    (byte_level, "qwen2", "LlamaTokenizerFast"),
    (byte_level, "qwen3", None),
    (byte_level, "qwen3", "GPT2TokenizerFast"),
    (byte_level, "qwen3_moe", "TokenizersBackend"),
    (byte_level, "qwen3_5", "Qwen2Tokenizer"),
    (byte_level, "qwen3_5_moe_text", "Qwen2Tokenizer"),
    (byte_level, "qwen3_5_text", "Qwen2Tokenizer"),
    (byte_level, "smollm3", "GPT2Tokenizer"),
    (llama_2, "llama", "LlamaTokenizer"),
    (llama_2, "mistral", "LlamaTokenizer"),
    (word_pieces, "bert", None),
    (word_pieces, "bert", "DistilBertTokenizer"),
]
WITH_VOCABULARY = [
    (byte_level, "gpt2", "GPT2Tokenizer"),
    (byte_level, "qwen2", "Qwen2Tokenizer"),
    (llama_2, "llama", "LlamaTokenizer"),
    (word_pieces, "bert", "BertTokenizer"),
]
SETTINGS = {
    "none": {},
    "on": dict.fromkeys(
        ("add_bos_token", "add_eos_token", "add_prefix_space", "legacy", "strip_accents"), True
    ),
    "off": dict.fromkeys(
        ("add_bos_token", "add_prefix_space", "legacy", "do_lower_case", "tokenize_chinese_chars"),
        False,
    ),
    "cleaning": {"clean_up_tokenization_spaces": True},
    "named": {
        "eos_token": "<|end|>",
        "bos_token": None,
        "pad_token": {"__type": "AddedToken", "content": "<new>", "lstrip": True},
        "image_token": "<image>",
        "additional_special_tokens": ["<New>"],
    },
    "extra": {"extra_special_tokens": {"image_token": "<image>"}},
    "decoder": {
        "eos_token": "<|end|>",
        "extra_special_tokens": ["<image>"],
        "added_tokens_decoder": {
            "902": token("<|end|>", rstrip=True),
            "900": token("<new>", special=False),
            "901": token("<New>", lstrip=True),
        },
    },
}
OLD_FILES = {
    "special_tokens_map.json": {
        "eos_token": {"content": "<|end|>", "rstrip": True},
        "pad_token": "<image>",
    },
    "added_tokens.json": {"<image>": 901, "<new>": 900},
}


@pytest.mark.parametrize(("family", "model_type", "name"), CLASSES)
def test_the_class_follows_from_its_name_and_the_model_type(family, model_type, name, tmp_path):
    write(tmp_path, family, model_type, {"tokenizer_class": name})
    assert_alike(models.load_tokenizer(tmp_path), tmp_path)


@pytest.mark.parametrize("case", SETTINGS)
@pytest.mark.parametrize(
    ("family", "model_type", "name", "without"),
    [
        (byte_level, "llama", "PreTrainedTokenizerFast", None),
        *((*each, without) for each in WITH_VOCABULARY for without in (None, "tokenizer.json")),
    ],
)
def test_every_file_has_its_say(family, model_type, name, without, case, tmp_path):
    others = OLD_FILES if case in ("none", "decoder") else {}
    write(tmp_path, family, model_type, SETTINGS[case] | {"tokenizer_class": name}, without, others)
    ours = models.load_tokenizer(tmp_path)
    assert ours.eos_id == assert_alike(ours, tmp_path).eos_token_id


@pytest.mark.parametrize("kind", ["gpt2", "llama", "qwen3", "qwen3_5_text", "ruda_np"])
@pytest.mark.parametrize(
    ("family", "model_type", "name"),
    [CLASSES[i] for i in (0, 1, 8, 12, 16, 17)],
)
def test_an_export_keeps_the_ids_beside_another_model(family, model_type, name, kind, tmp_path):
    model = tiny(kind, rope_scaling=None)
    model.tokenizer = models.load_tokenizer(
        write(tmp_path, family, model_type, {"tokenizer_class": name})
    )
    models.save(model, tmp_path / "export")
    assert_alike(model.tokenizer, tmp_path / "export")
    assert models.load_tokenizer(tmp_path / "export").fingerprint == model.tokenizer.fingerprint


@pytest.mark.parametrize("without", [None, "tokenizer.json"])
def test_a_model_type_that_heeds_no_class_gets_it_all_in_one_file(without, tmp_path):
    settings = {"tokenizer_class": "LlamaTokenizer", "add_bos_token": True}
    ours = models.load_tokenizer(write(tmp_path, llama_2, "llama", settings, without))
    (tmp_path / "config.json").write_text('{"model_type": "mistral"}')
    for name, data in ours._files_beside({"model_type": "mistral"}).items():
        (tmp_path / name).write_bytes(data)
    assert_alike(ours, tmp_path)


def test_where_transformers_insists_on_qwen_s_class_the_export_says_so(tmp_path, caplog):
    model, export = tiny("qwen2"), tmp_path / "export"
    model.tokenizer = models.load_tokenizer(write(tmp_path, byte_level, "gpt2", {}))
    models.save(model, export)
    assert "open the folder with GPT2Tokenizer.from_pretrained" in caplog.text
    ids = model.tokenizer.encode(TEXTS[1]).tolist()
    assert hf.AutoTokenizer.from_pretrained(export).encode(TEXTS[1])[1:] != ids
    assert hf.GPT2Tokenizer.from_pretrained(export).encode(TEXTS[1])[1:] == ids
    assert models.load_tokenizer(export).encode(TEXTS[1]).tolist() == ids


def test_text_after_a_special_token_has_an_extra_space_only_in_format_1(tmp_path):
    settings = {"tokenizer_class": "LlamaTokenizer", "legacy": False}
    ours = models.load_tokenizer(write(tmp_path, llama_2, "llama", settings))
    old, library = (
        ours._as_in_format_1(),
        tokenizers.Tokenizer.from_file(f"{tmp_path}/tokenizer.json"),
    )
    assert [library.id_to_token(x) for x in ours.encode("<s>a", special_tokens=True)] == [
        "<s>",
        "a",
    ]
    assert [library.id_to_token(x) for x in old.encode("<s>a", special_tokens=True)] == [
        "<s>",
        "▁a",
    ]
    assert (old.eos_id, ours.eos_id) == (None, 2)
    assert old.fingerprint != ours.fingerprint

    model = tiny("llama")
    model.tokenizer = old
    models.save(model, tmp_path / "export")
    peer = hf.AutoTokenizer.from_pretrained(tmp_path / "export")
    assert peer.encode("<s>a") == old.encode("<s>a", special_tokens=True, framed=True).tolist()


@pytest.mark.parametrize(("family", "model_type", "name"), WITH_VOCABULARY)
def test_a_marker_in_a_literal_span_is_encoded_as_if_unknown(family, model_type, name, tmp_path):
    def with_markers(*markers):
        added = {str(900 + i): token(x, rstrip=True) for i, x in enumerate(markers)}
        settings = {"tokenizer_class": name, "added_tokens_decoder": added}
        return write(tmp_path, family, model_type, settings)

    text = "<new> the <image> with<new>a"
    expected = hf.AutoTokenizer.from_pretrained(with_markers("<new>"))(
        text, add_special_tokens=False, return_offsets_mapping=True
    )
    ours = models.load_tokenizer(with_markers("<new>", "<image>"))
    for span in (6, 22), (12, 13):
        ids, offsets = ours._encode_marked([text], [[span]])[0]
        assert ids.tolist() == expected["input_ids"]
        assert list(map(tuple, offsets.tolist())) == expected["offset_mapping"]


@pytest.mark.parametrize(
    "name",
    [
        "distilbert/distilgpt2",
        "HuggingFaceTB/SmolLM2-135M-Instruct",
        "sentence-transformers/all-MiniLM-L6-v2",
    ],
)
def test_published_tokenizers_and_their_export_beside_the_default_model(name, tmp_path):
    ours = models.load_tokenizer(name)
    peer = assert_alike(ours, name)
    assert ours.encode(PROSE, framed=True).tolist() == peer.encode(PROSE)
    model = models.Decoder()
    model.tokenizer = ours
    models.save(model, tmp_path)
    assert assert_alike(ours, tmp_path).chat_template == peer.chat_template
    assert models.load_tokenizer(tmp_path).eos_id == ours.eos_id
