"""The gated delta rule: linear attention whose state decays and corrects its own errors."""

from dataclasses import dataclass
from typing import Any, NamedTuple

from ruda_np.autograd import Node, Operand
from ruda_np.backend import Array, work_dtype
from ruda_np.backend.portable import gated_delta as kernels
from ruda_np.backend.portable.gated_delta import Inputs, Options
from ruda_np.ops import checks as check
from ruda_np.ops.relay import Relay
from ruda_np.ops.scans.gated_delta_relay import RelayedDeltaRule
from ruda_np.ops.stretches import Group, Stretch


class GatedDeltaResult(NamedTuple):
    output: Operand
    final_state: Operand


@dataclass
class _GatedDeltaRule(Node):
    """Saves its inputs, and one state for every few dozen tokens."""

    options: Options

    fresh_gradients = True
    takes_absent_gradients = True

    def forward(self, *arrays: Array) -> tuple[Array, Array]:
        backend, given = self.backend, Inputs(*arrays)
        inputs, value, kept = self._in_work_dtype(given), given.value, None
        if value.size:
            keep = any(self.needs_grad)
            output, state, kept = kernels.scan_forward(backend, inputs, self.options, keep)
        else:
            output = backend.empty(value.shape, value.dtype)
            state = kernels.new_state(backend, inputs, self.options, given.initial_state)
        self.save(given, kept)
        return output, state

    def backward(self, d_output: Array | None, d_state: Array | None) -> tuple[Array | None, ...]:
        backend, (given, kept) = self.backend, self.saved
        inputs = self._in_work_dtype(Inputs(*given))
        if inputs.value.size:
            if d_output is None:
                d_output = backend.zeros(inputs.value.shape, inputs.value.dtype)
            grads = kernels.scan_backward(backend, inputs, self.options, kept, d_output, d_state)
        else:
            zeros = [None if x is None else backend.zeros(x.shape, x.dtype) for x in inputs]
            grads = Inputs._make(zeros if d_state is None else [*zeros[:5], backend.copy(d_state)])
        return tuple(
            grad if needed else None for grad, needed in zip(grads, self.needs_grad, strict=True)
        )

    def _in_work_dtype(self, given: Inputs) -> Inputs:
        """The query's precision decides that of the gates and the state."""
        work = work_dtype(given.query.dtype)
        beta, log_decay, state = (
            x if x is None or work_dtype(x.dtype) == work else self.backend.cast(x, work)
            for x in given[3:]
        )
        return Inputs(given.query, given.key, given.value, beta, log_decay, state)


def gated_delta_rule(
    query: Operand,
    key: Operand,
    value: Operand,
    *,
    beta: Operand,
    log_decay: Operand,
    initial_state: Operand | None = None,
    query_scale: float | None = None,
    l2norm: bool = False,
    cu_seqlens: Any = None,
    context: Group | Stretch | None = None,
) -> GatedDeltaResult:
    """P = exp(g_t)·S; S = P + k_t·(β_t·(v_t − Pᵀk_t))ᵀ; o_t = Sᵀ(s·q_t), token by token.

    query, key [B, H, T, K]; value [B, Hv, T, V]; beta, log_decay (g) [B, Hv, T];
    initial_state [B, Hv, K, V], zero by default → output [B, Hv, T, V], final_state [B, Hv, K, V].

    That is Gated DeltaNet (Yang et al., arXiv 2412.06464). With log_decay [B, Hv, T, K], each row
    of S has its own decay, P = diag(exp g_t)·S, which is KDA (Kimi Team, arXiv 2510.26692).

    Hv is a multiple of H, and value head j uses key head j // (Hv/H). The scale s defaults to
    K^−½. `l2norm` first divides q and k by √(Σx² + 1e-6). With `cu_seqlens` [N + 1], B is 1 and
    the tokens are N sequences, each with its own state: [N, Hv, K, V].

    The gates and the initial state may have any float dtype. The final state is float32, or
    float64 for a float64 query. For long sequences `chunk_gated_delta_rule` is faster.

    With `context`, the operands hold this rank's stretch of the tokens. `cu_seqlens` and the
    states are those of the whole sequences, and with `cu_seqlens` the final state is None.
    """
    op, inputs = "gated_delta_rule", Inputs(query, key, value, beta, log_decay, initial_state)
    return _scan(op, inputs, query_scale, l2norm, cu_seqlens, None, context, recurrent=True)


