"""The memory that a rank is sure to need: a lower bound, from shapes alone.

It counts only arrays that exist together, at one of a few moments of a step. Temporaries, the
state of scans, logits, the interpreter and the allocator's slack all come on top.
"""

import math
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any, TypeAlias

from ruda_np import models, nn, optim
from ruda_np.autograd import Parameter
from ruda_np.comm import Mesh
from ruda_np.distributed.fsdp.unshard import unsharded_parameters
from ruda_np.models.blocks import takes_context
from ruda_np.models.decoder import LanguageHead

Moment: TypeAlias = dict[str, int]
"""Bytes that are held at once, by what they are."""

WEIGHTS, FROZEN, STATE = "weights", "frozen weights", "optimizer state"
GRADIENTS, GATHERED, ACTIVATIONS = "gradients", "a gathered block", "activations"


def of_training(
    model: nn.Module,
    others: Iterable[nn.Module],
    optimizer: optim.Optimizer,
    mesh: Mesh,
    *,
    tokens: int,
    accumulates: bool,
    has_state: bool,
) -> list[Moment]:
    """At the update, at the end of a forward pass, and while the largest block is gathered.

    The models are divided already. `tokens` are those of a micro-batch, or 0 if they are unknown.
    `has_state` says whether a pass follows an update, as in any run of more than one step.
    """
    device, trained = optimizer.parameters[0].device, state_bytes(optimizer)
    everything = {p for each in (model, *others) for p in each.parameters() if p.device == device}
    weights = {WEIGHTS: _stored(trained), FROZEN: _stored(everything - trained.keys())}
    state = {STATE: sum(parameter.size * size for parameter, size in trained.items())}
    dense = trained.keys() - _sparsely_written(model, mesh)
    gradients = {GRADIENTS: sum(p.size * p.grad_dtype.itemsize for p in dense)}
    held = weights | (state if has_state else {})
    forward = held | (gradients if accumulates else {})
    if tokens and isinstance(model, models.Decoder) and _has_its_own_ends(model):
        forward[GATHERED] = _largest_block([model.lm_head.weight], (), mesh)
        forward[ACTIVATIONS] = _stretch(tokens, mesh) * _saved_for_a_token(model, mesh)
    gathered = {GATHERED: _largest_block(everything, dense, mesh)}
    return [weights | state | gradients, forward, held | gathered]


def of_evaluation(model: models.Decoder, mesh: Mesh, tokens: int) -> list[Moment]:
    """While the largest block is gathered, and in the widest MLP."""
    parameters = list(model.parameters())
    mlps = [block.mlp for block in model.blocks if isinstance(block.mlp, nn.GatedMLP | nn.MLP)]
    width = max((_saved_by(mlp, model.config.hidden_size, mesh) for mlp in mlps), default=0)
    weights = {WEIGHTS: _stored(parameters)}
    return [
        weights | {GATHERED: _largest_block(parameters, (), mesh)},
        weights | {ACTIVATIONS: _stretch(tokens, mesh) * width * _itemsize(model)},
    ]


def state_bytes(optimizer: optim.Optimizer) -> dict[Parameter, int]:
    """For an element of each trained parameter, with its master."""
    layouts = {
        member.parameter: optimizer._layout(member.parameter, member.rule)
        for member in optimizer._members()
        if member.parameter.requires_grad
    }
    return {parameter: len(each.names) * each.dtype.itemsize for parameter, each in layouts.items()}


def _has_its_own_ends(model: models.Decoder) -> bool:
    """A script may have put any module in their place, as for a soft prompt."""
    table, head = model.model.embed_tokens, model.lm_head
    return isinstance(table, nn.Embedding) and isinstance(head, LanguageHead)


def _stored(parameters: Iterable[Parameter]) -> int:
    return sum(parameter.size * parameter.dtype.itemsize for parameter in parameters)


def _stretch(tokens: int, mesh: Mesh) -> int:
    return tokens // mesh.context.size


def _sparsely_written(model: nn.Module, mesh: Mesh) -> set[Parameter]:
    """Tables whose gradient is zeros but for a batch's rows. The host gives those no pages."""
    if mesh.loss.size > 1:
        return set()
    uses = Counter(p for layer in model.modules() for p in layer.parameters(recurse=False))
    tables = (layer.weight for layer in model.modules() if isinstance(layer, nn.Embedding))
    return {table for table in tables if uses[table] == 1 and table.device == "cpu"}


def _largest_block(
    parameters: Iterable[Parameter], trained: Iterable[Parameter], mesh: Mesh
) -> int:
    """Its whole weights, or its whole gradients. On one rank they are the slices themselves."""
    sizes = Counter[object]()
    for kind, chosen in ((WEIGHTS, parameters), (GRADIENTS, trained)):
        for parameter in chosen if mesh.shards.size > 1 else ():
            if (whole := unsharded_parameters.get(id(parameter))) is not None:
                dtype = whole.dtype if kind == WEIGHTS else whole.grad_dtype
                sizes[kind, whole.bucket] += whole.size * dtype.itemsize
    return max(sizes.values(), default=0)


def _saved_for_a_token(model: models.Decoder, mesh: Mesh) -> int:
    """The bytes that the tape keeps. It records nothing before the first trained parameter."""
    hidden, is_recorded = model.config.hidden_size, model.model.embed_tokens.weight.requires_grad
    widths = []
    for block in model.blocks:
        if is_recorded and takes_context(block):
            layers = [layer for layer in (block.mixer, block.mlp) if layer is not None]
            # Each norm keeps its input, and each built-in layer the norm's output.
            inputs = hidden * (len(layers) + sum(map(_is_built_in, layers)))
            widths.append(inputs + sum(_saved_by(layer, hidden, mesh) for layer in layers))
        is_recorded = is_recorded or any(p.requires_grad for p in block.parameters())
    return _held_at_once(widths, hidden, recompute=model.recompute) * _itemsize(model)


def _held_at_once(widths: Sequence[int], hidden: int, *, recompute: bool) -> int:
    if not recompute:
        return sum(widths)
    return max((number * hidden + width for number, width in enumerate(widths)), default=0)


def _saved_by(layer: Any, hidden: int, mesh: Mesh) -> int:
    """A built-in layer keeps the inner side of each projection from or to the hidden state."""
    if not _is_built_in(layer):
        return 0
    if isinstance(layer, nn.MoE):  # whose experts each rank of a tensor group has whole
        shared = _saved_by(layer.shared_expert, hidden, mesh)
        return layer.top_k * (hidden + 3 * layer.expert_size) + shared
    linears = [each for each in layer.modules() if isinstance(each, nn.Linear | nn.LoRALinear)]
    shapes = [each.weight.whole_shape for each in linears]
    return (
        sum(math.prod(shape) for shape in shapes if hidden in shape) // hidden // mesh.tensor.size
    )


def _is_built_in(layer: object) -> bool:
    return type(layer).__module__.startswith("ruda_np.") and "forward" not in vars(layer)


def _itemsize(model: models.Decoder) -> int:
    """That of the activations, which `compute_dtype` may have narrowed."""
    table = model.model.embed_tokens.weight
    return unsharded_parameters.get(id(table), table).dtype.itemsize
