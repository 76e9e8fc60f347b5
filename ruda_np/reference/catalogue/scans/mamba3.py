"""Records for `ops/scans/mamba3.py` and `ops/scans/mamba3_inputs.py`."""

from collections.abc import Callable
from typing import Any

import numpy as np

from ruda_np import ops
from ruda_np.ops.scans.mamba3_inputs import column_widths
from ruda_np.reference.records import BadInput, Case, OpRecord
from ruda_np.reference.samples import normal, uniform

_HEADS, _GROUPS = 4, 2


def _arrays(
    rank: int, batch: int, tokens: int, width: int = 3, size: int = 6, angles: int = 2
) -> dict[str, Any]:
    """Rank 0 stands for SISO."""
    ranks, gates = [rank] * bool(rank), (batch, tokens, _HEADS)
    return {
        **dict.fromkeys("cb", normal(batch, tokens, max(rank, 1) * _GROUPS, size)),
        **dict.fromkeys("xz", normal(*gates, width)),
        "adt": uniform(*gates, low=-0.3, high=0.0),
        "dt": uniform(*gates, low=0.05, high=0.6),
        "trap": normal(*gates),
        "angle": normal(batch, tokens, angles),
        **dict.fromkeys(("c_bias", "b_bias"), normal(_HEADS, *ranks, size)),
        "d": normal(_HEADS),
        **dict.fromkeys(
            ("mimo_x", "mimo_z", "mimo_o") if rank else (), normal(_HEADS, rank, width)
        ),
    }


def _state(rank: int, batch: int, width: int = 3, size: int = 6, angles: int = 2) -> Any:
    leading = batch, _HEADS, *[rank] * bool(rank)
    parts: tuple[Any, ...] = (
        normal(batch, _HEADS, width, size),
        uniform(batch, _HEADS, angles, high=6.0),
        normal(*leading, size),
        normal(*leading, width),
    )
    return ops.Mamba3State(*parts)


def _option_cases(plain: Case, rank: int, tokens: int) -> list[Case]:
    other_pairing = "interleaved" if rank else "half"
    cases = [
        plain,
        plain.but("other_conventions", {"angle_map": "identity", "pairing": other_pairing}),
        plain.but("no_gate_or_skip", {"z": None, "d": None}),
        plain.but("angle_for_each_head", {"angle": normal(2, tokens, _HEADS, 3), "state": None}),
        plain.but("no_angles", {"angle": normal(2, tokens, 0), "state": None}, hard=True),
        plain.but("empty_batch", _arrays(rank, 0, tokens) | {"state": None}, hard=True),
    ]
    if not rank:
        fixed = dict.fromkeys(("c_bias", "b_bias"), np.zeros((_HEADS, 6)))
        fixed |= {"trap": np.full((2, tokens, _HEADS), np.inf), "angle": np.zeros((2, tokens, 2))}
        cases.append(plain.but("mamba2", fixed, hard=True, smooth=False))
    return cases + [plain.but("output_norm", {"norm_weight": normal(_HEADS, 3)})] * bool(rank)


def _scan_cases(rank: int) -> list[Case]:
    plain = Case("plain", _arrays(rank, 2, 7))
    long = Case("long", _arrays(rank, 1, 70) | {"state": _state(rank, 1), "return_state": True})
    wide = _arrays(rank, 1, 19, 37, 70, 19) | {"state": _state(rank, 1, 37, 70, 19)}
    adt = long.arguments["adt"]
    return [
        *_option_cases(plain, rank, 7),
        long,
        long.but("wide_heads", wide | ({"norm_weight": normal(_HEADS, 37)} if rank else {})),
        long.but("packed", {"cu_seqlens": np.array([0, 1, 1, 67, 70]), "state": _state(rank, 4)}),
        # A product of exp(sum) and exp(−sum) is 0·∞; the decay's gradient is tiny.
        long.but("strong_decay", {"adt": np.full((1, 70, _HEADS), -28.0)}, hard=True),
        long.but(
            "erased_state",
            {"adt": adt.with_value(np.s_[:, 5::31], -np.inf)},
            hard=True,
            smooth=False,
        ),
        # θ reaches 900, where float32 steps by 6e-5. The products ω·dt are exact in every dtype.
        long.but(
            "many_turns",
            {
                "angle_map": "identity",
                "angle": uniform(1, 70, 2, low=12, high=14),
                "dt": np.ones((1, 70, _HEADS)),
            },
            hard=True,
        ),
    ]


