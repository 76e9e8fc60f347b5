"""A file as bytes or as text, whatever its compression, encoding and line ends."""

import codecs
import io
import lzma
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

_PIECE_CHARACTERS = 1 << 16
_INFLATERS = ("zlib", "isal.igzip_lib", "isal.isal_zlib", "zlib_ng.zlib_ng")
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
    """Decompressed. The content tells how, since a browser may unpack a file and keep its name."""
    from xopen import xopen, zstd  # type: ignore[attr-defined]

    # xopen inflates by whichever of these is installed, and each has an error of its own.
    inflaters = filter(None, map(sys.modules.get, _INFLATERS))
    damage = (EOFError, OSError, lzma.LZMAError, zstd.ZstdError, *(x.error for x in inflaters))
    with ExitStack() as stack:
        try:
            named = stack.enter_context(path.open("rb"))
        except OSError as error:
            raise ValueError(f"{path} cannot be read: {error.strerror}") from None
        nameless = stack.enter_context(open(named.fileno(), "rb", closefd=False))
        try:
            stream: Any = stack.enter_context(xopen(nameless, "rb", threads=0))
            yield stream
        except damage as error:
            if reason := getattr(error, "strerror", None):
                raise ValueError(f"{path} cannot be read: {reason}") from None
            raise ValueError(f"{path} is damaged or cut short: {error}; copy it again") from None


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
