"""A folder's tokenizer, run by the `tokenizers` library."""

import functools
import hashlib
import json
import uuid
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, Literal, TypeAlias

import numpy as np

from ruda_np.backend import HostArray
from ruda_np.common.extras import import_extra
from ruda_np.common.json_files import as_json
from ruda_np.models.hf.origin import TOKENIZER_FILE, TOKENIZER_SETTINGS
from ruda_np.models.hf.tokenizer_classes import GENERIC
from ruda_np.models.hf.tokenizer_files import Token, TokenizerFiles
from ruda_np.models.tokenization import (
    ByteTokenizer,
    Encoded,
    Span,
    Tokenizer,
    checked_texts,
    overlaps,
)

NO_TOKENIZER = (
    "has no tokenizer.json, nor the vocabulary files of a tokenizer_class that is read here "
    "(GPT-2's, Qwen's, BERT's or Llama's); copy the model's own into the folder, or write it with "
    "transformers: AutoTokenizer.from_pretrained(folder).save_pretrained(folder)"
)

_Markers: TypeAlias = Literal["as text", "as tokens", "respelled"]

_CLEAN_UP = "clean_up_tokenization_spaces"
_TIGHTENED = (" .", " ?", " !", " ,", " ' ", " n't", " 'm", " 's", " 've", " 're")
_SECRET = uuid.uuid4().hex


