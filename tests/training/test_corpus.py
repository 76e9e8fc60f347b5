import gzip
import json
import os
import tracemalloc

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ruda_np import training
from ruda_np.data import cache, documents, streams, tokenization
from ruda_np.data.documents import Reading
from ruda_np.models import ByteTokenizer
from tests.training.support import as_npy, tokens_of, write

TEXT = "Première ligne\n\n\tsecond 日本語 🙂\u2028same line\nlast\n"
LINES = "".join(json.dumps({"text": t}, ensure_ascii=False) + "\n" for t in (TEXT, "two"))


def gzipped(content):
    """Without the time of day, which would give each test process other test ids."""
    return gzip.compress(content, mtime=0)


SAVED_AS = {
    "clean": str.encode,
    "BOM": lambda text: text.encode("utf-8-sig"),
    "UTF-16 LE": lambda text: ("\ufeff" + text).encode("utf-16-le"),
    "UTF-16 BE, CRLF": lambda text: ("\ufeff" + text).replace("\n", "\r\n").encode("utf-16-be"),
    "UTF-32": lambda text: text.encode("utf-32"),
    "CRLF": lambda text: text.replace("\n", "\r\n").encode(),
    "CR": lambda text: text.replace("\n", "\r").encode(),
    "no final newline": lambda text: text[:-1].encode(),
    "gzip": lambda text: gzipped(text.encode("utf-16")),
}


