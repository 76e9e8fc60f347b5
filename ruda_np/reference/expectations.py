"""What an implementation must give for one call: float64 answers and their budgets."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Self

from ruda_np.autograd import trees
from ruda_np.backend import FLOAT64, DType, HostArray, is_float, use_backend
from ruda_np.reference import samples
from ruda_np.reference.budgets import error_budgets
from ruda_np.reference.evaluation import Evaluation, evaluate, widened
from ruda_np.reference.records import OpRecord, is_listed


@dataclass(frozen=True)
class Expectation:
    op: str
    case: str
    dtype: DType
    cotangents: Mapping[str, HostArray]
    """By the result's name. Like the arguments, they are exact in the dtype."""

    expected: Mapping[str, HostArray]
    """By key: `out.<name>` and `grad.<name>`."""

    budgets: Mapping[str, HostArray]
    """Absolute errors. Each broadcasts to its tensor."""

    time_axes: Mapping[str, int]
    starts: Mapping[str, HostArray] = field(default_factory=dict)
    """For each key that is judged by its update, the array before it."""

    tf32: bool = False

    @property
    def precision(self) -> str:
        return "tf32" if self.tf32 else self.dtype.name

    def forward_only(self) -> Self:
        outputs = {key: array for key, array in self.expected.items() if key.startswith("out.")}
        return replace(self, cotangents={}, expected=outputs)


def expect(
    record: OpRecord,
    case: str,
    arguments: Mapping[str, Any],
    dtype: DType,
    *,
    seed: int = 0,
    outputs: Collection[str] | None = None,
    cotangents: Mapping[str, HostArray] | None = None,
    tf32: bool = False,
) -> Expectation:
    """Work out the answers with the portable backend. `outputs` names the results that count."""
    exact = solve(record, arguments, dtype, seed=seed, outputs=outputs, cotangents=cotangents)
    return with_budgets(record, case, arguments, dtype, exact, tf32=tf32)


def solve(
    record: OpRecord,
    arguments: Mapping[str, Any],
    dtype: DType,
    *,
    seed: int = 0,
    outputs: Collection[str] | None = None,
    cotangents: Mapping[str, HostArray] | None = None,
    gradients: Collection[str] | None = None,
) -> Evaluation:
    """The float64 answers alone, for cotangents that are exact in the dtype."""
    wanted = [outputs] if isinstance(outputs, str) else outputs
    seeds = dict(cotangents or {})

    def draw(results: Mapping[str, Any]) -> dict[str, HostArray]:
        for name, y in results.items():
            if is_float(y.dtype) and (wanted is None or name in wanted):
                drawn = samples.cotangent(y.shape, seed, name)
                seeds[name] = drawn.astype(record.dtype_of(name, dtype))
        return widened(seeds)

    with use_backend("portable"):
        exact = evaluate(record, widened(arguments), draw if cotangents is None else widened(seeds))
    if wanted is not None and not (wanted and exact.outputs.keys() >= set(wanted)):
        raise ValueError(f"outputs is {outputs}, expected some of {', '.join(exact.outputs)}")
    return Evaluation(
        {name: y for name, y in exact.outputs.items() if wanted is None or name in wanted},
        seeds,
        {
            path: gradient
            for path, gradient in exact.gradients.items()
            if seeds and (gradients is None or is_listed(path, list(gradients)))
        },
    )


def with_budgets(
    record: OpRecord,
    case: str,
    arguments: Mapping[str, Any],
    dtype: DType,
    exact: Evaluation,
    *,
    tf32: bool = False,
) -> Expectation:
    """Measure the budgets, which costs four more evaluations."""
    arrays, expected = trees.arrays(dict(arguments)), exact.by_key()
    paths = {f"out.{name}": path for name, path in record.starts_of(arrays, exact.outputs).items()}
    with use_backend("portable"):
        budgets = error_budgets(record, arguments, dtype, exact, paths, tf32=tf32)
    time_axes = {
        key: axis % array.ndim
        for key, array in expected.items()
        if (axis := record.time_axes.get(key.partition(".")[2])) is not None
        and -array.ndim <= axis < array.ndim
    }
    starts = {key: arrays[path].astype(FLOAT64) for key, path in paths.items()}
    return Expectation(
        record.name, case, dtype, exact.cotangents, expected, budgets, time_axes, starts, tf32
    )
