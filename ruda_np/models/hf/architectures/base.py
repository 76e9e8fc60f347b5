"""What tells one Hugging Face architecture from another: config keys and weight names."""

import re
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any, ClassVar, Generic, TypeVar

from ruda_np.autograd import Parameter
from ruda_np.backend import Shape
from ruda_np.common.fields import FieldError
from ruda_np.common.json_files import JsonObject
from ruda_np.common.safetensors import TensorEntry
from ruda_np.models.configs import DecoderConfig, EncoderConfig
from ruda_np.models.hf.parts import Part

ConfigType = TypeVar("ConfigType", DecoderConfig, EncoderConfig)
Table = Mapping[str, Any]
Renamings = Sequence[tuple[str, str]]
Refills = Mapping[str, Callable[[Parameter], object]]

_REFUSED_EVERYWHERE: Table = {
    "quantization_config": [None],
    "add_cross_attention": [False],
    "is_encoder_decoder": [False],
    "pruned_heads": [{}, None],
    "per_layer_config": [None, {}],
    "attention_chunk_size": [None],
    # It has transformers read the weights from a file of another name.
    "transformers_weights": [None],
}


class Architecture(Generic[ConfigType]):
    """Mostly tables. A subclass overrides a method only for what a table cannot say."""

    config_type: type[ConfigType]
    model_type: ClassVar[str]
    class_name: ClassVar[str]

    defaults: ClassVar[Table] = {}
    """The keys of config.json that are read, each with transformers' value for a missing one."""

    fields: ClassVar[Mapping[str, Sequence[str]]] = {}
    """The config fields that a key sets, where that is not just the field of the same name."""

    traits: ClassVar[Table] = {}
    """Config fields that the architecture fixes."""

    supported: ClassVar[Table] = {}
    """Keys that would change the maths, and the values of them that we compute."""

    names: ClassVar[Renamings] = ()
    """Patterns that turn a parameter's name into the stored one."""

    other_spellings: ClassVar[Renamings] = ()
    """Patterns that turn a stored name into its usual spelling."""

    derived_buffers: ClassVar[str] = r"\.rotary_emb\.inv_freq$"
    """Stored tensors that hold nothing learned."""

    foreign_weights: ClassVar[str | None] = None
    """Stored weights of other parts, such as a vision tower, which are skipped with a notice."""

    def read(self, file: JsonObject, tensors: Collection[str] | None = None) -> ConfigType:
        """The config that a config.json describes. `tensors` names the stored weights."""
        causal = self.config_type is DecoderConfig
        refused = {**_REFUSED_EVERYWHERE, "is_causal": [causal], **self.supported}
        for key, values in refused.items():
            file.require(key, *values)
        settings = file.over(self.defaults)
        keys = {field: key for key in self.defaults for field in self.fields.get(key, [key])}
        values = {field: settings[key] for field, key in keys.items()}
        try:
            return self.config_type(**{**values, **self.traits, **self.derive(settings, tensors)})
        except FieldError as error:
            key = keys.get(error.field, error.field)
            if key not in settings:
                raise ValueError(f"{settings.where}: {error}") from None
            raise settings.refusal(key, error.expected) from None

    def derive(self, settings: JsonObject, tensors: Collection[str] | None) -> dict[str, Any]:
        """The config fields that are no plain copy of a key."""
        return {}

    def write(self, config: ConfigType) -> dict[str, Any]:
        """The config.json for a config. It is right only if `read` gives that config back."""
        keys = {key: field for key in self.defaults for field in self.fields.get(key, [key])}
        values = {key: getattr(config, field) for key, field in keys.items()}
        return {"model_type": self.model_type, "architectures": [self.class_name], **values}

    def initialize(self, model: Any, file: JsonObject) -> None:
        """Start a new model's weights as transformers does, where our layers do otherwise."""
        refills = self.refills(file, model.config)
        for name, parameter in model.named_parameters():
            for ending, refill in refills.items():
                if name.endswith(ending):
                    refill(parameter)

    def refills(self, file: JsonObject, config: ConfigType) -> Refills:
        """What draws those weights anew, by the end of their names."""
        return {}

    def code_files(self, config: ConfigType) -> dict[str, bytes]:
        """The modelling code that transformers needs beside the weights, by file name."""
        return {}

    def usual_name(self, stored: str) -> str:
        return _renamed(stored, self.other_spellings)

    def stored_name(self, name: str, config: ConfigType) -> str:
        return _renamed(name, self.names)

    def parts(self, name: str, shape: Shape, config: ConfigType) -> Iterable[Part]:
        """Where a parameter is stored."""
        return [Part(self.stored_name(name, config), shape)]

    def parts_among(
        self, tensors: Mapping[str, TensorEntry], name: str, shape: Shape, config: ConfigType
    ) -> Iterable[Part]:
        """Where a parameter lies in these tensors, which others may have cut otherwise."""
        return self.parts(name, shape, config)


def _renamed(name: str, renamings: Renamings) -> str:
    for pattern, replacement in renamings:
        name = re.sub(pattern, replacement, name)
    return name
