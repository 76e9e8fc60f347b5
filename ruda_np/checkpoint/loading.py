"""Loading. Every rank reads and checks all of its parts before any rank changes anything."""

import functools
import math
import os
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ruda_np.autograd import FlatSource, Parameter, Tensor
from ruda_np.autograd.seeds import get_random_state, set_random_state
from ruda_np.backend import DType, HostArray, backend_for, to_backend
from ruda_np.backend.portable.updates import working_copy
from ruda_np.checkpoint import contents
from ruda_np.checkpoint.errors import CheckpointError
from ruda_np.checkpoint.manifest import FILE_NAME, Manifest, StoredState, array_key, read_manifest
from ruda_np.checkpoint.shards import ShardReader, hold, require_present
from ruda_np.comm import Communicator, Placement
from ruda_np.comm.shared_files import digests_of, require_same_files
from ruda_np.common.checks import listing
from ruda_np.common.safetensors import OpenFile
from ruda_np.nn import Module
from ruda_np.optim import Optimizer, ParameterState

_ATTEMPTS = 10
_MOST_HELD = 64
"""Some systems allow a process just 256 open files. More shards are opened as they are read."""


def load(
    folder: str | os.PathLike[str],
    model: Module,
    optimizer: Optimizer | None = None,
    *,
    comm: Communicator | None = None,
    base_id: str | None = None,
) -> Any:
    """Load a checkpoint into a model that is built and sharded already, and return its `extra`.

    All the ranks of `comm` call it; the default is all of the job's. They may be more or fewer
    than those that saved, on any mesh. With an optimizer it is a resume, so the random state is
    restored too. An adapter-only checkpoint needs the `base_id` that it was saved with.

    If the checkpoint is damaged or does not fit, all ranks raise and nothing changes.
    """
    comm, folder = contents.communicator("checkpoint.load", comm), Path(folder)
    require_same_files(folder, lambda path: digests_of(path, [FILE_NAME]), comm, CheckpointError)
    with comm.shared_errors():
        tensors = contents.named_tensors(model)
        manifest = _fitting_manifest(folder, tensors, comm, base_id)
        parameters = (
            {} if optimizer is None else _check_optimizer(folder, manifest, tensors, optimizer)
        )
    with comm.shared_errors():
        reader = Reader(folder, manifest)
        weights, states = {}, {}
        for name, entry in manifest.tensors.items():
            placement = contents.placement(tensors[name])
            if entry.files:
                weights[name] = reader.read(name, None, entry.dtype, placement)
            if entry.optimizer and name in parameters:
                dtypes = entry.optimizer.arrays
                arrays = {key: reader.read(name, key, dtypes[key], placement) for key in dtypes}
                replicated = reader.replicated(name, entry.optimizer)
                states[parameters[name]] = ParameterState(entry.optimizer.step, arrays, replicated)
    if optimizer is not None:
        assert manifest.optimizer
        with comm.shared_errors():
            optimizer._restore(manifest.optimizer.record, states)
        set_random_state(get_random_state()._replace(**manifest.random))  # type: ignore[arg-type]
    for name in list(weights):
        values = to_backend(weights.pop(name), backend_for(tensors[name].device))
        if name in parameters:
            # Not as a load, which would overrule the master that has just been restored.
            tensors[name].data = values
        else:
            tensors[name]._load(values)
    return manifest.extra


def load_deferred(
    folder: str | os.PathLike[str],
    model: Module,
    *,
    comm: Communicator,
    base_id: str | None = None,
    masters_for: DType | None = None,
) -> None:
    """`load` for a model that is not divided yet: each weight is read and checked at its first use.

    So after `fully_shard`, a rank reads only its own slices. A half-precision weight that will be
    used as another dtype, `masters_for`, becomes its float32 master if it has one.
    """
    manifest, held = _held_open(folder := Path(folder), comm)
    with comm.shared_errors():
        tensors = contents.named_tensors(model)
        _check_model(folder, manifest, tensors, base_id)
        reader = Reader(folder, manifest, held)
        for name, entry in manifest.tensors.items():
            tensor = tensors[name]
            if entry.files and isinstance(tensor, Parameter):
                source = reader.source(name, None, entry.dtype)
                is_mastered = entry.optimizer and "master" in entry.optimizer.arrays
                is_wanted = masters_for is not None and masters_for != tensor.dtype
                if is_wanted and is_mastered and tensor.dtype.itemsize < 4:
                    master = reader.source(name, "master", "float32")
                    source = functools.partial(_unrounded, source, master, _is_dithered(manifest))
                    tensor._convert(dtype="float32")
                tensor._defer(source)
            elif entry.files:
                values = reader.read(name, None, entry.dtype, contents.placement(tensor))
                tensor.data = to_backend(values, backend_for(tensor.device))


def _held_open(folder: Path, comm: Communicator) -> tuple[Manifest, list[OpenFile]]:
    """One save's files on all ranks, though a run that is still training may replace them."""
    for _ in range(_ATTEMPTS):
        with comm.shared_errors():
            manifest, held = read_manifest(folder), None
            try:
                is_few = len(manifest.shards) <= _MOST_HELD
                for shard in () if is_few else manifest.shards[comm.rank :: comm.size]:
                    require_present(folder, shard)
                held = [hold(folder, shard) for shard in manifest.shards if is_few]
            except (CheckpointError, FileNotFoundError):
                if read_manifest(folder).shards == manifest.shards:
                    raise
        saves = comm.all_gather_values(
            None if held is None else [s.file for s in manifest.shards[:1]]
        )
        if held is not None and all(each == saves[0] for each in saves):
            return manifest, held
    raise CheckpointError(f"{folder} is replaced faster than it can be opened; name a kept one")


