"""Open a model by the folder of a run, or by the name of a model that a run builds on."""

import dataclasses
import hashlib
import json
import os
from collections import defaultdict
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from ruda_np import nn
from ruda_np.backend import DTypeLike, as_dtype
from ruda_np.checkpoint import checksums
from ruda_np.checkpoint.loading import load_deferred
from ruda_np.checkpoint.manifest import Manifest, read_manifest
from ruda_np.checkpoint.run_folder import RunFolder
from ruda_np.checkpoint.run_state import RunState
from ruda_np.comm import Communicator
from ruda_np.common.checks import Constraint
from ruda_np.models.hf import loading as hugging_face
from ruda_np.models.hf.adapter_files import ADAPTER_CONFIG, BASE_KEY
from ruda_np.models.hf.origin import as_path
from ruda_np.models.hf.same_files import require_same_run

_SAMPLED_VALUES = 256
_NAME = Constraint[str](
    "a model's name", lambda name: isinstance(name, str) and bool(name), os.path.expanduser
)


class OpenedModel(NamedTuple):
    model: Any
    base: str | None = None
    """What a LoRA run was fine-tuned from. Its adapters are attached to the model."""
    run: RunState | None = None

    def merged(self) -> Any:
        """The model, with a run's adapters merged into it and every weight trainable."""
        if self.base and self.model._origin:  # these are no longer the weights of that name
            self.model._origin = dataclasses.replace(self.model._origin, name=None)
        return nn.merge_lora(self.model).requires_grad_()

    def digest(self, comm: Communicator) -> str:
        """A hash of the start of every weight, which any training changes and is quick to read.

        A LoRA run checks its own base, so only its adapters count: merging them would round.
        """

        def compute() -> str:
            parameters, digest = dict(self.model.named_parameters()), hashlib.sha256()
            adapters = [name for name in parameters if name.endswith((".lora_a", ".lora_b"))]
            for name in sorted(adapters if self.base and adapters else parameters):
                count = min(parameters[name].size, _SAMPLED_VALUES)
                digest.update(parameters[name]._flat_source()(0, count).astype("<f8").tobytes())
            return digest.hexdigest()

        return comm.run_on_root(compute)


def open_model(
    name: str | os.PathLike[str],
    dtype: DTypeLike | None,
    device: str,
    comm: Communicator,
    above: tuple[str, ...] = (),
    *,
    masters_for: DTypeLike | None = None,
) -> OpenedModel:
    """An undivided model in eval mode, its weights not read yet. All ranks of `comm` call this.

    A `dtype` of None is a run's own, and float32 for anything else. `above` are the bases so far.
    A run in half precision gives its float32 masters if they are wanted for another dtype. A base
    or a teacher does not, since the runs that need it hold a digest of its weights as it computed
    with them.
    """
    require_same_run(as_path(name), comm)
    folder = RunFolder.find(as_path(name))
    if folder is None:
        dtype = "float32" if dtype is None else dtype
        return OpenedModel(hugging_face.load(name, dtype, device, comm))
    with comm.shared_errors():
        state, manifest = RunState.read(folder), read_manifest(folder.checkpoint)
        base = _present_base(folder, state)
        architecture = architecture_folder(folder, state.base_id)
    if base is None:
        model = hugging_face.from_config(architecture, "float32", "cpu", comm)
    else:
        if base in above:
            raise ValueError(f"{name} is fine-tuned from itself, so its base weights are lost")
        try:
            opened = open_model(base, state.settings.get("dtype"), "cpu", comm, (*above, base))
        except FileNotFoundError as error:
            raise ValueError(
                f"{name} holds only adapters, and needs its base model: {error}; if that has "
                f"moved, change `model` in {folder.settings_file}"
            ) from error
        state.require_same_frozen_model(base, opened.digest(comm))
        model = opened.merged()
        with comm.shared_errors():
            hugging_face.take_side_files(model, architecture)
    _attach_adapters(model, state, manifest)
    for parameter_name, parameter in model.named_parameters():
        if record := manifest.tensors.get(parameter_name):
            parameter._convert(dtype=record.dtype)
    wanted = None if masters_for is None else as_dtype(masters_for)
    load_deferred(folder.checkpoint, model, comm=comm, base_id=state.base_id, masters_for=wanted)
    if state.version == 1 and model.tokenizer:
        model.tokenizer = model.tokenizer._as_in_format_1()
    return OpenedModel(model.to(dtype=dtype, device=device).eval(), base, state)


def architecture_folder(folder: RunFolder, base_id: str | None = None) -> Path:
    if not folder.architecture.is_dir():
        base = f", base_id={base_id!r}" if base_id else ""
        raise ValueError(
            f"{folder.path} is a run of a model that no config describes; build the model as the "
            f"script did, and call checkpoint.load({str(folder.checkpoint)!r}, model{base})"
        )
    checksums.verify(folder.architecture)
    return folder.architecture


def needed_models(name: str) -> list[str]:
    """The model, and below a LoRA run or an adapter its base, and so on."""
    names = [name]
    while (base := _base_of(names[-1])) and base not in names:
        names.append(base)
    return names


def _base_of(name: str) -> str | None:
    if folder := RunFolder.find(name):
        return _present_base(folder, RunState.read(folder)) if folder.has_checkpoint else None
    # `load` is the one to say what is wrong with an adapter.
    with suppress(OSError, ValueError, LookupError, TypeError, RecursionError):
        return str(json.loads(Path(name, ADAPTER_CONFIG).read_bytes())[BASE_KEY])
    return None


def _present_base(folder: RunFolder, state: RunState) -> str | None:
    """settings.toml has the say, since a user can change it when the base moves."""
    if state.base_id is None:
        return None
    name = folder.read_settings().get("model", state.base_id)
    return _NAME(str(folder.settings_file), "model", name)


def _attach_adapters(model: nn.Module, state: RunState, manifest: Manifest) -> None:
    alike: dict[tuple[int, float], list[str]] = defaultdict(list)
    for name, record in manifest.tensors.items():
        if name.endswith(".lora_a"):
            path, rank = name.removesuffix(".lora_a"), record.partition.shape[-1]
            alike[rank, state.lora_scale(path, rank)].append(path)
    dropout = state.settings.get("lora_dropout") or 0.0
    for (rank, scale), paths in alike.items():
        nn.attach_lora(model, paths, rank, scale * rank, dropout=dropout)
