"""The gated delta rule: in chunks on the tensor cores where that fits, else token by token."""

from typing import Any

import numpy as np

from ruda_np.backend import FLOAT32, Array, Backend
from ruda_np.backend.portable import gated_delta as portable
from ruda_np.backend.portable.gated_delta import Inputs, Options
from ruda_np_cuda.kernels import _delta_chunks as chunks
from ruda_np_cuda.kernels import _delta_tokens as tokens
from ruda_np_cuda.kernels._scans import stretches_of
from ruda_np_cuda.self_check import Draw, Family


def _example(backend: Backend, draw: Draw) -> list[Array]:
    """In chunks with stretches, token by token, and one step; each for KDA too."""
    results = []
    for recurrent, edges, channels in (
        (False, [0, 140, 150], ()),
        (True, [0, 35, 40], ()),
        (True, [0, 1], ()),
        (False, [0, 70], (128,)),
        (True, [0, 3], (128,)),
        (True, [0, 1], (128,)),
    ):
        gates, sequences = (1, 2, edges[-1]), len(edges) - 1
        inputs = Inputs(
            query=draw(1, 1, edges[-1], 128),
            key=draw(1, 1, edges[-1], 128),
            value=draw(*gates, 16),
            beta=draw(*gates, low=0),
            log_decay=draw(*gates, *channels, low=-0.02, high=0, dtype=FLOAT32),
            initial_state=draw(sequences, 2, 128, 16, dtype=FLOAT32),
        )
        boundaries = np.array(edges) if sequences > 1 else None
        options = Options(0.5, True, boundaries, chunk_size=None, recurrent=recurrent)
        with stretches_of(1):
            output, state, saved = portable.scan_forward(backend, inputs, options, True)
        grads = portable.scan_backward(backend, inputs, options, saved, inputs.value, state)
        results += [output, state, *grads]
    return results


family = Family(_example, covers=lambda inputs, *_: tokens.covers(inputs))


@family.replaces(portable.scan_forward)
def scan_forward(
    backend: Backend, inputs: Inputs, options: Options, keep: bool
) -> tuple[Array, Array, Any]:
    """The chunk size is always 64."""
    if chunks.covers(inputs, options):
        return chunks.forward(inputs, options, keep)
    return *tokens.forward(inputs, options), None


@family.replaces(portable.scan_backward)
def scan_backward(
    backend: Backend,
    inputs: Inputs,
    options: Options,
    saved: Any,
    d_output: Array,
    d_final_state: Array | None,
) -> Inputs:
    if chunks.covers(inputs, options):
        return chunks.backward(inputs, options, saved, d_output, d_final_state)
    return tokens.backward(inputs, options, d_output, d_final_state)
