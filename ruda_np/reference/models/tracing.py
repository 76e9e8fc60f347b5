"""Run one of our models, and stop at what passes into and out of each module."""

import functools
import zlib
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from ruda_np import losses
from ruda_np.autograd import Node, Tape, Tensor, data_of, is_replaying, no_grad, trees
from ruda_np.backend import Array, HostArray, Shape, to_backend, to_host
from ruda_np.models.decoder import LanguageHead
from ruda_np.nn import Module
from ruda_np.reference import samples
from ruda_np.reference.models.arguments import (
    count_floats,
    first_float,
    first_input,
    on_host,
    with_first_float,
    with_first_input,
)
from ruda_np.reference.models.traces import INPUT, OUTPUT, Point, Trace


class Call(NamedTuple):
    module: str
    number: int


class Walk:
    """One pass of a model. A subclass sees, and may replace, the tensor at each point."""

    def __init__(self, model: Module) -> None:
        self.model = model
        self.callers: dict[Call, Call | None] = {}
        self.with_more_results: set[str] = set()
        self.is_paused = False
        self._open: list[Call] = []
        self._counts: Counter[str] = Counter()
        self._by_input: dict[tuple[str, int], Call] = {}

    def visit(self, point: Point, value: HostArray) -> HostArray:
        """The tensor to go on with. `value` must not be written to."""
        return value

    def enter(self, call: Call, module: Module, x: Any) -> None:
        """The module is about to run on x, its first float input or None."""

    def run(
        self,
        inputs: Sequence[Any],
        keywords: Mapping[str, Any],
        cotangent: Callable[[Shape], HostArray] | None = None,
    ) -> None:
        """Forward and, given a `cotangent`, backward. The parameters keep their gradients."""
        tape = Tape()
        with ExitStack() as undo:
            set_gradients_aside(self.model, undo)
            for name, module in self.model.named_modules():
                undo.callback(module.wrap_calls(functools.partial(self._call, name, module)))
            with no_grad() if cotangent is None else tape:
                root = first_float(self.model(*inputs, **keywords))
            if cotangent is None or not (isinstance(root, Tensor) and tape._made(root)):
                return
            tape.backward(root, cotangent(root.shape))
            for path, parameter in self.model.named_parameters():
                gradient, parameter.grad = parameter.grad, None
                if gradient is not None:
                    self.visit(Point.of_parameter(path), to_host(gradient))

    def _call(
        self, name: str, module: Module, run: Callable[..., Any], /, *args: Any, **kwargs: Any
    ) -> Any:
        if self.is_paused:
            return run(*args, **kwargs)
        call = self._numbered(name, first_input(args, kwargs))
        args, kwargs = with_first_input(
            args, kwargs, _Tap(self, Point(name, INPUT, call.number)).apply
        )
        self.enter(call, module, first_input(args, kwargs))
        # Other stacks form the logits, so the head stops there, and the loss is its caller's.
        labels = None
        if type(module) is LanguageHead and module.layout is None and len(args) == 2:
            args, labels = args[:-1], args[-1]
        self._open.append(call)
        try:
            result = run(*args, **kwargs)
        finally:
            self._open.pop()
        if not name:
            result = trees.map_leaves(_mean_of_terms, result)
        elif count_floats(result) > 1:
            self.with_more_results.add(name)
        result = with_first_float(result, _Tap(self, Point(name, OUTPUT, call.number)).apply)
        return result if labels is None else _loss(result, labels, kwargs.get("shift", True))

    def _numbered(self, name: str, x: Any) -> Call:
        """A call that `recompute` repeats is known by its input, and keeps its number."""
        key = name, 0 if x is None else zlib.crc32(to_host(data_of(x)).tobytes())
        if is_replaying():
            return self._by_input.get(key, Call(name, 0))
        call = self._by_input[key] = Call(name, self._counts[name])
        self._counts[name] += 1
        self.callers[call] = self._open[-1] if self._open else None
        return call


@dataclass
class _Tap(Node):
    """The identity, unless the walk replaces the value or its gradient."""

    walk: Walk
    point: Point

    always_runs = True  # A gradient of 0 is one to compare.

    def forward(self, x: Array) -> Array:
        return self._visited(self.point, x)

    def backward(self, grad: Array) -> Array:
        return self._visited(self.point.gradient, grad)

    def _visited(self, point: Point, array: Array) -> Array:
        return to_backend(self.walk.visit(point, to_host(array)), self.backend, array.dtype)


def _mean_of_terms(_: str, value: Any) -> Any:
    return value.mean() if isinstance(value, losses.LossTerms) else value


def _loss(logits: Tensor, labels: HostArray, shift: bool) -> losses.LossTerms:
    if shift:
        logits, labels = logits[:, :-1], labels[:, 1:]
    return losses.CrossEntropyLoss().forward_token_terms(logits, labels)


def set_gradients_aside(model: Any, undo: ExitStack) -> None:
    for parameter in model.parameters():
        undo.callback(setattr, parameter, "grad", parameter.grad)
        parameter.grad = None


def cotangent_for(shape: Shape, seed: int) -> HostArray:
    """1 for a loss, and otherwise random."""
    return samples.cotangent(shape, seed, "model") if shape else np.ones(())


class _Tracing(Walk):
    def __init__(self, model: Module) -> None:
        super().__init__(model)
        self.values: dict[Point, HostArray] = {}

    def visit(self, point: Point, value: HostArray) -> HostArray:
        self.values[point] = value.copy()
        return value


def trace_model(model: Module, *inputs: Any, seed: int = 0, **keywords: Any) -> Trace:
    """Run `model` forward, and backward from its loss or a random cotangent of its first result.

    The gradients that the parameters had before are put back afterwards.
    """
    walk = _Tracing(model)
    walk.run(inputs, keywords, functools.partial(cotangent_for, seed=seed))
    return Trace(walk.values, on_host(inputs), on_host(keywords))
