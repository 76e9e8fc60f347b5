"""A file as bytes or as text, whatever its compression, encoding and line ends."""

import codecs
import gzip
import io
import lzma
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from ruda_np.common.extras import import_extra

_PIECE_CHARACTERS = 1 << 16
_GZIP_MAGIC = b"\x1f\x8b"
_COMPRESSIONS = {".zst": "zst", ".zstd": "zst", ".xz": "xz", ".bz2": "bz2"}
# UTF-32's little-endian mark begins with UTF-16's, so it is tried first.
_BYTE_ORDER_MARKS = {
    "utf-32": (codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE),
    "utf-16": (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE),
    "utf-8-sig": (codecs.BOM_UTF8,),
}
# These serve messages only. How a file is read follows from its name or from `data_format`.
_SIGNATURES = {
    b"PAR1\x15": "Parquet; name it .parquet, or set `data_format` to parquet",
    b"ARROW1\0": "Arrow; name it .arrow, or set `data_format` to arrow",
    b"\xff\xff\xff\xff": "an Arrow stream; name it .arrow, or set `data_format` to arrow",
    b"\x93NUMPY": "a NumPy array; name it .npy, or set `data_format` to npy",
    b"\x28\xb5\x2f\xfd": "compressed by zstd; add .zst to its name",
    b"\xfd7zXZ\0": "compressed by xz; add .xz to its name",
    b"BZh91AY&SY": "compressed by bzip2; add .bz2 to its name",
    b"PK\x03\x04": "a zip archive or an office file; unpack it, or export it as text or CSV",
    b"%PDF-": "a PDF; extract its text first",
    b"version https://git-lfs": "a pointer of Git LFS; fetch the file with `git lfs pull`",
}

# Bad bytes decode to a character that no valid text holds, so that their line can be told.
_UNDECODABLE = "\udfff"
_MARK_UNDECODABLE = "ruda_np.mark"
codecs.register_error(_MARK_UNDECODABLE, lambda error: (_UNDECODABLE, error.end))


class NotData(ValueError):
    """The file is nothing to train on, as opposed to damaged. A folder may hold such files."""


class NotText(NotData):
    """Binary, or of another format. If the file's name promises records, it is damaged."""


@contextmanager
def open_bytes(path: Path) -> Iterator[io.BufferedReader]:
    """Decompressed. gzip needs no extra and goes by content, as browsers unpack it unrenamed."""
    damage: tuple[type[Exception], ...] = (EOFError, OSError, zlib.error, lzma.LZMAError)
    try:
        with ExitStack() as stack:
            stream: Any = stack.enter_context(path.open("rb"))
            if stream.peek(2).startswith(_GZIP_MAGIC):
                stream = stack.enter_context(gzip.open(stream))
            elif compression := _COMPRESSIONS.get(path.suffix.lower()):
                library = import_extra("xopen", "data")
                damage += (library.zstd.ZstdError,)
                opened = library.xopen(stream, "rb", threads=0, format=compression)
                stream = stack.enter_context(opened)
            yield stream
    except damage as error:
        if reason := getattr(error, "strerror", None):
            raise ValueError(f"{path} cannot be read: {reason}") from None
        raise ValueError(
            f"{path} is damaged, cut short, or not compressed as its name says: {error}"
        ) from None


def require_no_other_format(path: Path, start: bytes, expected: str) -> None:
    for signature, what in _SIGNATURES.items():
        if start.startswith(signature):
            raise NotText(f"{path} is not {expected} but {what}")


@contextmanager
def open_text(
    path: Path, encoding: str | None = None, *, checked: bool = False
) -> Iterator[io.TextIOWrapper]:
    """The file with "\\n" line ends. A byte order mark goes before `encoding`, by default UTF-8."""
    with open_bytes(path) as raw:
        start = raw.peek(32)
        if checked:
            require_no_other_format(path, start, "text")
        marked = (name for name, marks in _BYTE_ORDER_MARKS.items() if start.startswith(marks))
        with io.TextIOWrapper(raw, next(marked, encoding or "utf-8"), _MARK_UNDECODABLE) as stream:
            yield stream


def pieces(path: Path, encoding: str | None = None, *, checked: bool = False) -> Iterator[str]:
    """The text, a bounded piece at a time."""
    line = 1
    with open_text(path, encoding, checked=checked) as stream:
        while piece := stream.read(_PIECE_CHARACTERS):
            _require_text(piece, path, line)
            line += piece.count("\n")
            yield piece


def lines(path: Path, encoding: str | None = None) -> Iterator[str]:
    """Files joined with `cat` keep their byte order marks, which are dropped here."""
    with open_text(path, encoding, checked=True) as stream:
        for number, line in enumerate(stream, 1):
            _require_text(line, path, number)
            yield line.lstrip("\ufeff")


def _require_text(text: str, path: Path, first_line: int) -> None:
    for mark, kind, problem in (
        ("\0", NotText, "binary data, or UTF-16 with no byte order mark"),
        (_UNDECODABLE, ValueError, "bytes that cannot be decoded"),
    ):
        if (position := text.find(mark)) >= 0:
            line = first_line + text.count("\n", 0, position)
            raise kind(
                f"{path}, line {line}: {problem}; expected text, so save the file as UTF-8, name "
                "its `encoding`, such as cp1252, or leave it out"
            )
