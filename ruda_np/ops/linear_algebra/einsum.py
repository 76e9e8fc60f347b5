"""Einstein summation, as a chain of views, sums and matrix products that is planned once."""

import functools
import itertools
import math
import operator
import string
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from ruda_np.autograd import Operand
from ruda_np.backend import Shape
from ruda_np.common.checks import kind_of
from ruda_np.ops import checks as check
from ruda_np.ops.elementwise.arithmetic import mul
from ruda_np.ops.elementwise.cast import cast, widened
from ruda_np.ops.indexing import index
from ruda_np.ops.linear_algebra.matmul import matmul
from ruda_np.ops.reductions import Sum
from ruda_np.ops.shapes.views import permute, reshape


class _Term(NamedTuple):
    """An array that is still to be made from the operands, with a letter for each of its axes."""

    make: Callable[[Sequence[Operand]], Operand]
    shape: Shape
    labels: str

    def then(self, op: Callable[[Operand], Operand], shape: Sequence[int], labels: str) -> "_Term":
        return _Term(lambda arrays: op(self.make(arrays)), tuple(shape), labels)

    def sizes(self, labels: str) -> list[int]:
        return [self.shape[self.labels.index(label)] for label in labels]

    def reshaped(self, shape: Sequence[int], labels: str) -> "_Term":
        if tuple(shape) == self.shape:
            return self._replace(labels=labels)
        return self.then(lambda x: reshape(x, shape), shape, labels)

    def arranged(self, *groups: str) -> "_Term":
        """With one axis for each group of labels. A view, unless a group's axes lie apart."""
        term, order = self, "".join(groups)
        if order != self.labels:
            axes = [self.labels.index(label) for label in order]
            term = self.then(lambda x: permute(x, axes), self.sizes(order), order)
        return term.reshaped([math.prod(self.sizes(group)) for group in groups], "")


def einsum(equation: str, operands: Operand | Sequence[Operand], *more: Operand) -> Operand:
    """Sums of products by NumPy's notation, as in `einsum("bqd,bkd->bqk", q, k)`.

    The arrays follow the equation, one by one or in a list. Axes of size 1 and those under `...`
    broadcast. Three or more arrays are multiplied in pairs, in the order that NumPy finds cheapest.
    """
    arrays = [*operands, *more] if isinstance(operands, Sequence) else [operands, *more]
    if not arrays:
        raise ValueError("einsum: operands is empty, expected at least one array")
    dtype = check.float_dtype("einsum", **{f"operands[{i}]": x for i, x in enumerate(arrays)})
    if not isinstance(equation, str):
        raise ValueError(
            f'einsum: equation is a {kind_of(equation)}, expected text such as "ij->j"'
        )
    return cast(_planned(equation, tuple([x.shape for x in arrays])).make(arrays), dtype)


@functools.lru_cache(maxsize=256)
def _planned(equation: str, shapes: tuple[Shape, ...]) -> _Term:
    inputs, output = _parsed(equation, list(map(len, shapes)))
    terms = list(map(_Term, map(operator.itemgetter, itertools.count()), shapes, inputs))
    sizes = _sizes(terms)
    terms = [_distinct(term, sizes) for term in terms]
    for places in _order(terms, output):
        term, *others = [terms.pop(place) for place in sorted(places, reverse=True)][::-1]
        while others:
            other = others.pop(0)
            term = _product(term, other, output + "".join(t.labels for t in terms + others))
        terms.append(term)
    return _summed(terms[0], output).arranged(*output)


def _parsed(equation: str, ranks: list[int]) -> tuple[list[str], str]:
    """The labels of each input and of the output, with spare letters in place of `...`."""

    def refusal(expected: str) -> ValueError:
        return ValueError(f"einsum: equation is {equation!r}, expected {expected}")

    left, arrow, output = equation.replace(" ", "").partition("->")
    inputs = left.split(",")
    if any(
        set(part.replace("...", "", 1)) - set(string.ascii_letters) for part in (*inputs, output)
    ):
        raise refusal('letters and at most one "..." for each array')
    if len(inputs) != len(ranks):
        raise refusal(f"subscripts for {len(ranks)} arrays")
    spare = "".join(letter for letter in string.ascii_letters if letter not in equation)
    widest = 0
    for place, (labels, rank) in enumerate(zip(inputs, ranks, strict=True)):
        unnamed = rank - len(labels.replace("...", ""))
        if unnamed < 0 or (unnamed and "..." not in labels):
            raise refusal(f"{rank} subscripts for operands[{place}]")
        inputs[place], widest = labels.replace("...", spare[:unnamed][::-1]), max(widest, unnamed)
    if not arrow:
        output = "..." + "".join(sorted(c for c in left if c.isalpha() and left.count(c) == 1))
    elif widest and "..." not in output:
        raise refusal('"..." in the output too')
    output = output.replace("...", spare[:widest][::-1])
    if len(set(output)) < len(output) or set(output) - set("".join(inputs)):
        raise refusal("output subscripts that are distinct, and that some input has")
    return inputs, output


