"""The settings that only `dpo` has."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from ruda_np.cli._runs.setting_fields import PATH, POSITIVE, declare
from ruda_np.cli._runs.settings import FROM_PRETRAINED
from ruda_np.cli._runs.train_settings import AdapterSettings


@dataclass(frozen=True)
class DpoSettings(AdapterSettings):
    command = "dpo"
    reads_pairs = True

    model: str | None = declare(
        None,
        "Model",
        "The model to start from and to stay near: a hub name, a Hugging Face folder or a run "
        "folder. Required.",
        PATH,
        fixed=True,
        metavar="NAME",
    )
    beta: float = declare(
        0.1, "Model", "A larger one keeps the model nearer to its start.", POSITIVE, fixed=True
    )

    @property
    def frozen_setting(self) -> str:
        return "model"

    @classmethod
    def default_epochs(cls) -> float:
        return 1.0

    def _check_together(self, given: Mapping[str, Any]) -> None:
        if not self.model:
            raise ValueError("--model is missing; name the model to tune")
        if not self.data:
            raise ValueError("--data is missing; name records of prompt, chosen and rejected")
        super()._check_together(given)

    def _dependent_defaults(self) -> dict[str, Any]:
        own = {"optimizer": "adamw", "lr": 5e-5 if self.lora_rank else 5e-6, "weight_decay": 0.0}
        own |= {"batch_size": 8, "eval_rows": 64, "sample_tokens": FROM_PRETRAINED["sample_tokens"]}
        return super()._dependent_defaults() | own
