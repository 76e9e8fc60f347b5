"""The architectures that are read and written. They share the decoder or the encoder."""

from typing import Any

from ruda_np.common.json_files import JsonObject, as_json
from ruda_np.models.configs import Config, fields_in_use
from ruda_np.models.hf.architectures.base import Architecture
from ruda_np.models.hf.architectures.bert import Bert
from ruda_np.models.hf.architectures.gpt2 import Gpt2
from ruda_np.models.hf.architectures.llama import Llama, Mistral, Qwen2, Qwen3, SmolLM3
from ruda_np.models.hf.architectures.mamba2 import Mamba2
from ruda_np.models.hf.architectures.native import Native
from ruda_np.models.hf.architectures.olmo_hybrid import OlmoHybrid
from ruda_np.models.hf.architectures.qwen3_5 import Qwen35, text_part
from ruda_np.models.hf.architectures.qwen3_next import Qwen3Next
from ruda_np.models.hf.architectures.qwen_moe import Qwen3Moe, Qwen35Moe

_ALL: list[Architecture[Any]] = [
    Llama(),
    Qwen2(),
    Qwen3(),
    Qwen35(),
    Qwen3Next(),
    Qwen35Moe(),
    Qwen3Moe(),
    Mistral(),
    SmolLM3(),
    OlmoHybrid(),
    Mamba2(),
    Gpt2(),
    Bert(),
    Native(),
]
_MULTIMODAL_QWENS = ("qwen3_5", "qwen3_5_moe")

# Keys that `write` states in its own way, or that would be untrue of a folder that we save.
_NOT_CARRIED = (
    "_name_or_path",
    "auto_map",
    "dtype",
    "mixer_modules",
    "mixer_options",
    "torch_dtype",
    "transformers_version",
    "partial_rotary_factor",
    "rope_parameters",
    "rope_scaling",
    "rope_theta",
    # With it, transformers 5.27 divides a Mamba-2's out_proj again each time that it loads one.
    "rescale_prenorm_residual",
)


def architecture_of(file: JsonObject) -> tuple[Architecture[Any], JsonObject]:
    """The architecture that a config.json names, and the settings that are its own."""
    settings = text_part(file) if file.get("model_type") in _MULTIMODAL_QWENS else file
    for architecture in _ALL:
        if architecture.model_type == settings.get("model_type"):
            return architecture, settings
    known = sorted([*_MULTIMODAL_QWENS, *(architecture.model_type for architecture in _ALL)])
    raise file.refusal("model_type", f"one of {', '.join(known)}")


def describe(config: Config, origin: JsonObject | None) -> tuple[Architecture[Any], dict[str, Any]]:
    """The architecture to save a model as, and its config.json.

    That is the first one whose file reads back as the same config. The architecture that the model
    was loaded as goes first, with the keys of its file that mean nothing to us, such as labels.
    """
    candidates: list[tuple[Architecture[Any], dict[str, Any]]] = [(each, {}) for each in _ALL]
    if origin is not None:
        carried = {key: value for key, value in origin.items() if key not in _NOT_CARRIED}
        candidates.insert(0, (architecture_of(origin)[0], carried))
    for architecture, carried in candidates:
        if isinstance(config, architecture.config_type):
            written = {**carried, **architecture.write(config)}
            if _reads_back(architecture, written, config):
                return architecture, written
    raise ValueError(f"no model_type can describe {config}")


def _reads_back(architecture: Architecture[Any], written: dict[str, Any], config: Config) -> bool:
    try:
        again = architecture.read(JsonObject.parse(as_json(written), "config.json"))
    except ValueError:
        return False
    return fields_in_use(again) == fields_in_use(config)
