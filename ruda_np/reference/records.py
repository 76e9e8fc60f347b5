"""The catalogue's entry for one op: its cases, its bad inputs and its tolerances."""

import inspect
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field, replace
from typing import Any, ClassVar, Self

import numpy as np

from ruda_np.autograd import trees
from ruda_np.backend import (
    DType,
    DTypeLike,
    HostArray,
    as_float_dtype,
    is_float,
    work_dtype,
)
from ruda_np.reference.samples import Sample

# The largest error, relative to the largest expected value, against float64 on the same inputs.
# float64 and float32 leave room for sums of a few hundred terms. The half types leave room for two
# roundings: of a saved output, and of the result.
TOLERANCES: Mapping[str, float] = {
    "float64": 1e-12,
    "float32": 1e-5,
    "float16": 2.0**-9,
    "bfloat16": 2.0**-6,
}


@dataclass(frozen=True)
class Case:
    """One call of an op. Arguments go by name: samples, literal arrays and options."""

    name: str
    arguments: Mapping[str, Any]
    _: KW_ONLY
    hard: bool = False
    """Chosen to break implementations: an edge, an extreme or an infinity."""

    optional: bool = False
    """A form that many kernels lack, such as grouped heads. Another stack may refuse it."""

    smooth: bool = True
    """False where finite differences mean nothing: on a kink, at a tie, or beside a NaN."""

    condition: float = 1.0
    """How much the problem itself magnifies rounding errors. It scales the tolerances."""

    large: bool = False
    """Of a size that users run: several blocks long, or of a real width."""

    leeway: float = 1.0
    """Multiplies the budgets of `reference.check`."""

    strided: bool = False
    """The kernel gets its arrays as views with gaps, and may refuse them."""

    simpler: "Callable[[], Iterable[Case]] | None" = field(default=None, repr=False, compare=False)
    """Gives the cases that are one step smaller or plainer, boldest first, to shrink a failure."""

    def but(self, name: str, arguments: Mapping[str, Any], **changes: Any) -> "Case":
        """Another case, with some arguments replaced."""
        return replace(self, name=name, arguments={**self.arguments, **arguments}, **changes)


@dataclass(frozen=True)
class BadInput:
    """Arguments that spoil the op's first case, and a pattern that the error must match."""

    arguments: Mapping[str, Any]
    message: str
    error: type[Exception] = ValueError


