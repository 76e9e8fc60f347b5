"""Saving. New shards go beside the old ones, and replacing the manifest switches over."""

import json
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import numpy as np

from ruda_np.autograd import Parameter
from ruda_np.autograd.seeds import get_random_state
from ruda_np.backend import Array
from ruda_np.checkpoint import contents
from ruda_np.checkpoint import manifest as manifests
from ruda_np.checkpoint.errors import CheckpointError
from ruda_np.checkpoint.manifest import Manifest, StoredOptimizer, StoredState, TensorRecord
from ruda_np.checkpoint.shards import DTYPE_NAMES, Shard, require_present, write_shard
from ruda_np.comm import Communicator
from ruda_np.comm.shared_files import require_shared
from ruda_np.common import files
from ruda_np.common.checks import kind_of
from ruda_np.nn import Module
from ruda_np.optim import Optimizer


def save(
    folder: str | os.PathLike[str],
    model: Module,
    optimizer: Optimizer | None = None,
    *,
    comm: Communicator | None = None,
    extra: Any = None,
    base_id: str | None = None,
) -> None:
    """Write a checkpoint, in place of the one that is in `folder`, if any.

    All the ranks of `comm` call it; the default is all of the job's. Each writes its own parts,
    so nothing is gathered. Whenever it is stopped, the folder holds the old checkpoint or the new
    one. If it fails on a rank, it raises on all.

    `extra` is JSON data, taken from rank 0, that `load` returns. With `base_id`, a label for the
    frozen weights, those are left out: the checkpoint is adapter-only.
    """
    comm, folder = contents.communicator("checkpoint.save", comm), Path(folder)
    with comm.shared_errors():
        manifest, arrays, own_parts = _collect(model, optimizer, comm, extra, base_id)
    with ExitStack() as stack:
        generation = comm.run_on_root(lambda: stack.enter_context(_claimed(folder)))
        require_shared(folder, comm, CheckpointError, "the checkpoint's folder")
        path = folder / manifests.shard_name(generation, comm.rank)
        with comm.shared_errors():
            shard = write_shard(path, arrays)
        reports = comm.all_gather_values([asdict(shard), own_parts])
        comm.run_on_root(lambda: _commit(folder, _completed(manifest, reports)))
    comm.barrier()


def _collect(
    model: Module, optimizer: Optimizer | None, comm: Communicator, extra: Any, base_id: str | None
) -> tuple[Manifest, dict[str, Array], dict[str, int]]:
    """The manifest but for its shards, the arrays that this rank writes, and their part numbers."""
    if base_id is not None and not (isinstance(base_id, str) and base_id):
        raise CheckpointError(f"base_id is {base_id!r}, expected a label that is not empty")
    tensors = contents.named_tensors(model)
    stored_optimizer, states = None, {}
    if optimizer is not None:
        parameters = contents.optimized(optimizer, tensors)
        stored_optimizer = StoredOptimizer(list(parameters), optimizer._record_to_save())
        states = {name: optimizer.state.get(parameter) for name, parameter in parameters.items()}

    entries, arrays, own_parts = {}, {}, {}
    for name, tensor in tensors.items():
        if tensor.dtype.name not in DTYPE_NAMES:
            raise CheckpointError(
                f"{name} has dtype {tensor.dtype}, expected one of {', '.join(DTYPE_NAMES)}"
            )
        placement, state = contents.placement(tensor), states.get(name)
        state_arrays, replicated = (state.arrays, state.replicated) if state else ({}, {})
        dtypes = {key: array.dtype.name for key, array in state_arrays.items()}
        whole = {key: (array.dtype.name, array.shape) for key, array in replicated.items()}
        stored_state = StoredState(state.step, dtypes, whole) if state else None
        entries[name] = TensorRecord(
            tensor.dtype.name, tensor.requires_grad, placement._partition, [], stored_state
        )
        frozen = isinstance(tensor, Parameter) and not tensor.requires_grad and state is None
        if placement._group._includes_root_of(comm) and not (base_id and frozen):
            own_parts[name] = placement._group.rank
            arrays[manifests.array_key(name)] = tensor.data
            for key, array in (state_arrays | ({} if own_parts[name] else replicated)).items():
                arrays[manifests.array_key(name, key)] = array
    random = {key: getattr(get_random_state(), key) for key in manifests.RANDOM_KEYS}
    manifest = Manifest((), entries, stored_optimizer, random, base_id, _as_json(extra))
    return manifest, arrays, own_parts


