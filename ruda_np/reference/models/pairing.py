"""Which tensors of a trace stand for which of our model's."""

import itertools
import math
from collections import Counter
from collections.abc import Callable, Collection
from typing import Any, NamedTuple

import numpy as np

from ruda_np.autograd import trees
from ruda_np.backend import HostArray, Shape
from ruda_np.nn import Module
from ruda_np.nn.moe import _Experts
from ruda_np.reference.models.layouts import Layout, closest, layouts
from ruda_np.reference.models.traces import INPUT, OUTPUT, OUTPUT_GRADIENT, RESULT, Point, Trace
from ruda_np.reference.models.tracing import Call, Walk

NO_COUNTERPART = "no counterpart"
OTHER_SHAPE = "tensors of another shape"
OTHER_COUNT = "another number of calls"


class Survey(Walk):
    """A plain forward pass, for the shapes, and for the last result that is not a loss."""

    def __init__(self, model: Module) -> None:
        super().__init__(model)
        self.shapes: dict[Point, Shape] = {}
        self.last: dict[Point, HostArray] = {}

    def visit(self, point: Point, value: HostArray) -> HostArray:
        self.shapes[point] = value.shape
        if point.what == OUTPUT and value.ndim:
            # The model may hand on its last module's result, and a trace may have either.
            self.last = {p: kept for p, kept in self.last.items() if kept is value}
            self.last[point] = value
        return value

    @property
    def results(self) -> list[Point]:
        """The points that hold the model's result, the model's own last."""
        return list(self.last) if RESULT in self.last else [RESULT]


class _Piece(NamedTuple):
    """One of the trace's tensors, and the tokens of ours that it covers."""

    source: Point
    tokens: tuple[slice, ...]
    ways: list[Layout]


