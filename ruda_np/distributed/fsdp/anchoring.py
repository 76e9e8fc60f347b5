"""Giving a backward pass to a rank whose path through a module used no trainable weight."""

from collections.abc import Callable
from typing import Any

from ruda_np.autograd import Node, Parameter, Tensor, current_tape, trees
from ruda_np.backend import Array, is_float
from ruda_np.distributed.fsdp.buckets import UnshardedParameter
from ruda_np.nn import Module


class _Anchor(Node):
    """x, recorded as if it depended on a weight, which gets no gradient. Saves nothing."""

    def forward(self, x: Array, _: Array) -> Array:
        return x

    def backward(self, grad: Array) -> tuple[None, None]:
        return None, None


def call_anchored(module: Module, call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """If no result wants a gradient, record them all, so that this rank can join the backward."""
    result = call(*args, **kwargs)
    if current_tape() is None or any(map(_wants_gradient, trees.leaves(result).values())):
        return result
    for weight in (p for p in module.parameters() if isinstance(p, UnshardedParameter)):
        if weight.requires_grad and weight.bucket.schedule.is_shared:
            return _anchored(result, weight.shard)
    return result


def _wants_gradient(value: object) -> bool:
    return isinstance(value, Tensor) and value.requires_grad


def _anchored(result: Any, shard: Tensor) -> Any:
    def anchor(_: str, y: Any) -> Any:
        is_computed = is_float(y.dtype) and not isinstance(y, Parameter)
        return _Anchor().apply(y, shard) if is_computed else y

    return trees.map_arrays(anchor, result)
