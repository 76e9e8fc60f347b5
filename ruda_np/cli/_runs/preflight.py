"""The commands' checks before step 1. They come before models are fetched and text is read."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ruda_np import models, training
from ruda_np.cli._runs.objective import Objective
from ruda_np.cli._runs.optimizers import build_optimizer
from ruda_np.cli._runs.setting_fields import blaming, flag
from ruda_np.cli._runs.settings import RunSettings
from ruda_np.cli._runs.train_settings import AdapterSettings
from ruda_np.comm import Communicator, Mesh
from ruda_np.comm.sameness import require_same
from ruda_np.models.chat_templates import BUILT_IN, JINJA_SUFFIXES
from ruda_np.models.hf.hub import on_the_hub
from ruda_np.models.parallelize import is_divided
from ruda_np.training.preflight import room
from ruda_np.training.preflight.agreement import require_same_version
from ruda_np.training.preparation import prepare

_WAY_OUT = "give every rank the same flags and --config file, with paths in full"
_MODELS = ("model", "teacher", "student", "tokenizer", "chat_template")


def require_same_command(command: str, comm: Communicator, **flags: Any) -> None:
    """It must be a command's first collective, as the next ones depend on it."""
    require_same_version(comm, command)
    require_same_settings(flags, comm)


def require_same_settings(given: Mapping[str, Any], comm: Communicator) -> None:
    """Files may lie in other places on other nodes. Their contents are compared as they open."""
    values = {name: value for name, value in given.items() if name != "cache_dir"}
    for name, value in values.items():
        if name in ("data", "eval_data"):
            values[name] = "given" if value else None
        elif name == "chat_template" and value and value.endswith(JINJA_SUFFIXES):
            values[name] = Path(value).name  # rank 0 reads it for all
        elif name in _MODELS and value and value not in BUILT_IN and not on_the_hub(value):
            values[name] = "a path on its node"
    require_same({flag(name): value for name, value in values.items()}, comm, _WAY_OUT)


def require_room(
    objective: Objective,
    settings: RunSettings,
    mesh: Mesh,
    out: Path | None,
    data: training.Dataset | None,
) -> None:
    """Divide the models, and check now what the `Trainer` would after work that takes long.

    `out` is the folder of a new run, and `data` is None until it has been read.
    """
    with blaming("tensor_parallel"):
        for decoder in objective.decoders:
            if not is_divided(decoder):  # as alignment leaves it
                models.parallelize(decoder, mesh)
    objective.model.recompute = settings.recompute
    model, frozen = objective.model, objective.frozen
    optimizer = prepare(model, build_optimizer(model, settings), mesh)
    steps = 1 if settings.epochs else settings.steps
    room.require_memory_to_train(
        model,
        frozen,
        optimizer,
        objective.loss,
        data,
        mesh,
        steps=steps,
        batch_size=settings.batch_size,
        micro_batch_size=settings.micro_batch_size,
        seed=settings.seed,
        exact=settings.exact,
        for_state=_for_state(settings),
    )
    if out:
        room.require_disk(
            out, model, frozen, optimizer, mesh.world, range(steps), settings.save_every, warn=False
        )


def _for_state(settings: RunSettings) -> list[str]:
    """The flags that would lessen gradients and optimizer state."""
    is_tuning = isinstance(settings, AdapterSettings) and settings.is_pretrained
    has_adapters = getattr(settings, "lora_rank", None)
    ways = {
        "--lora-rank": is_tuning and not has_adapters,
        "a smaller --hidden-size, fewer --layers": getattr(settings, "hidden_size", None),
        "no --train-all": getattr(settings, "train_all", False),
        "--optimizer muon": settings.optimizer == "adamw" and not has_adapters,
    }
    return [way for way, helps in ways.items() if helps]
