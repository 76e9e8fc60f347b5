"""A model that a run needs and does not hold: the base of its adapters, or its teacher."""

import os
import zlib
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np

from ruda_np.autograd import FlatSource, Parameter
from ruda_np.backend import DTypeLike, HostArray, as_float_dtype, backend_for
from ruda_np.comm import Communicator, world
from ruda_np.common.checks import listing
from ruda_np.models.hf.origin import as_path
from ruda_np.models.hf.weights import whole
from ruda_np.models.runs import open_model
from ruda_np.nn import Module

_as_loaded: WeakKeyDictionary[Module, dict[str, tuple[Parameter, FlatSource | int]]]
"""Each weight with the reader of its file, or with its checksum if adapters were merged into it."""
_as_loaded = WeakKeyDictionary()


class FrozenModel(NamedTuple):
    model: Any
    name: str
    """Its name on the hub with its commit, or its folder in full."""
    digest: str
    """It differs once that model has been trained further or replaced."""


def load_frozen(
    name_or_folder: str | os.PathLike[str],
    *,
    dtype: DTypeLike = "float32",
    device: str = "cpu",
    comm: Communicator | None = None,
) -> FrozenModel:
    """`models.load` with every weight frozen, and with what a run needs to know the model again.

    All ranks of `comm` call this; the default is all of the job's. Pass the result to a `Trainer`
    as `frozen`.
    """
    as_float_dtype(dtype), backend_for(device)
    comm, path = comm or world(), as_path(name_or_folder)
    opened = open_model(name_or_folder, dtype, device, comm)
    digest = opened.digest(comm)
    origin = opened.model._origin
    name = str(path.absolute() if path.exists() else origin.pinned_name or name_or_folder)
    model = opened.merged().requires_grad_(False)
    _as_loaded[model] = {
        key: (weight, weight._flat_source() if weight.is_deferred else _checksum(whole(weight)))
        for key, weight in model.named_parameters()
    }
    return FrozenModel(model, name, digest)


def require_as_loaded(frozen: FrozenModel, comm: Communicator) -> None:
    """Checkpoints leave the frozen weights to the base, so they must be the base's. Collective.

    A weight that no rank has read yet cannot have changed. The others are gathered one at a time.
    """
    loaded = _as_loaded.get(frozen.model, {})
    weights = [(name, p) for name, p in frozen.model.named_parameters() if not p.requires_grad]
    read = comm.all_reduce(np.array([not weight.is_deferred for _, weight in weights], bool), "max")
    changed = []
    for (name, weight), is_read in zip(weights, read, strict=True):
        original, source = loaded.get(name, (None, 0))
        is_same = weight is original
        if not is_same or (is_read and not _equals(whole(weight), source)):
            changed.append(name)
    with comm.shared_errors():
        if changed:
            raise ValueError(
                f"Trainer: the frozen weights {listing(changed, 3)} are not as load_frozen gave "
                f"them, but checkpoints would leave them to {frozen.name}; leave `frozen` out, "
                "which saves the whole model"
            )


def _equals(values: HostArray, source: FlatSource | int) -> bool:
    if callable(source):
        source = _checksum(source(0, values.size).astype(values.dtype, copy=False))
    return _checksum(values) == source


def _checksum(values: HostArray) -> int:
    return zlib.crc32(np.ascontiguousarray(values).reshape(-1).view(np.uint8).data)
