"""The routing of a mixture of experts: T tokens each take K of E experts, making R = T·K routes.

Route (t, k) has slot t·K + k. Packed rows are the slots sorted by expert. No token is dropped.
Integer arguments are checked on the host, so passing host arrays spares a GPU the wait.
Top-k gating is from Shazeer et al., arXiv:1701.06538.
"""

from typing import Any, NamedTuple

import numpy as np

from ruda_np.autograd import Node, Operand, Tensor, data_of
from ruda_np.backend import Array, HostArray, backend_of, is_float, to_backend
from ruda_np.backend.portable.embedding import take_rows
from ruda_np.backend.portable.routing import (
    largest_columns,
    route_products,
    spread_routes,
    sum_routes,
)
from ruda_np.ops import checks as check
from ruda_np.ops import operands
from ruda_np.ops.broadcasting import as_rows
from ruda_np.ops.indexing import GatherLastDim
from ruda_np.ops.shapes.views import reshape


class TopK(NamedTuple):
    values: Operand
    indices: Operand


class ExpertPlan(NamedTuple):
    packed_slot: Operand
    packed_token: Operand
    packed_expert: Operand
    inverse: Operand
    counts: Operand
    offsets: Operand


def top_k(x: Operand, k: int) -> TopK:
    """The k largest along the last axis, in falling order: (values, indices), each [..., k].

    A tie goes to the lower index, NaN counts as the largest, and k is cut to the axis's length.
    """
    dtype = operands.any_dtype("top_k", "x", x)
    check.shape("top_k", "x", x, (..., "E"))
    check.not_empty("top_k", "x", x, first_axis=-1)
    count = min(check.integer("top_k", "k", k), x.shape[-1])
    backend, rows = backend_of(data_of(x)), as_rows(data_of(x))
    largest = largest_columns if is_float(dtype) else largest_columns.portable
    indices = largest(backend, rows, count)
    values, shape = GatherLastDim().apply(reshape(x, rows.shape), indices), (*x.shape[:-1], count)
    return TopK(reshape(values, shape), _like(x, indices.reshape(shape)))


def moe_expert_plan(indices: Operand, num_experts: int) -> ExpertPlan:
    """Sort the slots of indices [T, K] by expert, keeping their order within each.

    Gives the named tuple of `packed_slot`, `packed_token` and `packed_expert` for each packed
    row [R], `inverse` [R], the packed row of each slot, and each expert's `counts` [E] and
    `offsets` [E + 1], the running sum of the counts from 0.
    """
    op = "moe_expert_plan"
    experts = check.integer(op, "num_experts", num_experts)
    chosen = _host_indices(op, "indices", indices, experts, ("T", "K"))
    _check_route_count(op, chosen, experts)
    slots = np.argsort(chosen.ravel(), kind="stable")
    inverse = np.empty_like(slots)
    inverse[slots] = np.arange(len(slots))
    counts = np.bincount(chosen.ravel(), minlength=experts)
    offsets = np.concatenate([[0], np.cumsum(counts)])
    plan = slots, slots // chosen.shape[1], chosen.ravel()[slots], inverse, counts, offsets
    return ExpertPlan(*(_like(indices, part) for part in plan))


class _RouteWeights(Node):
    """Saves probs and indices."""

    fresh_gradients = True

    def forward(self, probs: Array, indices: Array) -> Array:
        self.save(probs, indices)
        return self.backend.cast(self._weights_and_totals()[0], probs.dtype)

    def backward(self, grad: Array) -> tuple[Array, None]:
        xp, grad, (probs, indices) = self.xp, self.backend.widen(grad), self.saved
        weights, totals = self._weights_and_totals()
        centred = grad - (grad * weights).sum(axis=1, keepdims=True)
        dchosen = xp.where(totals > 0, centred / totals, 0)
        dprobs, tokens = self.backend.zeros(probs.shape, grad.dtype), xp.arange(len(grad))
        # Route by route, so that an expert listed twice gets both terms.
        for k in range(grad.shape[1]):
            dprobs[tokens, indices[:, k]] += dchosen[:, k]
        return dprobs, None

    def _weights_and_totals(self) -> tuple[Array, Array]:
        chosen = self.backend.widen(self.xp.take_along_axis(*self.saved, axis=1))
        totals = chosen.sum(axis=1, keepdims=True)
        return self.xp.where(totals > 0, chosen / totals, 0), totals


