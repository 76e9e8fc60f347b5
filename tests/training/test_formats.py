import bz2
import csv
import gzip
import io
import json
import lzma
import tracemalloc
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.parquet
import pytest

from ruda_np import training
from ruda_np.data import token_files
from ruda_np.models import ByteTokenizer
from tests.training.support import as_lines, as_npy, tokens_of, write

TEXTS = ['He said "no", then; left.\n\tA new line', "007", "日本語 🙂", "NaN"]
RECORDS = [{"id": number, "text": text} for number, text in enumerate([None, *TEXTS, " "])]


def as_table(records, delimiter=","):
    writer = csv.DictWriter(text := io.StringIO(), records[0], delimiter=delimiter)
    writer.writeheader()
    writer.writerows(records)
    return text.getvalue()


def through_arrow(new_writer, records):
    table = pa.Table.from_pylist(records)
    with new_writer(stream := pa.BufferOutputStream(), table.schema) as writer:
        writer.write_table(table, 100)
    return stream.getvalue().to_pybytes()


WRITERS = {
    "jsonl": as_lines,
    "json": partial(json.dumps, indent=2),
    "csv": as_table,
    "tsv": partial(as_table, delimiter="\t"),
    "parquet": partial(through_arrow, pa.parquet.ParquetWriter),
    "arrow": partial(through_arrow, pa.ipc.new_stream),
    "feather": partial(through_arrow, pa.ipc.new_file),
}
COMPRESSORS = {
    "": bytes,
    ".gz": partial(gzip.compress, mtime=0),
    ".zst": partial(pa.compress, codec="zstd", asbytes=True),
    ".xz": lzma.compress,
    ".bz2": bz2.compress,
}


def as_bytes(form, records):
    content = WRITERS[form](records)
    return content.encode() if isinstance(content, str) else content


@pytest.mark.parametrize("compression", COMPRESSORS)
@pytest.mark.parametrize("form", WRITERS)
def test_every_format_gives_the_same_documents(tmp_path, read, form, compression):
    name, content = f"a.{form}{compression}", COMPRESSORS[compression](as_bytes(form, RECORDS))
    write(tmp_path, {name: content})
    corpus = read(name)
    assert corpus.tokens.tolist() == tokens_of(*TEXTS)
    assert corpus.notes[0].startswith("passed over 2 record")
    if compression or form not in ("jsonl", "csv", "tsv"):
        write(tmp_path, {name: content[:-20]})
        with pytest.raises(ValueError, match=name):
            read(name)


@pytest.mark.parametrize(
    "name", ["a.jl", "a.JSONLINES", "a.jsonl.1", "a.jsonl-00-of-02.gz", "a.json"]
)
def test_other_names_of_json_lines(tmp_path, read, name):
    write(tmp_path, {name: as_lines({"body": text} for text in TEXTS)})
    assert read(name, text_field="body").tokens.tolist() == tokens_of(*TEXTS)


