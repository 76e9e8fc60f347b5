"""Models to Hugging Face folders."""

import collections
import glob
import os
import warnings
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from ruda_np.backend import DType, DTypeLike, HostArray, as_float_dtype, work_dtype
from ruda_np.comm import Communicator
from ruda_np.common.checks import listing
from ruda_np.common.files import STAGE_PREFIX, staged
from ruda_np.common.json_files import as_json
from ruda_np.models.configs import Config
from ruda_np.models.framing import generation_files
from ruda_np.models.hf.adapter_files import ADAPTER_CONFIG, ADAPTER_WEIGHTS
from ruda_np.models.hf.architectures import describe
from ruda_np.models.hf.architectures.base import Architecture
from ruda_np.models.hf.origin import (
    CONFIG_FILE,
    OTHER_FILES,
    TOKENIZER_FILES,
    as_path,
)
from ruda_np.models.hf.parts import Part
from ruda_np.models.hf.weight_files import INDEX_FILE, SINGLE_FILE, read_index, write_weights
from ruda_np.models.hf.weights import MergedWeights, Model, check_model, ranks_of, true_config
from ruda_np.ops import checks as check

_MODEL_FILES = (
    CONFIG_FILE,
    SINGLE_FILE,
    INDEX_FILE,
    "model*-of-*.safetensors",
    # Other programs would take these for the weights.
    "consolidated*.safetensors",
    "pytorch_model*.bin",
    "pytorch_model.bin.index.json",
    "[0-9]_Dense/*",
    # An adapter that lay beside the new weights would be applied to them.
    ADAPTER_CONFIG,
    ADAPTER_WEIGHTS,
    "*_ruda_np.py",
    *TOKENIZER_FILES,
    *OTHER_FILES,
)


def save(
    model: Model,
    folder: str | os.PathLike[str],
    *,
    dtype: DTypeLike | None = None,
    overwrite: bool = False,
    max_file_bytes: int = 5 * 10**9,
    comm: Communicator | None = None,
) -> None:
    """Write config, weights and tokenizer as transformers does. LoRA layers are merged.

    All ranks of a sharded model, or of `comm`, call this. Tensors are gathered one at a time, and
    rank 0 writes them. A folder that is not empty needs `overwrite`, which replaces the files of a
    model and leaves any others.
    """
    check_model(model)
    check.integer("save", "max_file_bytes", max_file_bytes)
    comm, target, weights = comm or ranks_of(model), as_path(folder), MergedWeights(model)
    stored_dtype = _common_dtype(weights) if dtype is None else as_float_dtype(dtype)
    config = true_config(model)
    if buffers := [name for name, _, persistent in model._all_buffers("", True) if persistent]:
        warnings.warn(
            f"save: the buffers {listing(buffers)} are not written, and loading builds them anew; "
            "make them Parameters with requires_grad=False, or register them with persistent=False",
            stacklevel=2,
        )
    architecture, files = _describe(model, config, stored_dtype)
    files |= architecture.code_files(config)
    plan = {
        name: list(architecture.parts(name, shape, config))
        for name, shape in weights.shapes().items()
    }
    comm.run_on_root(lambda: check_target(target, overwrite))

    # Parameters that share a stored tensor are neighbours, so tensors finish in the planned order.
    shapes = {part.tensor: part.shape for parts in plan.values() for part in parts}
    values = (weights.read(name) for name in plan)
    failure = None
    if comm.rank == 0:
        try:
            with staged(target, CONFIG_FILE, model_files(target)) as stage:
                write_files(stage, files)
                write_weights(stage, shapes, _stored(plan, values), stored_dtype, max_file_bytes)
        except (OSError, ValueError) as error:
            failure = error
    if ranks_of(model).size > 1:
        # The other ranks take part in every gather, whatever became of the writing.
        collections.deque(values, maxlen=0)
    with comm.shared_errors():
        if failure:
            raise failure


def save_config(model: Model, folder: str | os.PathLike[str], *, overwrite: bool = False) -> None:
    """Write what `save` does but the weights: enough for `from_config`. One rank calls this."""
    check_model(model)
    target, weights = as_path(folder), MergedWeights(model)
    _, files = _describe(model, true_config(model), _common_dtype(weights))
    check_target(target, overwrite)
    with staged(target, CONFIG_FILE, (*TOKENIZER_FILES, *OTHER_FILES)) as stage:
        write_files(stage, files)


def model_files(folder: Path) -> list[str]:
    """Patterns for all that belongs to the model or the adapter in a folder."""
    with suppress(OSError, ValueError):
        return [*_MODEL_FILES, *map(glob.escape, set(read_index(folder / INDEX_FILE).values()))]
    return list(_MODEL_FILES)


def side_files(model: Model) -> dict[str, bytes]:
    """The files that `save` writes besides the config and the weights."""
    _, files = _describe(model, model.config, _common_dtype(MergedWeights(model)))
    return {name: data for name, data in files.items() if name != CONFIG_FILE}


def check_target(folder: Path, overwrite: bool) -> None:
    if folder.exists() and not folder.is_dir():
        raise NotADirectoryError(f"{folder} is a file, expected a folder to save in")
    held = folder.iterdir() if folder.exists() else ()
    if not overwrite and any(not path.name.startswith(STAGE_PREFIX) for path in held):
        raise FileExistsError(
            f"{folder} is not empty; choose another folder, or pass overwrite=True "
            "(--overwrite) to replace the model in it"
        )


def _common_dtype(weights: MergedWeights) -> DType:
    dtypes = {parameter.dtype for parameter in weights.parameters.values()}
    return dtypes.pop() if len(dtypes) == 1 else work_dtype(*dtypes)


def _describe(
    model: Model, config: Config, dtype: DType
) -> tuple[Architecture[Any], dict[str, bytes]]:
    """The architecture to save as, and every file but the weights."""
    origin, tokenizer = model._origin, model.tokenizer
    architecture, settings = describe(config, origin.settings if origin else None)
    files = dict(origin.other_files) if origin else {}
    files |= generation_files(model)
    settings = {**settings, "dtype": dtype.name, "torch_dtype": dtype.name}
    if tokenizer:
        files |= tokenizer._files_beside(settings)
    elif origin:
        files |= origin.tokenizer_files
    files[CONFIG_FILE] = as_json(settings)
    return architecture, files


def write_files(folder: Path, files: Mapping[str, bytes]) -> None:
    for name, data in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_bytes(data)


def _stored(plan: Mapping[str, list[Part]], values: Iterator[HostArray]) -> Iterator[HostArray]:
    """Cut and join the parameters' values into the stored tensors, in the order of the plan."""
    unfinished: dict[str, tuple[HostArray, int]] = {}
    for parts in plan.values():
        rest = next(values).reshape(-1)
        for part in parts:
            share, rest = rest[: part.size], rest[part.size :]
            if part.span is None:
                yield share
                continue
            # float64 holds the parts exactly, also if merging LoRA has widened only some of them.
            tensor, filled = unfinished.pop(part.tensor, (np.empty(part.shape, np.float64), 0))
            part.put(tensor, share)
            if filled + part.size == tensor.size:
                yield tensor
            else:
                unfinished[part.tensor] = tensor, filled + part.size
