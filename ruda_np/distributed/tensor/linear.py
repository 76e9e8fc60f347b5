"""Tensor-parallel linear layers: dense layers, split in place, with their names unchanged."""

import functools
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

from ruda_np import ops
from ruda_np.autograd import Operand, Parameter, Tensor
from ruda_np.comm import (
    Communicator,
    Partition,
    Placement,
    TensorSplit,
    copy_to_region,
    even_intervals,
    placement_of,
    reduce_from_region,
)
from ruda_np.comm.communicator import require_communicator
from ruda_np.comm.placement import divide
from ruda_np.comm.regions import gather_split, scatter_split
from ruda_np.common.checks import kind_of
from ruda_np.nn import Embedding, Linear, LoRALinear, Module
from ruda_np.nn.substitution import substituted

LinearT = TypeVar("LinearT", bound=Linear | LoRALinear)


def column_parallel(layer: LinearT, comm: Communicator, *, gather_output: bool = False) -> LinearT:
    """Split a Linear or a LoRALinear by output features, in place, and return it.

    It takes a replicated input and gives this rank's features, or all of them with
    `gather_output`, which costs one all-gather. Backward: one all-reduce of the input's gradient,
    and one of lora_a's. The first ranks get one more feature if the ranks do not divide them.
    """
    require_linear("column_parallel", layer, comm)
    split = _even_split("column_parallel", "out_features", layer.out_features, comm)
    split_outputs(layer, comm, split)
    copy_input(layer, comm)
    if gather_output:
        layer.wrap_calls(lambda call, x: gather_last_axis(call(x), comm, split))
    return layer


def row_parallel(layer: LinearT, comm: Communicator, *, input_is_parallel: bool = False) -> LinearT:
    """Split a Linear or a LoRALinear by input features, in place, and return it.

    It takes a replicated input, or only this rank's features with `input_is_parallel`, and gives a
    replicated output by one all-reduce. Backward: one all-gather unless the input is parallel, and
    one all-reduce of lora_b's gradient.
    """
    require_linear("row_parallel", layer, comm)
    split = _even_split("row_parallel", "in_features", layer.in_features, comm)
    split_inputs(layer, comm, split)

    def scatter(call: Callable[..., Tensor], x: Operand) -> Tensor:
        return call(scatter_split(x, comm, split.on_axis(x.ndim - 1)))

    if not input_is_parallel:
        layer.wrap_calls(scatter)
    return layer


def split_outputs(layer: Linear | LoRALinear, comm: Communicator, split: TensorSplit) -> None:
    """Keep this rank's output features. The caller sums the input's gradient over ranks."""
    split_parameter(layer.weight, comm, split.on_axis(int(layer.layout == "in_out")))
    split_parameter(layer.bias, comm, split)
    if isinstance(layer, LoRALinear):
        split_parameter(layer.lora_b, comm, split.on_axis(1))
        share_weights(layer, comm, ["lora_a"])
    mark_split(layer)


def split_inputs(layer: Linear | LoRALinear, comm: Communicator, split: TensorSplit) -> None:
    """Keep this rank's input features, and sum the ranks' outputs. The bias enters once."""
    split_parameter(layer.weight, comm, split.on_axis(int(layer.layout == "out_in")))
    if isinstance(layer, LoRALinear):
        split_parameter(layer.lora_a, comm, split)
        share_weights(layer, comm, ["lora_b"])
        columns = (split.intervals[comm.rank][0][0], layer.in_features)
        layer.dropout.wrap_calls(lambda call, x: call(x, columns=columns))

    def sum_over_ranks(call: Callable[..., Tensor], x: Operand) -> Operand:
        with substituted(layer, {"bias": None}):
            y = reduce_from_region(call(x), comm)
        return y if layer.bias is None else ops.add(y, layer.bias)

    layer.wrap_calls(sum_over_ranks)
    mark_split(layer)


def split_parameter(parameter: Parameter | None, comm: Communicator, split: TensorSplit) -> None:
    """Keep this rank's piece. A tied parameter may be split again in the same way."""
    if parameter is None:
        return
    if before := parameter.placement:
        if before._group is not comm or before._partition != Partition(before.shape, split):
            raise ValueError(f"{parameter._describe()} is tied, and is split in two different ways")
        return
    placement = Placement(Partition(parameter.shape, split), comm)
    divide(parameter, placement._partition, comm.rank)
    parameter.placement = placement


def share_weights(module: Module, comm: Communicator, names: Iterable[str] | None = None) -> None:
    """Sum over ranks the gradients of replicated weights that each rank uses on its own part."""
    shared = list(names or dict(module.named_parameters(recurse=False)))

    def with_copies(call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        copies = {name: copy_to_region(getattr(module, name), comm) for name in shared}
        with substituted(module, copies):
            return call(*args, **kwargs)

    module.wrap_calls(with_copies)


def copy_input(module: Module, comm: Communicator) -> None:
    """Sum over ranks the gradient of the module's first argument."""
    module.wrap_calls(functools.partial(_with_copied_input, comm))


def gather_last_axis(x: Operand, comm: Communicator, split: TensorSplit) -> Operand:
    return gather_split(x, comm, split.on_axis(x.ndim - 1))


def mark_split(module: Module) -> None:
    vars(module)["_is_split"] = True


def require_linear(caller: str, layer: Module, comm: Communicator) -> None:
    if not isinstance(layer, Linear | LoRALinear):
        raise ValueError(
            f"{caller}: layer is a {kind_of(layer)}, expected a Linear or a LoRALinear"
        )
    require_unsplit(caller, layer, comm)


def require_unsplit(caller: str, module: Module, comm: Communicator) -> None:
    require_communicator(caller, comm)
    if any(placement_of(parameter)._is_flat for parameter in module.parameters()):
        raise ValueError(f"{caller}: the {type(module).__name__} is sharded; call fully_shard last")
    if any(map(_is_split, module.modules())):
        raise ValueError(f"{caller}: the {type(module).__name__} is split already")


def require_ties_split(caller: str, module: Module) -> None:
    """A dense layer that is tied to a split one would take this rank's piece for the whole."""
    for path, layer in module.named_modules():
        is_dense = isinstance(layer, Embedding | Linear | LoRALinear) and not _is_split(layer)
        if is_dense and any(placement_of(p)._partition.split for p in layer.parameters()):
            raise ValueError(
                f"{caller}: the {type(layer).__name__} {path!r} is not split, but it is tied to a "
                "layer that is; split both in the same way"
            )


def _is_split(module: Module) -> bool:
    return getattr(module, "_is_split", False)


def _with_copied_input(
    comm: Communicator, call: Callable[..., Any], /, x: Operand, *args: Any, **kwargs: Any
) -> Any:
    return call(copy_to_region(x, comm), *args, **kwargs)


def _even_split(caller: str, name: str, count: int, comm: Communicator) -> TensorSplit:
    if count < comm.size:
        raise ValueError(f"{caller}: {name} is {count}, expected at least the {comm.size} ranks")
    return TensorSplit.of_intervals(0, [[own] for own in even_intervals(count, comm.size)])
