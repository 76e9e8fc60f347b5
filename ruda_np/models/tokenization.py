"""Text to token ids and back: what every tokenizer has, and the one of bytes."""

import functools
import hashlib
import json
import re
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from ruda_np.backend import HostArray
from ruda_np.common.checks import kind_of
from ruda_np.models.hf.origin import TOKENIZER_FILE, TOKENIZER_SETTINGS
from ruda_np.models.hf.tokenizer_files import TokenizerFiles

_REPLACEMENT = "\N{REPLACEMENT CHARACTER}"

Span: TypeAlias = tuple[int, int]


class Encoded(NamedTuple):
    ids: HostArray
    offsets: HostArray
    """[n, 2]: the characters that each token comes from."""


class Tokenizer(ABC):
    """What training and generation need of a tokenizer."""

    files: Mapping[str, bytes]
    """The files that stand for it in a model folder, by name."""

    @property
    @abstractmethod
    def vocab_size(self) -> int:
        """One more than the highest id."""

    @property
    @abstractmethod
    def eos_id(self) -> int | None:
        """The token that ends a document."""

    @property
    def bos_id(self) -> int | None:
        """The token that the model expects before each text, if it expects one."""
        framed, plain = self.encode("a", framed=True), self.encode("a")
        return int(framed[0]) if len(framed) > len(plain) > 0 and framed[0] != plain[0] else None

    @functools.cached_property
    def fingerprint(self) -> str:
        """Equal for two tokenizers only if they give the same ids."""
        return hashlib.sha256(self.files[TOKENIZER_FILE] + b"%r" % self.eos_id).hexdigest()

    def encode(self, text: str, *, special_tokens: bool = False, framed: bool = False) -> HostArray:
        """The text's ids, as int64.

        Text that spells a special token stays text unless `special_tokens` is set. `framed` adds
        the tokens that the model expects round a text, such as BERT's [CLS] and [SEP].
        """
        return self.encode_batch([text], special_tokens=special_tokens, framed=framed)[0]

    @abstractmethod
    def encode_batch(
        self, texts: Sequence[str], *, special_tokens: bool = False, framed: bool = False
    ) -> list[HostArray]:
        """`encode` for many texts."""

    @abstractmethod
    def decode(self, ids: Iterable[int]) -> str:
        """The text, with special tokens spelled out and U+FFFD for bytes that are not UTF-8."""

    def stream(self, ids: Iterable[int], *, after: Iterable[int] = ()) -> Iterator[str]:
        """The text in pieces as the ids come, never a part of a character.

        A token's text can depend on the one before it, so pass the prompt's ids as `after`.
        """
        context, pending = list(after), []
        known = len(self._spelled(context))
        for token in ids:
            pending.append(token)
            piece = self._spelled(context + pending)[known:]
            if piece and not piece.endswith(_REPLACEMENT):
                yield piece
                context, pending = pending, []
                known = len(self._spelled(context))
        if rest := self._spelled(context + pending)[known:]:
            yield rest

    def _spelled(self, ids: Iterable[int]) -> str:
        """`decode`, before any cleaning up by which later tokens change the text so far."""
        return self.decode(ids)

    @property
    def _special_tokens(self) -> dict[str, Any]:
        """The variables of a chat template, such as `bos_token`, with their spellings."""
        return TokenizerFiles(self.files, type(self).__name__, {}).spellings

    @property
    def _markers(self) -> dict[str, int]:
        """The spellings that stand for a token only with `special_tokens`, and their ids."""
        return {}

    def _encode_marked(
        self, texts: Sequence[str], literal: Sequence[Sequence[Span]]
    ) -> list[Encoded]:
        """As with `special_tokens`, but a marker that reaches into a `literal` span stays text."""
        raise ValueError(
            f"{type(self).__name__} does not tell where its tokens lie in a text; use "
            "ByteTokenizer, or a tokenizer from models.load_tokenizer"
        )

    def _as_in_format_1(self) -> "Tokenizer":
        """The tokenizer that a run of format 1 made of the same files."""
        return self

    def _files_beside(self, config: Mapping[str, Any]) -> Mapping[str, bytes]:
        """The files that give this tokenizer, also to transformers, beside this config.json."""
        return self.files