@pytest.mark.parametrize(
    ("content", "options", "texts"),
    [
        ("id;text\r\n1;a,b\r\n;\r\n", {"data_format": "semicolon-csv"}, ["a,b"]),
        ('text\tid\n"a\t1\nb" c\t2\n', {"data_format": "unquoted-tsv"}, ['"a', 'b" c']),
        ("\n, Text ,\n0,café,\n".encode("cp1252"), {"encoding": "cp1252"}, ["café"]),
        ("text\ncafé\n".encode("utf-8-sig"), {"encoding": "cp1252"}, ["café"]),
        ("text\ncafé\n".encode("utf-16-be"), {"encoding": "utf-16-be"}, ["café"]),
        ("text\n" + "x" * 200_000, {}, ["x" * 200_000]),
        ("text\na\n", {"data_format": "text"}, ["text\na\n"]),
    ],
    ids=range(7),
)
def test_options_say_what_a_name_does_not(tmp_path, read, content, options, texts):
    write(tmp_path, {"a.csv": content})
    assert read("a.csv", **options).tokens.tolist() == tokens_of(*texts)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.txt", as_lines(RECORDS), "begins like JSON, but .* `data_format` to json"),
        ("a", json.dumps(RECORDS, indent=1), "begins like JSON"),
        ("a.dat", as_table(RECORDS), "begins like CSV"),
        ("a.txt", as_table(RECORDS, "\t"), "begins like TSV"),
        ("a.jsonl", as_bytes("parquet", RECORDS), "is not text but Parquet"),
        ("a.txt", as_bytes("arrow", RECORDS), "is not text but an Arrow stream"),
        ("a.jsonl", COMPRESSORS[".zst"](b"{}"), "compressed by zstd"),
        ("a.txt", COMPRESSORS[".bz2"](b"a"), "compressed by bzip2"),
        ("a.txt.xz", "a plain text of some length", "not compressed as its name says"),
        ("a.csv", b"PK\3\4\0", "zip archive or an office file"),
        ("a.parquet", "version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        ("a.parquet", as_lines(RECORDS), "is not Parquet.*begins with b'{\"id"),
        ("a.parquet", as_bytes("parquet", [{"x": 1, "y": 2}]), "row 1: .* only 'x', 'y'"),
        ("a.jsonl", json.dumps(RECORDS), "found \\[.*json for an array"),
        ("a.jsonl", as_table(RECORDS), "not valid JSON .* in id,text"),
        ("a.json", '[{"text": "a"}\n{"text": "b"}]', "line 2: .*expected a comma"),
        ("a.json", '[{"text": "a"},\n{"text":\n b}]', "line 3: not valid JSON"),
        ("a.json", '[{"text": "a"}', "no closing"),
        ("a.csv", as_table(RECORDS, ";"), "looks like semicolon-csv"),
        ("a.csv", as_table(RECORDS, "\t"), "looks like tsv"),
        ("a.csv", 'text\n"a\nb"\nc, d\n', "line 4: found 2 cells"),
        ("a.csv", "text,id\na\n", "line 2: found 1 cells"),
        ("a.csv", "text,text\na,b\n", "two columns"),
        ("a.csv", "text\n", "is empty"),
        ("a.tsv", 'text\na\n"b\nc\n', "line 3: bad quoting.*unquoted-tsv"),
        ("a.csv", "text\ncafé\n".encode("cp1252"), "line 2: .*`encoding`"),
        ("a.bin", "Plain words, and no ids at all.", "is text, and not ids"),
        ("a.bin", np.arange(1, 99, dtype="<u4").tobytes(), "uint32"),
        ("a.bin", np.array([1, 257], "<u2").tobytes(), "the id 257, expected 0 to 256"),
        ("a.bin", b"\1\0\2", "ends within a uint16"),
        ("a.npy", as_npy(np.array([{}])), "holds object"),
        ("a.npy", as_npy(np.array([1, -100])), "the id -100"),
        ("a.npy", as_npy(np.arange(9))[:-8], "holds 8 ids"),
        ("a.npy", as_npy(np.ones((2, 3), int, order="F")), "Fortran"),
        ("a.jsonl", '{"input_ids": [1.5]}', "a list of integers"),
        ("a.jsonl", '{"input_ids": [1, 2], "labels": [2, 3]}', "not shifted"),
        ("a.jsonl", '{"input_ids": [1, 2], "labels": [1]}', "labels has 1 items"),
    ],
    ids=lambda value: repr(value)[:24],
)
def test_a_file_that_is_not_what_it_is_said_to_be_names_the_cause(
    tmp_path, read, name, content, message
):
    write(tmp_path, {name: content})
    with pytest.raises(ValueError, match=f"(?s){name}.*{message}"):
        read(name)


@pytest.mark.parametrize("form", ["csv", "parquet"])
def test_messages_are_the_same_in_a_cell_or_a_column(tmp_path, read, form):
    def line(**arguments):
        calls = [{"function": {"name": "f", "arguments": arguments}}]
        answer = {"role": "assistant", "tool_calls": calls}
        return {"prompt": [{"role": "user", "content": "a"}], "completion": [answer]}

    records = [line(x=1), line(y="b")]
    cells = [{key: json.dumps(value) for key, value in each.items()} for each in records]
    content = as_bytes(form, cells if form == "csv" else records)
    write(tmp_path, {"a.jsonl": as_lines(records), f"a.{form}": content})
    assert read(f"a.{form}").digest == read("a.jsonl").digest


IDS = [1, 2, 256, 3, 4, 256, 5, 6, 7]
LLM_C = np.array([20240520, 1, len(IDS), *[0] * 253], "<i4").tobytes()


@pytest.mark.parametrize(
    ("name", "content", "options"),
    [
        ("a.npy", as_npy(np.array(IDS)), {}),
        ("a.npy.gz", COMPRESSORS[".gz"](as_npy(np.array(IDS, ">i2").reshape(3, 3))), {}),
        ("a.bin", np.array(IDS, "<u2").tobytes(), {}),
        ("a.bin", LLM_C + np.array(IDS, "<u2").tobytes(), {}),
        ("a", np.array(IDS, "<u4").tobytes(), {"data_format": "uint32"}),
        ("a.jsonl", as_lines({"input_ids": IDS[n : n + 3]} for n in (0, 3, 6)), {}),
        ("a.csv", as_table([{"input_ids": IDS[n : n + 3]} for n in (0, 3, 6)]), {}),
    ],
    ids=range(7),
)
@pytest.mark.parametrize("chunk", [2, 3, 100])
def test_ids_are_taken_as_they_are(tmp_path, read, monkeypatch, name, content, options, chunk):
    monkeypatch.setattr(token_files, "_CHUNK_TOKENS", chunk)
    write(tmp_path, {name: content})
    corpus = read(name, **options)
    assert corpus.tokens.tolist() == IDS
    assert (corpus.document_starts.tolist(), corpus.ignored) == ([0, 3, 6], None)


