"""Run our model with the port's tensors in the place of its own, exactly and then with rounding.

Each recorded tensor is compared with ours and then replaces it, in the backward pass too. So what
arrives at a point was made from the port's own values, by the code since the points before it.
"""

import copy
import dataclasses
from collections import defaultdict, deque
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np

from ruda_np import nn
from ruda_np.autograd import Tensor, data_of, is_replaying, no_grad, trees
from ruda_np.backend import FLOAT32, DType, HostArray, backend_of, is_float, to_backend, to_host
from ruda_np.reference import samples
from ruda_np.reference.models import measures, routing
from ruda_np.reference.models.measures import Tally, Verdict, roundoff
from ruda_np.reference.models.pairing import Pairing
from ruda_np.reference.models.traces import OUTPUT, Point, Trace
from ruda_np.reference.models.tracing import Call, Walk

# Below this share of the gradients before it, a float64 gradient is terms that cancel exactly.
_NOTHING = 1e-12
# With a fixed tolerance, a parameter's gradient is judged as at least this share of the largest.
_MIN_GRADIENT_SHARE = 1e-2


class ExactReplay(Walk):
    """The reference. It leaves a `Tally` for each paired point, or a verdict by a `tolerance`."""

    def __init__(
        self,
        model: nn.Module,
        pairing: Pairing,
        dtype: DType,
        tolerance: float | None,
        start: Point | None,
    ) -> None:
        """The backward pass takes the gradient at `start` on trust."""
        super().__init__(model)
        self._start = start
        self.pairing, self.dtype, self._tolerance = pairing, dtype, tolerance
        self.theirs: dict[Point, HostArray] = {}
        self.tallies: dict[Point, Tally] = {}
        self.experts: dict[Point, HostArray] = {}
        """At each router's logits, the mask of the experts that all runs must take."""

        self._exact: dict[Point, HostArray] = {}
        self._sums = _Sums()
        self._largest_gradient = 0.0

    def visit(self, point: Point, value: HostArray) -> HostArray:
        if self.pairing.has(point) and value.size:
            if not is_replaying():
                self._compare(point, value)
            value = value if point.is_parameter else self.theirs[point].astype(value.dtype)
        return routing.steered(value, self.experts[point]) if point in self.experts else value

    def _compare(self, point: Point, value: HostArray) -> None:
        theirs = self.theirs[point] = self.pairing.theirs(point, value)
        if point == self._start:
            self._sums.note(theirs, theirs)
            return
        if self._tolerance is not None:
            self._exact[point] = self.pairing.without_padding(point, value).copy()
            return
        branch, least = None, 0.0
        if not point.is_parameter:
            branch = self._sums.branch_in(value)
            self._sums.note(value, theirs)
        if not point.is_forward and not point.is_parameter:
            size = measures.largest(value)
            if size < _NOTHING * self._largest_gradient:
                least = self._largest_gradient
            self._largest_gradient = max(self._largest_gradient, size)
        value, theirs = (self.pairing.without_padding(point, each) for each in (value, theirs))
        self.tallies[point] = Tally(value, theirs, self.dtype, branch, least)

    def enter(self, call: Call, module: nn.Module, x: Any) -> None:
        if not isinstance(module, nn.MoE) or is_replaying() or not x.size:
            return
        result = Point(call.module, OUTPUT, call.number)
        router = result._replace(module=f"{call.module}.gate".removeprefix("."))

        def theirs(ours: HostArray) -> HostArray:
            return self.pairing.theirs(result, ours.reshape(x.shape)).reshape(ours.shape)

        self.is_paused = True
        with no_grad():
            tokens = Tensor(data_of(x).reshape(-1, module.hidden_size))
            logits = to_host(data_of(module.gate(tokens)))
            if self.pairing.has(router):
                logits = self.pairing.theirs(router, logits).astype(logits.dtype)
            known = theirs if self.pairing.has(result) else None
            unit = roundoff(self.dtype)
            self.experts[router] = routing.chosen_experts(module, tokens, logits, unit, known)
        self.is_paused = False

    def verdicts(self) -> dict[Point, Verdict]:
        if self._tolerance is None:
            return {
                point: tally.verdict(not point.is_forward) for point, tally in self.tallies.items()
            }
        sizes = [measures.largest(x) for point, x in self._exact.items() if point.is_parameter]
        least = _MIN_GRADIENT_SHARE * max(sizes, default=0.0)
        return {
            point: measures.by_tolerance(
                exact,
                self.pairing.without_padding(point, self.theirs[point]),
                self._tolerance,
                least * point.is_parameter,
            )
            for point, exact in self._exact.items()
        }