class ByteTokenizer(Tokenizer):
    """Ids 0 to 255 are the bytes of UTF-8 text, and 256 ends a document."""

    vocab_size = 257
    eos_id = 256

    _END = "<|endoftext|>"

    def __init__(self) -> None:
        settings = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": self._END}
        self.files = {
            TOKENIZER_FILE: json.dumps(self._as_byte_level_bpe(), indent=1).encode(),
            TOKENIZER_SETTINGS: json.dumps(settings, indent=1).encode(),
        }

    def encode_batch(
        self, texts: Sequence[str], *, special_tokens: bool = False, framed: bool = False
    ) -> list[HostArray]:
        return [self._encode(text, special_tokens) for text in checked_texts(texts)]

    def _encode(self, text: str, special_tokens: bool) -> HostArray:
        data = text.encode()
        # UTF-8 never holds the byte 0xFF, so that can stand in for the special token.
        if special_tokens:
            data = data.replace(self._END.encode(), b"\xff")
        ids = np.frombuffer(data, np.uint8).astype(np.int64)
        ids[ids == 0xFF] = self.eos_id
        return ids

    @property
    def _special_tokens(self) -> dict[str, Any]:
        return {"eos_token": self._END} | super()._special_tokens

    @property
    def _markers(self) -> dict[str, int]:
        return {self._END: self.eos_id}

    def _encode_marked(
        self, texts: Sequence[str], literal: Sequence[Sequence[Span]]
    ) -> list[Encoded]:
        return [self._marked(*each) for each in zip(checked_texts(texts), literal, strict=True)]

    def _marked(self, text: str, literal: Sequence[Span]) -> Encoded:
        ids = self._encode(text, special_tokens=False)
        starts = np.cumsum(ids & 0xC0 != 0x80) - 1  # a byte 10xxxxxx continues a character
        offsets, kept = np.stack([starts, starts + 1], axis=1), np.ones(len(ids), bool)
        for match in re.finditer(re.escape(self._END), text):
            if not overlaps(match.span(), literal):
                first = np.searchsorted(starts, match.start())
                ids[first], offsets[first] = self.eos_id, match.span()
                kept[first + 1 : first + len(self._END)] = False
        return Encoded(ids[kept], offsets[kept])

    def decode(self, ids: Iterable[int]) -> str:
        end = self._END.encode()
        data = b"".join(bytes([token]) if token < 256 else end for token in map(int, ids))
        return data.decode(errors="replace")

    def _as_byte_level_bpe(self) -> dict[str, Any]:
        """GPT-2's byte-level BPE with no merges. Invisible bytes are letters from U+0100."""
        invisible = [*range(0x21), *range(0x7F, 0xA1), 0xAD]
        letters = {byte: 0x100 + place for place, byte in enumerate(invisible)}
        byte_level = {
            "type": "ByteLevel",
            "add_prefix_space": False,
            "trim_offsets": False,
            "use_regex": False,
        }
        flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
        vocabulary = {chr(letters.get(byte, byte)): byte for byte in range(256)}
        return {
            "version": "1.0",
            "added_tokens": [{"id": self.eos_id, "content": self._END, "special": True, **flags}],
            "pre_tokenizer": byte_level,
            "decoder": byte_level,
            "model": {"type": "BPE", "vocab": vocabulary, "merges": []},
        }


def overlaps(span: Span, others: Iterable[Span]) -> bool:
    return any(max(span[0], start) < min(span[1], stop) for start, stop in others)


def checked_texts(texts: Sequence[str]) -> list[str]:
    if isinstance(texts, str):
        raise ValueError("encode_batch: texts is a str, expected a list of them; or call encode")
    texts = list(texts)
    for text in texts:
        if not isinstance(text, str):
            raise ValueError(f"the text to encode is a {kind_of(text)}, expected a str")
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise ValueError(
                f"the text holds {text[error.start]!r} at position {error.start}, which is no "
                "character; was it decoded with the wrong encoding?"
            ) from None
    return texts
