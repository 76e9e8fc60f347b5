"""A user's slow function, in any framework, in the place of one of our ops."""

import functools
import inspect
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from ruda_np.autograd import Node, trees
from ruda_np.backend import FLOAT32, FLOAT64, DType, HostArray, is_float, work_dtype
from ruda_np.reference.calling import signature_of
from ruda_np.reference.evaluation import PERTURB_SAVED, Perturb, named_outputs, with_arrays
from ruda_np.reference.frameworks import (
    Arrays,
    Framework,
    RecordedNumPy,
    as_host_array,
    get_framework,
)
from ruda_np.reference.records import OpRecord
from ruda_np.reference.sensitivity import at_most_as_one

# A result that is this near to an argument is taken for a step from it.
_NEAR = 0.25


@dataclass(frozen=True)
class FormulaRecord(OpRecord):
    # Large enough to show through a formula that casts to float32.
    perturbation: ClassVar[float] = 2.0**-20

    def starts_of(
        self, arrays: Mapping[str, HostArray], results: Mapping[str, HostArray]
    ) -> dict[str, str]:
        return {
            name: path
            for name, result in results.items()
            for path, array in arrays.items()
            if _is_step_from(array, result) and _has_direction(path, arrays)
        }

    def as_a_kernel(
        self, arguments: Mapping[str, Any], cotangents: Mapping[str, HostArray], dtype: DType
    ) -> tuple[dict[str, Any], Mapping[str, HostArray]]:
        """In float32 at least: a loop in half precision is far worse than an honest kernel."""
        return trees.map_arrays(
            lambda _, x: x.astype(work_dtype(dtype) if is_float(x.dtype) else x.dtype),
            (dict(arguments), dict(cotangents)),
        )


def formula_record(formula: Callable[..., Any], framework: str, wide: Sequence[str]) -> OpRecord:
    """Its function takes and gives host arrays or Tensors, like an op."""
    try:
        signature = signature_of(formula)
    except ValueError:
        raise ValueError(
            f"the formula {formula} has no signature, expected one that names its arguments; "
            "wrap it in a function or a lambda"
        ) from None
    stack = RecordedNumPy("cpu") if framework in ("numpy", "cupy") else get_framework(framework)

    named = signature.replace(parameters=[*map(_by_name, signature.parameters.values())])

    def call(**arguments: Any) -> Any:
        bound = named.bind(**arguments)
        return formula(*bound.args, **bound.kwargs)

    def function(**arguments: Any) -> dict[str, Any]:
        inputs = {p: x for p, x in trees.arrays(arguments).items() if is_float(x.dtype)}
        node = _Formula(call, stack, arguments, list(inputs))
        results = node.apply(*inputs.values())
        return dict(zip(node.names, results, strict=True))

    name = getattr(formula, "__name__", "")
    function.__name__ = name if re.fullmatch(r"\w+", name) else "formula"
    function.__signature__ = named  # type: ignore[attr-defined]
    return FormulaRecord(function, [], wide=wide)


def _by_name(parameter: inspect.Parameter) -> inspect.Parameter:
    is_nameless = parameter.kind is parameter.POSITIONAL_ONLY
    return parameter.replace(kind=parameter.POSITIONAL_OR_KEYWORD) if is_nameless else parameter


class _Formula(Node):
    def __init__(
        self,
        formula: Callable[..., Any],
        framework: Framework,
        arguments: Mapping[str, Any],
        paths: Sequence[str],
    ) -> None:
        self.formula, self.framework = formula, framework
        self.arguments, self.paths = arguments, paths

    def forward(self, *inputs: HostArray) -> tuple[HostArray, ...]:
        self.dtype = FLOAT32 if any(x.dtype == FLOAT32 for x in inputs) else FLOAT64
        host = with_arrays(self.arguments, dict(zip(self.paths, inputs, strict=True)))
        with self.framework.formula_context(self.dtype):
            given = trees.map_arrays(lambda _, x: self.framework.array(x), host)

            def call(arrays: Arrays) -> Arrays:
                copies = {path: self.framework.changeable(x) for path, x in arrays.items()}
                result = self.formula(**with_arrays(given, copies))
                if not (outputs := named_outputs(result)):
                    raise ValueError(f"the formula gave {result!r}, expected one or more arrays")
                return outputs

            needed = (p for p, needs in zip(self.paths, self.needs_grad, strict=True) if needs)
            if leaves := {path: trees.arrays(given)[path] for path in needed}:
                perturb = PERTURB_SAVED.get()
                change = None if perturb is None else functools.partial(_as_stored, perturb)
                outputs, self.pullback = self.framework.vjp(call, leaves, change)
            else:
                outputs = call({})
            self.names = list(outputs)
            return tuple(self._on_host(output) for output in outputs.values())

    def backward(self, *grads: HostArray | None) -> tuple[HostArray | None, ...]:
        with self.framework.formula_context(self.dtype):
            pairs = zip(self.names, grads, strict=True)
            found = self.pullback({n: self.framework.array(g) for n, g in pairs if g is not None})
            return tuple(self._on_host(found[p]) if p in found else None for p in self.paths)

    def _on_host(self, value: Any) -> HostArray:
        array = as_host_array(value)
        if array.dtype.kind == "c":
            raise ValueError("the formula gave complex numbers, expected their two real parts")
        return array.astype(self.dtype) if is_float(array.dtype) else array


def _has_direction(path: str, arrays: Mapping[str, HostArray]) -> bool:
    """A step needs a gradient, or a stack of them. Else a norm would be taken for one."""
    others = (x.shape for other, x in arrays.items() if other != path)
    return any(arrays[path].shape in (shape, shape[1:]) for shape in others)


def _is_step_from(array: HostArray, result: HostArray) -> bool:
    if array.shape != result.shape or not (is_float(array.dtype) and is_float(result.dtype)):
        return False
    start = array.astype(FLOAT64)
    with np.errstate(all="ignore"):
        return bool(0 < np.linalg.norm(result - start) < _NEAR * np.linalg.norm(start))


def _as_stored(perturb: Perturb, array: HostArray) -> HostArray:
    """An intermediate as a kernel keeps it for backward: one number a row stays in float32."""
    is_kept = array.dtype != FLOAT64 or array.shape[-1:] in ((), (1,))
    return array if is_kept else at_most_as_one(perturb, array)
