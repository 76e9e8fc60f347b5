"""Run an op forward and backward on a case's arguments."""

from collections.abc import Callable, Iterable, Mapping
from contextvars import ContextVar
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from ruda_np.autograd import Node, trees, vjp
from ruda_np.autograd.recording import open_tapes
from ruda_np.backend import FLOAT64, HostArray, backend_for, is_float, to_backend, to_host
from ruda_np.reference import samples
from ruda_np.reference.records import OpRecord, is_listed

Perturb: TypeAlias = Callable[[HostArray], HostArray]
Cotangents: TypeAlias = Mapping[str, HostArray]

# For a user's formula, whose saved arrays only its own framework can reach.
PERTURB_SAVED: ContextVar[Perturb | None] = ContextVar("perturb_saved", default=None)


class Evaluation(NamedTuple):
    """Host arrays by name."""

    outputs: dict[str, HostArray]
    cotangents: dict[str, HostArray]
    gradients: dict[str, HostArray]

    def by_key(self) -> dict[str, HostArray]:
        """Results and, if there are cotangents, gradients, under the keys that vector files use."""
        gradients = self.gradients if self.cotangents else {}
        return {**prefixed("out", self.outputs), **prefixed("grad", gradients)}


def prefixed(kind: str, arrays: Mapping[str, Any]) -> dict[str, Any]:
    return {f"{kind}.{name}": array for name, array in arrays.items()}


def unprefixed(kind: str, arrays: Mapping[str, Any]) -> dict[str, Any]:
    """The arrays under the keys `<kind>.<name>`, by name."""
    start = f"{kind}."
    return {key[len(start) :]: array for key, array in arrays.items() if key.startswith(start)}


def named_outputs(result: Any) -> dict[str, Any]:
    """A result's arrays by name: `output` if alone, by field, or `output.0` in a plain tuple."""
    is_named = isinstance(result, dict) or hasattr(result, "_fields")
    return trees.arrays(result if is_named else {"output": result})


def with_arrays(arguments: Mapping[str, Any], arrays: Mapping[str, Any]) -> dict[str, Any]:
    """The arguments, with the arrays at some paths replaced."""
    return trees.map_arrays(lambda path, array: arrays.get(path, array), dict(arguments))


def as_function_of_arrays(
    record: OpRecord, arguments: Mapping[str, Any]
) -> Callable[..., dict[str, Any]]:
    """The op as a function of its differentiable arrays alone, giving its results by name."""
    paths = list(record.differentiable(arguments))

    def function(*arrays: Any) -> dict[str, Any]:
        given = with_arrays(arguments, dict(zip(paths, arrays, strict=True)))
        return named_outputs(record.function(**given))

    return function


def evaluate(
    record: OpRecord,
    arguments: Mapping[str, Any],
    cotangents: Cotangents | Callable[[Mapping[str, Any]], Cotangents] | None = None,
    *,
    device: str = "cpu",
    seed: int = 0,
    perturb_saved: Perturb | None = None,
) -> Evaluation:
    """Results and gradients. Cotangents are random, given, or made by a function of the results.

    `perturb_saved` changes the results that the backward pass reads, as storing them rounds them.
    """
    backend = backend_for(device)
    arguments = trees.map_arrays(lambda _, array: to_backend(array, backend), dict(arguments))
    inputs = record.differentiable(arguments)
    if cotangents is not None and not cotangents:
        zeros = {path: np.zeros(x.shape, x.dtype) for path, x in inputs.items()}
        return Evaluation(_on_host(named_outputs(record.function(**arguments))), {}, zeros)
    token = PERTURB_SAVED.set(perturb_saved)
    try:
        function = as_function_of_arrays(record, arguments)
        outputs, pullback, nodes = vjp_with_nodes(function, *inputs.values())
    finally:
        PERTURB_SAVED.reset(token)
    if cotangents is None:
        cotangents = {
            name: samples.cotangent(output.shape, seed, name).astype(output.dtype)
            for name, output in outputs.items()
            if is_float(output.dtype)
        }
    elif callable(cotangents):
        cotangents = cotangents(outputs)
    if perturb_saved:
        narrow = [outputs[name] for name in cotangents if not is_listed(name, record.wide)]

        def change(array: HostArray) -> HostArray:
            is_result = any(np.may_share_memory(array, output) for output in narrow)
            is_rounded = is_result or (record.rounds_saved and is_float(array.dtype))
            return perturb_saved(array) if is_rounded else array

        change_saved(nodes, change)
    gradients = dict(zip(inputs, pullback(cotangents), strict=True))
    return Evaluation(_on_host(outputs), dict(cotangents), _on_host(gradients))


def vjp_with_nodes(
    function: Callable[..., Any], *arrays: Any
) -> tuple[Any, Callable[[Any], tuple[Any, ...]], list[Node]]:
    """`vjp`, and the nodes that it recorded."""
    nodes: list[Node] = []

    def recorded(*tensors: Any) -> Any:
        result, tape = function(*tensors), open_tapes.stack[-1]
        assert tape is not None
        nodes.extend(record.node for record in tape._records_since(0) if record.node)
        return result

    return *vjp(recorded, *arrays), nodes


def change_saved(nodes: Iterable[Node], change: Perturb) -> None:
    for node in nodes:
        node.saved = trees.map_arrays(lambda _, array: change(array), node.saved)


def widened(tree: Any) -> Any:
    """A copy of every array, with the float ones in float64."""
    return trees.map_arrays(lambda _, x: x.astype(FLOAT64 if is_float(x.dtype) else x.dtype), tree)


def relative_error(found: HostArray, expected: HostArray) -> float:
    """The largest difference over the largest finite expected value.

    Infinities and NaN must stand in the same places, or the error is infinite.
    """
    found, expected = np.asarray(found, FLOAT64), np.asarray(expected, FLOAT64)
    if found.shape != expected.shape:
        return np.inf
    finite = np.isfinite(expected)
    if not np.array_equal(found[~finite], expected[~finite], equal_nan=True):
        return np.inf
    difference = np.max(np.abs(found[finite] - expected[finite]), initial=0.0)
    if not difference:
        return 0.0
    scale = np.max(np.abs(expected[finite]))
    return float(difference / scale) if scale and np.isfinite(difference) else np.inf


def _on_host(arrays: Mapping[str, Any]) -> dict[str, HostArray]:
    return {name: to_host(array) for name, array in arrays.items()}
