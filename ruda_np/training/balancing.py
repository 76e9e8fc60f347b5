"""The load on a model's experts over one step, and each micro-batch's share of the balance loss."""

import functools
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

from ruda_np import nn
from ruda_np.autograd import Tensor, is_replaying
from ruda_np.backend import HostArray
from ruda_np.comm import Communicator
from ruda_np.nn.balancing import Routing, balance_loss
from ruda_np.training.passes import number


class ExpertLoad:
    """It listens to the layers themselves, so it serves any model and any loss."""

    def __init__(self, layers: list[nn.MoE]) -> None:
        self._layers = layers
        self._heard: list[tuple[int, Routing]] = []
        self._counted: list[tuple[int, Routing]] = []
        self._recorded: list[tuple[int, Routing]] = []
        self._counts: list[HostArray] = []

    @contextmanager
    def listening(self) -> Iterator[None]:
        """The backward pass belongs inside too, as `recompute` must run the same ops again."""
        for index, layer in enumerate(self._layers):
            layer._listener = functools.partial(self._listen, index)
        try:
            yield
        finally:
            for layer in self._layers:
                layer._listener = None

    def end_pass(self, *, counts: bool, is_final: bool) -> list[tuple[int, Routing]]:
        """The routings since the last call. `is_final` is False for a pass that is run again."""
        heard, self._heard = self._heard if counts else [], []
        (self._recorded if is_final else self._counted).extend(heard)
        return heard

    def sum_counts(self, comm: Communicator) -> None:
        """One all-reduce, once every row of the batch has been through the layers exactly once."""
        own = [np.zeros(layer.num_experts, np.int64) for layer in self._layers]
        for index, routing in self._counted + self._recorded:
            own[index] += routing.counts
        edges = np.cumsum([len(counts) for counts in own])[:-1]
        self._counts = np.split(comm.all_reduce(np.concatenate(own)), edges)

    def share(self, routings: list[tuple[int, Routing]]) -> Tensor | None:
        """Their share of the whole batch's balance loss: the mean over the layers that ran."""
        shares = [balance_loss([routing], self._counts[i][None]) for i, routing in routings]
        used = sum(bool(counts.any()) for counts in self._counts)
        return sum(shares[1:], shares[0]) / max(used, 1) if shares else None

    def metrics(self, comm: Communicator) -> dict[str, float]:
        """A load is an expert's tokens over an even share of its layer's."""
        if not self._counts:
            self.sum_counts(comm)
        loads = [counts / counts.mean() for counts in self._counts if counts.any()]
        if not loads:
            return {}
        shares = (number(self.share([routing])) for routing in self._recorded)
        return {
            "balance_loss": comm.exact_sum(shares),
            "min_expert_load": float(min(map(min, loads))),
            "max_expert_load": float(max(map(max, loads))),
        }

    def _listen(self, index: int, routing: Routing) -> None:
        if not is_replaying():
            self._heard.append((index, routing))
