"""All of a folder's tokenizer files as one tokenizer.json, read as transformers 5 reads them."""

import functools
import json
import logging
from collections.abc import Iterable, Mapping
from typing import Any, TypeAlias

from ruda_np.common.checks import brief
from ruda_np.common.extras import import_extra
from ruda_np.common.json_files import JsonObject, as_json
from ruda_np.models.hf.origin import TOKENIZER_FILE, TOKENIZER_SETTINGS
from ruda_np.models.hf.tokenizer_classes import (
    BERT,
    GENERIC,
    LLAMA,
    NEOX,
    QWEN2,
    TokenizerClass,
    auto_class,
    named_class,
)

_log = logging.getLogger("ruda_np")

Token: TypeAlias = dict[str, Any]
"""An added token: its `content`, and those of its flags that a file states."""

_ROLES = tuple(f"{role}_token" for role in ("bos", "eos", "unk", "sep", "pad", "cls", "mask"))
_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")


class TokenizerFiles:
    """`config` is the folder's config.json. Nothing is parsed before it is needed."""

    def __init__(self, files: Mapping[str, bytes], where: str, config: Mapping[str, Any]) -> None:
        self.files, self.where, self._config = files, where, config

    def with_files(self, files: Mapping[str, bytes]) -> "TokenizerFiles":
        return TokenizerFiles(files, self.where, self._config)

    def parse(self, name: str) -> JsonObject:
        return JsonObject.parse(self.files.get(name, b"{}"), f"{self.where}/{name}")

    @functools.cached_property
    def settings(self) -> JsonObject:
        return self.parse(TOKENIZER_SETTINGS)

    @functools.cached_property
    def tokenizer_class(self) -> TokenizerClass:
        name = self.settings.get("tokenizer_class") or self._config.get("tokenizer_class")
        described = self.files.get(TOKENIZER_FILE, b"")
        chosen = auto_class(name, self._config.get("model_type"), described)
        # `save` writes both keys. Its model type follows from the layers, not from the tokenizer.
        is_export = "dtype" in self._config and "torch_dtype" in self._config
        if is_export and chosen is not GENERIC and (name or described):
            return named_class(name, described)
        return chosen

    @property
    def are_enough(self) -> bool:
        needed = self.tokenizer_class.vocabulary_files if TOKENIZER_FILE not in self.files else None
        return needed is None or (bool(needed) and all(name in self.files for name in needed))

    @functools.cached_property
    def _old_map(self) -> JsonObject:
        """Folders from before `added_tokens_decoder` keep their special tokens apart."""
        is_old = "added_tokens_decoder" not in self.settings
        return self.parse("special_tokens_map.json") if is_old else JsonObject({}, self.where)

    @functools.cached_property
    def stated_tokens(self) -> dict[str, Token | None]:
        """`eos_token` and its like, as far as the files state them."""
        stated: dict[str, Token | None] = {}
        for file in self.settings, self._old_map:
            for key, value in file.items():
                if key in _ROLES:
                    stated[key] = None if value is None else _token(file, key, value)
                elif key.endswith("_token") and isinstance(value, str | dict):
                    stated[key] = _token(file, key, value)
            if isinstance(extra := file.get("extra_special_tokens"), dict):
                stated |= {key: _token(file, "extra_special_tokens", x) for key, x in extra.items()}
        return stated

    @functools.cached_property
    def named_tokens(self) -> dict[str, Token]:
        defaults = {key: {"content": x} for key, x in self.tokenizer_class.named_tokens.items()}
        named = {**dict.fromkeys(_ROLES), **defaults, **self.stated_tokens}
        return {key: token for key, token in named.items() if token}

    @property
    def spellings(self) -> dict[str, str]:
        return {key: token["content"] for key, token in self.named_tokens.items()}

    @functools.cached_property
    def extra_tokens(self) -> list[Token]:
        """The special tokens that have no name."""
        new, old = "extra_special_tokens", "additional_special_tokens"
        tokens = _tokens(self.settings, new) or _tokens(self.settings, old)
        return tokens + _tokens(self._old_map, new) or _tokens(self._old_map, old)

    def listed_tokens(self, described: Iterable[Token] = ()) -> list[Token]:
        """The added tokens that the files give ids, in their order."""
        if "added_tokens_decoder" in self.settings:
            table = self.settings.section("added_tokens_decoder")
            if not all(map(str.isdecimal, table)):
                raise self.settings.refusal("added_tokens_decoder", "ids as its keys")
            by_id = {int(key): _token(table, key, value) for key, value in table.items()}
        else:
            table = self.parse("added_tokens.json")
            special = [*filter(None, self.stated_tokens.values()), *self.extra_tokens]
            spelled = {token["content"] for token in special}
            by_id = {table.integer(x, 0): {"content": x, "special": x in spelled} for x in table}
            by_id |= {token["id"]: token for token in described}
        return [by_id[key] for key in sorted(by_id)]

    def description(self) -> dict[str, Any]:
        """The tokenizer.json that alone gives the ids and the text of all these files."""
        kind, has_json = self.tokenizer_class, TOKENIZER_FILE in self.files
        parts = self.described() if has_json else self._from_vocabulary()
        described = kept = parts.get("added_tokens") or []
        # transformers forgets SentencePiece's own special tokens if the files list any.
        extra = self.extra_tokens or ([] if has_json else described)
        if kind.pipeline:
            pipeline = kind.pipeline(self.settings.updated(self.spellings))
            model, old = pipeline.pop("model"), parts["model"]
            if old.get("type", model["type"]) == model["type"]:
                vocabulary = {key: old[key] for key in ("vocab", "merges") if key in old}
                parts |= {**pipeline, "model": model | vocabulary}
                kept = []
        added = self._added_tokens(kept, self.listed_tokens(described if has_json else ()), extra)
        parts["added_tokens"] = _numbered(added, parts["model"]["vocab"])
        if kind in (BERT, NEOX) or not has_json:
            ids = {token["content"]: token["id"] for token in parts["added_tokens"]}
            parts["post_processor"] = self._frame(ids)
        return parts

    def described(self) -> dict[str, Any]:
        """tokenizer.json as it is."""
        parts = json.loads(self.files[TOKENIZER_FILE])
        if not isinstance(parts, dict) or "model" not in parts:
            raise LookupError("it describes no model")
        return parts

    def _added_tokens(
        self, kept: list[Token], listed: list[Token], extra: list[Token]
    ) -> list[Token]:
        added = {token["content"]: _complete(token) for token in kept}
        named = set(self.spellings.values())
        for token in listed:
            if _complete(token) != added.get(spelling := token["content"]):
                added[spelling] = _complete(
                    token | {"special": True} if spelling in named else token
                )
        for token in (*self.named_tokens.values(), *extra):
            spelling, special = token["content"], token.get("special", True)
            added.setdefault(spelling, _complete(token | {"special": special or spelling in named}))
            if self.tokenizer_class is QWEN2:  # which forgets the flags of these
                added[spelling] = _complete({"content": spelling, "special": True})
        return [token for token in added.values() if token["content"]]

    def _frame(self, ids: Mapping[str, int]) -> dict[str, Any]:
        """The tokens round a text. With a tokenizer.json, `add_bos_token` has no say."""
        roles = ["cls", "sep"]
        if self.tokenizer_class is not BERT:
            asked = {} if TOKENIZER_FILE in self.files else self.settings
            roles = [role if asked.get(f"add_{role}_token") else "" for role in ("bos", "eos")]
        first, last = (self.spellings.get(f"{role}_token") for role in roles)
        before, after = (
            [{"SpecialToken": {"id": x, "type_id": 0}}] if x else [] for x in (first, last)
        )
        a, b = ([*before, {"Sequence": {"id": x, "type_id": 0}}, *after] for x in "AB")
        tokens = {x: {"id": x, "ids": [ids[x]], "tokens": [x]} for x in (first, last) if x}
        return {"type": "TemplateProcessing", "single": a, "pair": a + b, "special_tokens": tokens}

    def _from_vocabulary(self) -> dict[str, Any]:
        if self.tokenizer_class is LLAMA:
            return _from_sentencepiece(self.files["tokenizer.model"])
        if self.tokenizer_class is BERT:
            pieces = self._lines("vocab.txt")
            model: dict[str, Any] = {"vocab": {x.rstrip(): i for i, x in enumerate(pieces)}}
        else:
            merges = [x for x in self._lines("merges.txt") if x and not x.startswith("#version")]
            model = {"vocab": dict(self.parse("vocab.json")), "merges": merges}
        return {"version": "1.0", "model": model}

    def _lines(self, name: str) -> list[str]:
        # Not splitlines: a token may hold U+2028 and its like.
        text = self.files[name].decode("utf-8-sig").replace("\r\n", "\n")
        return text.removesuffix("\n").split("\n")

    def for_export(self, config: Mapping[str, Any], eos_token: str | None) -> dict[str, bytes]:
        """The files, changed only where they would give another tokenizer beside this config."""
        files, kind, changes = dict(self.files), self.tokenizer_class, {}
        name, described = self.settings.get("tokenizer_class"), files.get(TOKENIZER_FILE, b"")
        model_type = config.get("model_type")
        read_back = TokenizerFiles(files, self.where, config).tokenizer_class
        if not name or {read_back, auto_class(name, model_type, described)} != {kind}:
            changes["tokenizer_class"] = name = kind.name
        chosen = auto_class(name, model_type, described)
        if chosen is GENERIC and kind is not GENERIC:
            files[TOKENIZER_FILE] = json.dumps(self.description(), ensure_ascii=False).encode()
            changes |= {"tokenizer_class": GENERIC.name, **self.spellings}
        elif chosen is not kind:
            _log.warning(
                "beside a %s model, transformers' AutoTokenizer splits text as %s does; for this "
                "tokenizer's own ids, open the folder with %s.from_pretrained",
                *(model_type, chosen.name, kind.name),
            )
        if eos_token:
            changes["eos_token"] = eos_token
        if changes:
            files[TOKENIZER_SETTINGS] = as_json({**self.settings, **changes})
        return files