class RoundedReplay(Walk):
    """The same again, whose differences from the reference are counted as rounding.

    With a seed, each tensor between modules moves at random by up to one rounding. That stands for
    a port's rounded intermediates, and shows cancellation that our own were lucky to escape.
    """

    def __init__(self, exact: ExactReplay, seed: int | None = None) -> None:
        super().__init__(exact.model)
        self._exact, self._seed = exact, seed

    def visit(self, point: Point, value: HostArray) -> HostArray:
        exact = self._exact
        if point in exact.tallies and not is_replaying():
            exact.tallies[point].add_noise(value)
        if point.is_parameter:
            return value
        if point in exact.theirs:
            value = exact.theirs[point].astype(value.dtype)
        if self._seed is not None:
            value = _jittered(value, exact.dtype, self._seed, str(point))
        return routing.steered(value, exact.experts[point]) if point in exact.experts else value


class _Sums:
    """Recognises a residual sum: the last recorded tensor plus one that has been seen before."""

    def __init__(self) -> None:
        self._last: HostArray | None = None
        self._seen: dict[Any, deque[HostArray]] = defaultdict(lambda: deque(maxlen=128))

    def note(self, ours: HostArray, theirs: HostArray) -> None:
        self._last = theirs
        self._seen[ours.shape].extend([self._sample(ours), self._sample(theirs)])

    def branch_in(self, total: HostArray) -> HostArray | None:
        if self._last is None or self._last.shape != total.shape:
            return None
        whole, branch = self._sample(total), self._sample(self._last)
        misses = np.abs(np.array(self._seen[total.shape]) + branch - whole).max(axis=1)
        is_sum = misses.min() < 1e-12 * np.abs(whole).max() and (whole != branch).any()
        return self._last if is_sum and branch.any() else None

    @staticmethod
    def _sample(array: HostArray) -> HostArray:
        return array.flat[:: array.size // 64 | 1].astype(np.float64)


def _jittered(array: HostArray, dtype: DType, seed: int, name: str) -> HostArray:
    """Each element on its own, and each row as one: a rounded score or norm moves a whole row."""
    generator = samples.generator_for(seed, name)
    shares = generator.uniform(-1, 1, array.shape)
    if array.ndim > 1:
        shares += generator.uniform(-1, 1, (*array.shape[:-1], 1))
    # In float64 itself, a step of less than one rounding would be lost.
    unit = max(roundoff(dtype), 2 * roundoff(array.dtype))
    return np.asarray(array * (1 + unit * shares)).astype(array.dtype)


@contextmanager
def converted(model: nn.Module, dtype: DType | None) -> Iterator[None]:
    """Inside the block the model has this dtype, or its own. Nothing that it does there lasts."""
    with ExitStack() as undo:
        for parameter in model.parameters():
            data = parameter.data
            for name in ("version", "_grad_dtype", "data"):
                undo.callback(setattr, parameter, name, getattr(parameter, name))
            parameter.data, parameter.grad_dtype = to_backend(data, backend_of(data), dtype), None
        for buffer in model.buffers():
            undo.callback(setattr, buffer, "data", buffer.data)
            buffer.data = backend_of(buffer.data).copy(buffer.data, _if_float(buffer, dtype))
        yield


@contextmanager
def jittered_constants(model: nn.Module, dtype: DType, seed: int) -> Iterator[None]:
    """Gains, biases and decay rates move by a rounding, and so do rotary angles.

    Other stacks form those angles in float32, where their error grows with the position.
    """
    with ExitStack() as undo:
        for name, parameter in model.named_parameters():
            if len(parameter.shape) <= 1:
                undo.callback(setattr, parameter, "data", data := parameter.data)
                moved = _jittered(to_host(data), dtype, seed, name)
                parameter.data = to_backend(moved, backend_of(data))
        for layer in model.modules():
            if isinstance(layer, nn.Attention) and (rotary := layer.rotary) and dtype.itemsize < 8:
                rates, width = rotary.inverse_frequencies, rotary.rotary_dim or layer.head_dim
                if rates is None:
                    rates = rotary.theta_base ** (-np.arange(0, width, 2) / width)
                rates = _jittered(np.asarray(rates, np.float64), FLOAT32, seed, "rotary")
                undo.callback(setattr, layer, "rotary", rotary)
                layer.rotary = dataclasses.replace(rotary, inverse_frequencies=rates)
        yield


def run(walk: Walk, trace: Trace, dtype: DType | None, backward: bool = False) -> None:
    """On a copy of the trace's arguments, with their floats in this dtype."""

    def fresh(_: str, value: Any) -> Any:
        if not trees.is_array(value):
            return copy.deepcopy(value) if isinstance(value, nn.Cache) else value
        array = data_of(value)
        array = backend_of(array).copy(array, _if_float(array, dtype))
        return (
            Tensor(array, requires_grad=value.requires_grad) if isinstance(value, Tensor) else array
        )

    inputs, keywords = trees.map_leaves(fresh, (tuple(trace.inputs), dict(trace.keywords)))
    walk.run(inputs, keywords, np.ones if backward else None)


def _if_float(array: Any, dtype: DType | None) -> DType | None:
    return dtype if is_float(array.dtype) else None
