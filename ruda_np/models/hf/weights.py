"""A model's weights as whole matrices, however they are sharded or adapted."""

import dataclasses
from collections.abc import Iterator
from typing import Any

import numpy as np

from ruda_np import nn
from ruda_np.autograd import Parameter
from ruda_np.autograd.seeds import get_random_state, set_random_state
from ruda_np.backend import DTypeLike, HostArray, Shape, host_backend, to_host, work_dtype
from ruda_np.backend.lookup import exact_if_possible
from ruda_np.comm import Communicator, placement_of
from ruda_np.common.checks import listing
from ruda_np.models.configs import Config, DecoderConfig
from ruda_np.models.decoder import Decoder
from ruda_np.models.encoder import Encoder

Model = Decoder | Encoder

TOKEN_TABLE = "model.embed_tokens.weight"
HEAD = "lm_head.weight"


def build(config: Config, dtype: DTypeLike = "float32", device: str = "cpu") -> Model:
    if isinstance(config, DecoderConfig):
        return Decoder(config, dtype=dtype, device=device)
    return Encoder(config, dtype=dtype, device=device)


def build_aside(config: Config, dtype: DTypeLike = "float32") -> Any:
    """A model to look at, which leaves the random state as it was."""
    random_state = get_random_state()
    model = build(config, dtype)
    set_random_state(random_state)
    return model


def check_model(model: object) -> None:
    if not isinstance(model, Model):
        raise ValueError(
            f"the model has type {type(model).__name__}, expected a Decoder or an Encoder; "
            "checkpoint.save takes any Module"
        )


def true_config(model: Model) -> Config:
    """The model's config, with the tie as it now is. Any other change of parameters is refused."""
    config: Config = model.config
    shapes = MergedWeights(model).shapes()
    if isinstance(model, Decoder):
        config = dataclasses.replace(model.config, tie_word_embeddings=HEAD not in shapes)
    described = MergedWeights(build_aside(config)).shapes()
    if changed := sorted({name for name, _ in described.items() ^ shapes.items()}):
        raise ValueError(
            f"the model differs from its config in {listing(changed)}, so it cannot be rebuilt "
            "from it; checkpoint.save takes any Module"
        )
    return config


def ranks_of(model: nn.Module) -> Communicator:
    """All the ranks that hold a part of the model, in any replica."""
    groups = (placement_of(parameter)._holders for parameter in model.parameters())
    return max(groups, key=lambda group: group.size)


def whole(parameter: Parameter) -> HostArray:
    """All of a parameter, on the host. Collective if it is sharded."""
    if parameter.placement:
        return to_host(parameter.placement.gather(parameter.data))
    return parameter._flat_source()(0, parameter.size).reshape(parameter.shape)


def adapted_layers(model: nn.Module) -> Iterator[tuple[str, Any]]:
    """The LoRA layers, dense or tensor-parallel, by path."""
    return ((path, layer) for path, layer in model.named_modules() if hasattr(layer, "lora_a"))


class MergedWeights:
    """The parameters of the model as it was built: LoRA's product is added to its base."""

    def __init__(self, model: nn.Module) -> None:
        self._adapters = {f"{path}.weight": layer for path, layer in adapted_layers(model)}
        self.parameters = {
            name: parameter
            for name, parameter in model.named_parameters()
            if not name.endswith((".lora_a", ".lora_b"))
        }

    def shapes(self) -> dict[str, Shape]:
        return {name: placement_of(each).shape for name, each in self.parameters.items()}

    def is_adapted(self, name: str) -> bool:
        return name in self._adapters

    def read(self, name: str) -> HostArray:
        weight = whole(self.parameters[name])
        if layer := self._adapters.get(name):
            a, b = whole(layer.lora_a), whole(layer.lora_b)
            dtype = work_dtype(weight.dtype, a.dtype)
            backend = exact_if_possible(host_backend())
            change = backend.matmul(a.astype(dtype), b.astype(dtype)) * layer.scale
            return np.add(weight.astype(dtype), change.T if layer.layout == "out_in" else change)
        return weight
