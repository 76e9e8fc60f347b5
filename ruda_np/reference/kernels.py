"""Run the kernel under test on one case, in the ways in which a training run would."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, Literal, TypeAlias

import numpy as np

from ruda_np.autograd import trees
from ruda_np.backend import DType, HostArray, is_float
from ruda_np.reference.calling import name_results, plan_call
from ruda_np.reference.evaluation import Evaluation, prefixed, with_arrays
from ruda_np.reference.frameworks import Arrays, Framework, Pullback, as_host_array
from ruda_np.reference.records import OpRecord, is_listed

Layout: TypeAlias = Literal["contiguous", "with gaps", "transposed"]

_GAP = 16  # elements, which keeps rows aligned


@dataclass
class Run:
    """What one call gave. It is filled as it goes, so results survive a backward that raises."""

    layout: Layout = "contiguous"
    found: dict[str, HostArray] = field(default_factory=dict)
    has_gradients: bool = False
    overwritten: list[str] = field(default_factory=list)
    error: Exception | None = None


@dataclass(frozen=True)
class Kernel:
    record: OpRecord
    forward: Callable[..., Any]
    backward: Callable[..., Any] | None
    framework: Framework
    overwrites: Collection[str] = ()
    """The arguments that it may change, and "cotangent" if it may change those."""

    def run(
        self,
        arguments: Mapping[str, Any],
        exact: Evaluation,
        dtype: DType,
        layout: Layout = "contiguous",
        *,
        among_others: bool = False,
        cotangent_scale: float = 1.0,
    ) -> Run:
        """`among_others` runs other values before and after the forward pass, as layers would.

        The cotangents are multiplied by `cotangent_scale`, and the gradients divided by it.
        """
        run = Run(layout)
        seeds = {name: _scaled(x, cotangent_scale) for name, x in exact.cotangents.items()}
        try:
            with self.framework.context(dtype):
                self._fill(run, arguments, exact._replace(cotangents=seeds), among_others)
        except Exception as error:  # Whatever the function raises is a finding about it.
            run.error = error
        for key in run.found:
            if key.startswith("grad."):
                run.found[key] = _scaled(run.found[key], 1 / cotangent_scale)
        return run

    def _fill(
        self, run: Run, arguments: Mapping[str, Any], exact: Evaluation, among_others: bool
    ) -> None:
        if among_others:
            self._run_other_values(arguments, exact)
        given = self._moved(arguments, run.layout)
        outputs, pullback = self._start(arguments, given, exact, run.layout)
        if among_others:
            self._run_other_values(arguments, exact)
        run.found |= prefixed("out", {name: as_host_array(y) for name, y in outputs.items()})

        seeds = exact.cotangents
        fit = all(n in outputs and run.found[f"out.{n}"].shape == seeds[n].shape for n in seeds)
        if exact.gradients and fit:
            moved_seeds = self._moved(seeds, run.layout)
            gradients = pullback(moved_seeds)
            run.found |= prefixed("grad", {n: as_host_array(g) for n, g in gradients.items()})
            run.has_gradients = True
            if "cotangent" not in self.overwrites:
                run.overwritten += (f"cotangent.{n}" for n in self._changed(seeds, moved_seeds))
        allowed = [*self.overwrites, *self.record.updates, *self.record.starts.values()]
        changed = self._changed(arguments, given)
        run.overwritten += (f"in.{path}" for path in changed if not is_listed(path, allowed))

    def _start(
        self, arguments: Mapping[str, Any], given: Arrays, exact: Evaluation, layout: Layout
    ) -> tuple[Arrays, Pullback]:
        """The forward pass, and the function that runs the backward pass."""
        plan = plan_call(self.record.function, self.forward, arguments)
        wanted = list(exact.gradients)

        def forward(arrays: Arrays) -> Arrays:
            may_change = (path for path in arrays if is_listed(path, list(self.overwrites)))
            arrays = {**arrays, **{p: self.framework.changeable(arrays[p]) for p in may_change}}
            result = plan.call(self.forward, with_arrays(given, arrays))
            return name_results(result, list(exact.outputs))

        def own_backward(cotangents: Arrays) -> Arrays:
            assert self.backward is not None
            seeds = tuple(cotangents.values())
            # What the forward pass may overwrite, the backward pass gets afresh.
            inputs = self._moved(arguments, layout) if self.overwrites else given
            result = plan.call(self.backward, inputs, seeds[0] if len(seeds) == 1 else seeds)
            paths = list(self.record.differentiable(arguments))
            return name_results(result, wanted if _count(result) == len(wanted) else paths)

        if self.backward is not None or not wanted:
            return forward({}), own_backward
        return self.framework.vjp(forward, {path: trees.arrays(given)[path] for path in wanted})

    def _run_other_values(self, arguments: Mapping[str, Any], exact: Evaluation) -> None:
        others = trees.map_arrays(
            lambda _, x: np.flip(x) if is_float(x.dtype) and x.ndim else x, dict(arguments)
        )
        with suppress(Exception):  # These values are not known to be valid.
            outputs, _ = self._start(others, self._moved(others), exact, "contiguous")
            for output in outputs.values():
                as_host_array(output)  # A lazy framework runs only now.

    def _changed(self, before: Mapping[str, Any], after: Mapping[str, Any]) -> Iterator[str]:
        if self.framework.has_mutable_arrays:
            now = trees.arrays(dict(after))
            for path, array in trees.arrays(dict(before)).items():
                if as_host_array(now[path]).tobytes() != array.tobytes():
                    yield path

    def _moved(self, tree: Mapping[str, Any], layout: Layout = "contiguous") -> dict[str, Any]:
        return trees.map_arrays(lambda _, array: self._laid_out(array, layout), dict(tree))

    def _laid_out(self, array: HostArray, layout: Layout) -> Any:
        """Vectors stay contiguous, as weights and offsets are."""
        if layout == "contiguous" or array.ndim < 2:
            return self.framework.array(array)
        if layout == "transposed":
            return self.framework.array(array.swapaxes(-1, -2)).swapaxes(-1, -2)
        # As from a fused projection: rows lie apart, and heads and tokens have changed places.
        axes: Sequence[int] = (-2, -3) if array.ndim > 2 else (0, 0)
        rows, filler = array.swapaxes(*axes), np.nan if is_float(array.dtype) else 0
        padded = np.full((*rows.shape[:-1], rows.shape[-1] + _GAP), filler, array.dtype)
        padded[..., :-_GAP] = rows
        return self.framework.array(padded)[..., :-_GAP].swapaxes(*axes)


@np.errstate(all="ignore")
def _scaled(array: HostArray, factor: float) -> HostArray:
    return array if factor == 1 else np.asarray(array * factor).astype(array.dtype)


def _count(result: Any) -> int:
    return 0 if isinstance(result, dict) else len(trees.leaves(result))
