"""Making a model and an optimizer ready for the loop: sharding, masters, and their checks."""

from collections.abc import Callable, Mapping
from typing import Any, Literal

from ruda_np import models, nn, optim
from ruda_np.backend import FLOAT16, is_half
from ruda_np.checkpoint import contents
from ruda_np.comm import Communicator, Mesh, placement_of, world
from ruda_np.comm.sameness import require_same
from ruda_np.common.checks import kind_of
from ruda_np.distributed import fully_shard
from ruda_np.models.parallelize import divide_tokens

_FLOAT16_SCALE, _FLOAT16_GROWTH_STEPS = 2.0**12, 500


def checked_mesh(caller: str, mesh: object) -> Mesh:
    if mesh is None:
        return Mesh(world())
    if not isinstance(mesh, Mesh):
        raise ValueError(
            f"{caller}: mesh is a {kind_of(mesh)}, expected a Mesh, such as "
            "dist.Mesh(dist.world(), tensor=2)"
        )
    return mesh


def require_agreement(values: Mapping[str, Any], comm: Communicator) -> None:
    """Ranks that differ here would hang, or train on without a word."""
    require_same(values, comm, "the trainer divides the work itself", "Trainer")


def prepare(
    model: nn.Module, optimizer: optim.Optimizer | Callable[[Any], optim.Optimizer], mesh: Mesh
) -> optim.Optimizer:
    """Shard the model if that is left to do, and give the optimizer that the loop steps."""
    if not any(parameter.requires_grad for parameter in model.parameters()):
        raise ValueError("Trainer: the model has no trainable parameter; call requires_grad_()")
    placements = [parameter.placement for parameter in model.parameters() if parameter.placement]
    if callable(optimizer) and not placements:
        models.parallelize(model, mesh)
    elif callable(optimizer) and not any(placement._is_flat for placement in placements):
        divide_tokens(model, mesh)  # the script has split its layers by itself
        fully_shard(model, mesh)
    elif placements:
        _require_divided_over(model, mesh)
    elif isinstance(optimizer, optim.Optimizer) and mesh.world.size > 1:
        raise ValueError(
            f"Trainer: the optimizer was built before the model was sharded over the "
            f"{mesh.world.size} ranks; pass a function that builds it, such as `lambda model: "
            "optim.AdamW(model.parameters())`, or call models.parallelize(model, mesh) first"
        )
    built = optimizer(model) if callable(optimizer) else optimizer
    if not isinstance(built, optim.Optimizer):
        raise ValueError(
            f"Trainer: optimizer is a {kind_of(built)}, expected an optim.Optimizer, or a "
            "function that builds one from the model"
        )
    contents.optimized(built, contents.named_tensors(model))
    return with_masters(built)


def read_weights(model: nn.Module, comm: Communicator) -> None:
    """Weights are read on first use. This brings out a bad file before the work starts."""
    with comm.shared_errors():
        for parameter in model.parameters():
            _ = parameter.data


def _require_divided_over(model: nn.Module, mesh: Mesh) -> None:
    for parameter in model.parameters():
        placement = placement_of(parameter)
        shards = placement._partition.shards or 1
        replicas = placement._replicas.mesh.replicate.size if placement._replicas else 1
        if parameter.requires_grad and replicas != mesh.replicate.size:
            raise ValueError(
                f"Trainer: {parameter._describe()} has {replicas} replica(s), expected the mesh's "
                f"{mesh.replicate.size}; divide the whole model with "
                "models.parallelize(model, mesh), and pass that `mesh`"
            )
        if parameter.requires_grad and shards != mesh.shards.size:
            raise ValueError(
                f"Trainer: {parameter._describe()} is sharded over {shards} rank(s), expected the "
                f"mesh's {mesh.shards.size} data rank(s); divide the whole model with "
                "models.parallelize(model, mesh), and pass that `mesh`"
            )


def with_masters(
    optimizer: optim.Optimizer, rounding: Literal["nearest", "dithered"] = "nearest"
) -> optim.Optimizer:
    """Mixed-precision training (Micikevicius et al., arXiv 1710.03740)."""
    halves = [parameter for parameter in optimizer.parameters if is_half(parameter.dtype)]
    if not halves or isinstance(optimizer, optim.Fp32MasterOptimizer):
        return optimizer
    for parameter in halves:
        parameter.grad_dtype = "float32"
    # Clipping must follow the unscaling, so it moves to the wrapper.
    groups = optimizer.param_groups
    clipping = groups[0]["clipping"]
    if all(group["clipping"] == clipping for group in groups):
        for group in groups:
            group["clipping"] = None
    else:
        clipping = None
    if any(parameter.dtype == FLOAT16 for parameter in halves):
        return optim.Fp32MasterOptimizer(
            optimizer, _FLOAT16_SCALE, clipping, growth_interval=_FLOAT16_GROWTH_STEPS
        )
    return optim.Fp32MasterOptimizer(optimizer, clipping=clipping, rounding=rounding)
