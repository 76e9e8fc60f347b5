"""The gated delta rule: token by token, and in chunks.

For each head, with a K × V state S:

    P = exp(g_t)·S,   S = P + k_t·(β_t·(v_t − Pᵀk_t))ᵀ,   o_t = Sᵀ(scale·q_t)

Both forms cut time into runs, save the state that enters each, and recompute the rest in backward.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from ruda_np.backend.dtypes import work_dtype
from ruda_np.backend.kernel import kernel
from ruda_np.backend.portable._decays import runs
from ruda_np.backend.portable._delta_runs import Chunk, Run, Tokens
from ruda_np.backend.protocol import Array, Backend, HostArray

L2NORM_EPS = 1e-6

_RUN_LENGTH = 64


class Inputs(NamedTuple):
    """The op's arrays, or their gradients. The last three are float64 if and only if query is."""

    query: Array
    key: Array
    value: Array
    beta: Array
    log_decay: Array
    initial_state: Array | None


class Options(NamedTuple):
    scale: float
    l2norm: bool
    boundaries: HostArray | None
    chunk_size: int | None


@kernel
def recurrent_forward(
    backend: Backend, inputs: Inputs, options: Options, keep: bool
) -> tuple[Array, Array, Any]:
    """The output, the final state and, with `keep`, whatever this backend's backward needs.

    There is at least one token.
    """
    return _forward(backend, Tokens, inputs, options, keep)


@kernel
def recurrent_backward(
    backend: Backend,
    inputs: Inputs,
    options: Options,
    saved: Any,
    d_output: Array,
    d_final_state: Array | None,
) -> Inputs:
    return _backward(backend, Tokens, inputs, options, saved, d_output, d_final_state)


@kernel
def chunked_forward(
    backend: Backend, inputs: Inputs, options: Options, keep: bool
) -> tuple[Array, Array, Any]:
    """As `recurrent_forward`, with matrix products over chunks of tokens."""
    return _forward(backend, Chunk, inputs, options, keep)


@kernel
def chunked_backward(
    backend: Backend,
    inputs: Inputs,
    options: Options,
    saved: Any,
    d_output: Array,
    d_final_state: Array | None,
) -> Inputs:
    return _backward(backend, Chunk, inputs, options, saved, d_output, d_final_state)


def state_shape(inputs: Inputs, options: Options) -> tuple[int, int, int, int]:
    batch, heads, _, value_size = inputs.value.shape
    sequences = batch if options.boundaries is None else len(options.boundaries) - 1
    return sequences, heads, inputs.key.shape[-1], value_size


def _forward(
    backend: Backend, form: Callable[..., Run], inputs: Inputs, options: Options, keep: bool
) -> tuple[Array, Array, list[Array]]:
    output = backend.empty(inputs.value.shape, inputs.value.dtype)
    states, saved = _own_states(backend, inputs, options, inputs.initial_state), []
    for sequence, tokens in _runs(inputs, options):
        state = backend.copy(states[sequence])
        if keep:
            saved.append(state)
        run = form(backend, *_operands(backend, inputs, options, tokens), state)
        result, states[sequence] = run.forward()
        output[:, :, tokens] = backend.cast(result, output.dtype)
    return output, states, saved


def _backward(
    backend: Backend,
    form: Callable[..., Run],
    inputs: Inputs,
    options: Options,
    saved: list[Array],
    d_output: Array,
    d_final_state: Array | None,
) -> Inputs:
    d_states = _own_states(backend, inputs, options, d_final_state)
    grads = [backend.empty(array.shape, d_states.dtype) for array in inputs[:5]]
    for (sequence, tokens), state in reversed([*zip(_runs(inputs, options), saved, strict=True)]):
        run = form(backend, *_operands(backend, inputs, options, tokens), state)
        d_result = backend.widen(d_output[:, :, tokens])
        dq, dk, dv, d_beta, dg, d_states[sequence] = run.backward(d_result, d_states[sequence])
        dq = _prepare_backward(backend, inputs.query[:, :, tokens], dq * options.scale, options)
        dk = _prepare_backward(backend, inputs.key[:, :, tokens], dk, options)
        for grad, part in zip(grads, (dq, dk, dv, d_beta[..., 0], dg[..., 0]), strict=True):
            grad[:, :, tokens] = part
    return Inputs._make([*grads, d_states])


def _own_states(backend: Backend, inputs: Inputs, options: Options, given: Array | None) -> Array:
    dtype = work_dtype(inputs.query.dtype)
    if given is None:
        return backend.zeros(state_shape(inputs, options), dtype)
    return backend.copy(given, dtype)


def _runs(inputs: Inputs, options: Options) -> list[tuple[slice, slice]]:
    return runs(inputs.query.shape[2], options.boundaries, options.chunk_size or _RUN_LENGTH)


def _operands(
    backend: Backend, inputs: Inputs, options: Options, tokens: slice
) -> tuple[Array, ...]:
    """q (scaled), k and v, one of each for every value head, and β and g as columns."""
    q, k, v, beta, g = (backend.widen(array[:, :, tokens]) for array in inputs[:5])
    if options.l2norm:
        q, k = q * _inverse_norm(q), k * _inverse_norm(k)
    q, k = (backend.xp.repeat(x, v.shape[1] // x.shape[1], axis=1) for x in (q * options.scale, k))
    return q, k, v, beta[..., None], g[..., None]


def _prepare_backward(backend: Backend, x: Array, grad: Array, options: Options) -> Array:
    """Carry a gradient back through the repetition of heads and the normalisation."""
    batch, heads, tokens, size = x.shape
    grad = grad.reshape(batch, heads, -1, tokens, size).sum(axis=2)
    if not options.l2norm:
        return grad
    x = backend.widen(x)
    factor = _inverse_norm(x)
    unit = x * factor
    return factor * (grad - unit * (unit * grad).sum(axis=-1, keepdims=True))


def _inverse_norm(x: Array) -> Array:
    return ((x * x).sum(axis=-1, keepdims=True) + L2NORM_EPS) ** -0.5
