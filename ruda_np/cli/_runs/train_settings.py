"""The settings of `train`, and those of them that `dpo` has too."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from ruda_np.cli._runs.setting_fields import (
    DEPTH,
    NAME,
    NAMES,
    PATH,
    POSITIVE,
    SHARE,
    WIDTH,
    declare,
    flag,
)
from ruda_np.cli._runs.settings import FROM_PRETRAINED, RunSettings


@dataclass(frozen=True)
class AdapterSettings(RunSettings):
    """Of a run that can start from a model, and train only adapters on it."""

    model: str | None = declare(
        None,
        "Model",
        "Fine-tune this: a hub name, a Hugging Face folder or a run folder.",
        PATH,
        fixed=True,
        shown="a new byte-level Gated DeltaNet",
        metavar="NAME",
    )
    lora_rank: int | None = declare(
        None, "Model", "Freeze --model and train LoRA adapters of this rank.", DEPTH, fixed=True
    )
    lora_alpha: float | None = declare(
        None,
        "Model",
        "Adapters are scaled by alpha / rank.",
        POSITIVE,
        fixed=True,
        shown="2 x rank",
    )
    lora_dropout: float = declare(
        0.0, "Model", "Dropout on the adapters' inputs.", SHARE, fixed=True
    )
    lora_target: tuple[str, ...] = declare(
        (),
        "Model",
        "Adapt the linear layers of this name, such as q_proj. May be repeated.",
        NAME,
        fixed=True,
        shown="all in the blocks",
        metavar="NAME",
    )

    def _check_together(self, given: Mapping[str, Any]) -> None:
        super()._check_together(given)
        _require(given, lora_rank="model", lora_alpha="lora_rank")
        _require(given, lora_dropout="lora_rank", lora_target="lora_rank")

    def _dependent_defaults(self) -> dict[str, Any]:
        own = {"lora_alpha": 2.0 * self.lora_rank} if self.lora_rank else {}
        return super()._dependent_defaults() | own


@dataclass(frozen=True)
class TrainSettings(AdapterSettings):
    command = "train"

    from_scratch: bool = declare(
        False, "Model", "Take only the architecture and tokenizer of --model.", fixed=True
    )
    tokenizer: str | None = declare(
        None,
        "Model",
        "Give a new model the tokenizer of this hub name or folder.",
        PATH,
        fixed=True,
        shown="bytes, or that of --model",
        metavar="NAME",
    )
    hidden_size: int | None = declare(
        None, "Model", "The width of the new model.", WIDTH, fixed=True, shown="128"
    )
    layers: int | None = declare(
        None, "Model", "Its depth, which --layer-types sets too.", DEPTH, fixed=True, shown="4"
    )
    layer_types: str | None = declare(
        None,
        "Model",
        "Its layers' mixers, such as kda,kda,mamba3,full_attention, repeated to fill --layers.",
        NAMES,
        fixed=True,
        shown="three linear_attention, then full_attention",
        metavar="LIST",
    )
    experts: int | None = declare(
        None, "Model", "Its MLPs become mixtures of this many experts.", DEPTH, fixed=True
    )
    experts_per_token: int | None = declare(
        None, "Model", "How many of them take each token.", DEPTH, fixed=True, shown="2"
    )

    @property
    def mixers(self) -> tuple[str, ...]:
        return tuple(self.layer_types.split(",")) if self.layer_types else ()

    @property
    def is_pretrained(self) -> bool:
        return self.model is not None and not self.from_scratch

    @property
    def frozen_setting(self) -> str | None:
        return "model" if self.lora_rank else None

    def _check_together(self, given: Mapping[str, Any]) -> None:
        super()._check_together(given)
        _require(given, from_scratch="model", experts_per_token="experts")
        if self.tokenizer and self.is_pretrained:
            raise ValueError(
                "--tokenizer is for a new model, and trained weights need their own; add "
                "--from-scratch, or leave it out"
            )
        excludes = dict.fromkeys(("hidden_size", "layers", "layer_types", "experts"), "model")
        excludes["lora_rank"] = "from_scratch"
        for name, other in excludes.items():
            if given.get(name) and given.get(other):
                raise ValueError(f"{flag(name)} does not go with {flag(other)}; leave one out")
        if self.layers and self.layers < len(self.mixers):
            raise ValueError(
                f"--layers is {self.layers}, but --layer-types names {len(self.mixers)}; raise it, "
                "or leave it out"
            )
        if (self.experts_per_token or 0) > (self.experts or 0):
            raise ValueError(
                f"--experts-per-token is {self.experts_per_token}, expected at most the "
                f"{self.experts} of --experts"
            )

    def _dependent_defaults(self) -> dict[str, Any]:
        defaults = super()._dependent_defaults()
        if self.model is None:
            chosen = self.experts and min(2, self.experts)
            layers = len(self.mixers) or 4
            return defaults | {"hidden_size": 128, "layers": layers, "experts_per_token": chosen}
        if self.from_scratch:
            return defaults
        defaults |= {**FROM_PRETRAINED, "lr": 1e-4}
        if self.lora_rank:
            defaults |= {"optimizer": "adamw", "lr": 1e-3}
        return defaults


def _require(given: Mapping[str, Any], **needs: str) -> None:
    for name, other in needs.items():
        if given.get(name) and not given.get(other):
            raise ValueError(f"{flag(name)} needs {flag(other)}; add it, or leave both out")
