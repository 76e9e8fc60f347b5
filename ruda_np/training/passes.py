"""One call of a loss on some rows of a batch, and the means of its metrics over many such calls."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from ruda_np.autograd import Tensor, data_of
from ruda_np.backend import FLOAT64, backend_of, is_exact, is_float, to_host
from ruda_np.comm import Communicator, even_intervals
from ruda_np.common.checks import brief, kind_of
from ruda_np.common.exact_math import exact_sum
from ruda_np.losses import LossTerms
from ruda_np.nn import Module
from ruda_np.training.metrics import require_free_name

Loss: TypeAlias = Callable[[Any, Any], Any]


class MicroBatch(NamedTuple):
    rows: range
    """Its rows of the whole batch."""
    batch: Any
    weighed_rows: int
    """How many of them count: all, or none in a filler."""


def micro_batches(
    count: int, comm: Communicator, limit: int | None, read: Callable[[range], Any]
) -> Iterator[MicroBatch]:
    """This rank's rows of `count`, at most `limit` at a time.

    Each pass is collective, so a rank that has run out of rows gets a filler: the first row, with
    no weight. That spares models and losses the empty batch.
    """
    if is_exact():
        # The filler repeats a pass, so it gives no weight a gradient that would have had none.
        size = limit or count
        pieces, filler = comm.micro_batches(count, size), range(min(size, count))
    else:
        own, most = range(*even_intervals(count, comm.size)[comm.rank]), -(-count // comm.size)
        size = limit or most
        pieces, filler = [own[first : first + size] for first in range(0, most, size)], range(1)
    for rows in pieces:
        yield MicroBatch(rows or filler, read(rows or filler), len(rows))


@contextmanager
def eval_mode(model: Module) -> Iterator[None]:
    """Afterwards each module has its own mode again."""
    modes = [(module, module.training) for module in model.modules()]
    model.eval()
    try:
        yield
    finally:
        for module, mode in modes:
            module.training = mode


def call_loss(loss: Loss, model: Module, part: MicroBatch) -> tuple[LossTerms, Mapping[str, Any]]:
    """The loss as terms, in whichever form it came, and the metrics that came with it."""
    result, metrics = loss(model, part.batch), dict[str, Any]()
    if isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], Mapping):
        result, metrics = result
    if isinstance(result, Tensor) and result.shape == ():
        result = _weighted(result, len(part.rows))
    elif isinstance(result, Tensor) and result.shape == (len(part.rows),):
        result = LossTerms(result)
    elif not isinstance(result, LossTerms):
        shape = f" of shape {list(result.shape)}" if hasattr(result, "shape") else ""
        raise ValueError(
            f"the loss returned a {kind_of(result)}{shape}, expected a Tensor with the mean "
            f"or with a value for each of the {len(part.rows)} rows, or a losses.LossTerms, alone "
            "or in a pair with a dict of metrics"
        )
    for name in metrics:
        require_free_name(name)
    return (result, metrics) if part.weighed_rows else (_weighted(result.loss_sum(), 0), {})


def _weighted(value: Any, weight: int) -> LossTerms:
    return LossTerms(value).reweighted(np.array(weight, np.float32))


class Means:
    """Weighted means by name. Sums stay on the device until they are asked for."""

    def __init__(self) -> None:
        self._parts: list[tuple[str, Any, Any]] = []

    def add(self, metrics: Mapping[str, Any], rows: int) -> None:
        """A number is a mean over the rows. In an array, each element counts once."""
        for name, value in metrics.items():
            if isinstance(value, LossTerms):
                self._parts.append((name, data_of(value.loss_sum()), value._weight()))
                continue
            array = backend_of(data_of(value)).xp.asarray(data_of(value))
            if not is_float(array.dtype) and array.dtype.kind not in "biu":
                raise ValueError(
                    f"the metric {name!r} is {brief(value)}, expected a number, an array of "
                    "numbers or a losses.LossTerms"
                )
            total = array.sum(dtype=FLOAT64)
            self._parts.append(
                (name, total, array.size) if array.ndim else (name, total * rows, rows)
            )

    def totals(self, comm: Communicator) -> dict[str, tuple[float, float]]:
        """Each name's sum and weight over all ranks, which need not have seen the same names."""
        own = [(name, number(total), number(weight)) for name, total, weight in self._parts]
        found = defaultdict[str, list[list[float]]](list)
        for parts in comm.all_gather_values(own):
            for name, *pair in parts:
                found[name].append(pair)
        return {
            name: (exact_sum(pair[0] for pair in pairs), exact_sum(pair[1] for pair in pairs))
            for name, pairs in found.items()
        }


def quotients(totals: Mapping[str, tuple[float, float]]) -> dict[str, float]:
    return {
        name: total / weight if weight else math.nan for name, (total, weight) in totals.items()
    }


def number(value: Any) -> float:
    """It waits for the device."""
    return float(value if isinstance(value, int | float) else to_host(data_of(value)))
