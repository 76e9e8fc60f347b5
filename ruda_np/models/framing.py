"""How a document starts and ends: the one place that training, generation and export ask."""

import dataclasses
from collections.abc import Mapping
from typing import Any, NamedTuple, Self

import numpy as np

from ruda_np.backend import HostArray
from ruda_np.common.json_files import JsonObject, as_json
from ruda_np.models.base import Transformer
from ruda_np.models.decoder import Decoder
from ruda_np.models.hf.origin import GENERATION_FILE
from ruda_np.models.tokenization import Tokenizer


class Framing(NamedTuple):
    """A document is its text between these two, each of them once."""

    start: int | None
    end: int | None

    @classmethod
    def of(cls, tokenizer: Tokenizer) -> Self:
        return cls(tokenizer.bos_id, tokenizer.eos_id)

    @property
    def opener(self) -> int | None:
        """What a text with no prompt follows if there is no start token: another one's end.

        A prompt follows nothing then, so training has to begin documents in both ways.
        """
        return self.end if self.start is None else None

    def started(self, ids: HostArray) -> HostArray:
        is_done = self.start is None or (len(ids) and ids[0] == self.start)
        return ids if is_done else np.concatenate([[self.start], ids])

    def ended(self, ids: HostArray) -> HostArray:
        is_done = self.end is None or (len(ids) and ids[-1] == self.end)
        return ids if is_done else np.concatenate([ids, [self.end]])

    def prompt(self, ids: HostArray) -> HostArray:
        return self.started(ids) if len(ids) or self.opener is None else np.array([self.opener])

    def document_starts(self, ids: HostArray, *, after: int | None) -> HostArray:
        """In a stream of ids that follows the token `after`, or nothing."""
        starts = np.concatenate([[after is None or after == self.end], ids[:-1] == self.end])
        if self.start == self.end:  # then only the second of two is a start
            starts[after is None :] &= ids[after is None :] == self.start
        return np.flatnonzero(starts)


def end_tokens(model: Decoder) -> list[int]:
    """Those that transformers stops at, and the one that ends the documents of training."""
    own = model.tokenizer.eos_id if model.tokenizer else None
    return _ids([*_declared_ends(model), own])


def add_end_token(model: Decoder, token: int) -> None:
    """Make generation stop there too, also in an export."""
    if token in (ends := end_tokens(model)):
        return
    if origin := model._origin:
        settings = {**_generation_settings(model), "eos_token_id": [*ends, token]}
        files = {**origin.other_files, GENERATION_FILE: as_json(settings)}
        model._origin = dataclasses.replace(origin, other_files=files)
    else:
        model.config = dataclasses.replace(model.config, eos_token_id=(*ends, token))


def generation_files(model: Transformer) -> dict[str, bytes]:
    """transformers starts and stops by this file and never asks the tokenizer, so fill its gaps."""
    if not isinstance(model, Decoder) or not model.tokenizer:
        return {}
    settings, missing = _generation_settings(model), dict[str, Any]()
    if (ends := end_tokens(model)) != _declared_ends(model):
        missing["eos_token_id"] = ends if len(ends) > 1 else ends[0]
    if settings.get("bos_token_id") is None:
        start = Framing.of(model.tokenizer).prompt(np.zeros(0, np.int64)).tolist()
        missing |= {"bos_token_id": start[0]} if start else {}
    return {GENERATION_FILE: as_json({**settings, **missing})} if missing else {}


def _generation_settings(model: Decoder) -> Mapping[str, Any]:
    """Without the file, the config's tokens serve."""
    files = model._origin.other_files if model._origin else {}
    if GENERATION_FILE in files:
        return JsonObject.parse(files[GENERATION_FILE], GENERATION_FILE)
    tokens = {
        key: getattr(model.config, key) for key in ("bos_token_id", "eos_token_id", "pad_token_id")
    }
    return {key: token for key, token in tokens.items() if token is not None}


def _declared_ends(model: Decoder) -> list[int]:
    ends = _generation_settings(model).get("eos_token_id")
    ends = model.config.eos_token_id if ends is None else ends
    return _ids(ends if isinstance(ends, list | tuple) else [ends])


def _ids(values: Any) -> list[int]:
    return list(dict.fromkeys(value for value in values if type(value) is int))
