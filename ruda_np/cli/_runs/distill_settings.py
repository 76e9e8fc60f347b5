"""The settings that only `distill` has."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal, Self

from ruda_np.cli._runs.setting_fields import (
    COUNT,
    COUNT_OR_ZERO,
    INDICES,
    NAME,
    NOT_NEGATIVE,
    PATH,
    POSITIVE,
    declare,
    flag,
)
from ruda_np.cli._runs.settings import FROM_PRETRAINED, RunSettings
from ruda_np.common.checks import number

_MIXER = "linear_attention"
_ALIGN_STEPS_A_STEP = 6
_MAX_ALIGN_STEPS = 1200


@dataclass(frozen=True)
class DistillSettings(RunSettings):
    command = "distill"

    steps: int = declare(
        20, "Training", "Steps on the divergence.", COUNT, shown="20; 60 with no alignment"
    )
    # After alignment it is left open until the teacher's weights have been read.
    lr: float | None = declare(  # type: ignore[assignment]
        None,
        "Training",
        "The peak learning rate.",
        NOT_NEGATIVE,
        shown="by the size of the teacher's weights; with no alignment 1e-2, or 1e-3 for all of "
        "a student",
    )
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
        "The attention layers to replace, counted from 0, such as 3,7,11.",
        INDICES,
        fixed=True,
        shown="those whose replacement is measured to cost least",
        metavar="LIST",
    )
    replace_share: float | None = declare(
        None,
        "Model",
        "The share of the attention layers to replace.",
        number(above=0, at_most=1),
        fixed=True,
        shown="0.25",
    )
    mixer: str = declare(
        _MIXER,
        "Model",
        "What replaces them: linear_attention, which is Gated DeltaNet, kda, mamba2 or mamba3.",
        NAME,
        fixed=True,
        metavar="NAME",
    )
    align_steps: int | None = declare(
        None,
        "Training",
        "Steps that first fit each new layer to its attention's output; 0 for none.",
        COUNT_OR_ZERO,
        fixed=True,
        shown=f"{_ALIGN_STEPS_A_STEP} x --steps, at most {_MAX_ALIGN_STEPS}",
    )
    align_lr: float = declare(
        0.05,
        "Training",
        "Their peak learning rate, which is scaled to the size of the teacher's weights.",
        NOT_NEGATIVE,
        fixed=True,
    )
    train_all: bool = declare(
        False, "Model", "Train the whole student, not only the new layers.", fixed=True
    )
    divergence: Literal["forward_kl", "reverse_kl", "jsd"] = declare(
        "forward_kl", "Model", "The loss. forward_kl is KL(teacher || student).", fixed=True
    )
    temperature: float = declare(1.0, "Model", "Divides both models' logits.", POSITIVE, fixed=True)
    cross_entropy: float = declare(
        0.0,
        "Model",
        "The share of the loss that is the cross entropy of the text's own next token.",
        number(at_least=0, at_most=1),
        fixed=True,
    )

    @property
    def frozen_setting(self) -> str:
        return "teacher"

    @classmethod
    def resolve(cls, given: Mapping[str, Any]) -> Self:
        is_aligned = not given.get("student") and given.get("align_steps") != 0
        return super().resolve(given if is_aligned else {"steps": 60, **given})

    @staticmethod
    def as_saved(values: Mapping[str, Any]) -> dict[str, Any]:
        """A run that names no `align_steps` took none."""
        return {"align_steps": 0, **RunSettings.as_saved(values)}

    def _check_together(self, given: Mapping[str, Any]) -> None:
        super()._check_together(given)
        if not self.teacher:
            raise ValueError("--teacher is missing; name the model to distil")
        for name in ("replace_layers", "replace_share", "mixer", "align_steps"):
            if self.student and given.get(name) not in (None, 0, _MIXER):
                raise ValueError(f"{flag(name)} does not go with --student; leave one out")

    def _dependent_defaults(self) -> dict[str, Any]:
        defaults = super()._dependent_defaults() | FROM_PRETRAINED
        aligned = 0 if self.student else min(_ALIGN_STEPS_A_STEP * self.steps, _MAX_ALIGN_STEPS)
        aligned = aligned if self.align_steps is None else self.align_steps
        lr = 1e-3 if self.student or self.train_all else 1e-2
        return defaults | {"lr": None if aligned else lr, "align_steps": aligned}
