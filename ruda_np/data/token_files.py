"""Files of token ids: NumPy's `.npy`, and the bare `.bin` of nanoGPT and llm.c."""

import io
import math
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from ruda_np.backend import HostArray
from ruda_np.data import streams
from ruda_np.data.formats import Format
from ruda_np.data.records import Tokens, require_known_ids
from ruda_np.data.streams import NotData
from ruda_np.models import Tokenizer
from ruda_np.models.framing import Framing

_CHUNK_TOKENS = 1 << 16
_LLM_C_HEADER_BYTES = 1024
_LLM_C_TYPES = {20240520: "<u2", 20240801: "<u4"}  # by the header's first int32
_PLAIN_TEXT = re.compile(rb"(?:[\t\n\r -~]|[\xc2-\xf4][\x80-\xbf]{1,3}){16,}+[\x80-\xf4]{0,3}")
_SAMPLE_BYTES = 512


def read_tokens(path: Path, form: Format, tokenizer: Tokenizer) -> Iterator[Tokens]:
    """Ids are taken as they are. A matrix has a document in each row."""
    with streams.open_bytes(path) as stream:
        shape: tuple[int, ...] | None = None
        if form == "npy":
            shape, dtype = _npy_header(path, stream)
        else:
            dtype = _bin_type(path, stream, form, tokenizer.vocab_size)
        width = shape[1] if shape and len(shape) == 2 else None
        framing, count, last = Framing.of(tokenizer), 0, None
        while data := stream.read(_CHUNK_TOKENS * dtype.itemsize):
            if len(data) % dtype.itemsize:
                raise NotData(f"{path} ends within a {dtype.name}; is it cut short, or not ids?")
            ids = np.frombuffer(data, dtype)
            require_known_ids(ids, tokenizer.vocab_size, str(path))
            if width:
                starts = np.arange(-count % width, len(ids), width)
            else:
                starts = framing.document_starts(ids, after=last)
            yield from _documents(ids, starts)
            count, last = count + len(ids), int(ids[-1])
    if shape is not None and count != math.prod(shape):
        raise ValueError(f"{path} holds {count} ids, but its header says {shape}; copy it again")


def _documents(ids: HostArray, starts: HostArray) -> Iterator[Tokens]:
    for number, part in enumerate(np.split(ids, starts)):
        if len(part):
            yield Tokens(part, starts_document=number > 0)


def _npy_header(path: Path, stream: io.BufferedReader) -> tuple[tuple[int, ...], "np.dtype[Any]"]:
    npy = np.lib.format
    try:
        is_first = npy.read_magic(stream) == (1, 0)
        read = npy.read_array_header_1_0 if is_first else npy.read_array_header_2_0
        shape, is_by_column, dtype = read(stream)
    except ValueError as error:
        raise NotData(
            f"{path} is no .npy file ({error}); say what it is with `data_format`"
        ) from None
    if dtype.kind not in "iu" or len(shape) not in (1, 2):
        raise NotData(
            f"{path} holds {dtype} of shape {shape}, expected integer ids: a stream, or a matrix "
            "with a document in each row"
        )
    if is_by_column and len(shape) == 2:
        raise ValueError(f"{path} is in Fortran order; save np.ascontiguousarray of it")
    return shape, dtype


def _bin_type(
    path: Path, stream: io.BufferedReader, form: Format, vocab_size: int
) -> "np.dtype[Any]":
    start = stream.peek(_SAMPLE_BYTES)[:_SAMPLE_BYTES]
    if known := _LLM_C_TYPES.get(int.from_bytes(start[:4], "little")):
        stream.read(_LLM_C_HEADER_BYTES)
        return np.dtype(known)
    if form != "bin":
        return np.dtype(form).newbyteorder("<")
    # Any bytes are some ids, so the likely mistakes would pass unnoticed.
    streams.require_no_other_format(path, start, "bare ids")
    if _PLAIN_TEXT.fullmatch(start):
        raise NotData(f"{path} is text, and not ids; say which kind with `data_format`")
    dtype = np.dtype("<u2" if vocab_size <= 1 << 16 else "<u4")
    ids = np.frombuffer(start, dtype, len(start) // dtype.itemsize)
    if len(ids) > 8 and not ids[1::2].any():
        raise NotData(
            f"{path} has 0 for every other id as {dtype.name}, so its numbers are wider; set "
            "`data_format` to uint32 or, for int64, save it as .npy"
        )
    return dtype
