"""Records for `ops/recurrent.py` and `ops/lstm.py`."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from ruda_np import ops
from ruda_np.reference.records import BadInput, Case, OpRecord
from ruda_np.reference.samples import Sample, normal, uniform, weights


def _arrays(blocks: int, size: int, *leading: int, state: str) -> dict[str, Sample]:
    return {
        "gates_i": normal(*leading, blocks * size),
        "weight_hh": weights(blocks * size, size, scale=0.7 / size**0.5),
        "bias_hh": normal(blocks * size, scale=0.5),
        state: uniform(leading[0], size, low=-1),
    }


def _cases(blocks: int, *steps: int, state: str) -> list[Case]:
    plain = Case("plain", _arrays(blocks, 5, 3, *steps, state=state))
    # These saturate every gate, and give NaN in a sigmoid whose exponential overflows.
    extremes = normal(3, *steps, blocks * 5).with_value(0, 200).with_value(1, -200)
    return [
        plain,
        plain.but("no_bias", {"bias_hh": None}),
        Case("wide", _arrays(blocks, 67, 7, *steps, state=state)),
        plain.but("saturated", {"gates_i": extremes}, hard=True),
        Case("empty_batch", _arrays(blocks, 5, 0, *steps, state=state), hard=True),
    ]


def _bad_inputs(blocks: int, state: str) -> list[BadInput]:
    return [
        BadInput({"weight_hh": normal(7, 5)}, rf"weight_hh has .* expected \[{blocks * 5}, 5\]"),
        BadInput({"gates_i": normal(7)}, r"gates_i has shape \[7\], expected \[B, "),
        BadInput({"bias_hh": normal(7)}, r"bias_hh has shape \[7\]"),
        BadInput({state: normal(2, 5)}, rf"{state} has shape \[2, 5\], expected \[3, 5\]"),
        BadInput({state: np.ones((3, 5), np.float32)}, f"{state} has dtype float32"),
    ]


def _cell(op: Callable[..., Any], blocks: int, torch: str) -> OpRecord:
    return OpRecord(
        op,
        _cases(blocks, state="hidden"),
        _bad_inputs(blocks, "hidden"),
        torch=torch,
        rounds_saved=True,
        differences="Takes the input already projected.",
    )


def _scan(op: Callable[..., Any], blocks: int, torch: str) -> OpRecord:
    cases = _cases(blocks, 6, state="h0")
    return OpRecord(
        op,
        [
            *cases,
            cases[0].but("from_zeros", {"h0": None}),
            Case("long", _arrays(blocks, 5, 2, 70, state="h0")),
            Case("one_step", _arrays(blocks, 5, 3, 1, state="h0"), hard=True),
        ],
        [
            *_bad_inputs(blocks, "h0"),
            BadInput({"gates_i": normal(3, 0, blocks * 5)}, "no empty axis other than the batch"),
        ],
        torch=torch,
        rounds_saved=True,
        differences="Takes the input already projected. One layer and one direction, batch first.",
        time_axes={"gates_i": 1, "output": 1},
    )


def _lstm() -> OpRecord:
    scan = _scan(ops.lstm_scan, 4, "nn.LSTM")
    first = scan.cases[0].but("with_cell", {"c0": normal(3, 5)})
    return replace(
        scan,
        cases=[first, *scan.cases],
        bad_inputs=[*scan.bad_inputs, BadInput({"c0": normal(2, 5)}, r"c0 has shape \[2, 5\]")],
        time_axes={"gates_i": 1, "states": 1},
    )


RECORDS = [
    _cell(ops.rnn_cell, 1, "nn.RNNCell"),
    _cell(ops.gru_cell, 3, "nn.GRUCell"),
    _scan(ops.rnn_scan, 1, "nn.RNN"),
    _scan(ops.gru_scan, 3, "nn.GRU"),
    _lstm(),
]
