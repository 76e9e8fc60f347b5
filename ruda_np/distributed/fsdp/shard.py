"""fully_shard: each rank keeps a flat slice of every parameter, and gathers a block at a time.

This is stage 3 of ZeRO (Rajbhandari et al., arXiv:1910.02054), with FSDP's blocks and prefetching
(Zhao et al., arXiv:2304.11277).
"""

import hashlib
from collections.abc import Iterable, Iterator
from typing import Any

from ruda_np.autograd import Parameter
from ruda_np.backend import DTypeLike, as_float_dtype
from ruda_np.comm import Communicator, Mesh, Partition, Placement, placement_of
from ruda_np.comm.communicator import require_communicator
from ruda_np.comm.placement import ReplicaGroup, divide
from ruda_np.common.checks import kind_of
from ruda_np.distributed.fsdp.buckets import Bucket, UnshardedParameter
from ruda_np.distributed.fsdp.schedule import schedule_of
from ruda_np.distributed.fsdp.unshard import ModuleT, ShardedCalls, unsharded_parameters
from ruda_np.distributed.tensor.linear import require_ties_split
from ruda_np.nn import Module, ModuleDict, ModuleList, ParameterList, Sequential

# A parameter of this many elements, such as a token table, travels alone. That spares it the
# copies into and out of a shared buffer, and it is not held for as long as its small neighbours.
_MIN_OWN_BUCKET = 2**24

_CONTAINERS = (ModuleList, ModuleDict, ParameterList)


class ShardingContext:
    """Shards several modules over one communicator. A parameter that they share stays shared."""

    comm: Communicator

    def __init__(self, comm: Communicator | Mesh) -> None:
        self.comm, self._given = _shard_group("ShardingContext", comm), comm
        self._modules: list[Module] = []

    def shard(self, module: ModuleT, **options: Any) -> ModuleT:
        """`fully_shard` in this context."""
        return fully_shard(module, self._given, context=self, **options)

    def parameters(self) -> Iterator[Parameter]:
        """The parameters of all its modules, with each shared one once, as an optimizer needs."""
        return iter({id(p): p for module in self._modules for p in module.parameters()}.values())


def fully_shard(
    module: ModuleT,
    comm: Communicator | Mesh,
    *,
    blocks: Iterable[Module] | None = None,
    compute_dtype: DTypeLike | None = None,
    grad_dtype: DTypeLike | None = None,
    reshard_after_forward: bool = True,
    prefetch: bool = True,
    context: ShardingContext | None = None,
) -> ModuleT:
    """Shard a module's parameters over the ranks, in place, and return it.

    Between calls each parameter's `.data` is this rank's flat slice, and its `.grad` that slice of
    the **sum** of all ranks' gradients. During a call every weight reads as the whole tensor. All
    ranks must call the module and `backward` equally often, but may take different paths inside.

    Given a `Mesh`, it shards over `mesh.shards` and sums gradients over all of `mesh.loss`.

    A block costs one all-gather in forward, and one all-gather and one reduce-scatter, in float32
    or wider, in backward. `blocks` are submodules: by default the items of the outermost
    ModuleLists and Sequentials. The other parameters form one more block.

    `compute_dtype` is the dtype of gathered weights. Float arguments are cast to it, and results
    back. `grad_dtype="float32"` keeps half-precision parameters' gradients unrounded. Without
    `reshard_after_forward`, weights stay until backward, which saves a gather and costs memory.
    `prefetch` starts the gather that came next in the previous pass while a block computes.
    """
    if not isinstance(module, Module):
        raise ValueError(f"fully_shard: module is a {kind_of(module)}, expected a Module")
    given, comm = comm, _shard_group("fully_shard", comm)
    if context is not None and context.comm is not comm:
        raise ValueError(f"fully_shard: comm is {comm}, expected the context's own communicator")
    dtype = None if compute_dtype is None else as_float_dtype(compute_dtype)
    grad_dtype = None if grad_dtype is None else as_float_dtype(grad_dtype)
    _require_no_hidden_parameters(module)
    require_ties_split("fully_shard", module)
    groups = _group_parameters(module, _default_blocks(module) if blocks is None else blocks)
    schedule = schedule_of(comm)
    if isinstance(given, Mesh):
        schedule.serve(given)
    placements = {
        id(p): _flat_placement(p, comm, schedule.replicas) for _, group in groups for p in group
    }
    tied = [unsharded_parameters[id(p)] for p in module.parameters() if id(p) not in placements]
    for weight in tied:
        if weight.bucket.schedule.comm is not comm:
            raise ValueError(
                f"fully_shard: {weight._describe()} is sharded over another communicator already"
            )
    _require_same_on_all_ranks(module, groups, given.loss if isinstance(given, Mesh) else comm)

    calls = {id(m): ShardedCalls(m, dtype, is_root=m is module) for m in module.modules()}
    calls[id(module)].tied = tied
    for block, group in groups:
        bucket = Bucket(schedule, dtype, reshards=reshard_after_forward, prefetches=prefetch)
        calls[id(block)].buckets.append(bucket)
        for parameter in group:
            weight = UnshardedParameter(parameter, parameter.shape, parameter.placement, bucket)
            unsharded_parameters[id(parameter)] = weight
            bucket.weights.append(weight)
            divide(parameter, Partition(parameter.shape, shards=comm.size), comm.rank)
            parameter.placement = placements[id(parameter)]
            if grad_dtype is not None and parameter.dtype.itemsize < grad_dtype.itemsize:
                parameter.grad_dtype = grad_dtype
    for wrapper in calls.values():
        if next(wrapper.module.parameters(), None) is not None:
            wrapper.module.wrap_calls(wrapper)
    if context is not None:
        context._modules.append(module)
    return module


