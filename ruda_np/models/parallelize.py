"""One call that spreads a model over a mesh."""

from collections.abc import Callable
from typing import Any, TypeVar

from ruda_np import distributed as dist
from ruda_np.autograd import Tensor
from ruda_np.common.checks import kind_of
from ruda_np.distributed.tensor import linear, vocabulary
from ruda_np.losses import VocabParallelLossLayout
from ruda_np.models.decoder import Decoder, LanguageHead
from ruda_np.nn import Module

ModelT = TypeVar("ModelT", bound=Module)


def parallelize(model: ModelT, mesh: dist.Mesh, **options: Any) -> ModelT:
    """Split the model over `mesh.tensor`, then shard it over the rest, in place, and return it.

    Calls, names and initial weights stay as they were. The ranks of a tensor or context group must
    be given the same rows, whose tokens each decoder in the model divides over `mesh.context`.
    A decoder's token table and head are split by vocabulary: its loss never gathers logits, and its
    `Features` hold this rank's rows of the head. `options` go to `fully_shard`.
    """
    if not isinstance(mesh, dist.Mesh):
        raise ValueError(
            f"parallelize: mesh is a {kind_of(mesh)}, expected a Mesh, such as "
            "dist.Mesh(dist.world(), tensor=2)"
        )
    divide_tokens(model, mesh)
    if mesh.tensor.size > 1:
        dist.tensor_parallel(model, mesh.tensor)
        if isinstance(model, Decoder):
            layout = VocabParallelLossLayout.even(model.config.vocab_size, mesh.tensor.size)
            dist.vocab_parallel_embedding(model.model.embed_tokens, mesh.tensor, layout)
            _split_head(model.lm_head, mesh.tensor, layout)
    return dist.fully_shard(model, mesh, **options)


def divide_tokens(model: Module, mesh: dist.Mesh) -> None:
    if mesh.context.size > 1:
        for decoder in (module for module in model.modules() if isinstance(module, Decoder)):
            decoder._context = mesh.context


def is_divided(model: Decoder) -> bool:
    return any(parameter.placement for parameter in model.parameters())


def vocabulary_split(model: Decoder) -> tuple[VocabParallelLossLayout, dist.Communicator] | None:
    """The `layout` and `comm` for a loss on this model's `Features`, if its head is split."""
    layout, comm = model.lm_head.layout, model.lm_head.comm
    return None if layout is None or comm is None else (layout, comm)


def _split_head(
    head: LanguageHead, comm: dist.Communicator, layout: VocabParallelLossLayout
) -> None:
    split = vocabulary.vocabulary_split("parallelize", layout.vocabulary_size, comm, layout)
    linear.split_parameter(head.weight, comm, split)
    head.layout, head.comm = layout, comm

    def whole_logits(
        call: Callable[..., Any], hidden: Tensor, labels: Any = None, **options: Any
    ) -> Any:
        # The fused losses sum the gradient of `hidden` over ranks themselves.
        if labels is not None or options.get("features"):
            return call(hidden, labels, **options)
        logits = call(dist.copy_to_region(hidden, comm), **options)
        return linear.gather_last_axis(logits, comm, split)

    head.wrap_calls(whole_logits)
