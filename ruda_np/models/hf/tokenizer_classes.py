"""transformers' tokenizer classes, and which of them AutoTokenizer takes for a folder.

A class keeps the vocabulary of tokenizer.json, but has its own way to normalise, split and decode.
Those are given here in the format of tokenizer.json.
"""

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from ruda_np.common.json_files import JsonObject

_END = "<|endoftext|>"
_NFC = {"type": "NFC"}
_PLAIN_BPE = {
    "type": "BPE",
    **dict.fromkeys(("dropout", "unk_token", "continuing_subword_prefix", "end_of_word_suffix")),
    **dict.fromkeys(("fuse_unk", "byte_fallback", "ignore_merges"), False),
}


@dataclass(frozen=True, eq=False)
class TokenizerClass:
    name: str
    pipeline: Callable[[JsonObject], dict[str, Any]] | None = None
    """From the settings, the parts that replace those of tokenizer.json."""

    vocabulary_files: tuple[str, ...] = ()
    """What it reads where there is no tokenizer.json."""

    named_tokens: Mapping[str, str] = field(default_factory=dict)
    """The defaults of `eos_token` and its like."""


def _flag(settings: JsonObject, key: str, default: bool | None = False) -> bool | None:
    if (value := settings.get(key)) is not None and not isinstance(value, bool):
        raise settings.refusal(key, "true, false or null")
    return default if value is None else value


def _byte_level(settings: JsonObject, normalizer: Any = None, words: str = "") -> dict[str, Any]:
    """Byte-level BPE (Radford et al., 2019). Without a pattern of `words`, GPT-2's serves."""
    to_bytes = {
        "type": "ByteLevel",
        "add_prefix_space": _flag(settings, "add_prefix_space"),
        "trim_offsets": False,
        "use_regex": not words,
    }
    split = {"type": "Split", "pattern": {"Regex": words}, "behavior": "Isolated", "invert": False}
    both = {"type": "Sequence", "pretokenizers": [split, to_bytes]}
    return {
        "normalizer": normalizer,
        "pre_tokenizer": both if words else to_bytes,
        "decoder": to_bytes,
        "model": _PLAIN_BPE,
    }


def _qwen(name: str, letters: str) -> TokenizerClass:
    words = (
        r"(?i:'s|'t|'re|'ve|'m|'ll|'d)",
        rf"[^\r\n\p{{L}}\p{{N}}]?[{letters}]+",
        r"\p{N}",
        rf" ?[^\s{letters}\p{{N}}]+[\r\n]*",
        r"\s*[\r\n]+|\s+(?!\S)|\s+",
    )
    pipeline = functools.partial(_byte_level, normalizer=_NFC, words="|".join(words))
    named = dict.fromkeys(("eos_token", "unk_token", "pad_token"), _END)
    return TokenizerClass(name, pipeline, GPT2.vocabulary_files, named)


def _llama(settings: JsonObject) -> dict[str, Any]:
    """SentencePiece's BPE (Kudo and Richardson, arXiv:1808.06226), with ▁ for a space."""
    prefixed = _flag(settings, "add_prefix_space", True)
    # Only the legacy form puts a space after each special token too.
    scheme = "never" if not prefixed else "always" if _flag(settings, "legacy") else "first"
    decoders = [
        {"type": "Replace", "pattern": {"String": "▁"}, "content": " "},
        {"type": "ByteFallback"},
        {"type": "Fuse"},
        {"type": "Strip", "content": " ", "start": int(bool(prefixed)), "stop": 0},
    ]
    spaces = {"type": "Metaspace", "replacement": "▁", "prepend_scheme": scheme, "split": False}
    return {
        "normalizer": None,
        "pre_tokenizer": spaces,
        "decoder": {"type": "Sequence", "decoders": decoders},
        "model": _PLAIN_BPE | {"fuse_unk": True, "byte_fallback": True},
    }


def _bert(settings: JsonObject) -> dict[str, Any]:
    """WordPiece (Wu et al., arXiv:1609.08144)."""
    return {
        "normalizer": {
            "type": "BertNormalizer",
            "clean_text": True,
            "handle_chinese_chars": _flag(settings, "tokenize_chinese_chars", True),
            "strip_accents": _flag(settings, "strip_accents", None),
            "lowercase": _flag(settings, "do_lower_case", True),
        },
        "pre_tokenizer": {"type": "BertPreTokenizer"},
        "decoder": {"type": "WordPiece", "prefix": "##", "cleanup": True},
        "model": {
            "type": "WordPiece",
            "unk_token": settings.get("unk_token"),
            "continuing_subword_prefix": "##",
            "max_input_chars_per_word": 100,
        },
    }


GENERIC = TokenizerClass("PreTrainedTokenizerFast")
"""Takes tokenizer.json as it is. It stands in for every class that is not here."""

GPT2 = TokenizerClass(
    "GPT2Tokenizer",
    _byte_level,
    ("vocab.json", "merges.txt"),
    dict.fromkeys(("bos_token", "eos_token", "unk_token"), _END),
)
NEOX = TokenizerClass(
    "GPTNeoXTokenizer",
    functools.partial(_byte_level, normalizer=_NFC),
    GPT2.vocabulary_files,
    {**GPT2.named_tokens, "pad_token": "<|padding|>"},
)
QWEN2 = _qwen("Qwen2Tokenizer", r"\p{L}")
QWEN3_5 = _qwen("Qwen3_5Tokenizer", r"\p{L}\p{M}")
LLAMA = TokenizerClass(
    "LlamaTokenizer",
    _llama,
    ("tokenizer.model",),
    {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"},
)
BERT = TokenizerClass(
    "BertTokenizer",
    _bert,
    ("vocab.txt",),
    {f"{role}_token": f"[{role.upper()}]" for role in ("unk", "sep", "pad", "cls", "mask")},
)

_BY_NAME = {each.name: each for each in (GPT2, NEOX, QWEN2, QWEN3_5, LLAMA, BERT)} | {
    "DistilBertTokenizer": BERT,
    "ElectraTokenizer": BERT,
}
# The class of a model type whose folder names none.
_USUAL = {
    "bert": BERT,
    "distilbert": BERT,
    "gpt2": GPT2,
    "gpt_neox": NEOX,
    "mamba2": NEOX,
    "qwen3": QWEN2,
    "qwen3_5_text": QWEN3_5,
    "qwen3_moe": QWEN2,
    "qwen3_next": QWEN2,
}
# The class of a model type whatever its folder names.
_FORCED = {
    "mistral": GENERIC,
    "mixtral": GENERIC,
    "olmo_hybrid": GENERIC,
    "phi3": GENERIC,
    "qwen2": QWEN2,
    "qwen3_5": QWEN3_5,
    "qwen3_5_moe": QWEN3_5,
    "qwen3_5_moe_text": QWEN3_5,
}


def named_class(name: object, tokenizer_json: bytes) -> TokenizerClass:
    found = _BY_NAME.get(str(name).removesuffix("Fast"), GENERIC)
    # Some folders with Llama 3's tokenizer name Llama 2's class.
    return GENERIC if found is LLAMA and b'"ByteLevel"' in tokenizer_json else found


def auto_class(name: object, model_type: object, tokenizer_json: bytes) -> TokenizerClass:
    """AutoTokenizer's choice, from the `tokenizer_class` that a folder names, if any."""
    if forced := _FORCED.get(str(model_type)):
        return forced
    return named_class(name, tokenizer_json) if name else _USUAL.get(str(model_type), GENERIC)