def _shard_group(caller: str, comm: Communicator | Mesh) -> Communicator:
    if isinstance(comm, Mesh):
        return comm.shards
    require_communicator(caller, comm)
    if comm._mesh:
        comm._mesh._require(caller, comm, "loss", "pass the Mesh itself")
    return comm


def _require_no_hidden_parameters(root: Module) -> None:
    """In a container, a sharded parameter would stay a slice, and another would go unsummed."""
    modules = set(map(id, root.modules()))
    sharded = {id(p) for module in root.modules() for p in module.parameters(recurse=False)}

    def is_misplaced(item: object) -> bool:
        if isinstance(item, Module):
            return id(item) not in modules and any(p.requires_grad for p in item.parameters())
        if isinstance(item, Parameter):
            return item.requires_grad or id(item) in sharded
        return holds_one(item)

    def holds_one(value: object) -> bool:
        items = list(value.values()) if isinstance(value, dict) else value
        return isinstance(items, list | tuple | set) and any(map(is_misplaced, items))

    for module in root.modules():
        for name, value in vars(module).items():
            if holds_one(value):
                raise ValueError(
                    f"fully_shard: {type(module).__name__}.{name} is a {kind_of(value)} with "
                    "parameters in it, which can be neither gathered nor summed over ranks; make "
                    "each an attribute of a module, or use nn.ModuleList, nn.ModuleDict or "
                    "nn.ParameterList, and read it from there"
                )


def _default_blocks(module: Module) -> Iterator[Module]:
    for child in module.children():
        has_forward = isinstance(child, Sequential) or not isinstance(child, _CONTAINERS)
        if isinstance(module, ModuleList) and has_forward:
            yield child
        else:
            yield from _default_blocks(child)


def _group_parameters(
    root: Module, blocks: Iterable[Module]
) -> list[tuple[Module, list[Parameter]]]:
    """Each bucket's block and parameters. That block is the innermost one around all their uses."""
    block_ids = {id(root), *map(id, blocks)}
    if not block_ids <= set(map(id, root.modules())):
        raise ValueError("fully_shard: blocks holds something that is no submodule of module")
    around: dict[int, tuple[Parameter, list[Module]]] = {}

    def visit(module: Module, outer: list[Module]) -> None:
        chain = [*outer, module] if id(module) in block_ids else outer
        for _, parameter in module.named_parameters(recurse=False):
            if isinstance(parameter, UnshardedParameter):
                raise ValueError("fully_shard: the module is in a call or a `gathered` block")
            if id(parameter) not in unsharded_parameters:
                here = [*chain, module] if parameter.size >= _MIN_OWN_BUCKET else chain
                before = around.get(id(parameter), (parameter, here))[1]
                around[id(parameter)] = (parameter, [m for m in before if m in here])
        for child in module.children():
            visit(child, chain)

    visit(root, [])
    groups: dict[tuple[int, int | None], tuple[Module, list[Parameter]]] = {}
    for parameter, chain in around.values():
        key = (id(chain[-1]), id(parameter) if parameter.size >= _MIN_OWN_BUCKET else None)
        groups.setdefault(key, (chain[-1], []))[1].append(parameter)
    return list(groups.values())


def _flat_placement(
    parameter: Parameter, data: Communicator, replicas: ReplicaGroup | None
) -> Placement:
    before = placement_of(parameter)
    if before._is_flat:
        raise ValueError(f"fully_shard: {parameter._describe()} is a flat slice already")
    tensor, mesh = before._group, before._group._mesh
    if tensor.size == 1 or (data.size == 1 and not replicas):
        group = data if tensor.size == 1 else tensor
    elif mesh is not None and mesh.shards is data:
        group = mesh._replica
    else:
        raise ValueError(
            f"fully_shard: {parameter._describe()} is split by tensor parallelism, so comm must be "
            "the Mesh whose `.tensor` split it, or its `.data`"
        )
    return Placement(Partition(before.shape, before._partition.split, data.size), group, replicas)


def _require_same_on_all_ranks(
    module: Module, groups: list[tuple[Module, list[Parameter]]], comm: Communicator
) -> None:
    """Ranks that built different modules would exchange buffers of different sizes."""
    layout = [[(p.shape, p.dtype.name, p.requires_grad) for p in group] for _, group in groups]
    digests = comm.all_gather_values(hashlib.sha256(repr(layout).encode()).hexdigest())
    if odd := next((rank for rank, digest in enumerate(digests) if digest != digests[0]), None):
        raise ValueError(
            f"fully_shard: the {type(module).__name__} on rank {odd} differs from rank 0's, "
            "expected the same blocks, and parameters of the same shapes, dtypes and requires_grad"
        )
