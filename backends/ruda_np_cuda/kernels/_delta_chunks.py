"""Launches the chunked gated delta kernels. chunks.cuh names the terms.

Forward prepares M and A for all chunks at once, and then scans. Backward scans in reverse, and then
forms the remaining gradients for all chunks at once.
"""

from dataclasses import dataclass
from typing import Any

from ruda_np.backend import FLOAT16, FLOAT32, Array
from ruda_np.backend.portable.gated_delta import Inputs, Options
from ruda_np_cuda.kernels._delta_common import edges_of, sizes_of
from ruda_np_cuda.kernels._scan_keys import gathered, normalized
from ruda_np_cuda.kernels._scans import (
    CHUNK,
    GATES_BYTES,
    TRIANGLE_BYTES,
    Kept,
    Prepared,
    Walks,
    fits,
)
from ruda_np_cuda.kernels._tiles import PIECE, THREADS, TILE_BYTES
from ruda_np_cuda.launch import launcher
from ruda_np_cuda.operands import aligned, dense, empty_heads

# As in the sources.
_INVERSION_BYTES = 2 * TRIANGLE_BYTES + CHUNK * 20 * 4
_GRADIENTS_BYTES = 5 * TILE_BYTES + 2 * TRIANGLE_BYTES + GATES_BYTES + 6 * CHUNK * 4

_MIN_TOKENS = 16  # below this, going token by token is less work than one chunk


@dataclass
class Saved:
    """With heads of 128, 4.4 times the size of the values."""

    prepared: Prepared
    overlaps: Array | None
    kept: Kept


def covers(inputs: Inputs, options: Options) -> bool:
    _, _, tokens, key_size = inputs.key.shape
    if options.recurrent or inputs.decays_by_channel:
        return False
    return tokens >= _MIN_TOKENS and fits(inputs.key.dtype, key_size, inputs.value.shape[3])


class _Problem:
    def __init__(self, inputs: Inputs, options: Options) -> None:
        self.query, self.key, self.value = (aligned(x, PIECE) for x in inputs[:3])
        self._beta = inputs.beta.dtype
        # The kernels move a key's inverse length onto the other operand of each product, where
        # float16 would lack the range for it.
        self.normalizes_first = options.l2norm and self.key.dtype == FLOAT16
        self._l2norm = options.l2norm and not self.normalizes_first
        query, key = (normalized(x) if self.normalizes_first else x for x in (self.query, self.key))
        self.walks = Walks(query, key, sizes_of(inputs), edges_of(inputs, options), corrects=True)

    def for_all_chunks(self, name: str, shared_bytes: int, **arguments: Any) -> None:
        walks = self.walks
        launch = launcher(
            f"{name}.cu",
            name,
            shared_bytes,
            Half=self.value.dtype,
            Beta=self._beta,
            KEY_SLICES=walks.key_slices,
        )
        launch(
            walks.entries,
            THREADS,
            query=walks.query,
            key=walks.key,
            chunks=walks.chunks,
            sizes=walks.sizes,
            l2norm=self._l2norm,
            **arguments,
        )


def forward(inputs: Inputs, options: Options, keep: bool) -> tuple[Array, Array, Saved]:
    problem = _Problem(inputs, options)
    walks = problem.walks
    prepared = Prepared(walks.empty_gates(), walks.empty_triangles(), walks.empty_triangles())
    overlaps = walks.empty_triangles(2) if keep else None
    keys_bytes = walks.key_slices * TILE_BYTES
    problem.for_all_chunks(
        "gated_delta_prepare",
        keys_bytes + max(keys_bytes, _INVERSION_BYTES) + GATES_BYTES,
        beta=inputs.beta,
        log_decay=inputs.log_decay.astype(FLOAT32, copy=False),
        query_scale=options.scale,
        overlaps=overlaps,
        **prepared._asdict(),
    )
    initial_state = dense(inputs.initial_state, FLOAT32)
    output, final_state, kept = walks.forward(prepared, problem.value, initial_state, keep)
    return output, final_state, Saved(prepared, overlaps, kept)


def backward(
    inputs: Inputs, options: Options, saved: Saved, d_output: Array, d_state: Array | None
) -> Inputs:
    problem = _Problem(inputs, options)
    value, d_output = problem.value, aligned(d_output, PIECE)
    d_value, d_initial, state_grads, error_grads = problem.walks.backward(
        saved.prepared,
        saved.kept,
        d_output,
        dense(d_state, FLOAT32),
        start=inputs.initial_state is not None,
    )

    terms = (*value.shape[:3], inputs.key.shape[3])
    d_query, d_key = (empty_heads(problem.query, value.dtype, terms) for _ in "qk")
    d_beta = empty_heads(inputs.beta, inputs.beta.dtype)
    d_log_decay = empty_heads(inputs.log_decay, FLOAT32)
    problem.for_all_chunks(
        "gated_delta_gradients",
        _GRADIENTS_BYTES,
        value=value,
        output_grad=d_output,
        gates=saved.prepared.gates,
        overlaps=saved.overlaps,
        states=saved.kept.states,
        updates=saved.kept.updates,
        state_grads=state_grads,
        error_grads=error_grads,
        query_grad=d_query,
        key_grad=d_key,
        beta_grad=d_beta,
        log_decay_grad=d_log_decay,
    )
    d_query = gathered(problem.query, d_query, problem.normalizes_first)
    d_key = gathered(problem.key, d_key, problem.normalizes_first)
    return Inputs(d_query, d_key, d_value, d_beta, d_log_decay, d_initial)
