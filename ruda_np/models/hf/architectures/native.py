"""Our own model_type, for a decoder that transformers has no class for, such as a student."""

import dataclasses
import logging
from collections.abc import Collection
from importlib import resources
from typing import Any, ClassVar

from ruda_np import nn
from ruda_np.common.checks import brief, listing
from ruda_np.common.json_files import JsonObject
from ruda_np.models.configs import BUILT_IN_MIXERS, DecoderConfig
from ruda_np.models.hf.architectures.base import Architecture, Table
from ruda_np.models.rope_scaling import RopeScaling

_log = logging.getLogger("ruda_np")

_FORMAT_VERSION = 1
_DESCRIPTIVE_KEYS = (
    *("model_type", "architectures", "auto_map", "dtype", "torch_dtype", "mixer_modules"),
    *("transformers_version", "use_cache"),  # from transformers, if it has saved the model again
)
_CLASSES = {
    "AutoConfig": "configuration_ruda_np.RudaNpConfig",
    "AutoModel": "modeling_ruda_np.RudaNpModel",
    "AutoModelForCausalLM": "modeling_ruda_np.RudaNpForCausalLM",
}
# Left out at their defaults, so that a model which does not use them has the file it always had.
_OPTIONAL_FIELDS = (
    "global_layers",
    "has_mlp",
    "has_shared_expert",
    "linear_allow_neg_eigval",
    "linear_norm_eps",
    "mixer_options",
    "nope_layers",
    "post_norm_layers",
    "qk_norm_across_heads",
    "residual_in_fp32",
    "sliding_window",
    "train_padding_row",
)


class Native(Architecture[DecoderConfig]):
    """config.json holds the fields of DecoderConfig, and weights have their parameters' names.

    `mixer_modules` says where a user's mixers were defined. It serves only a message: no code that
    a file names is imported. The PyTorch code in `exported` is data, which only transformers runs.
    """

    config_type = DecoderConfig
    model_type = "ruda_np"
    class_name = "Decoder"
    defaults: ClassVar[Table] = dataclasses.asdict(DecoderConfig())
    supported: ClassVar[Table] = {"format_version": [_FORMAT_VERSION]}

    def derive(self, settings: JsonObject, tensors: Collection[str] | None) -> dict[str, Any]:
        _refuse_unknown(settings, [*self.defaults, *self.supported, *_DESCRIPTIVE_KEYS])
        _require_mixers(settings)
        if settings["rope_scaling"] is None:
            return {}
        scaling = settings.section("rope_scaling").over({"rope_type": None, "factor": None})
        _refuse_unknown(scaling, [field.name for field in dataclasses.fields(RopeScaling)])
        return {"rope_scaling": RopeScaling(**scaling)}

    def write(self, config: DecoderConfig) -> dict[str, Any]:
        written = {**super().write(config), **dataclasses.asdict(config)}
        for field in _OPTIONAL_FIELDS:
            if written[field] == self.defaults[field]:
                del written[field]
        modules = {name: nn.registered_mixers()[name].__module__ for name in config.layer_types}
        if foreign := {name: at for name, at in modules.items() if not at.startswith("ruda_np.")}:
            written["mixer_modules"] = foreign
        if not _users_mixers(config):
            written |= {"architectures": ["RudaNpForCausalLM"], "auto_map": _CLASSES}
        return {**written, "format_version": _FORMAT_VERSION}

    def code_files(self, config: DecoderConfig) -> dict[str, bytes]:
        if mixers := _users_mixers(config):
            _log.warning(
                "transformers cannot open this export, as there is no PyTorch code for %s; "
                "models.load opens it",
                listing(mixers),
            )
            return {}
        files = (resources.files(__package__) / "exported").iterdir()
        return {file.name: file.read_bytes() for file in files if file.name.endswith("_ruda_np.py")}


def _users_mixers(config: DecoderConfig) -> list[str]:
    return sorted(set(config.layer_types) - set(BUILT_IN_MIXERS))


def _require_mixers(settings: JsonObject) -> None:
    names, modules = settings["layer_types"], settings.get("mixer_modules")
    if not isinstance(names, list) or not isinstance(modules, dict):
        return
    for name, module in modules.items():
        if name in names and name not in nn.registered_mixers():
            remedy = f"import {brief(module)}, which registered it"
            if module == "__main__":
                remedy = "define it as the script that saved the model did, or import that script"
            raise ValueError(
                f"{settings.where}: the mixer {brief(name)} is not registered; before loading the "
                f"model in Python, {remedy}"
            )


def _refuse_unknown(settings: JsonObject, known: Collection[str]) -> None:
    for key in settings:
        if key not in known:
            raise settings.refusal(key, "no such setting; was it written by a newer ruda_np?")
