"""A loss's mean over held-out rows."""

from collections.abc import Callable
from typing import Any

from ruda_np.arrays import keep_tensors
from ruda_np.autograd import no_grad
from ruda_np.comm import Mesh
from ruda_np.common.checks import integer, optional
from ruda_np.data.datasets import as_dataset, spread
from ruda_np.nn import Module
from ruda_np.training.passes import Loss, Means, call_loss, eval_mode, micro_batches, quotients
from ruda_np.training.preparation import checked_mesh


def evaluate(
    model: Module,
    loss: Loss,
    data: Any,
    *,
    micro_batch_size: int = 32,
    rows: int | None = None,
    mesh: Mesh | None = None,
    on_progress: Callable[[int], None] | None = None,
) -> dict[str, float]:
    """The means over all the data of "loss" and of its metrics, and the loss's weight as "count".

    `loss` and `data` are as for a `Trainer`. The model runs in eval mode, and is left as it was.
    All ranks of `mesh` call this, and `mesh.batch` divides the rows: at most `rows` of them,
    evenly spread. `on_progress` gets about how many are done.
    """
    limit = integer(1)("evaluate", "micro_batch_size", micro_batch_size)
    dataset, mesh = as_dataset(data), checked_mesh("evaluate", mesh)
    ranks = mesh.batch
    chosen = spread(len(dataset), optional(integer(1))("evaluate", "rows", rows))
    parts = micro_batches(len(chosen), ranks, limit, lambda r: dataset.take([chosen[i] for i in r]))
    means = Means()
    with eval_mode(model):
        for done, part in enumerate(parts, 1):
            with no_grad(), keep_tensors():
                terms, metrics = call_loss(loss, model, part)
                means.add({"loss": terms, **metrics}, part.weighed_rows)
            if on_progress:
                on_progress(min(done * limit * ranks.size, len(chosen)))
    totals = means.totals(mesh.loss)
    total, count = totals["loss"]
    # Each rank of a context group has counted the same rows.
    own = {"loss": total / count if count else 0.0, "count": count / mesh.context.size}
    return quotients(totals) | own
