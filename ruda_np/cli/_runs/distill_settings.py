"""The settings that only `distill` has."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

from ruda_np.cli._runs.setting_fields import (
    COUNT,
    INDICES,
    PATH,
    POSITIVE,
    declare,
)
from ruda_np.cli._runs.settings import FROM_PRETRAINED, RunSettings


@dataclass(frozen=True)
class DistillSettings(RunSettings):
    command = "distill"

    steps: int = declare(60, "Training", "Optimizer steps in the whole run.", COUNT)
    teacher: str = declare(
        "",
        "Model",
        "A hub name, a Hugging Face folder or a run folder. Required.",
        PATH,
        fixed=True,
        metavar="NAME",
    )
    student: str | None = declare(
        None,
        "Model",
        "Train this model, which has the teacher's tokenizer.",
        PATH,
        fixed=True,
        shown="the teacher, with layers replaced",
        metavar="NAME",
    )
    replace_layers: str | None = declare(
        None,
        "Model",
        "The attention layers that become Gated DeltaNet, counted from 0, such as 3,7,11.",
        INDICES,
        fixed=True,
        shown="a quarter of them, evenly spread",
        metavar="LIST",
    )
    train_all: bool = declare(
        False, "Model", "Train the whole student, not only the new layers.", fixed=True
    )
    divergence: Literal["forward_kl", "reverse_kl", "jsd"] = declare(
        "forward_kl", "Model", "The loss. forward_kl is KL(teacher || student).", fixed=True
    )
    temperature: float = declare(1.0, "Model", "Divides both models' logits.", POSITIVE, fixed=True)

    @property
    def frozen_setting(self) -> str:
        return "teacher"

    def _check_together(self, given: Mapping[str, Any]) -> None:
        super()._check_together(given)
        if not self.teacher:
            raise ValueError("--teacher is missing; name the model to distil")
        if self.student and self.replace_layers:
            raise ValueError("--replace-layers does not go with --student; leave one out")

    def _dependent_defaults(self) -> dict[str, Any]:
        lr = 1e-3 if self.student or self.train_all else 1e-2
        return super()._dependent_defaults() | FROM_PRETRAINED | {"lr": lr}
