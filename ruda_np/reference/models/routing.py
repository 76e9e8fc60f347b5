"""Follow a port's choice of experts wherever rounding could have decided it."""

import itertools
from collections.abc import Callable

import numpy as np

from ruda_np.autograd import Tensor, data_of
from ruda_np.backend import HostArray, backend_of, to_backend, to_host, work_dtype
from ruda_np.nn import MoE
from ruda_np.reference.models.measures import roundoff

_TIE_ROUNDINGS = 4
_MOST_CHOICES = 20


def chosen_experts(
    layer: MoE,
    tokens: Tensor,
    logits: HostArray,
    unit: float,
    theirs: Callable[[HostArray], HostArray] | None,
) -> HostArray:
    """A mask [N, E] of the top experts, with near ties broken as the port's result shows.

    `theirs` gives that result, if there is one, in the layout of ours.
    """
    order = np.argsort(-logits, axis=1, kind="stable")
    chosen = np.argsort(order, axis=1) < layer.top_k
    if theirs is None or layer.top_k == layer.num_experts:
        return chosen
    rows, masks = list(range(len(chosen))), list(chosen)
    for row, ranking in enumerate(order):
        for mask in _other_choices(logits[row], ranking, layer.top_k, unit):
            rows.append(row)
            masks.append(mask)
    if len(rows) == len(chosen):
        return chosen
    backend = backend_of(data_of(tokens))
    forced = Tensor(to_backend(steered(logits[rows], np.array(masks)), backend, tokens.dtype))
    restore = layer.gate.wrap_calls(lambda *_: forced)
    try:
        results = to_host(data_of(layer.forward(tokens[np.array(rows)])))
    finally:
        restore()
    distances = np.abs(results - theirs(results[: len(chosen)])[rows]).sum(axis=1)
    closest = {rows[index]: index for index in np.argsort(distances, kind="stable")[::-1]}
    return np.array([masks[closest[row]] for row in range(len(chosen))])


def _other_choices(logits: HostArray, ranking: HostArray, k: int, unit: float) -> list[HostArray]:
    ranked = logits[ranking]
    margin = _TIE_ROUNDINGS * unit * max(1.0, abs(ranked[k - 1]))
    certain = int(np.sum(ranked[:k] > ranked[k] + margin))
    possible = k + int(np.sum(ranked[k:] >= ranked[k - 1] - margin))
    choices = itertools.combinations(ranking[certain:possible], k - certain)
    return [
        np.isin(np.arange(len(logits)), [*ranking[:certain], *choice])
        for choice in itertools.islice(choices, 1, _MOST_CHOICES)
    ]


def steered(logits: HostArray, chosen: HostArray) -> HostArray:
    """The logits, moved as little as makes the chosen experts the top ones."""
    if chosen.all():
        return logits
    wide = logits.astype(np.float64)
    lowest = wide.min(axis=1, keepdims=True, where=chosen, initial=np.inf)
    highest = wide.max(axis=1, keepdims=True, where=~chosen, initial=-np.inf)
    edge = (lowest + highest) / 2
    gap = 2 * roundoff(logits.dtype) * np.abs(edge) + 8 * roundoff(work_dtype(logits.dtype))
    moved = np.where(chosen, np.maximum(wide, edge + gap), np.minimum(wide, edge - gap))
    return moved.astype(logits.dtype)
