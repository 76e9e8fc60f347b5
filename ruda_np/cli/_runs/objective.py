"""What a command trains, and the models that it is built from."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

from ruda_np import models, training
from ruda_np.cli._runs.opening import require_language_model
from ruda_np.cli._runs.settings import RunSettings
from ruda_np.comm import Communicator

ReadData: TypeAlias = Callable[[models.Decoder], training.Dataset]
"""The training data in that model's tokens. All ranks call it, and only the first call reads."""


class Objective(NamedTuple):
    model: models.Decoder
    loss: Any = training.next_token_loss
    loss_name: str = "loss"
    frozen: training.FrozenModel | None = None
    """The LoRA base or the teacher."""
    chosen: dict[str, Any] | None = None
    """Settings that were left open and are now decided, for the run to record."""

    @property
    def decoders(self) -> list[models.Decoder]:
        return list(dict.fromkeys([self.model, self.frozen.model if self.frozen else self.model]))


RequireRoom: TypeAlias = Callable[[Objective, training.Dataset | None], None]
"""Refuses an objective that cannot fit, and leaves its models divided."""


def untrained(
    name: str, settings: RunSettings, comm: Communicator, *, needs_tokenizer: bool = True
) -> models.Decoder:
    model = models.from_config(name, dtype=settings.dtype, device=settings.device, comm=comm)
    if needs_tokenizer or not isinstance(model, models.Decoder):
        require_language_model(model, name)
    return model


def pretrained(name: str, settings: RunSettings, comm: Communicator) -> training.FrozenModel:
    loaded = training.load_frozen(name, dtype=settings.dtype, device=settings.device, comm=comm)
    require_language_model(loaded.model, name)
    return loaded