class Pairing:
    def __init__(
        self,
        survey: Survey,
        trace: Trace,
        rename: Callable[[str], str],
        skip: Collection[str],
        is_token: HostArray | None = None,
    ) -> None:
        """`is_token` is [B, T], and false at padding."""
        self._is_token = is_token
        self._trace, self._callers = trace, survey.callers
        self._with_more_results = survey.with_more_results
        self._grid = _token_grid(trace)
        self._pieces: dict[Point, list[_Piece]] = {}
        self._parameters: dict[Point, HostArray] = {}
        self.paired: set[str] = set()
        self.unpaired: dict[str, str] = {}
        """Our modules that ran, were not skipped and are not compared, each with the reason."""

        counts = Counter(call.module for call in survey.callers)
        their_counts: Counter[str] = Counter()
        for point in trace.values:
            if point.is_forward:
                their_counts[point.module] = max(their_counts[point.module], point.call + 1)
        steps = len(trace.steps or [0])
        if their_counts[rename("")] not in (0, counts[""] * steps):
            raise ValueError(
                f"the trace has {their_counts[rename('')]} calls of the model, expected {steps}; "
                "record one pass, or give the `steps` of a decoding"
            )
        points: dict[str, list[Point]] = {name: [] for name in counts if name not in skip}
        for point in survey.shapes:
            points.get(point.module, []).append(point)
        modules = dict(survey.model.named_modules())
        for name, own in points.items():
            theirs = rename(name)
            # Our experts get their rows sorted, and other stacks' get the tokens and the routes.
            if not their_counts[theirs] or isinstance(modules[name], _Experts):
                self.unpaired[name] = NO_COUNTERPART
            elif their_counts[theirs] != counts[name] * steps:
                self.unpaired[name] = OTHER_COUNT
            else:
                self._pair(name, {p: survey.shapes[p] for p in own}, theirs, counts[name])
        if steps == 1:
            self._pair_parameters(survey.model, rename, skip)

    def _pair(self, name: str, shapes: dict[Point, Shape], theirs: str, calls: int) -> None:
        """Whole or not at all: with one tensor of another shape, the module has another job."""
        found = {}
        for point, shape in shapes.items():
            steps = range(len(self._trace.steps or [0]))
            sources = [Point(theirs, point.what, point.call + step * calls) for step in steps]
            if all(source in self._trace.values for source in sources):
                found[point] = self._pieces_of(point, shape, sources)
        fitting = {point: pieces for point, pieces in found.items() if all(p.ways for p in pieces)}
        if fitting and (len(fitting) == len(found) or not name):
            self._pieces |= fitting
            self.paired.add(name)
        else:
            self.unpaired[name] = OTHER_SHAPE if found else NO_COUNTERPART

    def _pieces_of(self, point: Point, shape: Shape, sources: list[Point]) -> list[_Piece]:
        shape, steps = self.by_token(shape), self._trace.steps
        if not steps:
            return [self._piece(point, sources[0], (), shape)]
        if shape[:2] != self._grid:
            return [_Piece(sources[0], (), [])]
        pieces = []
        for source, count, stop in zip(sources, steps, itertools.accumulate(steps), strict=True):
            if self._trace.values[source].size * shape[1] == math.prod(shape):
                count = 1  # Of a prompt, the head often sees only the last token.
            tokens = slice(None), slice(stop - count, stop)
            pieces.append(self._piece(point, source, tokens, (shape[0], count, *shape[2:])))
        return pieces

    def _piece(
        self, point: Point, source: Point, tokens: tuple[slice, ...], shape: Shape
    ) -> _Piece:
        found = self._trace.values[source].shape
        ways = layouts(found, shape)
        # Inner tensors may lie as they like, since the result ties them down. It may not.
        if point == RESULT:
            ways = ways[:1] if found == shape else [way for way in ways if way.keeps_rows]
        return _Piece(source, tokens, ways)

    def _pair_parameters(
        self, model: Module, rename: Callable[[str], str], skip: Collection[str]
    ) -> None:
        first_names: dict[int, Point] = {}
        found: dict[Point, tuple[HostArray, Shape]] = {}
        for path, parameter in model.named_parameters(remove_duplicate=False):
            point = Point.of_parameter(path)
            first = first_names.setdefault(id(parameter), point)
            gradient = self._trace.values.get(point._replace(module=rename(point.module)))
            if gradient is not None and first.module not in skip:
                found.setdefault(first, (gradient, parameter.shape))
        # A square matrix lies as most others do. Trying both ways would hide a real transposition.
        matrices = [(g.shape, shape) for g, shape in found.values() if len(shape) == 2]
        are_turned = sum((a == b[::-1]) - (a == b) for a, b in matrices) > 0
        for point, (gradient, shape) in found.items():
            if are_turned and gradient.shape == shape[::-1] and len(shape) == 2:
                self._parameters[point] = gradient.T
            elif ways := layouts(gradient.shape, shape):
                self._parameters[point] = ways[0].apply(gradient, shape)

    @property
    def has_gradients(self) -> bool:
        return bool(self._parameters) or any(self.has(point.gradient) for point in self._pieces)

    def has(self, point: Point) -> bool:
        return point in self._parameters or bool(self._sources(point))

    def theirs(self, point: Point, ours: HostArray) -> HostArray:
        """The trace's tensor, laid out as ours, which fills in for tokens that it lacks.

        The first call for a forward point settles its layout, and that of its gradient.
        """
        if point.is_parameter:
            return self._parameters[point]
        found = self._laid_out(point, ours)
        if self._is_token is None or (is_finite := np.isfinite(found)).all():
            return found
        # A softmax over no key may leave NaN in the padding.
        return self.without_padding(point, found, np.where(is_finite, found, ours))

    def without_padding(self, point: Point, array: HostArray, filling: Any = np.nan) -> HostArray:
        """Padding's values are arbitrary, and NaN keeps them from being judged."""
        shape = self.by_token(array.shape)
        if self._is_token is None or point.is_parameter or shape[:2] != self._grid:
            return array
        is_token = self._is_token.reshape(shape[:2] + (1,) * (len(shape) - 2))
        return np.where(np.broadcast_to(is_token, shape).reshape(array.shape), array, filling)

    def _laid_out(self, point: Point, ours: HostArray) -> HostArray:
        pieces, by_token = self._sources(point), ours.reshape(self.by_token(ours.shape))
        whole = by_token.astype(np.float64) if pieces[0].tokens else None
        for piece in pieces:
            found, part = self._trace.values[piece.source], by_token[piece.tokens]
            piece.ways[:] = [closest(piece.ways, found, part)]
            if whole is None:
                return piece.ways[0].apply(found, ours.shape)
            whole[piece.tokens] = piece.ways[0].apply(found, part.shape)
        assert whole is not None
        return whole.reshape(ours.shape)

    def covered(self, point: Point, array: HostArray) -> HostArray:
        """The rows of an array at this point that the trace has too."""
        by_token = self.without_padding(point, array, 0).reshape(self.by_token(array.shape))
        parts = [by_token[piece.tokens] for piece in self._pieces[point]]
        return np.concatenate([part.reshape(-1, array.shape[-1]) for part in parts])

    def _sources(self, point: Point) -> list[_Piece]:
        if point.is_forward:
            return self._pieces.get(point, [])
        pieces = self._pieces.get(point._replace(what=point.what.rpartition(" ")[2]), [])
        if point.is_parameter or len(pieces) != 1:
            return []
        if point.what == OUTPUT_GRADIENT and point.module in self._with_more_results:
            return []  # Stacks differ in whether it counts what comes through the other results.
        source, values = pieces[0].source, self._trace.values
        if source.gradient not in values:
            return []
        if values[source.gradient].shape != values[source].shape:
            raise ValueError(
                f"the {source.gradient.what} of {source.module!r} has shape "
                f"{list(values[source.gradient].shape)}, expected {list(values[source].shape)}"
            )
        return [pieces[0]._replace(source=source.gradient)]

    def culprit(self, point: Point) -> str:
        """The innermost compared module whose code made the value at this point."""
        call: Call | None = Call(point.module, point.call)
        if point.is_parameter:
            name = point.module
            while name and name not in self.paired:
                name = name.rpartition(".")[0]
            return name
        if point.what in (INPUT, OUTPUT_GRADIENT):
            call = self._callers.get(Call(point.module, point.call))
        while call and call.module not in self.paired:
            call = self._callers[call]
        return call.module if call else ""

    def by_token(self, shape: Shape) -> Shape:
        """With flattened tokens as [B, T]."""
        grid = self._grid
        if grid and shape[:2] != grid and len(shape) > 1:
            for leading in (1, 2):
                if shape[:leading] == (1, math.prod(grid))[-leading:]:
                    return (*grid, *shape[leading:])
        return shape

    def token_of(self, point: Point, shape: Shape, row: int) -> tuple[int, int] | None:
        """The sequence and the position of a row, in a tensor that has rows by token."""
        shape = self.by_token(shape)
        if point.is_parameter or len(shape) < 3 or shape[:2] != self._grid:
            return None
        return divmod(row // math.prod(shape[2:-1]), shape[1])


def _token_grid(trace: Trace) -> Shape | None:
    """[B, T], if the first input is token ids or a batch of sequences."""
    first = next(iter(trees.arrays([trace.inputs, dict(trace.keywords)]).values()), np.zeros(()))
    is_ids = first.ndim == 2 and first.dtype.kind in "iu"
    grid: Shape | None = first.shape[:2] if is_ids or first.ndim == 3 else None
    if trace.steps and (grid is None or sum(trace.steps) != grid[-1]):
        raise ValueError(
            f"the steps add up to {sum(trace.steps)} tokens, and the first input has shape "
            f"{list(first.shape)}; expected [B, {sum(trace.steps)}], all the tokens that were fed"
        )
    return grid
