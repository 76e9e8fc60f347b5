"""The gated delta rule: token by token, and in chunks.

For each head, with a K × V state S:

    P = diag(exp g_t)·S,   S = P + k_t·(β_t·(v_t − Pᵀk_t))ᵀ,   o_t = Sᵀ(scale·q_t)

g_t is one number in Gated DeltaNet (Yang et al., arXiv 2412.06464), and K numbers in KDA (Kimi
Team, arXiv 2510.26692). Both forms save a state for each chunk, and recompute the rest in backward.
"""

from functools import partial
from typing import Any, NamedTuple

from ruda_np.backend.dtypes import work_dtype
from ruda_np.backend.kernel import kernel
from ruda_np.backend.portable.scan.delta_rule import DeltaForm, RecurrentForm, WYForm
from ruda_np.backend.portable.scan.driver import ChunkedScan, State, Tokens
from ruda_np.backend.protocol import Array, Backend, HostArray

L2NORM_EPS = 1e-6

_CHUNK_SIZE = 64


class Inputs(NamedTuple):
    """The op's arrays, or their gradients. The last three are float64 if and only if query is."""

    query: Array
    key: Array
    value: Array
    beta: Array
    log_decay: Array  # [B, Hv, T] or [B, Hv, T, K]
    initial_state: Array | None

    @property
    def decays_by_channel(self) -> bool:
        return len(self.log_decay.shape) == 4


_TOKEN_FIELDS = Inputs._fields[:5]


class Options(NamedTuple):
    scale: float
    l2norm: bool
    boundaries: HostArray | None
    chunk_size: int | None
    recurrent: bool
    """Whether to go token by token, and not by matrix products over chunks of tokens."""


@kernel
def scan_forward(
    backend: Backend, inputs: Inputs, options: Options, keep: bool
) -> tuple[Array, Array, Any]:
    """The output, the final state and, with `keep`, whatever this backend's backward needs.

    There is at least one token.
    """
    output = backend.empty(inputs.value.shape, inputs.value.dtype)
    state = new_state(backend, inputs, options, inputs.initial_state)
    return output, state, _scan(backend, inputs, options).forward(output, (state,), keep)


@kernel
def scan_backward(
    backend: Backend,
    inputs: Inputs,
    options: Options,
    saved: Any,
    d_output: Array,
    d_final_state: Array | None,
) -> Inputs:
    d_state = new_state(backend, inputs, options, d_final_state)
    grads = {
        name: backend.empty(getattr(inputs, name).shape, d_state.dtype) for name in _TOKEN_FIELDS
    }
    _scan(backend, inputs, options).backward(saved, d_output, (d_state,), grads, {})
    return Inputs(**grads, initial_state=d_state)


def state_shape(inputs: Inputs, options: Options) -> tuple[int, int, int, int]:
    batch, heads, _, value_size = inputs.value.shape
    sequences = batch if options.boundaries is None else len(options.boundaries) - 1
    return sequences, heads, inputs.key.shape[-1], value_size


def new_state(backend: Backend, inputs: Inputs, options: Options, given: Array | None) -> Array:
    """A copy of `given` in the work dtype, or zeros."""
    dtype = work_dtype(inputs.query.dtype)
    if given is None:
        return backend.zeros(state_shape(inputs, options), dtype)
    return backend.copy(given, dtype)


def _scan(backend: Backend, inputs: Inputs, options: Options) -> ChunkedScan:
    chunk_at = partial(_Chunk, backend, inputs, options)
    return ChunkedScan(backend, chunk_at, options.chunk_size or _CHUNK_SIZE, 2, options.boundaries)


class _Chunk:
    """Gives a form its operands: q and k normalised, scaled, and repeated for each value head."""

    def __init__(
        self, backend: Backend, inputs: Inputs, options: Options, tokens: Tokens, state: State
    ) -> None:
        q, k, v, beta, g = (backend.widen(array[tokens]) for array in inputs[:5])
        self.options, self.query, self.key, self.gate_shape = options, q, k, g.shape
        if options.l2norm:
            q, k = q * _inverse_norm(q), k * _inverse_norm(k)
        group = v.shape[1] // k.shape[1]
        q, k = (backend.xp.repeat(x, group, axis=1) for x in (q * options.scale, k))
        g = g if inputs.decays_by_channel else g[..., None]
        form: type[DeltaForm] = RecurrentForm if options.recurrent else WYForm
        self.form = form(backend, q, k, v, beta[..., None], g, *state)

    def forward(self) -> tuple[Array, State]:
        output, state = self.form.forward()
        return output, (state,)

    def backward(self, d_output: Array, d_state: State) -> tuple[dict[str, Array], State]:
        dq, dk, dv, d_beta, dg, d_incoming = self.form.backward(d_output, *d_state)
        dq = self._operand_backward(self.query, dq * self.options.scale)
        dk = self._operand_backward(self.key, dk)
        grads = dq, dk, dv, d_beta[..., 0], dg.reshape(self.gate_shape)
        return dict(zip(_TOKEN_FIELDS, grads, strict=True)), (d_incoming,)

    def _operand_backward(self, x: Array, grad: Array) -> Array:
        batch, heads, tokens, size = x.shape
        grad = grad.reshape(batch, heads, -1, tokens, size).sum(axis=2)
        if not self.options.l2norm:
            return grad
        factor = _inverse_norm(x)
        unit = x * factor
        return factor * (grad - unit * (unit * grad).sum(axis=-1, keepdims=True))


def _inverse_norm(x: Array) -> Array:
    return ((x * x).sum(axis=-1, keepdims=True) + L2NORM_EPS) ** -0.5