def moe_route_weights(probs: Operand, indices: Operand) -> Operand:
    """y[t, k] = probs[t, indices[t, k]]/Z, where Z is their sum over k; zeros unless Z > 0.

    Probabilities [T, E], not logits, and indices [T, K] → [T, K].
    """
    op = "moe_route_weights"
    _check_matrix(op, "probs", probs, ("T", "E"))
    chosen = check.indices(op, "indices", indices, probs.shape[1], beside=probs)
    check.shape(op, "indices", chosen, (len(probs), "K"))
    _check_route_count(op, chosen, probs.shape[1])
    return _RouteWeights().apply(probs, chosen)


class _Gather(Node):
    """Saves the routes."""

    fresh_gradients = True

    def forward(self, x: Array, tokens: Array, routes: Array) -> Array:
        self.save(routes)
        return take_rows(self.backend, x, tokens)

    def backward(self, grad: Array) -> tuple[Array, None, None]:
        (routes,) = self.saved
        return sum_routes(self.backend, grad, routes, None), None, None


def moe_gather(x: Operand, packed_token: Operand, inverse: Operand) -> Operand:
    """y[r] = x[packed_token[r]]: tokens [T, D] → packed rows [R, D], by `moe_expert_plan`."""
    op = "moe_gather"
    _check_matrix(op, "x", x, ("T", "D"))
    tokens = _host_indices(op, "packed_token", packed_token, len(x), ("R",))
    routes_each = len(tokens) // len(x) if len(x) else 1
    if not routes_each or routes_each * len(x) != len(tokens):
        raise ValueError(
            f"{op}: packed_token has {len(tokens)} entries, expected K for each of {len(x)} tokens"
        )
    rows = _host_indices(op, "inverse", inverse, len(tokens), tokens.shape)
    routes = rows.reshape(len(x), routes_each)
    if (tokens[routes] != np.arange(len(x))[:, None]).any() or (np.bincount(rows) != 1).any():
        raise _not_one_plan(op, "packed_token")
    backend = backend_of(data_of(x))
    return _Gather().apply(x, to_backend(tokens, backend), to_backend(routes, backend))


class _Combine(Node):
    """Saves packed, gate and the routes."""

    fresh_gradients = True

    def forward(self, packed: Array, gate: Array, routes: Array) -> Array:
        self.save(packed, gate, routes)
        return self.backend.cast(sum_routes(self.backend, packed, routes, gate), packed.dtype)

    def backward(self, grad: Array) -> tuple[Array | None, ...]:
        packed, gate, routes = self.saved
        dpacked = dgate = None
        if self.needs_grad[0]:
            dpacked = spread_routes(self.backend, grad, routes, gate)
        if self.needs_grad[1]:
            dgate = route_products(self.backend, grad, routes, packed)
        return dpacked, dgate, None


def moe_combine(packed: Operand, gate: Operand, inverse: Operand, packed_slot: Operand) -> Operand:
    """y[t] = Σₖ gate[t, k]·packed[inverse[t·K + k]]: packed [R, D] and gate [T, K] → [T, D]."""
    op = "moe_combine"
    _check_matrix(op, "gate", gate, ("T", "K"))
    _check_matrix(op, "packed", packed, (gate.size, "D"))
    check.float_dtype(op, packed=packed, gate=gate)
    rows = _host_indices(op, "inverse", inverse, gate.size, (gate.size,))
    slots = _host_indices(op, "packed_slot", packed_slot, gate.size, (gate.size,))
    if (slots[rows] != np.arange(gate.size)).any():
        raise _not_one_plan(op, "packed_slot")
    routes = to_backend(rows.reshape(gate.shape), backend_of(data_of(packed)))
    return _Combine().apply(packed, gate, routes)


def _check_matrix(op: str, name: str, matrix: Operand, shape: tuple[int | str, str]) -> None:
    check.float_dtype(op, **{name: matrix})
    check.shape(op, name, matrix, shape)
    check.not_empty(op, name, matrix, first_axis=1)


def _check_route_count(op: str, indices: Operand, experts: int) -> None:
    if not 1 <= indices.shape[1] <= experts:
        raise ValueError(
            f"{op}: indices has {indices.shape[1]} routes for a token, expected 1 to {experts}"
        )


def _host_indices(
    op: str, name: str, values: Any, size: int, shape: tuple[int | str, ...]
) -> HostArray:
    array = check.host_indices(op, name, values, size)
    check.shape(op, name, array, shape)
    return array


def _not_one_plan(op: str, name: str) -> ValueError:
    return ValueError(
        f"{op}: inverse does not undo {name}, expected both from one call of moe_expert_plan"
    )


def _like(operand: Operand, array: Array) -> Operand:
    """The array on the operand's device, as a Tensor if that is one."""
    moved = to_backend(array, backend_of(data_of(operand)))
    return Tensor(moved) if isinstance(operand, Tensor) else moved
