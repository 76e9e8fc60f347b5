"""A PEFT LoRA adapter's files, added to the stored weights of its base model as those are read.

LoRA (Hu et al., arXiv:2106.09685) scales its product by alpha / r, and rank-stabilised LoRA
(Kalajdzievski, arXiv:2312.03732) by alpha / √r.
"""

import functools
import math
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ruda_np.backend import HostArray, host_backend
from ruda_np.backend.lookup import exact_if_possible
from ruda_np.common.checks import brief, listing
from ruda_np.common.fields import MAX_SIZE, POSITIVE
from ruda_np.common.json_files import JsonObject
from ruda_np.common.safetensors import TensorEntry
from ruda_np.models.configs import Config, DecoderConfig
from ruda_np.models.hf.architectures.base import Architecture
from ruda_np.models.hf.origin import has_file
from ruda_np.models.hf.weight_files import check_weight, open_file
from ruda_np.models.hf.weights import HEAD

ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_WEIGHTS = "adapter_model.safetensors"
BASE_KEY = "base_model_name_or_path"

_FACTOR_NAME = re.compile(r"base_model\.model\.(.+)\.lora_[AB]\.weight")
_READ_ELSEWHERE = (BASE_KEY, "revision", "rank_pattern", "alpha_pattern")
_DEFAULTS = {"r": 8, "lora_alpha": 8, "use_rslora": False}
_SUPPORTED: Mapping[str, list[Any]] = {
    "peft_type": ["LORA"],
    "use_rslora": [False, True],
    "bias": ["none"],
    # The other ways to start an adapter change the weights of its base too.
    "init_lora_weights": [True, False, "gaussian", "eva", "orthogonal"],
}
# These steer only training, or say which layers have an adapter, which the stored names tell.
_WITHOUT_EFFECT = (
    "auto_mapping",
    "ensure_weight_tying",
    "eva_config",
    "exclude_modules",
    "fan_in_fan_out",
    "inference_mode",
    "layers_pattern",
    "layers_to_transform",
    "lora_dropout",
    "megatron_core",
    "peft_version",
    "qalora_group_size",
    "target_modules",
    "task_type",
)


@dataclass(frozen=True)
class _AdaptedMatrix(TensorEntry):
    """base + scale·b·a, with the product transposed if the base is stored [in, out]."""

    base: TensorEntry
    a: TensorEntry
    b: TensorEntry
    scale: float
    transposed: bool

    @functools.cached_property
    def _factors(self) -> tuple[HostArray, HostArray]:
        a, b = (x.read(0, x.size).astype(float).reshape(x.shape) for x in (self.a, self.b))
        return (self.scale * a.T, b.T) if self.transposed else (self.scale * b, a)

    def read(self, start: int, stop: int) -> HostArray:
        (left, right), width = self._factors, self.shape[1]
        backend = exact_if_possible(host_backend())
        rows = backend.matmul(left[start // width : math.ceil(stop / width)], right)
        change = rows.reshape(-1)[start % width :][: stop - start]
        return self.base.read(start, stop).astype(float) + change


def read_adapter_config(folder: Path) -> JsonObject:
    """PEFT turns on each variant of LoRA by a key of its own, so any unknown key must be off."""
    settings = JsonObject.read(folder / ADAPTER_CONFIG).over(_DEFAULTS)
    for key, values in _SUPPORTED.items():
        settings.require(key, *values)
    known = {*_READ_ELSEWHERE, *_DEFAULTS, *_SUPPORTED, *_WITHOUT_EFFECT}
    for key in settings:
        if settings[key] and key not in known:
            raise settings.refusal(key, "plain LoRA; merge this adapter with PEFT first")
    return settings


def with_adapter(
    tensors: Mapping[str, TensorEntry],
    folder: Path,
    architecture: Architecture[Any],
    config: Config,
) -> dict[str, TensorEntry]:
    """The base model's tensors, which are under their usual names, with the adapter merged in."""
    settings, path = read_adapter_config(folder), folder / ADAPTER_WEIGHTS
    if not has_file(path):
        raise FileNotFoundError(
            f"{folder} has no {ADAPTER_WEIGHTS}; weights in another format, such as "
            "adapter_model.bin, must be converted to safetensors first"
        )
    stored, merged = open_file(path), dict(tensors)
    matches = {name: _FACTOR_NAME.fullmatch(name) for name in stored}
    if others := [name for name, match in matches.items() if not match]:
        raise ValueError(
            f"{path} holds {listing(others)}, expected only the LoRA factors of linear layers; "
            "merge this adapter with PEFT first"
        )
    in_out = isinstance(config, DecoderConfig) and config.weight_layout == "in_out"
    for module in dict.fromkeys(match[1] for match in matches.values() if match):
        name = architecture.usual_name(f"{module}.weight")
        if name not in merged or len(merged[name].shape) != 2:
            raise ValueError(f"{path} adapts {brief(module)}, which is no matrix of its base model")
        base, transposed = merged[name], in_out and name != HEAD
        outputs, inputs = base.shape[::-1] if transposed else base.shape
        rank, scale = _rank_and_scale(settings, module)
        factors = []
        for letter, shape in (("A", (rank, inputs)), ("B", (outputs, rank))):
            factor = f"base_model.model.{module}.lora_{letter}.weight"
            if factor not in stored:
                raise ValueError(f"{path} lacks {brief(factor)}")
            check_weight(stored[factor], shape, f"{ADAPTER_CONFIG} with its base model")
            factors.append(stored[factor])
        a, b = factors
        where = base.name, base.shape, base.code, base.file, base.offset
        merged[name] = _AdaptedMatrix(*where, base, a, b, scale, transposed)
    return merged


def _rank_and_scale(settings: JsonObject, module: str) -> tuple[int, float]:
    ranks, key = _setting_for(module, settings, "rank_pattern", "r")
    rank = ranks.integer(key, 1, MAX_SIZE)
    alphas, key = _setting_for(module, settings, "alpha_pattern", "lora_alpha")
    return rank, alphas.value(key, POSITIVE) / (math.sqrt(rank) if settings["use_rslora"] else rank)


def _setting_for(module: str, settings: JsonObject, table: str, key: str) -> tuple[JsonObject, str]:
    """Where a module's value is: under the table's first pattern to match, or else at `key`."""
    patterns = settings.section(table)
    for pattern in patterns:
        try:
            if re.fullmatch(rf"(.*\.)?({pattern})", module):
                return patterns, pattern
        except re.error:
            raise settings.refusal(table, "regular expressions as its keys") from None
    return settings, key
