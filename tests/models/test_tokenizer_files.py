"""Tokenizer files as people have them. tests/peers judges the ids by transformers."""

import json

import pytest

from ruda_np import models
from tests.models.support import edit_config, tiny

GPT2 = {
    "tokenizer_config.json": '{"tokenizer_class": "GPT2Tokenizer"}',
    "vocab.json": '{"a": 0, "b": 1, "ab": 2}',
    "merges.txt": "#version: 0.2\na b\n",
}
BERT = {"config.json": '{"model_type": "bert"}', "vocab.txt": "[UNK]\n\u2028\nab\n"}
LLAMA = {"tokenizer_config.json": '{"tokenizer_class": "LlamaTokenizer"}'}


def written(folder, files, **options):
    for name, text in files.items():
        (folder / name).write_text(text, **{"encoding": "utf-8", **options})
    return folder


def gpt2_with(**settings):
    text = json.dumps({"tokenizer_class": "GPT2Tokenizer", **settings})
    return GPT2 | {"tokenizer_config.json": text}


@pytest.mark.parametrize("options", [{}, {"encoding": "utf-8-sig", "newline": "\r\n"}])
@pytest.mark.parametrize("files", [GPT2, BERT])
def test_vocabulary_files_alone_also_as_windows_saves_them(files, options, tmp_path):
    assert models.load_tokenizer(written(tmp_path, files, **options)).encode("ab").tolist() == [2]


@pytest.mark.parametrize(
    ("files", "message"),
    [
        (GPT2 | {"merges.txt": "a c"}, "vocab.json or merges.txt is damaged"),
        (GPT2 | {"vocab.json": "{"}, "vocab.json is not valid JSON"),
        (GPT2 | {"tokenizer.json": "[]"}, "tokenizer.json holds .*expected a JSON object"),
        (GPT2 | {"tokenizer.json": "{}"}, "tokenizer.json is damaged: it describes no model"),
        (GPT2 | {"added_tokens.json": '{"x": "3"}'}, "added_tokens.json: x is '3', expected"),
        (gpt2_with(eos_token=2), "tokenizer_config.json: eos_token holds 2, expected a token"),
        (gpt2_with(add_prefix_space="no"), "add_prefix_space is 'no', expected true, false"),
        (gpt2_with(added_tokens_decoder={"x": "y"}), "added_tokens_decoder is .* ids as its keys"),
    ],
)
def test_a_damaged_file_is_named(files, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        models.load_tokenizer(written(tmp_path, files)).encode("a")


@pytest.mark.parametrize("files", [{"spiece.model": ""}, {"tokenizer.model": ""}, LLAMA])
def test_files_that_no_class_reads_are_carried_and_the_way_out_is_told(files, tmp_path):
    models.save(tiny("bert"), tmp_path)
    edit_config(written(tmp_path, files), tokenizer_class="T5Tokenizer")
    with pytest.raises(FileNotFoundError, match=r"has no tokenizer\.json.*save_pretrained"):
        models.load_tokenizer(tmp_path)
    models.save(models.load(tmp_path), tmp_path / "again")
    assert all((tmp_path / "again" / name).read_text() == text for name, text in files.items())


def test_the_fingerprint_follows_the_settings_and_not_the_chat_template(tmp_path):
    plain, chatting, spaced = (
        models.load_tokenizer(written(tmp_path, gpt2_with(**settings))).fingerprint
        for settings in ({}, {"chat_template": "x"}, {"add_prefix_space": True})
    )
    assert plain == chatting != spaced


def test_markers_may_be_added_to_the_byte_tokenizer(tmp_path):
    models.save(tiny(), tmp_path)
    edit_config(tmp_path, "tokenizer_config.json", extra_special_tokens=["<t>"])
    tokenizer = models.load_tokenizer(tmp_path)
    assert tokenizer.encode("a<t>", special_tokens=True).tolist() == [97, 257]
    assert tokenizer._as_in_format_1().encode("<t>", special_tokens=True).tolist() == [*b"<t>"]


def test_the_byte_tokenizer_marks_a_text_as_the_library_does_from_its_files(tmp_path):
    models.save(tiny(), tmp_path)
    edit_config(tmp_path, "tokenizer_config.json", extra_special_tokens=["<t>"])
    texts = ["", "é<|endoftext|>🦀 <|endoftext|><|endoftext|>"] * 2
    literal = [[], [], [(0, 0)], [(20, 21)]]
    ours, library = (
        [[array.tolist() for array in each] for each in tokenizer._encode_marked(texts, literal)]
        for tokenizer in (models.ByteTokenizer(), models.load_tokenizer(tmp_path))
    )
    assert ours == library
    assert [ids.count(256) for ids, _ in ours] == [0, 3, 0, 2]


def test_an_older_export_that_names_no_class_keeps_its_tokenizer_json(tmp_path):
    """Its model type, qwen3, came of its layers, and Qwen's class would compose the accent."""
    models.save(tiny("qwen3"), tmp_path)
    edit_config(tmp_path, "tokenizer_config.json", tokenizer_class=None, pad_token="<p>")
    assert models.load_tokenizer(tmp_path).encode("e\u0301").tolist() == [*"e\u0301".encode()]


def test_an_end_token_that_only_the_config_knew_stays_with_the_tokenizer(tmp_path):
    settings = {"extra_special_tokens": ["<end>"]}
    written(tmp_path, gpt2_with(**settings) | {"config.json": '{"eos_token_id": 4}'})
    model = tiny()
    model.tokenizer = models.load_tokenizer(tmp_path)
    models.save(model, tmp_path / "out")
    again = models.load_tokenizer(tmp_path / "out")
    assert (again.eos_id, again.decode([again.eos_id])) == (4, "<end>")
