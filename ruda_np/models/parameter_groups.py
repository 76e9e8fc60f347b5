"""Which optimizer suits which parameter."""

from collections.abc import Iterator

from ruda_np import nn
from ruda_np.autograd import Parameter
from ruda_np.common.checks import kind_of


def muon_split(model: nn.Module) -> tuple[list[Parameter], list[Parameter]]:
    """The trainable parameters for Muon, and those for AdamW, of a dense or a sharded model.

    Muon gets those whose role is "matrix", and of a mixer its `muon_matrices()`. If the model has
    a module `blocks`, it gets only those in there. AdamW gets all others: tables, heads, routers,
    gates, norms, biases, convolutions and the stacks of experts.
    """
    if not isinstance(model, nn.Module):
        raise ValueError(f"muon_split: model is a {kind_of(model)}, expected an nn.Module")
    blocks = getattr(model, "blocks", None)
    matrices = set(_matrices(blocks if isinstance(blocks, nn.Module) else model))
    trainable = [parameter for parameter in model.parameters() if parameter.requires_grad]
    return [p for p in trainable if p in matrices], [p for p in trainable if p not in matrices]


def _matrices(module: nn.Module) -> Iterator[Parameter]:
    if isinstance(module, nn.Mixer):
        yield from module.muon_matrices()
        return
    yield from (p for _, p in module.named_parameters(recurse=False) if p.role == "matrix")
    for _, child in module.named_children():
        yield from _matrices(child)
