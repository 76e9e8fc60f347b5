"""Gradients of plain functions on plain arrays."""

from collections.abc import Callable, Iterator
from typing import Any

from ruda_np.autograd import trees
from ruda_np.autograd.node import Node
from ruda_np.autograd.tape import Tape
from ruda_np.autograd.tensor import Tensor
from ruda_np.backend import Array, backend_of, is_float


class _Identity(Node):
    """Puts an input on the tape, so that a function may return it as it is."""

    def forward(self, x: Array) -> Array:
        return x

    def backward(self, grad: Array) -> Array:
        return grad


def vjp(
    function: Callable[..., Any], *arrays: Array
) -> tuple[Any, Callable[[Any], tuple[Array | None, ...]]]:
    """Evaluate `function(*arrays)`, and give the function that multiplies by its Jacobian.

    The result is a plain array or a tuple of them. The pullback takes a cotangent of that
    structure, in which None counts as zeros, and returns one gradient per input: zeros for an
    unused input and None for an integer one. It can be called once. Parameters that the function
    uses are constants, and their `.grad` stays as it is.
    """
    leaves = [Tensor(array) for array in arrays]
    for leaf in leaves:
        leaf.requires_grad = is_float(leaf.dtype)
    with Tape(leaves=leaves) as tape:
        result = function(*leaves)
        result = trees.map_arrays(
            lambda _, y: _Identity().apply(y) if any(y is leaf for leaf in leaves) else y, result
        )

    def pullback(cotangent: Any) -> tuple[Array | None, ...]:
        pairs = _paired(result, cotangent)
        tape._backward_from([pair for pair in pairs if tape._made(pair[0])])
        return tuple(_gradient(leaf) for leaf in leaves)

    return trees.map_arrays(lambda _, y: y.data if isinstance(y, Tensor) else y, result), pullback


def _paired(result: Any, cotangent: Any) -> Iterator[tuple[Tensor, Any]]:
    if cotangent is None:
        return
    if isinstance(result, Tensor):
        yield result, cotangent
    elif isinstance(result, dict):
        for key, output in result.items():
            yield from _paired(output, cotangent.get(key))
    elif isinstance(result, tuple | list):
        if not isinstance(cotangent, tuple | list) or len(cotangent) != len(result):
            raise ValueError(
                f"the cotangent must be a tuple of {len(result)}, like the result; use None for "
                "an output without a gradient"
            )
        for output, seed in zip(result, cotangent, strict=True):
            yield from _paired(output, seed)


def _gradient(leaf: Tensor) -> Array | None:
    if leaf.requires_grad and leaf.grad is None:
        return backend_of(leaf.data).zeros(leaf.shape, leaf.dtype)
    return leaf.grad
