"""The gated delta rule: its arrays, laid out for the kernels of `_delta_heads` and `_delta_step`.

The recurrent form is the case of one-token chunks.
"""

from typing import Any

from ruda_np.backend import Array, Backend, replaces, work_dtype
from ruda_np.backend.portable import gated_delta as portable
from ruda_np.backend.portable.attention import empty_heads
from ruda_np.backend.portable.gated_delta import Inputs, Options, state_shape
from ruda_np_cpu.kernels import _delta_heads as heads_kernels
from ruda_np_cpu.kernels._delta_heads import Plan
from ruda_np_cpu.kernels._delta_step import step
from ruda_np_cpu.kernels._scan_grid import Sequences, segment_size
from ruda_np_cpu.kernels._scan_tiles import column_parts, padded, sum_parts
from ruda_np_cpu.runtime import Rows
from ruda_np_cpu.runtime.launch import RangeKernel
from ruda_np_cpu.units import BLOCK, Unit, unit_for

# Longer chunks pass over the state less often, but add work among their own tokens.
_CHUNK, _WIDE_HEAD_CHUNK, _WIDE_HEAD = 16, 32, 64 * 128
_MAX_CHUNK = 128  # a larger one would only be slower
_SEGMENT = 64
_MIN_UNIT_HEAD = 64  # on narrower heads, packing costs what a matrix unit saves


@replaces(portable.scan_forward)
def scan_forward(
    backend: Backend, inputs: Inputs, options: Options, keep: bool
) -> tuple[Array, Array, Any]:
    is_step = inputs.value.shape[2] == 1 and options.boundaries is None
    if is_step and inputs.initial_state is not None and not keep:
        return *_step(backend, inputs, options), None
    plan, sequences = _plan(backend, inputs, options)
    dtype = work_dtype(inputs.value.dtype)
    output = _empty_like(backend, inputs.value)
    final_state = backend.empty(state_shape(inputs, options), dtype)
    count = sequences.first_segment[-1] * plan.heads * plan.parts if keep else 0
    states = backend.empty((count, plan.key_width, plan.part_width), dtype)
    given = inputs.initial_state is not None
    first_state = Rows(inputs.initial_state if given else final_state)
    outputs = states, Rows(output), Rows(final_state)
    _launch(heads_kernels.forward, plan, sequences, inputs, options, first_state, given, *outputs)
    return output, final_state, states


@replaces(portable.scan_backward)
def scan_backward(
    backend: Backend,
    inputs: Inputs,
    options: Options,
    saved: Any,
    d_output: Array,
    d_final_state: Array | None,
) -> Inputs:
    plan, sequences = _plan(backend, inputs, options)
    dtype, sharers = work_dtype(inputs.value.dtype), plan.group * plan.parts
    # Items that share a key head, or a gate, each write their own part of its gradient.
    batch, key_heads, tokens, key_size = inputs.key.shape
    dq, dk = (
        backend.empty((batch, key_heads, sharers, tokens, key_size), dtype)
        if sharers > 1
        else _empty_like(backend, x)
        for x in inputs[:2]
    )
    dv = _empty_like(backend, inputs.value)
    by_part = batch, plan.heads, plan.parts, tokens
    d_beta = backend.empty(by_part, dtype)
    dg = (
        _empty_like(backend, inputs.log_decay)
        if inputs.decays_by_channel and plan.parts == 1
        else backend.empty(by_part + inputs.log_decay.shape[3:], dtype)
    )
    d_state = backend.empty(state_shape(inputs, options), dtype)
    given = d_final_state is not None
    incoming = Rows(d_final_state if given else d_state), given, saved, Rows(d_output)
    outputs = map(Rows, (dq, dk, dv, d_beta, dg, d_state))
    _launch(heads_kernels.backward, plan, sequences, inputs, options, *incoming, *outputs)
    if sharers > 1:
        dq, dk = sum_parts(backend, dq, 2), sum_parts(backend, dk, 2)
    if dg.ndim > inputs.log_decay.ndim:
        dg = sum_parts(backend, dg, 2)
    return Inputs(dq, dk, dv, sum_parts(backend, d_beta, 2), dg, d_state)


def _step(backend: Backend, inputs: Inputs, options: Options) -> tuple[Array, Array]:
    batch, heads, key_size, value_size = shape = state_shape(inputs, options)
    output = backend.empty(inputs.value.shape, inputs.value.dtype)
    final_state = backend.empty(shape, work_dtype(output.dtype))
    group, arrays = heads // inputs.key.shape[1], map(Rows, (*inputs, output, final_state))
    step.run(
        batch * heads, 2 * key_size * value_size, group, options.scale, options.l2norm, *arrays
    )
    return output, final_state


def _unit(inputs: Inputs, options: Options) -> Unit | None:
    """The matrix unit, for chunks and heads that fill its blocks."""
    tokens, key_size = inputs.key.shape[2:]
    is_long = not options.recurrent and min(options.chunk_size or BLOCK, tokens) >= BLOCK
    is_wide = min(key_size, inputs.value.shape[3]) >= _MIN_UNIT_HEAD
    return unit_for(*(x.dtype for x in inputs[:3])) if is_long and is_wide else None


def _plan(backend: Backend, inputs: Inputs, options: Options) -> tuple[Plan, Sequences]:
    batch, key_heads, tokens, key_size = inputs.key.shape
    count, heads, _, value_size = state_shape(inputs, options)
    dtype = work_dtype(inputs.value.dtype)
    is_wide = key_size * value_size >= _WIDE_HEAD or _unit(inputs, options)
    usual = _WIDE_HEAD_CHUNK if is_wide else _CHUNK
    chunk = 1 if options.recurrent else min(options.chunk_size or usual, _MAX_CHUNK, tokens)
    segment = segment_size(chunk, min(_SEGMENT, tokens))
    parts, part_width = column_parts(backend, count * heads, value_size, dtype)
    widths = padded(chunk, dtype), padded(key_size, dtype), part_width
    sizes = tokens, heads, heads // key_heads, parts, chunk, segment
    plan = Plan(*sizes, options.scale, options.l2norm, *widths)
    return plan, Sequences.of(batch, tokens, options.boundaries, segment)


def _launch(
    kernel: RangeKernel,
    plan: Plan,
    sequences: Sequences,
    inputs: Inputs,
    options: Options,
    *arguments: Any,
) -> None:
    count = len(sequences.first_token) - 1
    tokens = int(sequences.first_token[-1]) // count
    items = count * plan.heads * plan.parts
    cost = (tokens + 4) * plan.key_width * plan.part_width // 4
    channels = inputs.key.shape[3] if inputs.decays_by_channel else None
    shared = channels, _unit(inputs, options), plan, sequences, *map(Rows, inputs[:5])
    kernel.run(items, cost, *shared, *arguments)


def _empty_like(backend: Backend, array: Array) -> Array:
    """Token-major in memory if `array` is, so that a layer's transposes cost nothing."""
    return empty_heads(backend, array, array.shape[3], array.dtype)