class PretrainedTokenizer(Tokenizer):
    """The library is imported at first use: loading weights does not need it."""

    def __init__(self, source: TokenizerFiles, eos_id: int | None) -> None:
        self.files, self._source, self._model_eos_id = source.files, source, eos_id
        self._parsed: dict[_Markers, Any] = {}
        # Only a Unigram model has this key, and older files do not state the model's type.
        self._is_unigram = b'"unk_id"' in self.files.get(TOKENIZER_FILE, b"")

    def __getstate__(self) -> dict[str, Any]:
        """A copy of the library's object forgets how it was told to treat special tokens."""
        return vars(self) | {"_parsed": {}}

    def _describe(self) -> dict[str, Any]:
        return self._source.description()

    @functools.cached_property
    def _described(self) -> tuple[str, list[Token], bool]:
        """The description as JSON, which is small to keep, its added tokens, and if it is BPE."""
        with self._damage_named():
            parts = self._describe()
            _keep_spaces_in_offsets(parts.get("post_processor"))
            return json.dumps(parts), parts.get("added_tokens") or [], "merges" in parts["model"]

    @contextmanager
    def _damage_named(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # The library raises the base class.
            where, has_json = self._source.where, TOKENIZER_FILE in self.files
            if isinstance(error, ImportError) or str(error).startswith(f"{where}/"):
                raise
            names = [TOKENIZER_FILE] if has_json else self._source.tokenizer_class.vocabulary_files
            raise ValueError(f"{where}/{' or '.join(names)} is damaged: {error}") from None

    def _encoder(self, markers: _Markers) -> Any:
        if markers not in self._parsed:
            tokenizers, description = import_extra("tokenizers", "hf"), self._described[0]
            with self._damage_named():
                if self._is_unigram and markers != "as tokens":
                    description = _without_special_pieces(description)
                if markers == "respelled":
                    description = self._with_stand_ins(description)
                parsed = tokenizers.Tokenizer.from_str(description)
                self._parsed[markers] = _prepared(parsed, markers == "as tokens")
        return self._parsed[markers]

    @property
    def _library(self) -> Any:
        """One with the true vocabulary: if it can be, one that is needed anyway."""
        is_parsed = "as tokens" in self._parsed
        return self._encoder("as tokens" if is_parsed or self._is_unigram else "as text")

    @functools.cached_property
    def vocab_size(self) -> int:
        return max(self._library.get_vocab().values(), default=-1) + 1

    @functools.cached_property
    def eos_id(self) -> int | None:
        """A token that the files name, else the model's, else the default of the class."""
        if not self._source.stated_tokens.get("eos_token") and self._model_eos_id is not None:
            return self._model_eos_id
        return self._library.token_to_id(self._special_tokens.get("eos_token", ""))

    @functools.cached_property
    def fingerprint(self) -> str:
        return hashlib.sha256(f"{self._described[0]}{self.eos_id}".encode()).hexdigest()

    def encode_batch(
        self, texts: Sequence[str], *, special_tokens: bool = False, framed: bool = False
    ) -> list[HostArray]:
        texts = checked_texts(texts)
        library = self._encoder("as tokens" if special_tokens else "as text")
        if hasattr(library, "encode_batch_fast"):  # Before version 1.
            encodings = library.encode_batch_fast(texts, add_special_tokens=framed)
        else:
            encodings = library.encode_batch(
                texts, add_special_tokens=framed, encode_special_tokens=not special_tokens
            )
        return [np.array(encoding.ids, np.int64) for encoding in encodings]

    @functools.cached_property
    def _cleans_up(self) -> bool:
        """BPE keeps a text's own spaces, so transformers cleans up after it only if told twice."""
        settings, is_bpe = self._source.settings, self._described[2]
        insists = settings.get(f"{_CLEAN_UP}_for_bpe_even_though_it_will_corrupt_output")
        return bool(settings.get(_CLEAN_UP) and (insists or not is_bpe))

    def decode(self, ids: Iterable[int]) -> str:
        text = self._spelled(ids)
        return _tightened(text) if self._cleans_up else text

    def _spelled(self, ids: Iterable[int]) -> str:
        return self._library.decode(list(map(int, ids)), skip_special_tokens=False)

    def stream(self, ids: Iterable[int], *, after: Iterable[int] = ()) -> Iterator[str]:
        pieces = super().stream(ids, after=after)
        return _tightened_stream(pieces) if self._cleans_up else pieces

    @property
    def _special_tokens(self) -> dict[str, Any]:
        return self._source.spellings

    @functools.cached_property
    def _marker_entries(self) -> dict[int, Token]:
        special = [token for token in self._described[1] if token["special"]]
        return {self._library.token_to_id(token["content"]): token for token in special}

    @functools.cached_property
    def _markers(self) -> dict[str, int]:
        return {entry["content"]: token for token, entry in self._marker_entries.items()}

    def _encode_marked(
        self, texts: Sequence[str], literal: Sequence[Sequence[Span]]
    ) -> list[Encoded]:
        texts, library = checked_texts(texts), self._encoder("as tokens")
        if not hasattr(library, "encode_batch_fast"):
            raise ImportError(
                "chat templates need to know where each token lies in the text, which tokenizers "
                "tells only before its version 1; install 'tokenizers<1'"
            )
        is_marker = np.zeros(self.vocab_size, bool)
        is_marker[list(self._marker_entries)] = True
        encodings, results = library.encode_batch(texts, add_special_tokens=False), []
        for text, spans, encoding in zip(texts, literal, encodings, strict=True):
            encoded, found = _with_offsets(encoding), []
            places = is_marker[encoded.ids]
            for token, (start, stop) in zip(
                encoded.ids[places].tolist(), encoded.offsets[places].tolist(), strict=True
            ):
                entry = self._marker_entries[token]
                # A marker may take in spaces, and an unknown character gives one without its name.
                if (at := text.find(entry["content"], start, stop)) >= 0:
                    found.append((token, (at, at + len(entry["content"]))))
                elif entry["normalized"]:
                    found.append((token, (start, stop)))
            meant = [(token, span) for token, span in found if not overlaps(span, spans)]
            results.append(encoded if len(meant) == len(found) else self._with_only(meant, text))
        return results

    def _with_only(self, markers: list[tuple[int, Span]], text: str) -> Encoded:
        """Respell these markers for a library that takes all others as text.

        Encoding the text between them piece by piece would give each piece a text's first space.
        """
        library, pieces, origins, done = self._encoder("respelled"), [], [], 0
        for token, (start, stop) in markers:
            pieces += [text[done:start], _stand_in(token)]
            origins += [np.arange(done, start), np.full(len(pieces[-1]), start)]
            done = stop
        origin = np.concatenate([*origins, np.arange(done, len(text) + 1)])
        respelled = "".join(pieces) + text[done:]
        ids, offsets = _with_offsets(library.encode(respelled, add_special_tokens=False))
        for token in {token for token, _ in markers}:
            ids[ids == library.token_to_id(_stand_in(token))] = token
        return Encoded(ids, origin[offsets])

    def _with_stand_ins(self, description: str) -> str:
        parts = json.loads(description)
        parts["added_tokens"] += [
            entry | {"id": self.vocab_size + place, "content": _stand_in(token), "special": False}
            for place, (token, entry) in enumerate(self._marker_entries.items())
        ]
        return json.dumps(parts)

    def _as_in_format_1(self) -> Tokenizer:
        if TOKENIZER_FILE not in self.files:
            return self
        return _as_bytes(self._source) or _Format1Tokenizer(self._source, self._model_eos_id)

    def _files_beside(self, config: Mapping[str, Any]) -> Mapping[str, bytes]:
        source, eos_token = self._source.with_files(self.files), None
        # An end token that only the old config knew would be lost with it.
        is_unnamed = self._model_eos_id is not None and not source.stated_tokens.get("eos_token")
        if is_unnamed and config.get("eos_token_id") is None:
            ends = [x for x in self._described[1] if x["id"] == self._model_eos_id and x["special"]]
            eos_token = ends[0]["content"] if ends else None
        return source.for_export(config, eos_token)


class _Format1Tokenizer(PretrainedTokenizer):
    """tokenizer.json as it is, and of the other files only `eos_token`."""

    _cleans_up = False

    def _describe(self) -> dict[str, Any]:
        return self._source.described()

    @functools.cached_property
    def eos_id(self) -> int | None:
        token = self._source.settings.get("eos_token")
        spelling = token.get("content") if isinstance(token, dict) else token
        found = self._library.token_to_id(spelling) if isinstance(spelling, str) else None
        return self._model_eos_id if found is None else found

    def _files_beside(self, config: Mapping[str, Any]) -> Mapping[str, bytes]:
        """With the class that takes tokenizer.json as it is, on whose ids the model has trained."""
        source = self._source.with_files(self.files)
        if source.tokenizer_class is not GENERIC:
            settings = {**source.spellings, **source.settings, "tokenizer_class": GENERIC.name}
            source = TokenizerFiles(
                {**self.files, TOKENIZER_SETTINGS: as_json(settings)}, source.where, {}
            )
        return PretrainedTokenizer(source, self._model_eos_id)._files_beside(config)


def tokenizer_from(source: TokenizerFiles, eos_id: int | None) -> Tokenizer:
    """The tokenizer of a folder's files. `eos_id` serves if they name no such token."""
    if by_bytes := _as_bytes(source):
        added = [*source.named_tokens.values(), *source.extra_tokens, *source.listed_tokens()]
        if source.tokenizer_class is GENERIC and all(
            x["content"] in by_bytes._markers for x in added
        ):
            return by_bytes
    return PretrainedTokenizer(source, eos_id)


def _as_bytes(source: TokenizerFiles) -> ByteTokenizer | None:
    """The ByteTokenizer with these files, if tokenizer.json is its own."""
    by_bytes = ByteTokenizer()
    data, known = source.files.get(TOKENIZER_FILE, b""), by_bytes.files[TOKENIZER_FILE]
    # Only a file of about that size is worth parsing.
    if 0 < len(data) < 8 * len(known) and dict(source.parse(TOKENIZER_FILE)) == json.loads(known):
        by_bytes.files = {**by_bytes.files, **source.files, TOKENIZER_FILE: known}
        return by_bytes
    return None


def _stand_in(token: int) -> str:
    return f"<{_SECRET}{token}>"


def _with_offsets(encoding: Any) -> Encoded:
    offsets = np.array(encoding.offsets, np.int64).reshape(-1, 2)
    return Encoded(np.array(encoding.ids, np.int64), offsets)


def _keep_spaces_in_offsets(processor: dict[str, Any] | None) -> None:
    if processor and "trim_offsets" in processor:
        processor["trim_offsets"] = False
    for inner in (processor or {}).get("processors", ()):
        _keep_spaces_in_offsets(inner)


def _tightened(text: str) -> str:
    for spaced in _TIGHTENED:
        text = text.replace(spaced, spaced.strip())
    return text


def _tightened_stream(pieces: Iterable[str]) -> Iterator[str]:
    held, reach = "", max(map(len, _TIGHTENED)) - 1
    for piece in pieces:
        held += piece
        if " " not in held[-reach:]:  # so what follows can remove no space
            yield _tightened(held)
            held = ""
    if held:
        yield _tightened(held)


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