@pytest.mark.parametrize("save", SAVED_AS.values(), ids=SAVED_AS)
@pytest.mark.parametrize("suffix", ["", ".gz"])
def test_a_file_reads_the_same_however_it_was_saved(tmp_path, read, monkeypatch, save, suffix):
    monkeypatch.setattr(streams, "_PIECE_CHARACTERS", 3)
    monkeypatch.setattr(tokenization, "_SPAN_CHARACTERS", 5)
    (tmp_path / f"a.txt{suffix}").write_bytes(save(TEXT))
    (tmp_path / f"b.JSONL{suffix}").write_bytes(save("\n" + LINES.replace("}\n", "}\n \n")))
    corpus = read(f"a.txt{suffix}", f"b.JSONL{suffix}")
    assert corpus.tokens.tolist() == tokens_of(TEXT, TEXT, "two")
    size = len(tokens_of(TEXT))
    assert corpus.document_starts.tolist() == [0, size, 2 * size]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.txt", b"", "is empty"),
        ("a.txt", b"\xef\xbb\xbf \r\n", "is empty"),
        ("a.jsonl", b'\n{"text": ""}\n', "is empty"),
        ("a.txt", b"\x89PNG\r\n\x1a\n\0\0", "line 3: binary"),
        ("a.txt", "one\n".encode("utf-16-le"), "line 1: binary data, or UTF-16"),
        ("a.txt", b"line\n" * 30000 + b"caf\xe9\n", "line 30001: bytes that cannot be decoded"),
        ("a.txt", "one\ntwo".encode("utf-16")[:-1], "line 2: bytes that cannot"),
        ("a.txt", b"\xef\xbb", "line 1: bytes that cannot|is empty"),
        ("a.txt.gz", gzipped(b"some text")[:-6], "damaged, cut short"),
        ("a.jsonl", b'{"text": "a"}\n\n{"text": "b\n', "line 3: not valid JSON"),
        ("a.jsonl", b'[\n{"text": "a"}\n]', "line 1: not valid JSON.*json for an array"),
        ("a.jsonl", b'["a"]', 'line 1: found \\["a"\\]'),
        ("a.jsonl", b'{"body": "a"}', "line 1: there is no field 'text'.* only 'body'"),
        ("a.jsonl", b'{"text": 5}', "line 1: the field 'text' is 5"),
        ("a.jsonl", b'{"text": "\\ud83d"}', "line 1: .* half a character"),
        ("a.jsonl", b"[" * 100000, "line 1: "),
    ],
    ids=lambda value: repr(value)[:30],
)
def test_a_bad_file_is_named_with_its_line(tmp_path, read, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(ValueError, match=f"{name}.*({message})"):
        read(name)
    assert not list((tmp_path / "cache").iterdir())


def test_folders_and_globs_give_each_file_once_in_order(tmp_path, read):
    for name in ("d/b.txt", "d/a/z.md", "d/[x].txt", "d/.git/config", "d/Thumbs.db", "d/run/log"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(name[2] + "\n")
    (tmp_path / "d/a/up").symlink_to(tmp_path / "d")
    outside = [tmp_path / "d/run"]
    assert read("d", outside=outside).tokens.tolist() == tokens_of("[\n", "a\n", "b\n")
    assert read("d/b.txt", "d/*.txt", "d/[x].txt").tokens.tolist() == tokens_of("b\n", "[\n")

    assert read(".", outside=outside).digest == read("d", outside=outside).digest

    (tmp_path / "none").mkdir()
    os.mkfifo(tmp_path / "pipe")
    for pattern, message in [("*.csv", "no file"), ("none", "holds no files"), ("pipe", "a pipe")]:
        with pytest.raises((ValueError, FileNotFoundError), match=message):
            read(pattern)


def test_a_glob_ends_whatever_loops_its_links_make(tmp_path, read):
    write(
        tmp_path,
        {"d/a.txt": "a\n", "d/e/b.txt": "b\n", "d/e/.git/c.txt": "c\n", "far/f.txt": "f\n"},
    )
    for link, target in [("d/e/up", "d"), ("d/e/again", "d"), ("d/top", "d"), ("d/far", "far")]:
        (tmp_path / link).symlink_to(tmp_path / target)
    for pattern in ("d/**/*.txt", "d/**", "[d]/**/**/*.txt"):
        assert sorted(read(pattern).tokens) == sorted(tokens_of("a\n", "b\n", "f\n"))


def test_a_folder_s_stray_files_are_listed_and_passed_over_also_from_the_cache(tmp_path, read):
    strays = {
        "__init__.py": "",
        "_SUCCESS": "",
        "logo.png": b"\x89PNG\r\n\x1a\n\0\0",
        "package.json": '{\n "name": "x"\n}',
        "tsconfig.json": "// no JSON",
        "scores.csv": "name,score\nx,1\n",
        "vectors.npy": as_npy(np.zeros(3)),
        "README.md": "About it",
        "prepare.py": "pass",
        "SHA256SUMS": "0123",
    }
    write(tmp_path / "d", {"a.jsonl": '{"text": "a"}\n{"text": null}\n', "b.md": "b\n", **strays})
    for _ in range(2):
        corpus = read("d")
        assert corpus.tokens.tolist() == tokens_of("a", "b\n")
        assert all(name in corpus.notes[0] for name in strays)
        assert corpus.notes[1].startswith("passed over 1 record")
    with pytest.raises(ValueError, match=r"logo\.png, line 3: binary"):
        read("d", "d/logo.png")
    with pytest.raises(ValueError, match=r"(?s)no file of .* holds data:.*_SUCCESS is empty"):
        read("d/_*")


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("b.jsonl", b'{"text": "b\n'),
        ("b.jsonl", b'{"text": "b"}\n{"body": "c"}\n'),
        ("b.txt", b"caf\xe9"),
        ("b.txt.gz", gzipped(b"some text")[:-6]),
        ("b.parquet", b""),
        ("b.jsonl", b"\0" * 9),
        ("b.json", b'[{"text": b}]'),
        ("b.json", b'{"text": "b'),
        ("b.arrow", b"version https://git-lfs.github.com/spec/v1"),
        ("b.parquet", b"PAR1\x15 cut short"),
    ],
)
def test_a_damaged_file_is_no_stray(tmp_path, read, name, content):
    write(tmp_path / "d", {"a.txt": "a", name: content})
    with pytest.raises(ValueError, match=name):
        read("d")


