"""Text to token ids and back: bytes, or a Hugging Face `tokenizer.json`."""

import functools
import hashlib
import json
import re
import uuid
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from ruda_np.backend import HostArray
from ruda_np.common.checks import kind_of
from ruda_np.common.extras import import_extra
from ruda_np.common.json_files import JsonObject
from ruda_np.models.hf.origin import TOKENIZER_FILE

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
        known = len(self.decode(context))
        for token in ids:
            pending.append(token)
            piece = self.decode(context + pending)[known:]
            if piece and not piece.endswith(_REPLACEMENT):
                yield piece
                context, pending = pending, []
                known = len(self.decode(context))
        if rest := self.decode(context + pending)[known:]:
            yield rest

    @functools.cached_property
    def _special_tokens(self) -> dict[str, Any]:
        """The variables of a chat template, such as `bos_token`, with their spellings."""
        named: dict[str, Any] = {}
        for name in ("special_tokens_map.json", "tokenizer_config.json"):
            for key, token in JsonObject.parse(self.files.get(name, b"{}"), name).items():
                spelling = token.get("content") if isinstance(token, dict) else token
                if key.endswith("_token") and isinstance(spelling, str):
                    named[key] = spelling
        return named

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


class ByteTokenizer(Tokenizer):
    """Ids 0 to 255 are the bytes of UTF-8 text, and 256 ends a document."""

    vocab_size = 257
    eos_id = 256

    _END = "<|endoftext|>"

    def __init__(self) -> None:
        settings = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": self._END}
        self.files = {
            TOKENIZER_FILE: json.dumps(self._as_byte_level_bpe(), indent=1).encode(),
            "tokenizer_config.json": json.dumps(settings, indent=1).encode(),
        }

    def encode_batch(
        self, texts: Sequence[str], *, special_tokens: bool = False, framed: bool = False
    ) -> list[HostArray]:
        return [self._encode(text, special_tokens) for text in _checked(texts)]

    def _encode(self, text: str, special_tokens: bool) -> HostArray:
        data = text.encode()
        # UTF-8 never holds the byte 0xFF, so that can stand in for the special token.
        if special_tokens:
            data = data.replace(self._END.encode(), b"\xff")
        ids = np.frombuffer(data, np.uint8).astype(np.int64)
        ids[ids == 0xFF] = self.eos_id
        return ids

    @property
    def _markers(self) -> dict[str, int]:
        return {self._END: self.eos_id}

    def _encode_marked(
        self, texts: Sequence[str], literal: Sequence[Sequence[Span]]
    ) -> list[Encoded]:
        return [self._marked(*each) for each in zip(_checked(texts), literal, strict=True)]

    def _marked(self, text: str, literal: Sequence[Span]) -> Encoded:
        ids = self._encode(text, special_tokens=False)
        starts = np.cumsum(ids & 0xC0 != 0x80) - 1  # a byte 10xxxxxx continues a character
        offsets, kept = np.stack([starts, starts + 1], axis=1), np.ones(len(ids), bool)
        for match in re.finditer(re.escape(self._END), text):
            if not _overlaps(match.span(), literal):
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


