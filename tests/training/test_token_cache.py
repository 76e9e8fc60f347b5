"""A damaged token cache is noticed and made again, with the same tokens."""

import errno
import json
import os

import pytest

from ruda_np.data import cache, checksums, corpus

TALK = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello"}]
RECORDS = [{"text": "one"}, {"messages": TALK}, {"text": "two"}, {"messages": TALK}, {"text": "."}]


def flip(path):
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    path.write_bytes(data)


def cut(path):
    os.truncate(path, path.stat().st_size // 2)


def extend(path):
    path.write_bytes(b"\0" * 8 + path.read_bytes())


def contents(found):
    arrays = found.tokens, found.document_starts, found.ignored
    return [each.tolist() for each in arrays], found.digest, found.has_conversations


@pytest.fixture
def cached(tmp_path, read):
    """What the data holds, and its entry."""
    (tmp_path / "a.jsonl").write_text("\n".join(map(json.dumps, RECORDS)))
    return contents(read("a.jsonl")), *(tmp_path / "cache").iterdir()


@pytest.mark.parametrize("damage", [flip, cut, extend, os.remove])
@pytest.mark.parametrize("part", checksums.PARTS)
def test_any_damage_is_noted_and_mended(read, cached, caplog, part, damage):
    expected, entry = cached
    damage(entry / part)
    for _ in range(2):
        assert contents(read("a.jsonl")) == expected
    (note,) = caplog.messages
    assert f"{entry} is damaged, as its file '{part}'" in note


@pytest.mark.parametrize("damage", [flip, cut, extend])
def test_damaged_checksums_are_made_again(read, cached, caplog, damage):
    expected, entry = cached
    damage(entry / "checksums")
    assert contents(read("a.jsonl")) == expected
    assert len(caplog.messages) == 1
    assert checksums.damage_of(entry) is None


def test_an_entry_without_checksums_is_kept_and_gets_them(read, cached, caplog, monkeypatch):
    expected, entry = cached
    written = (entry / "checksums").read_bytes()
    (entry / "checksums").unlink()
    monkeypatch.setattr(cache, "write_corpus", None)
    assert contents(read("a.jsonl")) == expected
    assert ((entry / "checksums").read_bytes(), caplog.messages) == (written, [])


@pytest.mark.parametrize("part", checksums.PARTS)
def test_an_entry_without_checksums_is_judged_by_its_digest(read, cached, caplog, part):
    expected, entry = cached
    (entry / "checksums").unlink()
    (cut if part == "summary" else flip)(entry / part)
    assert contents(read("a.jsonl")) == expected
    assert "do not match their digest" in caplog.text


def test_a_read_only_cache_is_read_and_its_damage_is_got_round(read, cached, caplog, monkeypatch):
    expected, entry = cached
    write = corpus.atomic_write

    def refuse(path):
        if path.parent == entry:
            raise OSError(errno.EROFS, os.strerror(errno.EROFS))
        return write(path)

    monkeypatch.setattr(corpus, "atomic_write", refuse)
    assert (contents(read("a.jsonl")), caplog.messages) == (expected, [])
    flip(entry / "tokens")
    assert contents(read("a.jsonl")) == expected
    assert "Read-only file system; these tokens are kept for this job only" in caplog.text
