"""Launches the chunked gated delta kernels. gated_delta_chunks.cuh names the terms.

Forward prepares M and A for all chunks at once, and then scans. Backward scans in reverse, and then
forms the remaining gradients for all chunks at once.
"""

from typing import Any, NamedTuple

import cupy

from ruda_np.backend import FLOAT32, Array, is_half
from ruda_np.backend.portable.gated_delta import Inputs, Options, state_shape
from ruda_np_cuda.kernels._delta_common import (
    LARGEST_KEY_SIZE,
    gathered,
    normalized,
    sizes_of,
    spans_of,
)
from ruda_np_cuda.kernels._tiles import PIECE, THREADS, TILE, TILE_BYTES, stages_that_fit
from ruda_np_cuda.launch import ceil_div, launcher
from ruda_np_cuda.operands import aligned, dense, empty_heads

# As in the sources.
_CHUNK = _SLICE = TILE
_GATES = 3
_GRADIENTS_SHARED_BYTES = 7 * TILE_BYTES + 16 * _CHUNK * 4

_FEWEST_TOKENS = 16  # below this, going token by token is less work than one chunk


class Saved(NamedTuple):
    """For each chunk and value head. With heads of 128, four times the size of the values."""

    gates: Array
    inverses: Array
    attentions: Array
    states: Array
    updates: Array


def covers(inputs: Inputs) -> bool:
    _, _, key_size, value_size = sizes_of(inputs)
    return (
        is_half(inputs.key.dtype)
        and key_size % PIECE == value_size % PIECE == 0
        and key_size <= LARGEST_KEY_SIZE
        and inputs.key.shape[2] >= _FEWEST_TOKENS
        and stages_that_fit(_stage_bytes(key_size)) > 0
    )


def _stage_bytes(key_size: int) -> int:
    return (2 * ceil_div(key_size, _SLICE) + 3) * TILE_BYTES + _GATES * _CHUNK * 4


class _Problem:
    def __init__(self, inputs: Inputs, options: Options) -> None:
        self.sizes, self.state_shape = sizes_of(inputs), state_shape(inputs, options)
        self.sequences, self.chunks = spans_of(inputs, options, _CHUNK)
        self.query, self.key, self.value = (aligned(x, PIECE) for x in inputs[:3])
        self.log_decay = inputs.log_decay.astype(FLOAT32, copy=False)
        self.entries = len(self.chunks) * self.sizes.value_heads
        self.key_slices = ceil_div(self.sizes.key_size, _SLICE)
        self.value_slices = ceil_div(self.sizes.value_size, _SLICE)
        self._common = {
            "query": normalized(self.query) if options.l2norm else self.query,
            "key": normalized(self.key) if options.l2norm else self.key,
            "sizes": self.sizes,
            "query_scale": options.scale,
        }

    def empty_tiles(self, count: int) -> Array:
        return cupy.empty((self.entries, count, _CHUNK, _SLICE), self.value.dtype)

    def for_all_chunks(self, name: str, shared_bytes: int, **arguments: Any) -> None:
        launch = launcher(f"{name}.cu", name, Half=self.value.dtype, shared_bytes=shared_bytes)
        arguments |= self._common
        launch(self.entries, THREADS, chunks=self.chunks, log_decay=self.log_decay, **arguments)

    def scan(self, name: str, **arguments: Any) -> None:
        stage_bytes = _stage_bytes(self.sizes.key_size)
        stages = stages_that_fit(stage_bytes)
        launch = launcher(
            "gated_delta_scan.cu",
            name,
            Half=self.value.dtype,
            KEY_SLICES=self.key_slices,
            STAGES=stages,
            shared_bytes=stages * stage_bytes,
        )
        blocks = len(self.sequences) * self.sizes.value_heads * self.value_slices
        launch(blocks, THREADS, sequences=self.sequences, **self._common, **arguments)


def forward(inputs: Inputs, options: Options, keep: bool) -> tuple[Array, Array, Saved]:
    problem = _Problem(inputs, options)
    saved = Saved(
        gates=cupy.empty((problem.entries, _GATES, _CHUNK), FLOAT32),
        inverses=problem.empty_tiles(1),
        attentions=problem.empty_tiles(1),
        states=problem.empty_tiles(problem.value_slices * problem.key_slices) if keep else None,
        updates=problem.empty_tiles(problem.value_slices) if keep else None,
    )
    problem.for_all_chunks(
        "gated_delta_prepare",
        shared_bytes=0,
        beta=inputs.beta.astype(FLOAT32, copy=False),
        gates=saved.gates,
        inverses=saved.inverses,
        attentions=saved.attentions,
    )

    output = empty_heads(problem.value, problem.value.dtype)
    final_state = cupy.empty(problem.state_shape, FLOAT32)
    problem.scan(
        "gated_delta_scan_forward",
        value=problem.value,
        initial_state=dense(inputs.initial_state, FLOAT32),
        output=output,
        final_state=final_state,
        **saved._asdict(),
    )
    return output, final_state, saved


def backward(
    inputs: Inputs, options: Options, saved: Saved, d_output: Array, d_state: Array | None
) -> Inputs:
    problem = _Problem(inputs, options)
    value, d_output = problem.value, aligned(d_output, PIECE)
    state_grads, error_grads = cupy.empty_like(saved.states), cupy.empty_like(saved.updates)
    d_value, d_initial = empty_heads(value, value.dtype), cupy.empty(problem.state_shape, FLOAT32)
    both_stages = {
        "output_grad": d_output,
        "gates": saved.gates,
        "state_grads": state_grads,
        "error_grads": error_grads,
    }
    problem.scan(
        "gated_delta_scan_backward",
        inverses=saved.inverses,
        attentions=saved.attentions,
        final_state_grad=dense(d_state, FLOAT32),
        value_grad=d_value,
        initial_state_grad=d_initial,
        **both_stages,
    )

    terms = (*value.shape[:3], problem.sizes.key_size)
    d_query, d_key = (empty_heads(problem.query, value.dtype, terms) for _ in "qk")
    d_beta, d_log_decay = (empty_heads(gate, FLOAT32) for gate in (inputs.beta, inputs.log_decay))
    problem.for_all_chunks(
        "gated_delta_gradients",
        _GRADIENTS_SHARED_BYTES,
        value=value,
        states=saved.states,
        updates=saved.updates,
        query_grad=d_query,
        key_grad=d_key,
        beta_grad=d_beta,
        log_decay_grad=d_log_decay,
        **both_stages,
    )
    d_query = gathered(problem.query, d_query, options.l2norm)
    d_key = gathered(problem.key, d_key, options.l2norm)
    return Inputs(d_query, d_key, d_value, d_beta, d_log_decay, d_initial)