def _sizes(terms: list[_Term]) -> dict[str, int]:
    sizes: dict[str, int] = {}
    for place, term in enumerate(terms):
        for label, size in zip(term.labels, term.shape, strict=True):
            known = sizes.get(label, 1)
            if term.sizes(label) != [size] or (size != known and 1 not in (size, known)):
                raise ValueError(
                    f"einsum: operands[{place}] has shape {list(term.shape)}, expected "
                    f"{known} along the axis {label!r}"
                )
            sizes[label] = known if size == 1 else size
    return sizes


def _distinct(term: _Term, sizes: dict[str, int]) -> _Term:
    """With a diagonal for each repeated label, and without the axes that broadcast."""
    labels = "".join(dict.fromkeys(term.labels))
    if labels != term.labels:
        grid = np.ix_(*map(range, term.sizes(labels)))
        key = tuple(grid[labels.index(label)] for label in term.labels)
        term = term.then(lambda x: index(x, key), term.sizes(labels), labels)
    kept = "".join(label for label in labels if term.sizes(label) == [sizes[label]])
    return term.reshaped(term.sizes(kept), kept)


def _order(terms: list[_Term], output: str) -> list[tuple[int, ...]]:
    """The terms to multiply at each step. Their product joins the end of the list."""
    if len(terms) < 3:
        return [tuple(range(len(terms)))]
    equation = f"{','.join(term.labels for term in terms)}->{output}"
    shapes = [np.broadcast_to(0.0, term.shape) for term in terms]
    return np.einsum_path(equation, *shapes, optimize=("greedy", 2**62))[0][1:]


def _summed(term: _Term, wanted: str) -> _Term:
    """Summed over the labels that are not wanted."""
    axes = tuple(axis for axis, label in enumerate(term.labels) if label not in wanted)
    if not axes:
        return term
    labels = "".join(label for label in term.labels if label in wanted)
    return term.then(lambda x: Sum(axes, False).apply(x), term.sizes(labels), labels)


def _product(a: _Term, b: _Term, wanted: str) -> _Term:
    a, b = _summed(a, wanted + b.labels), _summed(b, wanted + a.labels)
    batch = "".join(label for label in a.labels if label in b.labels and label in wanted)
    inner = "".join(label for label in a.labels if label not in wanted)
    rows = "".join(label for label in a.labels if label not in b.labels)
    columns = "".join(label for label in b.labels if label not in a.labels)
    if rows and columns and wanted.find(columns[0]) < wanted.find(rows[0]):
        return _product(b, a, wanted)  # whose result lies in memory as the output will
    # Of a factor and the product, the smaller is the one to copy into another order.
    depth = math.prod(a.sizes(inner))
    if math.prod(b.sizes(columns)) > depth:
        rows = "".join(sorted(rows, key=wanted.find))
    if math.prod(a.sizes(rows)) > depth:
        columns = "".join(sorted(columns, key=wanted.find))
    left, right = a.arranged(*batch, rows, inner), b.arranged(*batch, inner, columns)
    multiply = matmul if inner else mul
    if inner and batch and not rows and not columns:
        multiply, right = _row_products, b.arranged(*batch, "", inner)
    shape = (*left.shape[:-1], math.prod(b.sizes(columns)))
    product = _Term(lambda arrays: multiply(left.make(arrays), right.make(arrays)), shape, "")
    return product.reshaped([*a.sizes(batch + rows), *b.sizes(columns)], batch + rows + columns)


def _row_products(a: Operand, b: Operand) -> Operand:
    """Many dot products, each too small for a matrix product."""
    return cast(Sum((a.ndim - 1,), True).apply(mul(widened(a), widened(b))), a.dtype)
