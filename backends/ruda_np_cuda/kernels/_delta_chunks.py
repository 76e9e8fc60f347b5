"""Launches the chunked kernels of the gated delta rule and KDA. chunks.cuh names the terms.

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
    SLICE,
    TRIANGLE_BYTES,
    Decayed,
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
_STRIPS = 4
_CHANNEL_SUMS_BYTES = (_STRIPS + _STRIPS**2 + 1) * SLICE * 4
_GRADIENTS_BYTES = 5 * TILE_BYTES + 2 * TRIANGLE_BYTES + GATES_BYTES + _CHANNEL_SUMS_BYTES

_MIN_TOKENS = 16  # below this, going token by token is less work than one chunk


@dataclass
class Saved:
    """With heads of 128, 4.4 times the size of the values, and 7.4 times for KDA."""

    prepared: Prepared
    decayed: Decayed | None
    overlaps: Array | None
    kept: Kept


def covers(inputs: Inputs, options: Options) -> bool:
    _, _, tokens, key_size = inputs.key.shape
    if options.recurrent or tokens < _MIN_TOKENS:
        return False
    value_size = inputs.value.shape[3]
    return fits(inputs.key.dtype, key_size, value_size, by_channel=inputs.decays_by_channel)


class _Problem:
    def __init__(self, inputs: Inputs, options: Options) -> None:
        self.query, self.key, self.value = (aligned(x, PIECE) for x in inputs[:3])
        self._beta, self.by_channel = inputs.beta.dtype, inputs.decays_by_channel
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
            BY_CHANNEL=int(self.by_channel),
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


def _log_decay(inputs: Inputs) -> Array:
    """KDA's channels are read in pairs."""
    log_decay = inputs.log_decay.astype(FLOAT32, copy=False)
    return aligned(log_decay, 2) if inputs.decays_by_channel else log_decay


def forward(inputs: Inputs, options: Options, keep: bool) -> tuple[Array, Array, Saved]:
    problem = _Problem(inputs, options)
    walks = problem.walks
    prepared = Prepared(walks.empty_gates(), walks.empty_triangles(), walks.empty_triangles())
    overlaps = walks.empty_triangles(2) if keep else None
    decayed = walks.empty_decayed() if problem.by_channel else None
    keys_bytes = walks.key_slices * TILE_BYTES
    # No array of the source may be empty, so without KDA it keeps one channel.
    strips_bytes = 4 * _STRIPS * (walks.key_slices * SLICE if problem.by_channel else 1)
    problem.for_all_chunks(
        "gated_delta_prepare",
        keys_bytes + max(keys_bytes, _INVERSION_BYTES) + GATES_BYTES + strips_bytes,
        beta=inputs.beta,
        log_decay=_log_decay(inputs),
        query_scale=options.scale,
        overlaps=overlaps,
        **prepared._asdict(),
        **(decayed._asdict() if decayed else dict.fromkeys(Decayed._fields)),
    )
    state = dense(inputs.initial_state, FLOAT32)
    output, final_state, kept = walks.on(decayed).forward(prepared, problem.value, state, keep)
    return output, final_state, Saved(prepared, decayed, overlaps, kept)


def backward(
    inputs: Inputs, options: Options, saved: Saved, d_output: Array, d_state: Array | None
) -> Inputs:
    problem = _Problem(inputs, options)
    value, d_output = problem.value, aligned(d_output, PIECE)
    d_value, d_initial, state_grads, error_grads = problem.walks.on(saved.decayed).backward(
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
        log_decay=_log_decay(inputs) if problem.by_channel else None,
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