def chunk_gated_delta_rule(
    query: Operand,
    key: Operand,
    value: Operand,
    *,
    beta: Operand,
    log_decay: Operand,
    initial_state: Operand | None = None,
    query_scale: float | None = None,
    l2norm: bool = False,
    cu_seqlens: Any = None,
    chunk_size: int | None = None,
    context: Group | Stretch | None = None,
) -> GatedDeltaResult:
    """`gated_delta_rule`, computed with matrix products over chunks of tokens.

    This is DeltaNet's WY form (Yang et al., arXiv 2406.06484). The chunk size is any integer from
    1, and changes only speed and rounding. None lets the backend choose. An infinite or NaN input
    may spoil the earlier tokens of its own chunk.
    """
    op, inputs = "chunk_gated_delta_rule", Inputs(query, key, value, beta, log_decay, initial_state)
    return _scan(op, inputs, query_scale, l2norm, cu_seqlens, chunk_size, context, recurrent=False)


def _scan(
    op: str,
    inputs: Inputs,
    scale: float | None,
    l2norm: bool,
    cu_seqlens: Any,
    chunk_size: int | None,
    context: Group | Stretch | None,
    recurrent: bool,
) -> GatedDeltaResult:
    query, key, value, beta, log_decay, initial_state = inputs
    check.float_dtype(op, query=query)
    check.shape(op, "query", query, ("B", "H", "T", "K"))
    check.float_dtype(op, value=value)
    check.shape(op, "value", value, ("B", "Hv", "T", "V"))
    for name, operand in ("query", query), ("value", value):
        if 0 in operand.shape[1::2]:
            raise ValueError(
                f"{op}: {name} has shape {list(operand.shape)}, "
                "expected at least one head of size 1 or more"
            )
    (batch, heads, tokens, key_size), (_, value_heads, _, value_size) = query.shape, value.shape
    scale = key_size**-0.5 if scale is None else check.finite(op, "query_scale", scale)

    check.alike(op, query=query, key=key)
    check.float_dtype(op, query=query, value=value)
    check.shape(op, "value", value, (batch, "Hv", tokens, "V"))
    if value_heads % heads:
        raise ValueError(
            f"{op}: value has {value_heads} heads, expected a multiple of query's {heads}"
        )
    gates = batch, value_heads, tokens
    check.float_dtype(op, beta=beta)
    check.shape(op, "beta", beta, gates)
    check.float_dtype(op, log_decay=log_decay)
    if log_decay.shape not in (gates, (*gates, key_size)):
        raise ValueError(
            f"{op}: log_decay has shape {list(log_decay.shape)}, expected {list(gates)}, or "
            f"{[*gates, key_size]} for a decay in each channel of the keys"
        )

    boundaries, sequences = None, batch
    if relay := Relay.of(op, "query", context, cu_seqlens, batch, tokens):
        boundaries, sequences = relay.boundaries, relay.sequences
    elif cu_seqlens is not None:
        boundaries = check.packed_boundaries(op, "query", cu_seqlens, batch, tokens)
        sequences = len(boundaries) - 1
    if initial_state is not None:
        check.float_dtype(op, initial_state=initial_state)
        check.shape(
            op, "initial_state", initial_state, (sequences, value_heads, key_size, value_size)
        )
    if chunk_size is not None:
        chunk_size = check.integer(op, "chunk_size", chunk_size)
    options = Options(scale, bool(l2norm), boundaries, chunk_size, recurrent)
    node = _GatedDeltaRule(options)
    if relay is None:
        return GatedDeltaResult(*node.apply(*inputs))
    result = RelayedDeltaRule(node, relay, not relay.is_packed, options).apply(*inputs)
    return GatedDeltaResult(result, None) if relay.is_packed else GatedDeltaResult(*result)
