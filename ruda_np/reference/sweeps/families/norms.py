"""Norms of rows, and of channels."""

import math
from collections.abc import Callable, Sequence
from typing import Any

from ruda_np.reference.sweeps import spec, values
from ruda_np.reference.sweeps.spec import Array, Dims, Form, Hard, Option, Point, Size, Sweep, axis

_DRAWS = {"x": values.varied_rows(0.5, 2, 0.3), "weight": values.normal(0.5, 1)}
_EPS, _BIAS, _BRANCH = Option("eps", None, (0.5,)), Array("bias", True), Array("branch", True)
_OFFSET = Option("weight_offset", None, (1.0,))


def _hard(*summands: str) -> list[Hard]:
    return [
        Hard("large_offset", {"x": values.plus(100)}),
        Hard("outlier_channels", {"x": values.outlier_channels}),
        Hard("large_values", dict.fromkeys(summands, values.times(1000))),
        # The mean square is below eps, whose value and place then show.
        Hard("tiny_values", dict.fromkeys(summands, values.times(1e-3))),
        Hard("beyond_float16", {"x": values.beyond_float16}),
        Hard("zero_rows", dict.fromkeys(summands, values.in_rows(0))),
    ]


def _rows(*options: spec.Factor, gated: bool = False) -> Sweep:
    names = {"x", "weight", *(option.name for option in options), *["gate"] * gated}

    def layout(p: Point) -> dict[str, Any]:
        heads = [p.heads] if gated and p.heads > 1 else []
        arrays = dict.fromkeys(("x", "branch", "gate"), Dims(p.rows, *heads, p.width))
        arrays |= dict.fromkeys(("weight", "bias"), Dims(*heads, p.width))
        return {name: dims for name, dims in arrays.items() if name in names}

    return Sweep(
        [spec.width(axis("x", -1)), spec.rows(spec.leading("x")), _EPS, *options],
        layout,
        _DRAWS,
        [*_hard("x", "branch"), *[Hard("saturated_gate", {"gate": values.times(60)})] * gated],
        also=[{"rows": 129, "width": 4096}, {"rows": 4099, "width": 127}],
        cap=600_000,
    )


def _channels(
    shape: Callable[[Point], Sequence[int]], *factors: spec.Factor, **vectors: spec.Draw
) -> Sweep:
    return Sweep(
        [
            Size("channels", 8, (32, 65, 256, 576), read=axis("x", 1), large=256, blocked=True),
            Size("batch", 2, (1, 3, 33), read=axis("x", 0), empty=True),
            _EPS,
            _BIAS,
            *factors,
        ],
        lambda p: {
            "x": Dims(p.batch, p.channels, *shape(p)),
            **dict.fromkeys(("weight", "bias", *vectors), Dims(p.channels)),
        },
        {**_DRAWS, **vectors},
        _hard("x")[:4],
        valid=lambda p: (
            not p.channels % getattr(p, "num_groups", 1)
            and (not vectors or p.running_mean == p.running_var >= (p.training is False))
        ),
        cap=200_000,
    )


_POSITIONS = Size(
    "positions", 11, (64, 127, 1025, 4097), read=lambda s: math.prod(s["x"][2:]), large=1000
)

SWEEPS = {
    "rms_norm": _rows(_OFFSET),
    "layer_norm": _rows(_BIAS),
    "add_rms_norm": _rows(_BRANCH, _OFFSET),
    "add_layer_norm": _rows(_BRANCH, _BIAS),
    "rms_norm_gated": _rows(
        _BIAS,
        Form("heads", 1, optional=(3,), read=lambda s: math.prod(s["weight"]) // s["x"][-1]),
        gated=True,
    ),
    "channel_norm": _channels(lambda p: [p.positions], _POSITIONS, Option("relu")),
    "group_norm": _channels(
        lambda p: [p.positions],
        _POSITIONS,
        Size("num_groups", 2, (1, 8, 32)),
        Array("weight", True),
    ),
    "batch_norm2d": _channels(
        lambda p: [p.height, p.width],
        Size("height", 3, (7, 32), read=axis("x", 2)),
        Size("width", 5, (32, 129), read=axis("x", 3), large=129),
        Array("running_mean"),
        Array("running_var"),
        Option("training", None, (False,)),
        Option("momentum", None, (0.4,), paired=False),
        running_mean=values.normal(0.3),
        running_var=values.uniform(0.5, 2),
    ),
}
