"""The load-balancing loss of a mixture of experts (Fedus et al., arXiv 2101.03961).

It multiplies two means over tokens, so it is no sum over tokens, and the mean of its values on the
parts of a batch is another loss (Qiu et al., arXiv 2501.11873). Once the whole batch's counts are
known it is linear in the probabilities, and then each part has a share.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from ruda_np import ops
from ruda_np.autograd import Tensor, data_of
from ruda_np.backend import HostArray, backend_of
from ruda_np.comm import Communicator
from ruda_np.ops import checks as check


class Routing(NamedTuple):
    """What one `MoE` layer's router did with the tokens of one call."""

    counts: HostArray
    """int64 [E]: how many tokens went to each expert."""

    probability_sums: Tensor
    """[E]: each expert's probability, summed over tokens, in float32 at the least."""

    top_k: int


def expert_counts(routings: Sequence[Routing], comm: Communicator | None = None) -> HostArray:
    """The layers' counts as int64 [layers, E], summed over `comm` by one all-reduce if given."""
    are_routings = isinstance(routings, Sequence) and all(isinstance(r, Routing) for r in routings)
    if not are_routings or len({len(routing.counts) for routing in routings}) != 1:
        raise ValueError(
            "routings is expected to be a list of at least one Routing, all with the same number "
            'of experts, such as model(ids, auxiliary=True)[1]["routing"]'
        )
    counts = np.array([routing.counts for routing in routings], np.int64)
    return counts if comm is None else comm.all_reduce(counts)


def balance_loss(
    routings: Sequence[Routing],
    counts: Any = None,
    *,
    comm: Communicator | None = None,
    pooled: bool = False,
) -> Tensor:
    """E·Σₑ (share of tokens sent to e)·(mean probability of e), which is `top_k` at even load.

    If the routings are of a part of a batch, give the whole batch's `counts` [layers, E], or the
    `comm` whose ranks hold the parts. The result is then this part's share: the shares, and their
    gradients, add up to the whole batch's.

    Layers are averaged. With `pooled` their tokens count as one layer's, as in transformers, where
    one layer's favourite can make up for another's.
    """
    if counts is not None and comm is not None:
        raise ValueError("balance_loss: counts is given with comm, expected only one of them")
    if comm is not None and comm._mesh:
        comm._mesh._require("balance_loss", comm, "loss")
    own = expert_counts(routings)
    if counts is None:
        counts = expert_counts(routings, comm)
    counts = check.host_array("balance_loss", "counts", counts)
    check.shape("balance_loss", "counts", counts, own.shape)
    if not (counts.sum(1) >= own.sum(1)).all():
        raise ValueError(
            "balance_loss: counts add up to fewer tokens than the routings have, expected those of "
            "a whole batch that holds these tokens"
        )
    layers, experts = own.shape
    tokens = counts.sum(1, keepdims=True) / [[routing.top_k] for routing in routings]
    if pooled:
        weights = counts.sum(0, keepdims=True) / max(tokens.sum(), 1) ** 2
    else:
        weights = counts / np.maximum(tokens, 1) ** 2 / layers
    sums = ops.stack([routing.probability_sums for routing in routings])
    return (sums * backend_of(data_of(sums)).asarray(experts * weights, sums.dtype)).sum()
