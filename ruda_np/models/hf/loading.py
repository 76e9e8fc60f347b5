"""Models from Hugging Face folders."""

import dataclasses
import itertools
import logging
import os
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from ruda_np.backend import DTypeLike
from ruda_np.comm import Communicator
from ruda_np.common.checks import brief, listing
from ruda_np.common.json_files import JsonObject
from ruda_np.common.safetensors import TensorEntry
from ruda_np.models.configs import Config, DecoderConfig
from ruda_np.models.hf.adapter_files import ADAPTER_CONFIG, with_adapter
from ruda_np.models.hf.architectures import architecture_of
from ruda_np.models.hf.architectures.base import Architecture
from ruda_np.models.hf.hub import find_folders
from ruda_np.models.hf.origin import (
    CONFIG_FILE,
    OTHER_FILES,
    TOKENIZER_FILES,
    Origin,
    as_path,
    has_file,
    read_files,
)
from ruda_np.models.hf.parts import Part, joined_source
from ruda_np.models.hf.same_files import require_same_model
from ruda_np.models.hf.tokenizer import NO_TOKENIZER, tokenizer_from
from ruda_np.models.hf.tokenizer_files import TokenizerFiles
from ruda_np.models.hf.weight_files import check_weight, open_weights
from ruda_np.models.hf.weights import HEAD, TOKEN_TABLE, Model, build
from ruda_np.models.tokenization import Tokenizer

_log = logging.getLogger("ruda_np")

_COMPARED_AT_ONCE = 1 << 20
_MAX_MISSING = 1000


def load(
    name_or_folder: str | os.PathLike[str], dtype: DTypeLike, device: str, comm: Communicator
) -> Model:
    """`models.load` for a folder or a name on the hub."""
    folders = _shared_folders(name_or_folder, comm, weights=True)
    folder = folders[0]
    with comm.shared_errors():
        architecture, settings = architecture_of(_read_config(folder))
        architecture.read(settings)
        tensors = _by_usual_name(architecture, open_weights(folder), folder)
        config = architecture.read(settings, tensors)
        for adapter in folders:
            if has_file(adapter / ADAPTER_CONFIG):
                tensors = with_adapter(tensors, adapter, architecture, config)
    if isinstance(config, DecoderConfig) and config.tie_word_embeddings:
        config = _settle_tie(architecture, config, tensors, comm)
    with comm.shared_errors():
        model = build(config, dtype, device)
        _attach_weights(model, architecture, tensors, folder)
        is_local = as_path(name_or_folder).is_dir()
        name = str(folders[-1].resolve() if is_local else name_or_folder)
        _attach_origin(model, name, folders, settings, None if is_local else folders[-1].name)
    return model.eval()


def from_config(
    name_or_folder: str | os.PathLike[str], dtype: DTypeLike, device: str, comm: Communicator
) -> Model:
    """The architecture and the tokenizer of a folder or a name on the hub, with new weights."""
    folders = _shared_folders(name_or_folder, comm, weights=False)
    with comm.shared_errors():
        architecture, settings = architecture_of(_read_config(folders[0]))
        model = build(architecture.read(settings), dtype, device)
        architecture.initialize(model, settings)
        _attach_origin(model, None, folders, settings)
    return model


def load_tokenizer(name_or_folder: str | os.PathLike[str], comm: Communicator) -> Tokenizer:
    """The tokenizer of a folder or a name on the hub, whatever its model's architecture."""
    folders = _shared_folders(name_or_folder, comm, weights=False)
    with comm.shared_errors():
        settings = _read_config(folders[0]) if has_file(folders[0] / CONFIG_FILE) else {}
        tokenizer = _read_tokenizer(folders, settings)
        if tokenizer is None:
            raise FileNotFoundError(f"{name_or_folder} {NO_TOKENIZER}")
    return tokenizer


def take_side_files(model: Model, folder: Path) -> None:
    """A LoRA run may have another chat template or other end tokens than its base."""
    assert model._origin
    model.tokenizer = _read_tokenizer([folder], _read_config(folder)) or model.tokenizer
    files = {**model._origin.other_files, **read_files(folder, OTHER_FILES)}
    model._origin = dataclasses.replace(model._origin, other_files=files)


def _shared_folders(
    name: str | os.PathLike[str], comm: Communicator, *, weights: bool
) -> list[Path]:
    found = comm.run_on_root(lambda: list(map(str, find_folders(name, weights=weights))))
    folders = list(map(Path, found))
    if comm.broadcast_value(os.fspath(name)) != os.fspath(name):  # as a node's own copy may be
        folders[-1] = as_path(name)
    for folder in folders:
        require_same_model(folder, comm, weights=weights)
    return folders


def _read_config(folder: Path) -> JsonObject:
    if has_file(folder / CONFIG_FILE):
        return JsonObject.read(folder / CONFIG_FILE)
    snapshot = next(folder.glob(f"snapshots/*/{CONFIG_FILE}"), None)
    hint = f"; {snapshot.parent} is one" if snapshot else ""
    raise FileNotFoundError(f"{folder} has no {CONFIG_FILE}, so it is no model folder{hint}")


