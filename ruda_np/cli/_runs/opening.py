"""What the commands ask of the models and runs that they open."""

import math
from typing import Any

from ruda_np import models
from ruda_np.backend import backend_for
from ruda_np.checkpoint.run_folder import RunFolder
from ruda_np.checkpoint.run_state import RunState
from ruda_np.cli._runs.distill_settings import DistillSettings
from ruda_np.cli._runs.dpo_settings import DpoSettings
from ruda_np.cli._runs.setting_fields import blaming, flag
from ruda_np.cli._runs.settings import MESH, RunSettings
from ruda_np.cli._runs.train_settings import TrainSettings
from ruda_np.comm import Communicator, Mesh
from ruda_np.data.corpus import Corpus
from ruda_np.models import runs
from ruda_np.models.hf.tokenizer import NO_TOKENIZER

_KINDS = {kind.command: kind for kind in (TrainSettings, DistillSettings, DpoSettings)}


def open_model(
    name: str,
    *,
    dtype: str | None = "float32",
    device: str = "cpu",
    comm: Communicator | None = None,
) -> runs.OpenedModel:
    """`models.load`, but that a run's adapters are not merged. A `dtype` of None is a run's own."""
    comm = comm or Communicator()
    require_device(device, comm)
    with comm.shared_errors():
        if folder := RunFolder.find(name):
            saved_settings(RunState.read(folder), folder)
    return runs.open_model(name, dtype, device, comm, masters_for=dtype)


def open_decoder(name: str, settings: RunSettings, comm: Communicator) -> runs.OpenedModel:
    """A language model in the settings' dtype and on their device, with any adapters merged."""
    opened = open_model(name, dtype=settings.dtype, device=settings.device, comm=comm)
    model = opened.merged()
    require_language_model(model, name)
    return opened._replace(model=model)


def saved_settings(state: RunState, folder: RunFolder) -> RunSettings | None:
    """None for a script's run."""
    if not (kind := _KINDS.get(state.command)):
        return None
    given = {name: value for name, value in state.settings.items() if value is not None}
    return kind.resolve(kind.as_saved(kind.check(given, str(folder.manifest_file))))


def build_mesh(comm: Communicator, settings: RunSettings) -> Mesh:
    sizes = {name: size for name in MESH if (size := getattr(settings, name)) > 1}
    if comm.size % (needed := math.prod(sizes.values())):
        found = " and ".join(f"{flag(name)} is {size}" for name, size in sizes.items())
        which = "which" if len(sizes) == 1 else "whose product"
        raise ValueError(
            f"{found}, {which} does not divide the {comm.size} rank(s); start a multiple of it, "
            f"as with `mpirun -n {needed}`"
        )
    return Mesh(
        comm,
        tensor=settings.tensor_parallel,
        context=settings.context_parallel,
        replicate=settings.replicas,
    )


def require_device(device: str, comm: Communicator) -> None:
    with comm.shared_errors(), blaming("device"):
        backend_for(device)


def require_language_model(model: Any, name: str) -> None:
    if not isinstance(model, models.Decoder):
        raise ValueError(f"{name} is an encoder; expected a model that predicts the next token")
    if model.tokenizer is None:
        raise ValueError(f"{name} {NO_TOKENIZER}")


def require_length(model: models.Decoder, length: int) -> None:
    if (limit := model.config.max_length) and length > limit:
        raise ValueError(f"--seq-len is {length}, but the model has only {limit} positions")


def require_tokens(model: models.Decoder, corpus: Corpus) -> None:
    assert model.tokenizer
    size = model.config.vocab_size
    if model.tokenizer.vocab_size > size and (largest := corpus.tokens.max()) >= size:
        raise ValueError(
            f"{corpus.name} has token {largest}, but the model has only {size}; its "
            "tokenizer.json belongs to another model"
        )
