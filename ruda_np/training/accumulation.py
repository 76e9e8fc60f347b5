"""The gradient of a whole batch's mean loss, from the micro-batches of all ranks.

A pass divides its terms by the weight of the whole batch, which later passes have yet to show. So
it divides by a forecast, and if that turns out wrong the gradients are scaled once at the end.
"""

import math
from collections.abc import Sequence

from ruda_np import nn
from ruda_np.autograd import Tape, Tensor, no_grad, random_step
from ruda_np.backend import backend_of, is_exact
from ruda_np.comm import Communicator, Mesh
from ruda_np.distributed import accumulating
from ruda_np.training.balancing import ExpertLoad
from ruda_np.training.passes import Loss, Means, MicroBatch, call_loss, number, quotients


class Accumulation:
    """One step's passes. All ranks call each method."""

    def __init__(
        self,
        model: nn.Module,
        loss: Loss,
        mesh: Mesh,
        step: int,
        experts: list[nn.MoE],
        balance_weight: float,
    ) -> None:
        self._model, self._loss, self._comm, self._step = model, loss, mesh.loss, step
        self._has_experts, self._load = bool(experts), ExpertLoad(experts)
        self._balance_weight = balance_weight if experts else 0.0
        self._shares: list[Tensor] = []
        self._means = Means()
        self._correction = 1.0

    def run(self, parts: Sequence[MicroBatch], loss_scale: float) -> None:
        """Add the gradient, times `loss_scale`, to the parameters' `.grad`."""
        first, *later = parts
        # In exact mode a pass must not know whether it is its rank's only one, or who has others.
        is_split, sharers = bool(later) or is_exact(), Communicator() if is_exact() else self._comm
        forecast, weights = None, []
        with self._load.listening(), accumulating(self._model, len(parts)):
            counted = self._count(later) if is_split and self._balance_weight else None
            for part in parts:
                with random_step(self._step, rows=part.rows):
                    with Tape() as tape:
                        terms, metrics = call_loss(self._loss, self._model, part)
                        if is_split:
                            weights.append(terms._weight())
                        if is_split and part is first:
                            forecast = self._forecast(number(weights[0]), parts, counted)
                        share = terms.global_mean(sharers, total_weight=forecast)
                        objective = self._balanced(_recorded(share), part, is_first=part is first)
                    tape.backward(objective, loss_scale)
                self._shares.append(share.detach())
                self._means.add(metrics, part.weighed_rows)
        if forecast:
            self._correct(forecast, self._comm.exact_sum(map(number, weights)))

    def metrics(self) -> dict[str, float]:
        """Reading a number waits for the device, so call this once all work is queued."""
        shares = [share.item() for share in self._shares]
        loss = (self._comm.exact_sum(shares) if is_exact() else sum(shares)) * self._correction
        load = self._load.metrics(self._comm) if self._has_experts else {}
        return {"loss": loss, **load, **quotients(self._means.totals(self._comm))}

    def _count(self, parts: Sequence[MicroBatch]) -> list[float]:
        """Run forward only, to count each expert's tokens. Returns each part's weight."""
        buffers = [(each, backend_of(each.data).copy(each.data)) for each in self._model.buffers()]
        weights = []
        for part in parts:
            with random_step(self._step, rows=part.rows), no_grad():
                weights.append(call_loss(self._loss, self._model, part)[0]._weight())
            self._load.end_pass(counts=bool(part.weighed_rows), is_final=False)
        for buffer, values in buffers:  # running statistics must not see these rows twice
            buffer.data = values
        return list(map(number, weights))

    def _balanced(self, share: Tensor, part: MicroBatch, *, is_first: bool) -> Tensor:
        routings = self._load.end_pass(counts=bool(part.weighed_rows), is_final=True)
        if not self._balance_weight:
            return share
        if is_first:
            self._load.sum_counts(self._comm)
        balance = self._load.share(routings)
        return share if balance is None else share + self._balance_weight * balance.to(share.dtype)

    def _forecast(
        self, first: float, parts: Sequence[MicroBatch], counted: list[float] | None
    ) -> float:
        """The whole batch's weight, from the first part's and what is known of the others'."""
        if counted is not None:
            return self._comm.exact_sum([first, *counted]) or 1.0
        known, others, a_row = [first], parts[1:], first / max(parts[0].weighed_rows, 1)
        if is_exact():  # by now, one rank alone would have seen no other than rank 0's first part
            a_row = self._comm.broadcast_value(a_row)
            known, others = ([], parts) if self._comm.rank else (known, others)
        guesses = [
            getattr(part.batch, "target_count", a_row * part.weighed_rows)
            for part in others
            if part.weighed_rows
        ]
        return self._comm.exact_sum(known + guesses) or 1.0

    def _correct(self, forecast: float, weight: float) -> None:
        if not weight or math.isclose(forecast, weight, rel_tol=1e-14):
            return
        self._correction = forecast / weight
        for parameter in self._model.parameters():
            if (grad := parameter.grad) is not None:
                parameter.grad = backend_of(grad).asarray(grad * self._correction, grad.dtype)


def _recorded(share: object) -> Tensor:
    if not isinstance(share, Tensor) or not share.requires_grad:
        raise ValueError(
            "the loss depends on no trained parameter; compute it from the model's output by "
            "ruda_np's ops, with no .numpy(), .detach() or no_grad on the way"
        )
    return share
