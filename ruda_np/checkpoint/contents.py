"""The tensors of a model, as a checkpoint names them."""

from ruda_np.autograd import Parameter, Tensor
from ruda_np.checkpoint.errors import CheckpointError
from ruda_np.comm import Communicator, Partition, Placement, placement_of, world
from ruda_np.comm.communicator import require_communicator
from ruda_np.comm.placement import sharded_form
from ruda_np.common.checks import kind_of
from ruda_np.nn import Module
from ruda_np.optim import Optimizer


def named_tensors(model: Module) -> dict[str, Tensor]:
    """Parameters and persistent buffers. A tied one comes once, under its first name."""
    if not isinstance(model, Module):
        raise CheckpointError(f"model is a {kind_of(model)}, expected an nn.Module")
    first_names: dict[int, tuple[str, Tensor]] = {}
    for name, tensor in model._named_state().items():
        first_names.setdefault(id(tensor), (name, sharded_form(tensor)))
    return dict(first_names.values())


def optimized(optimizer: Optimizer, tensors: dict[str, Tensor]) -> dict[str, Parameter]:
    """The optimizer's parameters, in its order, by their names in the model."""
    if not isinstance(optimizer, Optimizer):
        raise CheckpointError(f"optimizer is a {kind_of(optimizer)}, expected an optimizer")
    names = {id(tensor): name for name, tensor in tensors.items()}
    for parameter in optimizer.parameters:
        if id(parameter) not in names:
            raise CheckpointError(
                f"the optimizer has {parameter._describe()}, which is not in the model; pass a "
                "module that holds all of its parameters"
            )
    return {names[id(parameter)]: parameter for parameter in optimizer.parameters}


def placement(tensor: Tensor) -> Placement:
    if isinstance(tensor, Parameter):
        return placement_of(tensor)
    return Placement(Partition(tensor.shape), Communicator())


def communicator(caller: str, comm: Communicator | None) -> Communicator:
    if comm is None:
        return world()
    require_communicator(caller, comm)
    return comm