def _token(file: JsonObject, key: str, value: object) -> Token:
    token = {"content": value} if isinstance(value, str) else value
    if not (isinstance(token, dict) and isinstance(token.get("content"), str)):
        raise ValueError(
            f"{file.where}: {key} holds {brief(value)}, expected a token: a string, or an object "
            "with one as its content"
        )
    return token


def _tokens(file: JsonObject, key: str) -> list[Token]:
    values = file.get(key)
    return [_token(file, key, value) for value in values] if isinstance(values, list) else []


def _complete(token: Token) -> Token:
    flags = {"normalized": not token.get("special")} | token
    return {"content": token["content"], **{flag: bool(flags.get(flag)) for flag in _FLAGS}}


def _numbered(tokens: list[Token], vocabulary: Any) -> list[Token]:
    """As the library numbers them: new ones follow the vocabulary, whatever ids the files say."""
    ids = (
        vocabulary if isinstance(vocabulary, dict) else {x[0]: i for i, x in enumerate(vocabulary)}
    )
    numbered, following = [], len(vocabulary)
    for token in tokens:
        numbered.append({"id": ids.get(token["content"], following), **token})
        following = max(following, numbered[-1]["id"] + 1)
    return numbered


def _from_sentencepiece(data: bytes) -> dict[str, Any]:
    """Any two pieces merge that spell a third, and the one with the lowest id comes first."""
    import_extra("google.protobuf", "hf")
    proto = import_extra("sentencepiece.sentencepiece_model_pb2", "hf").ModelProto.FromString(data)
    if proto.trainer_spec.model_type != proto.trainer_spec.BPE:
        raise LookupError("it is no BPE model, which LlamaTokenizer needs")
    ids = {piece.piece: i for i, piece in enumerate(proto.pieces)}
    added = [
        {"content": piece.piece, "special": piece.type == piece.CONTROL, "normalized": False}
        for piece in proto.pieces
        if piece.type in (piece.CONTROL, piece.USER_DEFINED)
    ]
    cuts = ((whole[:cut], whole[cut:]) for whole in ids for cut in range(1, len(whole)))
    special = {token["content"] for token in added if token["special"]}
    merges = [(a, b) for a, b in cuts if a in ids and b in ids and a + b not in special]
    return {"version": "1.0", "added_tokens": added, "model": {"vocab": ids, "merges": merges}}
