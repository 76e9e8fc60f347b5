"""Records for `ops/scans/gated_delta.py`."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from ruda_np import ops
from ruda_np.reference.records import BadInput, Case, OpRecord
from ruda_np.reference.samples import integers, normal, uniform, unit_vectors


def _arrays(
    batch: int,
    heads: int,
    tokens: int,
    key_size: int,
    value_size: int,
    *,
    group: int = 1,
    states: int | None = None,
) -> dict[str, Any]:
    gates = batch, heads * group, tokens
    return {
        "query": normal(batch, heads, tokens, key_size),
        "key": unit_vectors(batch, heads, tokens, key_size),
        "value": normal(*gates, value_size),
        "beta": uniform(*gates),
        "log_decay": uniform(*gates, low=-0.5, high=0.0),
        "initial_state": normal(states or batch, heads * group, key_size, value_size),
    }


_PLAIN = Case("plain", _arrays(2, 3, 7, 5, 3))
_LONG = Case("long", _arrays(1, 2, 70, 7, 5) | {"log_decay": uniform(1, 2, 70, low=-0.1, high=0.0)})
_GATES = _LONG.arguments["log_decay"]

_CASES = [
    _PLAIN,
    _LONG,
    _PLAIN.but("no_state", {"initial_state": None, "query_scale": -0.7}),
    _PLAIN.but("l2norm", {"key": normal(2, 3, 7, 5, scale=3.0), "l2norm": True}),
    Case("grouped_heads", _arrays(2, 2, 19, 5, 3, group=3) | {"l2norm": True}, optional=True),
    Case("packed", _arrays(1, 2, 75, 5, 3, states=4) | {"cu_seqlens": np.array([0, 3, 3, 70, 75])}),
    Case("one_token", _arrays(2, 3, 1, 5, 3)),
    Case("wide_heads", _arrays(1, 1, 37, 83, 101)),
    # A kernel with another layout runs on these shapes, and so can be told which it has.
    Case("equal_sizes", _arrays(1, 3, 3, 4, 4)),
    Case("no_tokens", _arrays(2, 3, 0, 5, 3), hard=True),
    Case("empty_batch", _arrays(0, 3, 7, 5, 3), hard=True),
    # exp of a running sum underflows, so a quotient of two is 0/0; the gate's gradient is tiny.
    _LONG.but("strong_decay", {"log_decay": np.full((1, 2, 70), -28.0)}, hard=True),
    # A difference of running sums keeps no digit of the gates that follow.
    _LONG.but(
        "one_huge_gate",
        {"log_decay": _GATES.with_value(np.s_[..., 3], -1e7)},
        hard=True,
        smooth=False,
    ),
    _LONG.but(
        "erased_state",
        {"log_decay": _GATES.with_value(np.s_[..., 5::31], -np.inf)},
        hard=True,
        smooth=False,
    ),
    # β‖k‖² = 1 makes each step singular, so states cannot be recovered by running backwards.
    _LONG.but("exact_overwrites", {"beta": np.ones((1, 2, 70))}, hard=True),
    # The powers of the chunk's triangular matrix are huge, though its inverse is tame.
    _LONG.but(
        "repeated_key",
        {"key": np.full((1, 2, 70, 7), 0.375), "beta": uniform(1, 2, 70, low=0.8)},
        hard=True,
    ),
    _PLAIN.but(
        "masked_tokens",
        {
            name: _PLAIN.arguments[name].with_value(np.s_[..., 2:5], 0.0)
            for name in ("beta", "log_decay")
        },
        hard=True,
    ),
    _PLAIN.but(
        "unusual_gates",
        {"beta": uniform(2, 3, 7, low=-0.5, high=2.0), "log_decay": uniform(2, 3, 7, high=0.2)},
        hard=True,
    ),
    # Only the constant inside the root keeps this finite. It bends too sharply for differences.
    _PLAIN.but(
        "zero_key",
        {"key": normal(2, 3, 7, 5).with_value(np.s_[:, :, 2], 0.0), "l2norm": True},
        hard=True,
        smooth=False,
    ),
]


def _by_channel(*sizes: int, low: float = -0.5, **layout: Any) -> dict[str, Any]:
    """`_arrays` for KDA, with log decays between `low` and 0."""
    batch, heads, tokens, key_size, _ = sizes
    shape = batch, heads * layout.get("group", 1), tokens, key_size
    return _arrays(*sizes, **layout) | {"log_decay": uniform(*shape, low=low, high=0.0)}


# Three chunks or more of every usual size, and the first token still counts at the end.
_REMEMBERING = Case(
    "channel_decay_long_memory",
    _by_channel(1, 1, 135, 7, 5, low=-0.02) | {"beta": uniform(1, 1, 135, high=0.1)},
)


def _with_gates(name: str, where: Any, value: float) -> Case:
    gates = _REMEMBERING.arguments["log_decay"].with_value(where, value)
    return _REMEMBERING.but(
        f"channel_decay_{name}", {"log_decay": gates}, hard=True, smooth=value > -1e3
    )


_CHANNEL_CASES = [
    Case("channel_decay", _by_channel(2, 3, 7, 5, 3)),
    _REMEMBERING,
    Case("channel_decay_one_token", _by_channel(2, 3, 1, 5, 4)),
    Case("channel_decay_wide_heads", _by_channel(1, 1, 37, 67, 70, low=-0.2) | {"l2norm": True}),
    Case(
        "channel_decay_packed",
        _by_channel(1, 1, 45, 5, 3, states=4) | {"cu_seqlens": np.array([0, 3, 3, 40, 45])},
    ),
    Case(
        "channel_decay_no_state",
        _by_channel(1, 2, 7, 5, 3) | {"initial_state": None, "query_scale": -0.7},
    ),
    Case(
        "channel_decay_grouped_heads",
        _by_channel(2, 2, 9, 5, 3, group=2) | {"l2norm": True},
    ),
    # In these, some channels forget while the others remember. exp(−G) overflows in the first.
    _with_gates("strong", np.s_[..., ::3], -28.0),
    _with_gates("one_huge_gate", np.s_[..., 3::50, 1::2], -1e7),
    _with_gates("erased_channels", np.s_[..., 5::31, :3], -np.inf),
    _with_gates("growing", np.s_[..., 2], 0.02),
]

_BAD_INPUTS = [
    BadInput({"query": normal(3, 7, 5)}, r"query has shape \[3, 7, 5\], expected \[B, H, T, K\]"),
    BadInput({"query": integers(2, 3, 7, 5, below=3)}, "query has dtype int64"),
    BadInput({"value": normal(3, 7, 3)}, r"value has shape \[3, 7, 3\]"),
    BadInput({"query": normal(2, 0, 7, 5)}, "query has shape .* expected at least one head"),
    BadInput({"query": normal(2, 3, 7, 0)}, "query has shape .* of size 1 or more"),
    BadInput({"value": normal(2, 3, 7, 0)}, "value has shape .* of size 1 or more"),
    BadInput({"query_scale": np.inf}, "query_scale is inf, expected a finite number"),
    BadInput({"key": normal(2, 3, 7, 4)}, r"key has shape \[2, 3, 7, 4\], expected \[2, 3, 7, 5\]"),
    BadInput({"key": np.ones((2, 3, 7, 5), np.float32)}, "key has dtype float32, expected float64"),
    BadInput({"value": normal(2, 3, 6, 3)}, r"value has shape .* expected \[2, Hv, 7, V\]"),
    BadInput({"value": normal(2, 4, 7, 3)}, "value has 4 heads, expected a multiple of query's 3"),
    BadInput({"beta": normal(2, 7, 3)}, r"beta has shape \[2, 7, 3\], expected \[2, 3, 7\]"),
    BadInput({"beta": None}, "beta is (a )?None"),
    BadInput({"log_decay": normal(1, 3, 7)}, r"log_decay has shape \[1, 3, 7\]"),
    BadInput({"log_decay": normal(2, 3, 7, 3)}, r"log_decay .* or \[2, 3, 7, 5\] for a decay in"),
    BadInput({"initial_state": normal(2, 3, 3, 5)}, r"initial_state .* expected \[2, 3, 5, 3\]"),
    BadInput({"cu_seqlens": [0, 7]}, "batch of 2, expected 1 with cu_seqlens"),
    BadInput(_arrays(1, 3, 7, 5, 3) | {"cu_seqlens": [0, 6]}, "cu_seqlens .* end at 7"),
    BadInput(
        _arrays(1, 3, 7, 5, 3) | {"cu_seqlens": [0, 2, 7]}, r"initial_state .* \[2, 3, 5, 3\]"
    ),
]


def _record(
    function: Callable[..., Any], cases: list[Case], bad_inputs: list[BadInput]
) -> OpRecord:
    # A kernel for Gated DeltaNet need not be one for KDA too.
    return OpRecord(
        function,
        [*_CASES, *cases, *(replace(case, optional=True) for case in _CHANNEL_CASES)],
        [*_BAD_INPUTS, *bad_inputs],
        wide=("log_decay", "initial_state", "final_state"),
        time_axes=dict.fromkeys(("query", "key", "value", "beta", "log_decay", "output"), 2),
        leeway=1.3,
        running_sums=["log_decay"],
    )


RECORDS = [
    _record(
        ops.gated_delta_rule,
        [
            _PLAIN.but(
                "late_nan",
                {"value": normal(2, 3, 7, 3).with_value(np.s_[0, 1, 5], np.nan)},
                hard=True,
                smooth=False,
            )
        ],
        [],
    ),
    _record(
        ops.chunk_gated_delta_rule,
        [_LONG.but(f"chunks_of_{size}", {"chunk_size": size}) for size in (3, 16, 33, 64, 200)],
        [
            BadInput({"chunk_size": 0}, "chunk_size is 0, expected an integer of at least 1"),
            BadInput(_arrays(2, 3, 0, 5, 3) | {"chunk_size": 2.5}, "chunk_size is 2.5"),
        ],
    ),
]