def _read_tokenizer(folders: list[Path], settings: Mapping[str, Any]) -> Tokenizer | None:
    """An adapter's own tokenizer goes before that of its base."""
    ends = settings.get("eos_token_id")
    end = ends[0] if isinstance(ends, list) and ends else ends
    eos_id = end if type(end) is int and end >= 0 else None
    config = _read_config(folders[0]) if has_file(folders[0] / CONFIG_FILE) else {}
    for folder in reversed(folders):
        files = TokenizerFiles(read_files(folder, TOKENIZER_FILES), str(folder), config)
        if files.are_enough:
            return tokenizer_from(files, eos_id)
    return None


def _attach_origin(
    model: Model,
    name: str | None,
    folders: list[Path],
    settings: JsonObject,
    commit: str | None = None,
) -> None:
    model.tokenizer = _read_tokenizer(folders, settings)
    model._origin = Origin(
        name,
        settings,
        model.tokenizer.files if model.tokenizer else read_files(folders[0], TOKENIZER_FILES),
        {key: data for each in folders for key, data in read_files(each, OTHER_FILES).items()},
        commit,
    )


def _by_usual_name(
    architecture: Architecture[Any], stored: Mapping[str, TensorEntry], folder: Path
) -> dict[str, TensorEntry]:
    """The stored weights that are this model's, each under the usual spelling of its name."""
    tensors: dict[str, TensorEntry] = {}
    skipped = []
    for name, tensor in stored.items():
        usual = architecture.usual_name(name)
        if architecture.foreign_weights and re.search(architecture.foreign_weights, usual):
            skipped.append(name)
        elif usual in tensors:
            raise ValueError(
                f"{folder} holds {brief(usual)} twice: as {brief(tensors[usual].name)} and as "
                f"{brief(name)}"
            )
        elif not re.search(architecture.derived_buffers, usual):
            tensors[usual] = tensor
    skipped += _layers_after_pooling(folder)
    if skipped:
        _log.warning("%s: not loaded, being parts of another model: %s", folder, listing(skipped))
    return tensors


def _layers_after_pooling(folder: Path) -> list[str]:
    """sentence-transformers keeps them in folders of their own, which are not downloaded."""
    listed = b"".join(read_files(folder, ("modules.json",)).values()).decode(errors="replace")
    names = re.findall(r'"(\d+_(?!Transformer|Pooling|Normalize)\w+)"', listed)
    return sorted({*names, *(path.name for path in folder.glob("[0-9]_Dense"))})


def _settle_tie(
    architecture: Architecture[Any],
    config: DecoderConfig,
    tensors: dict[str, TensorEntry],
    comm: Communicator,
) -> Config:
    """Leave one table in `tensors` for a tied head, or untie a head that differs from it."""
    table, head = (architecture.stored_name(name, config) for name in (TOKEN_TABLE, HEAD))
    if head not in tensors:
        return config
    if table not in tensors or comm.run_on_root(lambda: _equal(tensors[table], tensors[head])):
        tensors.setdefault(table, tensors.pop(head))
        return config
    _log.warning("the config ties %s to %s, but their values differ; both are kept", head, table)
    return dataclasses.replace(config, tie_word_embeddings=False)


def _equal(a: TensorEntry, b: TensorEntry) -> bool:
    edges = itertools.pairwise([*range(0, a.size, _COMPARED_AT_ONCE), a.size])
    return a.shape == b.shape and all(
        np.array_equal(a.read(*edge).astype(float), b.read(*edge).astype(float), equal_nan=True)
        for edge in edges
    )


def _attach_weights(
    model: Model, architecture: Architecture[Any], tensors: Mapping[str, TensorEntry], folder: Path
) -> None:
    sources = {name: tensor.read for name, tensor in tensors.items()}
    unused = dict(tensors)
    missing: dict[str, None] = {}
    for name, parameter in model.named_parameters():
        stored_as: Iterable[Part] = [Part(name, parameter.shape)]
        if name not in tensors:
            stored_as = architecture.parts_among(tensors, name, parameter.shape, model.config)
        parts = []
        for written in stored_as:
            part = dataclasses.replace(written, tensor=architecture.usual_name(written.tensor))
            if part.tensor in tensors:
                check_weight(tensors[part.tensor], part.shape)
                unused.pop(part.tensor, None)
                parts.append(part)
            else:
                missing[part.tensor] = None
            if len(missing) > _MAX_MISSING:
                raise ValueError(
                    f"{folder}: the weights do not match {CONFIG_FILE}: over {_MAX_MISSING} are "
                    f"missing, {next(iter(missing))} among them"
                )
        parameter._defer(joined_source(parts, sources))
    faults = [f"missing {listing(missing)}"] if missing else []
    faults += [f"unexpected {listing([each.name for each in unused.values()])}"] if unused else []
    if faults:
        raise ValueError(f"{folder}: the weights do not match {CONFIG_FILE}: {'; '.join(faults)}")
