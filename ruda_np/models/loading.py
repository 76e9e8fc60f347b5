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

from ruda_np.backend import DTypeLike, as_float_dtype, backend_for
from ruda_np.models._hub import find_folder
from ruda_np.models._origin import CONFIG_FILE, OTHER_FILES, TOKENIZER_FILES, Origin, read_files
from ruda_np.models._parts import Part, joined_source
from ruda_np.models._settings import Settings, brief, listing
from ruda_np.models._weight_files import StoredTensor, open_weights
from ruda_np.models._weights import HEAD, TOKEN_TABLE, Model, build
from ruda_np.models.architectures import architecture_of
from ruda_np.models.architectures.base import Architecture
from ruda_np.models.configs import Config, DecoderConfig
from ruda_np.models.tokenization import Tokenizer, tokenizer_from
from ruda_np.parallel import Communicator

_log = logging.getLogger("ruda_np")

_COMPARED_AT_ONCE = 1 << 20
_MOST_MISSING = 1000


def load(
    name_or_folder: str | os.PathLike[str],
    *,
    dtype: DTypeLike = "float32",
    device: str = "cpu",
    comm: Communicator | None = None,
) -> Any:
    """A pretrained Decoder or Encoder, in eval mode, from a folder or a name on the hub.

    Names and shapes are checked now. Values are read when first used, so after `fully_shard` a
    rank reads only its own slices. With `comm` all ranks call this, and rank 0 downloads.
    """
    as_float_dtype(dtype), backend_for(device)
    comm = comm or Communicator()
    folder = _shared_folder(name_or_folder, comm, weights=True)
    with comm.shared_errors():
        architecture, settings = architecture_of(_read_config(folder))
        architecture.read(settings)
        tensors = _by_usual_name(architecture, open_weights(folder), folder)
        config = architecture.read(settings, tensors)
    if isinstance(config, DecoderConfig) and config.tie_word_embeddings:
        config = _settle_tie(architecture, config, tensors, comm)
    with comm.shared_errors():
        model = build(config, dtype, device)
        _attach_weights(model, architecture, tensors, folder)
        _attach_origin(model, name_or_folder, folder, settings)
    return model.eval()


def from_config(
    name_or_folder: str | os.PathLike[str],
    *,
    dtype: DTypeLike = "float32",
    device: str = "cpu",
    comm: Communicator | None = None,
) -> Any:
    """The architecture and the tokenizer of a folder or a name on the hub, with new weights."""
    comm = comm or Communicator()
    folder = _shared_folder(name_or_folder, comm, weights=False)
    with comm.shared_errors():
        architecture, settings = architecture_of(_read_config(folder))
        model = build(architecture.read(settings), dtype, device)
        _attach_origin(model, name_or_folder, folder, settings)
    return model


def load_tokenizer(
    name_or_folder: str | os.PathLike[str], *, comm: Communicator | None = None
) -> Tokenizer:
    """The tokenizer of a folder or a name on the hub, whatever its model's architecture."""
    comm = comm or Communicator()
    folder = _shared_folder(name_or_folder, comm, weights=False)
    with comm.shared_errors():
        has_config = (folder / CONFIG_FILE).is_file()
        tokenizer = _read_tokenizer(folder, _read_config(folder) if has_config else {})
        if tokenizer is None:
            raise FileNotFoundError(f"{name_or_folder} has no tokenizer.json")
    return tokenizer


def _shared_folder(name: str | os.PathLike[str], comm: Communicator, *, weights: bool) -> Path:
    return Path(comm.run_on_root(lambda: str(find_folder(name, weights=weights))))


def _read_config(folder: Path) -> Settings:
    if (folder / CONFIG_FILE).is_file():
        return Settings.read(folder / CONFIG_FILE)
    is_adapter = (folder / "adapter_config.json").is_file()
    raise FileNotFoundError(
        f"{folder} has no {CONFIG_FILE}, so it is no model folder"
        + ("; it holds an adapter, which must be merged into its base model" if is_adapter else "")
    )


def _read_tokenizer(folder: Path, settings: Mapping[str, Any]) -> Tokenizer | None:
    ends = settings.get("eos_token_id")
    end = ends[0] if isinstance(ends, list) and ends else ends
    eos_id = end if type(end) is int and end >= 0 else None
    return tokenizer_from(read_files(folder, TOKENIZER_FILES), str(folder), eos_id)


def _attach_origin(
    model: Model, name: str | os.PathLike[str], folder: Path, settings: Settings
) -> None:
    model.tokenizer = _read_tokenizer(folder, settings)
    model._origin = Origin(
        str(folder.resolve() if Path(name).expanduser().is_dir() else name),
        settings,
        model.tokenizer.files if model.tokenizer else read_files(folder, TOKENIZER_FILES),
        read_files(folder, OTHER_FILES),
    )


def _by_usual_name(
    architecture: Architecture[Any], stored: Mapping[str, StoredTensor], folder: Path
) -> dict[str, StoredTensor]:
    """The stored weights that are this model's, each under the usual spelling of its name."""
    tensors: dict[str, StoredTensor] = {}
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
    if skipped:
        _log.warning("%s: not loaded, being parts of another model: %s", folder, listing(skipped))
    return tensors


def _settle_tie(
    architecture: Architecture[Any],
    config: DecoderConfig,
    tensors: dict[str, StoredTensor],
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


def _equal(a: StoredTensor, b: StoredTensor) -> bool:
    edges = itertools.pairwise([*range(0, a.size, _COMPARED_AT_ONCE), a.size])
    return a.shape == b.shape and all(
        np.array_equal(a.read(*edge).astype(float), b.read(*edge).astype(float), equal_nan=True)
        for edge in edges
    )


def _attach_weights(
    model: Model, architecture: Architecture[Any], tensors: Mapping[str, StoredTensor], folder: Path
) -> None:
    sources = {name: tensor.read for name, tensor in tensors.items()}
    unused = dict(tensors)
    missing: dict[str, None] = {}
    for name, parameter in model.named_parameters():
        stored_as: Iterable[Part] = [Part(name, parameter.shape)]
        if name not in tensors:
            stored_as = architecture.parts(name, parameter.shape, model.config)
        parts = []
        for written in stored_as:
            part = dataclasses.replace(written, tensor=architecture.usual_name(written.tensor))
            if part.tensor in tensors:
                tensors[part.tensor].check(part.shape)
                unused.pop(part.tensor, None)
                parts.append(part)
            else:
                missing[part.tensor] = None
            if len(missing) > _MOST_MISSING:
                raise ValueError(
                    f"{folder}: the weights do not match {CONFIG_FILE}: over {_MOST_MISSING} are "
                    f"missing, {next(iter(missing))} among them"
                )
        parameter._defer(joined_source(parts, sources))
    faults = [f"missing {listing(missing)}"] if missing else []
    faults += [f"unexpected {listing([each.name for each in unused.values()])}"] if unused else []
    if faults:
        raise ValueError(f"{folder}: the weights do not match {CONFIG_FILE}: {'; '.join(faults)}")