def test_held_out_files_are_never_trained_on(tmp_path, read):
    write(tmp_path, {f"d/{name}.txt": f"{name}\n" for name in "abc"})
    (tmp_path / "link.txt").symlink_to(tmp_path / "d/b.txt")
    for patterns in (["d"], ["d/*.txt"], ["d/a.txt", "d/b.txt", "d/c.txt"]):
        corpus = read(*patterns, held_out=[str(tmp_path / "link.txt")])
        assert corpus.tokens.tolist() == tokens_of("a\n", "c\n")
        assert "b.txt is held out" in corpus.notes[0]


def test_a_file_that_is_named_for_both_has_only_its_end_held_out(tmp_path, caplog):
    write(tmp_path, {"a.txt": "x" * 98 + "\n"})
    options = {"eval_data": tmp_path / "a.txt", "cache_dir": tmp_path}
    found = training.load_text(tmp_path / "a.txt", ByteTokenizer(), 2, **options)
    assert [rows.stretch for rows in found] == [range(95), range(95, 100)]
    assert "only its last 5% is evaluated" in caplog.text


@pytest.mark.parametrize("layout", ["{}.txt", "{}/part-0.txt", "data/wiki.{}-00-of-01.txt"])
def test_a_folder_of_splits_gives_the_one_that_is_meant(tmp_path, read, layout):
    write(tmp_path / "d", {layout.format(name): f"{name}\n" for name in ("train", "valid", "test")})
    corpus = read("d", held_out=[str(tmp_path / "d")])
    assert corpus.tokens.tolist() == tokens_of("train\n")
    assert "is of the test split" in corpus.notes[0]
    assert read("d", for_evaluation=True).tokens.tolist() == tokens_of("valid\n")
    assert len(read("d/**/*.txt").document_starts) == 3


def test_a_split_needs_no_other_but_a_word_in_a_title_is_none(tmp_path, read):
    titles = ["the-night-train.txt", "a-test-of-faith.txt", "dev-diary.txt"]
    write(tmp_path / "books", dict.fromkeys(titles, "x"))
    assert len(read("books").document_starts) == 3
    write(tmp_path / "d", {"all.txt": "a\n", "valid.txt": "v\n", "state.json": "{}"})
    write(tmp_path / "d", {"cache-0123456789abcdef.arrow": "a copy"})
    assert read("d").tokens.tolist() == tokens_of("a\n")
    assert read("d", for_evaluation=True).tokens.tolist() == tokens_of("v\n")


def test_a_folder_s_split_goes_before_the_names_of_its_files(tmp_path, read):
    write(tmp_path / "d", {"train/software_dev.txt": "a\n", "test/train_times.txt": "b\n"})
    assert read("d").tokens.tolist() == tokens_of("a\n")
    assert read("d", for_evaluation=True).tokens.tolist() == tokens_of("b\n")


@pytest.mark.parametrize(
    "name", ["corpus_valid", "val_small", "testData", "heldout", "unit_test_x"]
)
def test_a_file_that_only_looks_held_out_is_warned_of(tmp_path, read, name):
    write(tmp_path / "d", dict.fromkeys(("train.jsonl", f"{name}.jsonl"), '{"text": "a"}'))
    for pattern in ("d", "d/*"):
        assert read(pattern).notes[0].startswith(f"training on '{name}.jsonl' too")
    assert not read("d/train.jsonl", f"d/{name}.jsonl").notes


def test_source_code_has_no_splits_and_keeps_its_readme(tmp_path, read):
    write(tmp_path / "d", dict.fromkeys(("README.md", "train.py", "test/test_it.py"), "x\n"))
    assert len(read("d").document_starts) == 3


def test_the_spelling_of_a_special_token_stays_text_unless_asked(tmp_path, read):
    (tmp_path / "a.jsonl").write_text('{"body": "a<|endoftext|>b"}')
    assert read("a.jsonl", text_field="body").tokens.tolist() == tokens_of("a<|endoftext|>b")
    asked = read("a.jsonl", text_field="body", special_tokens=True)
    assert asked.tokens.tolist() == tokens_of("a", "b")