def test_ids_keep_their_labels_and_lose_their_padding(tmp_path, read):
    records = [
        {"input_ids": [0, 1, 2, 3], "labels": [-100, -100, 2, 3], "attention_mask": [0, 1, 1, 1]},
        {"input_ids": [4, 5, 6], "completion_mask": [0, 0, 1]},
    ]
    write(tmp_path, {"a.jsonl": as_lines(records)})
    corpus = read("a.jsonl")
    assert corpus.tokens.tolist() == [1, 2, 3, 4, 5, 6]
    assert corpus.tokens[~corpus.ignored].tolist() == [2, 3, 6]


@pytest.mark.parametrize("form", ["json", "csv", "parquet", "arrow"])
def test_memory_does_not_grow_with_the_records(tmp_path, read, form):
    peaks = []
    for count in (100, 1000, 10_000):  # the first one imports
        records = [{"text": f"{number} " * 200} for number in range(10_000, 10_000 + count)]
        write(tmp_path, {f"a.{form}": as_bytes(form, records)})
        tracemalloc.start()
        read(f"a.{form}")
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[2] < 1.2 * peaks[1]


def shard(text):
    return as_bytes("parquet", [{"text": text}])


def texts_of(tmp_path, data, eval_data=None):
    options = {"eval_data": eval_data, "held_out": 0, "cache_dir": tmp_path}
    found = training.load_text(data, ByteTokenizer(), 1, **options)
    return [bytes(x for x in rows.corpus.tokens if x < 256).decode() for rows in found if rows]


def test_a_data_set_on_the_hub_gives_its_splits_and_fetches_no_other(tmp_path, hub):
    files = {f"data/{name}-0000{n}.parquet": shard(f"{name}{n}") for name, n in SHARDS}
    files |= {"README.md": "A card", "dataset_infos.json": "{}"}
    first = hub.publish("owner/set", files, repo_type="dataset")
    assert texts_of(tmp_path, "owner/set", "owner/set") == ["train0train1", "validation0"]
    assert len(hub.downloads) == 3
    assert texts_of(tmp_path, "hf://datasets/owner/set/data/test-*") == ["test0"]

    hub.publish("owner/set", {"all.jsonl": '{"text": "newer"}'}, repo_type="dataset")
    assert texts_of(tmp_path, "owner/set") == ["newer"]
    assert texts_of(tmp_path, f"owner/set@{first}") == ["train0train1"]
    hub.lists = False
    assert texts_of(tmp_path, "owner/set") == ["newer"]
    hub.go_offline()
    assert texts_of(tmp_path, "owner/set") == ["newer"]
    assert texts_of(tmp_path, f"hf://datasets/owner/set@{first}") == ["train0train1"]


SHARDS = [("train", 0), ("train", 1), ("validation", 0), ("test", 0)]


def test_a_data_set_of_several_subsets_or_none_is_refused_before_any_download(tmp_path, hub):
    files = {f"{name}/train.parquet": shard(name) for name in ("small", "large")}
    hub.publish("owner/set", files, repo_type="dataset")
    files = {f"data/train_{name}-00000-of-00001.parquet": shard(name) for name in ("sft", "gen")}
    hub.publish("owner/two", files, repo_type="dataset", branch="refs/convert/parquet")
    two = "hf://datasets/owner/two@refs/convert/parquet"
    for name, message in [
        (two, "has the splits 'train_gen', 'train_sft'; choose one"),
        ("owner/set", "has the folders 'large', 'small'; choose one"),
        ("hf://datasets/owner/set/medium", "names no file of data"),
        ("owner/sat", "(?s)'owner/sat' is no file or folder here.*Repository Not Found"),
    ]:
        with pytest.raises((ValueError, FileNotFoundError), match=message):
            texts_of(tmp_path, name)
    assert not hub.downloads
    assert texts_of(tmp_path, "hf://datasets/owner/set/small") == ["small"]
    assert texts_of(tmp_path, f"{two}/**/train_sft*") == ["sft"]