def _bad_inputs(rank: int, tokens: int) -> list[BadInput]:
    rows, state = max(rank, 1) * _GROUPS, _state(rank, 2)
    three_groups = normal(2, tokens, rows // 2 * 3, 6)
    bad = [
        BadInput(
            {"x": normal(2, tokens, 12)}, r"x has shape \[2, \d, 12\], expected \[B, ., H, P\]"
        ),
        BadInput({"b": normal(2, tokens, rows, 5)}, r"b has shape .* 5\], expected .* 6\]"),
        BadInput({"c": three_groups, "b": three_groups}, "groups that divides the 4 heads"),
        BadInput({"z": normal(2, tokens, _HEADS, 2)}, "z has shape"),
        BadInput({"dt": normal(2, _HEADS, tokens)}, r"dt has shape \[2, 4, \d\]"),
        BadInput({"trap": None}, "trap is None"),
        BadInput({"d": np.ones(_HEADS, np.float32)}, "d has dtype float32, expected float64"),
        BadInput({"angle": normal(2, tokens, 4)}, "angle has 4 angles, expected at most N/2 = 3"),
        BadInput(_arrays(rank, 2, tokens, size=5) | {"pairing": "half"}, "odd state width 5"),
        BadInput(_arrays(rank, 2, tokens, width=0), "x has shape .* no empty axis"),
        BadInput({"pairing": "split"}, "pairing is 'split'"),
        BadInput({"angle_map": "tanh"}, "angle_map is 'tanh'"),
        BadInput({"state": state.ssm}, "expected a Mamba3State"),
        BadInput({"state": state._replace(ssm=normal(2, 4, 6, 3))}, r"state.ssm .* \[2, 4, 3, 6\]"),
        BadInput(
            {"state": state._replace(angle=np.zeros((2, 4, 2), "f4"))}, "state.angle has dtype"
        ),
    ]
    if rank:
        bad += [
            BadInput({"mimo_o": normal(_HEADS, 2, 3)}, r"mimo_o .* expected \[4, 3, 3\]"),
            BadInput({"mimo_z": None}, "mimo_z is None"),
            BadInput({"norm_weight": normal(12)}, r"norm_weight .* expected \[4, 3\]"),
            BadInput({"norm_eps": 0.0}, "norm_eps is 0.0"),
        ]
    return bad


def _scan_record(function: Callable[..., Any], rank: int) -> OpRecord:
    bad = [
        BadInput(_arrays(rank, 2, 0), "x has shape .* no empty axis other than the batch"),
        BadInput({"cu_seqlens": [0, 7]}, "batch of 2, expected 1 with cu_seqlens"),
        BadInput(_arrays(rank, 1, 7) | {"cu_seqlens": [0, 5, 3, 7]}, "cu_seqlens .* never fall"),
    ]
    timed = "c", "b", "x", "z", "adt", "dt", "trap", "angle", "output"
    return OpRecord(
        function,
        _scan_cases(rank),
        _bad_inputs(rank, 7) + bad,
        wide=("state",),
        running_sums=["adt", "angle"],
        time_axes=dict.fromkeys(timed, 1),
    )


def _step_record(function: Callable[..., Any], rank: int) -> OpRecord:
    plain = Case("plain", _arrays(rank, 2, 1) | {"state": _state(rank, 2)})
    bad = BadInput(_arrays(rank, 2, 2), r"x has shape \[2, 2, 4, 3\], expected \[B, 1, H, P\]")
    # Without a state the rotations of a lone query and key cancel, and the angle has no gradient.
    cases = [case for case in _option_cases(plain, rank, 1) if case.name != "angle_for_each_head"]
    return OpRecord(function, cases, [*_bad_inputs(rank, 1), bad], wide=("state",))


_CONFIG = ops.Mamba3Config(
    inner_size=12, state_size=5, num_heads=4, num_rope_angles=2, num_groups=2, mimo_rank=3
)
_WIDTH = sum(column_widths(_CONFIG))
_PROJECTION = Case(
    "plain",
    {
        "projected": normal(7, _WIDTH),
        "dt_bias": normal(4),
        "config": _CONFIG,
        "b_norm_weight": normal(5),
        "c_norm_weight": normal(5),
    },
)


def _bad_config(message: str, **changes: Any) -> BadInput:
    return BadInput({"config": _CONFIG._replace(**changes)}, message)


RECORDS = [
    OpRecord(
        ops.mamba3_preprocess,
        [
            _PROJECTION,
            _PROJECTION.but(
                "leading_axes",
                {"projected": normal(2, 3, _WIDTH), "b_norm_weight": None, "c_norm_weight": None},
            ),
            _PROJECTION.but(
                "limits", {"config": _CONFIG._replace(dt_limit=(0.3, 1.1), a_floor=0.7)}
            ),
            _PROJECTION.but("softplus_rate", {"config": _CONFIG._replace(a_map="softplus")}),
            _PROJECTION.but(
                "large_values", {"projected": normal(7, _WIDTH, scale=60.0)}, hard=True
            ),
            _PROJECTION.but("empty_batch", {"projected": normal(0, _WIDTH)}, hard=True),
        ],
        [
            BadInput({"projected": normal(7, 97)}, r"projected has shape \[7, 97\], .* 98\]"),
            BadInput({"dt_bias": normal(3)}, r"dt_bias has shape \[3\], expected \[4\]"),
            BadInput({"c_norm_weight": normal(30)}, r"c_norm_weight .* expected \[5\]"),
            BadInput({"config": {"inner_size": 12}}, "config is a dict, expected a Mamba3Config"),
            _bad_config("num_groups is 0", num_groups=0),
            _bad_config("num_heads is 4, expected a multiple of num_groups 3", num_groups=3),
            _bad_config("inner_size is 13, expected a multiple of num_heads 4", inner_size=13),
            _bad_config("num_rope_angles is 3, expected at most half", num_rope_angles=3),
            _bad_config("eps is 0", eps=0),
            _bad_config("a_floor is -1", a_floor=-1),
            _bad_config(r"dt_limit is \(0.2, 0.1\)", dt_limit=(0.2, 0.1)),
        ],
    ),
    _scan_record(ops.mamba3_siso, 0),
    _scan_record(ops.mamba3_mimo, 3),
    _step_record(ops.mamba3_siso_step, 0),
    _step_record(ops.mamba3_mimo_step, 3),
]