def _is_dithered(manifest: Manifest) -> bool:
    match manifest.optimizer and manifest.optimizer.record:
        case {"configuration": {"rounding": "dithered"}}:
            return True
    return False


def _unrounded(
    weight: FlatSource, master: FlatSource, dithered: bool, start: int, stop: int
) -> HostArray:
    """A value that was changed after the last step is not its master's rounding, and stays."""
    rounded, exact = weight(start, stop), master(start, stop)
    with np.errstate(over="ignore"):
        own = working_copy(backend_for("cpu"), exact, rounded.dtype, dithered)
    return np.where(own == rounded, exact, rounded.astype(exact.dtype))


def read_extra(folder: str | os.PathLike[str]) -> Any:
    """A checkpoint's `extra`, for when it says which model to build. It reads no shard."""
    return read_manifest(Path(folder)).extra


def _fitting_manifest(
    folder: Path, tensors: dict[str, Tensor], comm: Communicator, base_id: str | None
) -> Manifest:
    """The ranks share out the look for the shards, so call it inside `comm.shared_errors`."""
    manifest = read_manifest(folder)
    for shard in manifest.shards[comm.rank :: comm.size]:
        require_present(folder, shard)
    _check_model(folder, manifest, tensors, base_id)
    return manifest


def _check_model(
    folder: Path, manifest: Manifest, tensors: dict[str, Tensor], base_id: str | None
) -> None:
    if manifest.base_id != base_id:
        kind = "whole" if manifest.base_id is None else "adapter-only"
        raise CheckpointError(
            f"{folder} is {kind}: its base_id is {manifest.base_id!r}, but {base_id!r} was given"
        )
    if manifest.tensors.keys() != tensors.keys():
        raise CheckpointError(
            f"{folder} is of another model: it lacks {_some(tensors.keys() - manifest.tensors)}, "
            f"and the model lacks {_some(manifest.tensors.keys() - tensors)}"
        )
    for name, entry in manifest.tensors.items():
        saved = f"{entry.dtype}{list(entry.partition.shape)}"
        built = f"{tensors[name].dtype}{list(contents.placement(tensors[name]).shape)}"
        if saved != built:
            raise CheckpointError(
                f"{folder} has {name} as {saved}, but the model has {built}; build the model "
                "as it was saved, and convert it after loading"
            )


def _check_optimizer(
    folder: Path, manifest: Manifest, tensors: dict[str, Tensor], optimizer: Optimizer
) -> dict[str, Parameter]:
    parameters = contents.optimized(optimizer, tensors)
    if manifest.optimizer is None:
        raise CheckpointError(f"{folder} was saved without an optimizer; load the model alone")
    for name, entry in manifest.tensors.items():
        if entry.trainable != tensors[name].requires_grad:
            was, now = ("trainable", "frozen") if entry.trainable else ("frozen", "trainable")
            raise CheckpointError(
                f"{folder} has {name} as {was}, but in the model it is {now}; set requires_grad "
                "as it was, or load the model alone"
            )
    if manifest.optimizer.parameters != list(parameters):
        differing = set(parameters).symmetric_difference(manifest.optimizer.parameters)
        how = f"differ in {_some(differing)}" if differing else "come in another order"
        if rules := optimizer._other_rules(manifest.optimizer.record):
            how += f", and {rules}"
        raise CheckpointError(
            f"the optimizer's parameters and those of {folder / FILE_NAME} {how}; build the "
            "optimizer as it was saved, or load the model alone"
        )
    optimizer._check_record(manifest.optimizer.record)
    return parameters


def _some(names: Collection[str]) -> str:
    return listing(sorted(names), 3) or "nothing"


class Reader:
    """Reads this rank's parts, from just the shards that overlap them."""

    def __init__(self, folder: Path, manifest: Manifest, held: Sequence[OpenFile] = ()) -> None:
        """`held` are the files of all the shards, or of none."""
        self._folder, self._manifest, self._held = folder, manifest, held
        self._shards: dict[int, ShardReader] = {}

    def read(self, name: str, state: str | None, dtype: str, placement: Placement) -> HostArray:
        saved, part = self._manifest.tensors[name].partition, placement._group.rank
        if saved != placement._partition:
            return placement._partition.read(self.source(name, state, dtype), part)
        values = self._read_part(name, state, dtype, part, 0, saved.stored_size(part))
        placement._zero_padding(values)
        return values.reshape(saved.stored_shape(part))

    def replicated(self, name: str, state: StoredState) -> dict[str, HostArray]:
        arrays = {}
        for key, (dtype, shape) in state.replicated.items():
            shard, count = self._shard(self._manifest.tensors[name].files[0]), math.prod(shape)
            values = shard.entry(array_key(name, key), dtype, count).read(0, count)
            arrays[key] = values.reshape(shape)
        return arrays

    def source(self, name: str, state: str | None, dtype: str) -> FlatSource:
        """The whole tensor, or one array of its optimizer state."""
        read_part = functools.partial(self._read_part, name, state, dtype)
        return self._manifest.tensors[name].partition.source(read_part)

    def _read_part(
        self, name: str, state: str | None, dtype: str, part: int, start: int, stop: int
    ) -> HostArray:
        if start == stop:
            return np.empty(0, dtype)
        record = self._manifest.tensors[name]
        shard, count = self._shard(record.files[part]), record.partition.stored_size(part)
        return shard.entry(array_key(name, state), dtype, count).read(start, stop)

    def _shard(self, index: int) -> ShardReader:
        if index not in self._shards:
            held = self._held[index] if self._held else None
            self._shards[index] = ShardReader(self._folder, self._manifest.shards[index], held)
        return self._shards[index]
