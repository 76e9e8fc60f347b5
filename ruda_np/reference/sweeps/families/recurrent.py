"""Recurrent layers. In ordinary values every fourth unit remembers to the end of the sequence."""

import math
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.random import Generator

from ruda_np.backend import HostArray, Shape
from ruda_np.reference.sweeps import spec, values
from ruda_np.reference.sweeps.spec import Array, Dims, Hard, Point, Size, Sweep, axis

_KEEPERS = np.s_[::4]
_WEIGHTS = values.fan_in(lambda p: p.hidden_size, 0.7)
_SATURATED = Hard("saturated", {"gates_i": values.times(100)})


def _gated_inputs(blocks: int) -> spec.Draw:
    """The keepers' gates stay shut after the first step (Tallec and Ollivier, arXiv 1804.11188)."""

    def draw(rng: Generator, shape: Shape, _: Point) -> HostArray:
        gates = rng.normal(size=(*shape[:2], blocks, shape[2] // blocks))
        shut = math.log(max(shape[1], 1)) + 2
        gates[:, 1:, 1, _KEEPERS] += shut  # A GRU's update gate, and an LSTM's forget gate.
        if blocks == 4:
            gates[:, 1:, 0, _KEEPERS] -= shut
        return gates.reshape(shape)

    return draw


# A plain RNN has no gate, and a weight near 1 would magnify its rounding by the length. So its
# keepers are latches: they feed on themselves alone, and hold the sign that they start with.
def _latch_weights(rng: Generator, shape: Shape, p: Point) -> HostArray:
    weights = _WEIGHTS(rng, shape, p)
    weights[_KEEPERS] = 1.5 * np.eye(shape[0], shape[1])[_KEEPERS]
    return weights


def _latch_inputs(rng: Generator, shape: Shape, _: Point) -> HostArray:
    gates = rng.normal(size=shape)
    gates[:, :1, _KEEPERS] = 0.7 * np.sign(gates[:, :1, _KEEPERS])
    gates[:, 1:, _KEEPERS] *= 0.03
    return gates


def _latch_bias(rng: Generator, shape: Shape, _: Point) -> HostArray:
    return rng.normal(0, 0.5, shape) * np.resize([0.03, 1, 1, 1], shape)


def _latch_state(rng: Generator, shape: Shape, _: Point) -> HostArray:
    """It sets half the latches, and leaves the others to the first step."""
    state = rng.uniform(-1, 1, shape)
    state[:, ::8], state[:, 4::8] = np.sign(state[:, ::8]), 0.05 * state[:, 4::8]
    return state


def _layout(blocks: int, p: Point, *steps: int) -> dict[str, Any]:
    return {
        "gates_i": Dims(p.batch, *steps, blocks * p.hidden_size),
        "weight_hh": Dims(blocks * p.hidden_size, p.hidden_size),
        "bias_hh": Dims(blocks * p.hidden_size),
    }


_HIDDEN = Size("hidden_size", 16, (32, 65, 128, 257), read=axis("weight_hh", 1), large=128)
_DRAWS = {
    "weight_hh": _WEIGHTS,
    "bias_hh": values.normal(0.5),
    **dict.fromkeys(("h0", "hidden"), values.uniform(-1, 1)),
}


def _scan(blocks: int, draws: dict[str, spec.Draw], *states: str) -> Sweep:
    return Sweep(
        [
            replace(
                spec.length(axis("gates_i", 1)), values=(1, 2, 47, 96, 193, 383, 384, 769, 4097)
            ),
            _HIDDEN,
            Size("batch", 2, (1, 3, 33), read=axis("gates_i", 0), empty=True),
            Array("bias_hh", True),
            *(Array(name) for name in states),
        ],
        lambda p: (
            _layout(blocks, p, p.tokens) | dict.fromkeys(states, Dims(p.batch, p.hidden_size))
        ),
        _DRAWS | draws,
        [_SATURATED],
        work=lambda p: p.tokens * (1500 + p.batch * blocks * p.hidden_size**2 / 50),
        cap=1_000_000,
    )


def _cell(blocks: int) -> Sweep:
    return Sweep(
        [
            _HIDDEN,
            spec.rows(axis("gates_i", 0), 1, 31, 129, 1025, name="batch"),
            Array("bias_hh", True),
        ],
        lambda p: _layout(blocks, p) | {"hidden": Dims(p.batch, p.hidden_size)},
        _DRAWS,
        [_SATURATED],
    )


_LATCHES = {
    "gates_i": _latch_inputs,
    "weight_hh": _latch_weights,
    "bias_hh": _latch_bias,
    "h0": _latch_state,
}

SWEEPS = {
    "rnn_scan": _scan(1, dict(_LATCHES), "h0"),
    "gru_scan": _scan(3, {"gates_i": _gated_inputs(3)}, "h0"),
    "lstm_scan": _scan(4, {"gates_i": _gated_inputs(4)}, "h0", "c0"),
    "rnn_cell": _cell(1),
    "gru_cell": _cell(3),
}