def _as_json(extra: Any) -> Any:
    def convert(value: Any) -> Any:
        if isinstance(value, np.generic):
            return value.item()
        raise TypeError(f"it holds a {kind_of(value)}")

    try:
        return json.loads(json.dumps(extra, default=convert))
    except (TypeError, ValueError) as error:
        raise CheckpointError(
            f"extra is not JSON data ({error}); expected numbers, strings, lists and dicts"
        ) from None


@contextmanager
def _claimed(folder: Path) -> Iterator[int]:
    """Keep out other saves, which would take these shards for litter, and clear up afterwards."""
    folder.mkdir(parents=True, exist_ok=True)
    busy = CheckpointError(
        f"another process is saving in {folder}; give each job a folder of its own, "
        "and pass as comm the communicator of all the ranks that call save"
    )
    with files.locked(folder, busy):
        generation = _prepare(folder)
        try:
            yield generation
        finally:
            _remove_unlisted(folder)


def _prepare(folder: Path) -> int:
    """Make room, and give a number that no file in the folder has."""
    generations = [int(name[1]) for name in _shard_names(folder)]
    if not generations and (folder / manifests.FILE_NAME).exists():
        try:
            manifests.read_manifest(folder)
        except CheckpointError:
            raise CheckpointError(
                f"{folder / manifests.FILE_NAME} belongs to something else; save in another folder"
            ) from None
    _remove_unlisted(folder)
    return max(generations, default=0) + 1


def _completed(manifest: Manifest, reports: list[Any]) -> Manifest:
    tensors = {}
    for name, entry in manifest.tensors.items():
        holders = {parts[name]: rank for rank, (_, parts) in enumerate(reports) if name in parts}
        if holders and len(holders) != entry.partition.parts:
            raise CheckpointError(
                f"{name} is divided among {entry.partition.parts} ranks, but comm has only "
                f"{len(holders)} of them; pass the communicator of all ranks, such as mesh.world"
            )
        tensors[name] = replace(entry, files=[holders[part] for part in sorted(holders)])
    return replace(manifest, shards=tuple(Shard(**shard) for shard, _ in reports), tensors=tensors)


def _commit(folder: Path, manifest: Manifest) -> None:
    try:
        for shard in manifest.shards:
            require_present(folder, shard)
    except CheckpointError:
        raise CheckpointError(
            f"rank 0 cannot see {folder / shard.file}, which another rank wrote; save on a file "
            "system that all ranks share"
        ) from None
    with files.atomic_write(folder / manifests.FILE_NAME) as file:
        file.write(manifests.encode(manifest))


def _remove_unlisted(folder: Path) -> None:
    """Remove what older and unfinished saves left. With a damaged manifest, remove nothing."""
    with suppress(OSError, CheckpointError):
        listed = set()
        if (folder / manifests.FILE_NAME).exists():
            listed = {shard.file for shard in manifests.read_manifest(folder).shards}
        for name in {name[0] for name in _shard_names(folder)} - listed:
            (folder / name).unlink()
        for path in folder.glob(f"{manifests.FILE_NAME}*{files.PARTIAL_SUFFIX}"):
            path.unlink()


def _shard_names(folder: Path) -> list[Any]:
    matches = (manifests.SHARD_NAME.fullmatch(path.name) for path in folder.iterdir())
    return [match for match in matches if match]
