"""Launches the token-by-token kernels. Forward saves nothing: backward runs it again."""

from typing import Any

import cupy

from ruda_np.backend import FLOAT32, Array
from ruda_np.backend.portable.gated_delta import Inputs, Options, state_shape
from ruda_np_cuda.kernels._delta_common import edges_of, sizes_of
from ruda_np_cuda.kernels._scan_keys import gathered
from ruda_np_cuda.kernels._scans import MAX_KEY_SIZE
from ruda_np_cuda.launch import VECTOR_BYTES, WARP_SIZE, ceil_div, launcher
from ruda_np_cuda.operands import dense, empty_heads, spans, with_dense_rows

# As in the sources.
_COLUMNS = 8
_SEGMENT = 32
_STEP_THREADS, _STEP_COLUMNS, _STEP_ROW_LANES, _STEP_VECTOR = 64, 32, 8, 4

# Forward spreads small blocks over the card. Backward sums over a block, so it wants large ones.
_FORWARD_WARPS, _BACKWARD_WARPS = 4, 8


def covers(inputs: Inputs) -> bool:
    return inputs.key.shape[3] <= MAX_KEY_SIZE


class _Problem:
    def __init__(self, inputs: Inputs, options: Options) -> None:
        self.sizes, self.state_shape = sizes_of(inputs), state_shape(inputs, options)
        self.sequences, self.segments = spans(len(inputs.key), edges_of(inputs, options), _SEGMENT)
        self.initial_state = dense(inputs.initial_state, FLOAT32)
        self.key_rows = _rows_of_a_lane(self.sizes.key_size, WARP_SIZE)
        # With 8 warps, KDA's terms of the widest keys would not fit 48 KB of shared memory.
        is_crowded = inputs.decays_by_channel and self.key_rows > 4
        self.backward_warps = _BACKWARD_WARPS // 2 if is_crowded else _BACKWARD_WARPS
        self._definitions = _definitions(inputs, self.key_rows) | {
            "BACKWARD_WARPS": self.backward_warps
        }
        self._common = _operands(inputs, options) | {"sequences": self.sequences}
        self.query, self.key, self.value = (self._common[n] for n in ("query", "key", "value"))

    def blocks(self, max_warps: int) -> tuple[tuple[int, int], int]:
        """The grid, and the threads of a block."""
        warps = ceil_div(self.sizes.value_size, _COLUMNS)
        grid = len(self.sequences) * self.sizes.value_heads, ceil_div(warps, max_warps)
        return grid, min(warps, max_warps) * WARP_SIZE

    def launch(self, name: str, max_warps: int, **arguments: Any) -> None:
        launch = launcher("gated_delta_tokens.cu", name, **self._definitions)
        launch(*self.blocks(max_warps), **self._common, **arguments)

    def forward(self, checkpoints: Array | None) -> tuple[Array, Array]:
        output = empty_heads(self.value, self.value.dtype)
        final_state = cupy.empty(self.state_shape, FLOAT32)
        self.launch(
            "gated_delta_tokens_forward",
            _FORWARD_WARPS,
            initial_state=self.initial_state,
            output=output,
            final_state=final_state,
            checkpoints=checkpoints,
        )
        return output, final_state


def forward(inputs: Inputs, options: Options) -> tuple[Array, Array]:
    _, _, tokens, value_size = inputs.value.shape
    if tokens == 1 and options.boundaries is None and value_size % _STEP_VECTOR == 0:
        return _step(inputs, options)
    return _Problem(inputs, options).forward(None)


def _step(inputs: Inputs, options: Options) -> tuple[Array, Array]:
    value, sizes, state = inputs.value, sizes_of(inputs), dense(inputs.initial_state, FLOAT32)
    if state is not None and state.data.ptr % VECTOR_BYTES:
        state = state.copy()
    output = cupy.empty(value.shape, value.dtype)
    final_state = cupy.empty(state_shape(inputs, options), FLOAT32)
    definitions = _definitions(inputs, _rows_of_a_lane(sizes.key_size, _STEP_ROW_LANES))
    launch = launcher("gated_delta_step.cu", "gated_delta_step", **definitions)
    launch(
        (len(value) * sizes.value_heads, ceil_div(sizes.value_size, _STEP_COLUMNS)),
        _STEP_THREADS,
        **_operands(inputs, options),
        initial_state=state,
        output=output,
        final_state=final_state,
    )
    return output, final_state


def _operands(inputs: Inputs, options: Options) -> dict[str, Any]:
    """The arguments that every kernel takes."""
    return {
        "query": with_dense_rows(inputs.query),
        "key": with_dense_rows(inputs.key),
        "value": with_dense_rows(inputs.value),
        "beta": inputs.beta,
        "log_decay": _log_decay(inputs),
        "sizes": sizes_of(inputs),
        "query_scale": options.scale,
        "l2norm": options.l2norm,
    }


def _definitions(inputs: Inputs, key_rows: int) -> dict[str, Any]:
    types = {"Stored": inputs.value.dtype, "Beta": inputs.beta.dtype}
    return types | {"KEY_ROWS": key_rows, "BY_CHANNEL": int(inputs.decays_by_channel)}


def _log_decay(inputs: Inputs) -> Array:
    log_decay = inputs.log_decay.astype(FLOAT32, copy=False)
    return with_dense_rows(log_decay) if inputs.decays_by_channel else log_decay


def _rows_of_a_lane(key_size: int, lanes: int) -> int:
    """A power of two, so that few sizes are compiled."""
    return 1 << (ceil_div(key_size, lanes) - 1).bit_length()


def backward(inputs: Inputs, options: Options, d_output: Array, d_state: Array | None) -> Inputs:
    problem = _Problem(inputs, options)
    checkpoints = cupy.empty((len(problem.segments), *problem.state_shape[1:]), FLOAT32)
    problem.forward(checkpoints)

    value, (batch, heads, tokens, _) = problem.value, problem.value.shape
    (blocks, shares), threads = problem.blocks(problem.backward_warps)
    scratch_tokens = min(tokens, _SEGMENT)
    scratch = (blocks * shares, scratch_tokens, problem.key_rows * _COLUMNS, threads)
    terms = (batch, heads * shares, tokens)
    d_query, d_key = (empty_heads(value, FLOAT32, (*terms, problem.sizes.key_size)) for _ in "qk")
    d_beta, by_channel = cupy.empty(terms, FLOAT32), inputs.decays_by_channel
    d_log_decay = (
        empty_heads(value, FLOAT32, d_key.shape) if by_channel else cupy.empty(terms, FLOAT32)
    )
    d_value, d_initial = empty_heads(value, value.dtype), cupy.empty(problem.state_shape, FLOAT32)
    problem.launch(
        "gated_delta_tokens_backward",
        problem.backward_warps,
        checkpoints=checkpoints,
        output_grad=with_dense_rows(d_output),
        final_state_grad=dense(d_state, FLOAT32),
        scratch=cupy.empty(scratch, FLOAT32),
        scratch_tokens=scratch_tokens,
        query_grad=d_query,
        key_grad=d_key,
        value_grad=d_value,
        beta_grad=d_beta,
        log_decay_grad=d_log_decay,
        initial_state_grad=d_initial,
    )
    return Inputs(
        gathered(problem.query, d_query, options.l2norm),
        gathered(problem.key, d_key, options.l2norm),
        d_value,
        d_beta.reshape(batch, heads, shares, tokens).sum(axis=2),
        gathered(_log_decay(inputs), d_log_decay, False)
        if by_channel
        else d_log_decay.reshape(batch, heads, shares, tokens).sum(axis=2),
        d_initial,
    )