def test_text_is_tokenised_once_and_again_if_it_or_the_cache_changes(tmp_path, read, monkeypatch):
    path = tmp_path / "a.txt"
    path.write_text("one\n")
    first = read("a.txt")
    with monkeypatch.context() as patch:
        patch.setattr(cache, "write_corpus", None)
        assert read("a.txt").digest == first.digest

    (cached,) = tmp_path.glob("cache/*/tokens")
    os.truncate(cached, 2)
    assert read("a.txt").tokens.tolist() == tokens_of("one\n")
    path.write_text("other\n")
    assert read("a.txt").tokens.tolist() == tokens_of("other\n")
    assert read("a.txt").digest != first.digest


def test_a_link_s_name_decides_how_it_is_read(tmp_path, read):
    (tmp_path / "blob").write_text("body\na\n")
    (tmp_path / "a.csv").symlink_to(tmp_path / "blob")
    assert read("a.csv", text_field="body").tokens.tolist() == tokens_of("a")
    with pytest.raises(ValueError, match=r"no file of .*blob is read as records"):
        read("blob", text_field="body")


def test_a_home_that_cannot_hold_the_cache_is_no_obstacle(tmp_path, monkeypatch):
    (tmp_path / "a.txt").write_text("one\n")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "a.txt"))
    corpus = cache.open_corpus([str(tmp_path / "a.txt")], ByteTokenizer())
    assert corpus.tokens.tolist() == tokens_of("one\n")


def test_memory_does_not_grow_with_the_text(tmp_path, read):
    peaks = []
    for megabytes in (1, 8):
        (tmp_path / "a.txt").write_text("word " * 200_000 * megabytes)
        tracemalloc.start()
        read("a.txt")
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] < 1.1 * peaks[0]


def test_the_built_in_text_repeats_no_paragraph():
    paragraphs = documents.builtin_text().split("\n\n")
    assert len(set(paragraphs)) == len(paragraphs) > 1000


FRAGMENTS = [
    *(b"\xff\xfe", b"\xef\xbb\xbf", b"\x1f\x8b\x08", b"BZh9", b"\x28\xb5\x2f\xfd", b"\xfd7zXZ\0"),
    *(b'{"text":', b'"a"}', b"\\ud800", b"\r\n", b"[", b"]", b",", b'"', b"text\n"),
    *(b"PAR1", b"ARROW1\0\0", b"\xff" * 4, b"\x93NUMPY\1\0"),
]


@pytest.mark.parametrize(
    "suffix", ["txt", "zst", "xz", "bz2", "jsonl", "json", "csv", "parquet", "arrow", "npy", "bin"]
)
def test_any_bytes_give_tokens_or_name_the_file(tmp_path, suffix):
    path = tmp_path / f"a.{suffix}"

    @settings(max_examples=200)
    @given(st.lists(st.sampled_from(FRAGMENTS) | st.binary(max_size=6)))
    def fuzz(fragments):
        path.write_bytes(b"".join(fragments))
        message = path.name
        try:
            items = documents.read_file(path, Reading(), ByteTokenizer())
            assert [list(item) for item in items if item]
        except ValueError as error:
            message = str(error)
        assert path.name in message

    fuzz()


@given(st.lists(st.text(min_size=1).filter(str.strip), min_size=1, max_size=4), st.integers(1, 9))
def test_json_text_arrives_unchanged(tmp_path_factory, texts, piece):
    path, records = tmp_path_factory.getbasetemp() / "any", [{"n": 1e9, "text": x} for x in texts]
    lines = "\n".join(map(json.dumps, records))
    for form, content in [
        ("jsonl", lines),
        ("json", lines),
        ("json", json.dumps(records, indent=1)),
    ]:
        path.write_text(content)
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(streams, "_PIECE_CHARACTERS", piece)
            found = documents.read_file(path, Reading(form), ByteTokenizer())
            assert ["".join(document) for document in found] == texts