@dataclass(frozen=True)
class OpRecord:
    """Everything that tests, test vectors and the docs know about an op.

    Arrays go by argument name. Those inside a list or a named tuple go by dotted path, as in
    `xs.0` and `state.ssm`. A lone result is `output`; a named tuple's fields keep their names.
    """

    function: Callable[..., Any]
    cases: Sequence[Case]
    bad_inputs: Sequence[BadInput] = ()
    _: KW_ONLY
    torch: str = ""
    """PyTorch's equivalent, for the docs; empty if it has none."""

    differences: str = ""
    """Each way in which the op differs from that equivalent, for the docs."""

    constants: Sequence[str] = ()
    """Float arguments of which no stack is asked for a gradient. Ours gives one, or warns."""

    wide: Sequence[str] = ()
    """Float arguments and results that are float32 when the rest is in half precision."""

    updates: Sequence[str] = ()
    """Arguments that the op changes in place, such as running statistics."""

    time_axes: Mapping[str, int] = field(default_factory=dict)
    """For a sequence op, the time axis of each argument and result that has one."""

    index_axes: Mapping[str, tuple[str, int]] = field(default_factory=dict)
    """For each array of labels or indices, the argument and the axis that it points into."""

    starts: Mapping[str, str] = field(default_factory=dict)
    """For each result that is an argument after some steps, that argument. Its update is judged."""

    leeway: float = 1.0
    """Multiplies the budgets, for an op whose honest kernels round many times in a row."""

    rounds_saved: bool = False
    """Whether honest kernels round all that the op saves for backward, and not only its results."""

    kernel_form: Callable[..., Any] | None = None
    """The same function, if kernels form its gradients in a way that rounding disturbs more."""

    allowance: Callable[[Mapping[str, Any], Mapping[str, Any]], Mapping[str, HostArray]] | None = (
        None
    )
    """From arguments and cotangents: roundings that elements get beyond their row's, by key."""

    running_sums: Sequence[str] = ()
    """Arguments whose gradients kernels form as sums over time, of terms that mostly cancel."""

    kernel_options: Callable[[Mapping[str, Any], DType], Mapping[str, Any]] | None = None
    """Options under which the op errs as honest kernels do in a dtype, if it is finer than they."""

    perturbation: ClassVar[float] = 2.0**-40
    """The relative change of the inputs with which their sensitivity is measured."""

    @property
    def name(self) -> str:
        return self.function.__name__

    def case(self, name: str) -> Case:
        for case in self.cases:
            if case.name == name:
                return case
        known = ", ".join(case.name for case in self.cases)
        raise ValueError(f"{self.name} has no case {name!r}; its cases are {known}")

    def dtype_of(self, path: str, dtype: DType) -> DType:
        """The dtype of a float argument or result, when the op runs in `dtype`."""
        return work_dtype(dtype) if is_listed(path, self.wide) else dtype

    def arguments(self, case: Case, dtype: DTypeLike = "float64", seed: int = 0) -> dict[str, Any]:
        """The case's arguments in the op's order, with float64 arrays rounded to `dtype`."""
        storage = as_float_dtype(dtype)

        def make(path: str, value: Any) -> Any:
            if isinstance(value, Sample):
                value = value.draw(seed, f"{case.name}/{path}")
                if case.simpler and self.dtype_of(path, storage) == np.float16:
                    value = _within_float16(value)
            if not isinstance(value, np.ndarray):
                return value
            with np.errstate(over="ignore"):
                return value.astype(
                    self.dtype_of(path, storage) if value.dtype == np.float64 else value.dtype
                )

        in_order = dict.fromkeys(inspect.signature(self.function).parameters) | dict(case.arguments)
        return trees.map_leaves(make, {k: v for k, v in in_order.items() if k in case.arguments})

    def differentiable(self, arguments: Mapping[str, Any]) -> dict[str, Any]:
        """The arrays among the arguments that get a gradient."""
        return {
            path: array
            for path, array in trees.arrays(dict(arguments)).items()
            if is_float(array.dtype) and not is_listed(path, (*self.constants, *self.updates))
        }

    def for_case(self, case: Case) -> Self:
        return replace(self, leeway=self.leeway * case.leeway)

    def starts_of(
        self, arrays: Mapping[str, HostArray], results: Mapping[str, HostArray]
    ) -> dict[str, str]:
        """`starts`, for the results of one call."""
        return {name: path for name, path in self.starts.items() if name in results}

    def as_a_kernel(
        self, arguments: Mapping[str, Any], cotangents: Mapping[str, HostArray], dtype: DType
    ) -> tuple[dict[str, Any], Mapping[str, HostArray]]:
        """Arguments and cotangents with which the op's own error stands for an honest kernel's."""
        copied = trees.map_arrays(lambda _, x: x.copy(), dict(arguments))
        if self.kernel_options:
            copied |= self.kernel_options(arguments, dtype)
        return copied, cotangents

    def tolerance(self, case: Case, dtype: DType) -> float:
        return TOLERANCES[dtype.name] * case.condition


def _within_float16(array: HostArray) -> HostArray:
    """A sweep's values serve every dtype, and must not become infinite in this one."""
    is_huge = np.isfinite(array) & (np.abs(array) > 2**10)
    return np.where(is_huge, np.sign(array) * 2**10, array) if is_float(array.dtype) else array


def is_listed(path: str, names: Sequence[str]) -> bool:
    """Whether a path is one of the names, or lies inside one."""
    return any(path == name or path.startswith(f"{name}.") for name in names)
