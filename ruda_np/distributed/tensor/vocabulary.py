"""Token tables and heads of which each rank holds an interval of the vocabulary."""

from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np

from ruda_np import ops
from ruda_np.autograd import Operand, Tensor
from ruda_np.backend import backend_for
from ruda_np.comm import Communicator, TensorSplit, reduce_from_region
from ruda_np.common.checks import kind_of
from ruda_np.distributed.tensor import linear
from ruda_np.losses import VocabParallelLossLayout
from ruda_np.nn import Embedding, Linear, LoRALinear, TransformerEmbeddings, TransformerHead
from ruda_np.ops import checks as check

EmbeddingT = TypeVar("EmbeddingT", bound=Embedding | TransformerEmbeddings)
HeadT = TypeVar("HeadT", bound=TransformerHead | Linear | LoRALinear)


def vocab_parallel_embedding(
    embedding: EmbeddingT, comm: Communicator, layout: VocabParallelLossLayout | None = None
) -> EmbeddingT:
    """Split an Embedding, or a TransformerEmbeddings' token table, in place, and return it.

    Ids and the result are replicated, at the cost of one all-reduce. The layout is even by
    default. Split a head that is tied to the table with the same one.
    """
    caller = "vocab_parallel_embedding"
    table = embedding.token if isinstance(embedding, TransformerEmbeddings) else embedding
    if not isinstance(table, Embedding):
        raise ValueError(f"{caller}: embedding is a {kind_of(table)}, expected an Embedding")
    linear.require_unsplit(caller, table, comm)
    split = vocabulary_split(caller, table.num_embeddings, comm, layout)
    linear.split_parameter(table.weight, comm, split)
    ((start, stop),), row = split.intervals[comm.rank], table.padding_idx
    padding = row - start if row is not None and start <= row < stop else None

    def look_up(_: Callable[..., Tensor], indices: Any) -> Operand:
        ids = check.host_integers("embedding", "indices", indices)
        check.indices("embedding", "indices", ids, table.num_embeddings, beside=ids)
        is_own = (start <= ids) & (ids < stop)
        rows = ops.embedding(np.where(is_own, ids - start, 0), table.weight, padding_idx=padding)
        return reduce_from_region(_keep(is_own[..., None], rows), comm)

    table.wrap_calls(look_up)
    linear.mark_split(table)
    return embedding


def vocab_parallel_head(
    head: HeadT,
    comm: Communicator,
    layout: VocabParallelLossLayout | None = None,
    *,
    gather_output: bool = False,
) -> HeadT:
    """Split a TransformerHead or a linear layer by classes, in place, and return it.

    It gives this rank's logits, 0 in padding, for the vocab-parallel losses. With `gather_output`
    it gives exactly all classes, by one all-gather. Backward: as `column_parallel`.
    """
    layer = head.projection if isinstance(head, TransformerHead) else head
    linear.require_linear("vocab_parallel_head", layer, comm)
    split = vocabulary_split("vocab_parallel_head", layer.out_features, comm, layout)
    linear.split_outputs(layer, comm, split)
    linear.copy_input(layer, comm)
    is_real = np.arange(split.widths[comm.rank]) < split.real_width(comm.rank)
    if gather_output:
        layer.wrap_calls(lambda call, x: linear.gather_last_axis(call(x), comm, split))
    elif not is_real.all():
        layer.wrap_calls(lambda call, x: _keep(is_real, call(x)))
    return head


def vocabulary_split(
    caller: str, size: int, comm: Communicator, layout: VocabParallelLossLayout | None
) -> TensorSplit:
    layout = layout or VocabParallelLossLayout.even(size, comm.size)
    if (layout.vocabulary_size, layout.world_size) != (size, comm.size):
        raise ValueError(
            f"{caller}: the layout has {layout.vocabulary_size} classes on {layout.world_size} "
            f"ranks, expected {size} on {comm.size}"
        )
    return TensorSplit.of_widths(0, layout.widths, size)


def _keep(mask: Any, x: Tensor) -> Operand:
    """x where the host mask is true, and 0 with no gradient elsewhere."""
    return ops.where(backend_for(x.device).asarray(mask), x, 0.0)
