"""The entry by which a divided module's `state_dict` says whose parts it holds.

All ranks' slices have the same names and shapes, so nothing else tells them apart. The label is
in the key and the array is empty, so that it survives any file format and any arithmetic.
"""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from ruda_np.autograd import Parameter, Tensor
from ruda_np.backend import Array

_PREFIX = "_parts_of_"


def labelled(state: dict[str, Array], tensors: Iterable[Tensor]) -> dict[str, Array]:
    """The state of those tensors, with a label if any of them is divided among several ranks."""
    label = _label(tensors)
    return state if label is None else {**state, label: np.empty(0, np.float32)}


def unlabelled(state: Mapping[str, Any], tensors: Iterable[Tensor]) -> Mapping[str, Any]:
    """The state without its label, which must be that of those tensors if there is one."""
    found = [key for key in state if isinstance(key, str) and key.startswith(_PREFIX)]
    if not found:
        return state
    own = _label(tensors)
    for label in found:
        if label != own:
            raise ValueError(
                f"load_state_dict: the state holds the {_in_words(label)}, expected "
                f"{'whole tensors' if own is None else 'the ' + _in_words(own)}; between ranks, "
                "move weights by checkpoint.save and load, or by dist.full_state_dict and "
                "dist.load_full_state_dict"
            )
    return {key: value for key, value in state.items() if key != own}


def _label(tensors: Iterable[Tensor]) -> str | None:
    """The place of the most finely divided parameter decides the places of the others."""
    placements = [t.placement for t in tensors if isinstance(t, Parameter) and t.placement]
    finest = max(placements, key=lambda placement: placement._group.size, default=None)
    if finest is None or finest._group.size == 1:
        return None
    partition = finest._partition
    return f"{_PREFIX}rank_{finest._group.rank}_on_mesh_{partition.shards or 1}x{partition.pieces}"


def _in_words(label: str) -> str:
    return label.replace("_", " ").strip()