class _PretrainedTokenizer(Tokenizer):
    """The `tokenizers` library, imported at first use: loading weights does not need it."""

    def __init__(self, files: Mapping[str, bytes], where: str, eos_id: int | None) -> None:
        self.files, self._where, self._model_eos_id = files, where, eos_id
        self._parsed: dict[bool, Any] = {}
        # Only a Unigram model has this key, and older files do not state the model's type.
        self._is_unigram = b'"unk_id"' in files[TOKENIZER_FILE]

    def __getstate__(self) -> dict[str, Any]:
        """A copy of the library's object forgets how it was told to treat special tokens."""
        return {k: v for k, v in vars(self).items() if k != "_stand_ins"} | {"_parsed": {}}

    def _encoder(self, special_tokens: bool) -> Any:
        if special_tokens not in self._parsed:
            tokenizers = import_extra("tokenizers", "hf")
            try:
                description = self.files[TOKENIZER_FILE].decode()
                if self._is_unigram and not special_tokens:
                    description = _without_special_pieces(description)
                parsed = tokenizers.Tokenizer.from_str(description)
                self._parsed[special_tokens] = _prepared(parsed, special_tokens)
            except Exception as error:  # The library raises the base class.
                raise ValueError(f"{self._where}/{TOKENIZER_FILE} is damaged: {error}") from None
        return self._parsed[special_tokens]

    @property
    def _library(self) -> Any:
        """One with the true vocabulary: if it can be, the one that plain text needs anyway."""
        return self._encoder(special_tokens=self._is_unigram)

    @functools.cached_property
    def vocab_size(self) -> int:
        return max(self._library.get_vocab().values(), default=-1) + 1

    @functools.cached_property
    def eos_id(self) -> int | None:
        name = "tokenizer_config.json"
        settings = JsonObject.parse(self.files.get(name, b"{}"), f"{self._where}/{name}")
        token = settings.get("eos_token")
        spelling = token.get("content") if isinstance(token, dict) else token
        found = self._library.token_to_id(spelling) if isinstance(spelling, str) else None
        return self._model_eos_id if found is None else found

    def encode_batch(
        self, texts: Sequence[str], *, special_tokens: bool = False, framed: bool = False
    ) -> list[HostArray]:
        texts, library = _checked(texts), self._encoder(special_tokens)
        if hasattr(library, "encode_batch_fast"):  # Before version 1.
            encodings = library.encode_batch_fast(texts, add_special_tokens=framed)
        else:
            encodings = library.encode_batch(
                texts, add_special_tokens=framed, encode_special_tokens=not special_tokens
            )
        return [np.array(encoding.ids, np.int64) for encoding in encodings]

    def decode(self, ids: Iterable[int]) -> str:
        return self._library.decode(list(map(int, ids)), skip_special_tokens=False)

    @functools.cached_property
    def _marker_entries(self) -> dict[int, dict[str, Any]]:
        added = json.loads(self.files[TOKENIZER_FILE]).get("added_tokens") or ()
        return {self._library.token_to_id(t["content"]): t for t in added if t["special"]}

    @functools.cached_property
    def _markers(self) -> dict[str, int]:
        return {entry["content"]: token for token, entry in self._marker_entries.items()}

    def _encode_marked(
        self, texts: Sequence[str], literal: Sequence[Sequence[Span]]
    ) -> list[Encoded]:
        texts, marker_ids = _checked(texts), np.array(list(self._marker_entries), np.int64)
        encodings = self._encoder(True).encode_batch(texts, add_special_tokens=False)
        results = []
        for text, spans, encoding in zip(texts, literal, encodings, strict=True):
            encoded, found = _with_offsets(encoding), []
            for place in np.flatnonzero(np.isin(encoded.ids, marker_ids)):
                token, (start, stop) = int(encoded.ids[place]), encoded.offsets[place].tolist()
                entry = self._marker_entries[token]
                if (at := text.find(entry["content"], start, stop)) >= 0:
                    found.append((token, (at, at + len(entry["content"]))))
                elif entry["normalized"]:
                    found.append((token, (start, stop)))
            meant = [(token, span) for token, span in found if not _overlaps(span, spans)]
            results.append(encoded if len(meant) == len(found) else self._with_only(meant, text))
        return results

    @functools.cached_property
    def _stand_ins(self) -> tuple[Any, dict[int, str]]:
        description = self.files[TOKENIZER_FILE].decode()
        parsed = json.loads(
            _without_special_pieces(description) if self._is_unigram else description
        )
        secret = uuid.uuid4().hex
        names = {token: f"<{secret}{token}>" for token in self._marker_entries}
        parsed["added_tokens"] += [
            entry | {"id": self.vocab_size + place, "content": names[token], "special": False}
            for place, (token, entry) in enumerate(self._marker_entries.items())
        ]
        library = import_extra("tokenizers", "hf").Tokenizer.from_str(json.dumps(parsed))
        return _prepared(library, special_tokens=False), names

    def _with_only(self, markers: list[tuple[int, Span]], text: str) -> Encoded:
        """Respell these markers for a tokenizer that knows no others, so the text stays whole."""
        (library, names), pieces, origins, done = self._stand_ins, [], [], 0
        for token, (start, stop) in markers:
            pieces += [text[done:start], names[token]]
            origins += [np.arange(done, start), np.full(len(names[token]), start)]
            done = stop
        origin = np.concatenate([*origins, np.arange(done, len(text) + 1)])
        respelled = "".join(pieces) + text[done:]
        ids, offsets = _with_offsets(library.encode(respelled, add_special_tokens=False))
        for token in {token for token, _ in markers}:
            ids[ids == library.token_to_id(names[token])] = token
        return Encoded(ids, origin[offsets])


def _with_offsets(encoding: Any) -> Encoded:
    offsets = np.array(encoding.offsets, np.int64).reshape(-1, 2)
    return Encoded(np.array(encoding.ids, np.int64), offsets)


def _overlaps(span: Span, others: Iterable[Span]) -> bool:
    return any(max(span[0], start) < min(span[1], stop) for start, stop in others)


def _without_special_pieces(text: str) -> str:
    """Rename the special tokens, which Unigram (Kudo, arXiv:1804.10959) would find in any text."""
    description = json.loads(text)
    special = [token for token in description.get("added_tokens") or () if token["special"]]
    names = {token["content"]: f"\0{token['id']}\0" for token in special}
    for token in special:
        token.update(content=names[token["content"]], normalized=False)
    pieces = description["model"]["vocab"]
    description["model"]["vocab"] = [[names.get(piece, piece), score] for piece, score in pieces]
    return json.dumps(description)


def _prepared(parsed: Any, special_tokens: bool) -> Any:
    """The library's tokenizer, set never to cut or pad. From version 1 on it must be compiled."""
    if hasattr(parsed, "compile"):
        parsed.truncation = parsed.padding = None
        return parsed.compile()
    parsed.no_truncation()
    parsed.no_padding()
    parsed.encode_special_tokens = not special_tokens
    return parsed


def tokenizer_from(files: Mapping[str, bytes], where: str, eos_id: int | None) -> Tokenizer:
    """The tokenizer of a folder's files. `eos_id` serves if they name no such token."""
    by_bytes = ByteTokenizer()
    data, known = files[TOKENIZER_FILE], by_bytes.files[TOKENIZER_FILE]
    # Only a file of about that size is worth parsing.
    if len(data) < 8 * len(known):
        parsed = JsonObject.parse(data, f"{where}/{TOKENIZER_FILE}")
        if dict(parsed) == json.loads(known):
            by_bytes.files = {**by_bytes.files, **files, TOKENIZER_FILE: known}
            return by_bytes
    return _PretrainedTokenizer(files, where, eos_id)


def _checked(texts: Sequence[str]) -> list[str]:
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
