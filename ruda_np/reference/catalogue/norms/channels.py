"""Records for `ops/channel_norms.py`."""

import numpy as np

from ruda_np import ops
from ruda_np.reference.records import BadInput, Case, OpRecord
from ruda_np.reference.samples import normal, uniform

_VECTORS = {"weight": normal(5), "bias": normal(5)}
_CHANNEL = Case("plain", {"x": normal(2, 5, 11), **_VECTORS})
_BATCH = Case("plain", {"x": normal(3, 5, 3, 7), **_VECTORS})
_GROUPS = Case(
    "plain", {"x": normal(2, 6, 3, 5), "num_groups": 3, "weight": normal(6), "bias": normal(6)}
)
_RUNNING = {"running_mean": normal(5), "running_var": uniform(5, low=0.5, high=2)}
_BAD = [
    BadInput({"x": normal(5, 5)}, r"x has shape \[5, 5\]"),
    BadInput({"weight": normal(4)}, r"weight has shape \[4\], expected \[5\]"),
    BadInput({"bias": np.ones(5, np.float32)}, "bias has dtype float32"),
    BadInput({"eps": -1.0}, "eps is -1.0"),
]

RECORDS = [
    OpRecord(
        ops.channel_norm,
        [
            _CHANNEL,
            _CHANNEL.but("relu", {"relu": True}),
            _CHANNEL.but("short_without_bias", {"x": normal(2, 5, 1), "bias": None}),
            _CHANNEL.but("long", {"x": normal(2, 5, 131)}, hard=True),
            _CHANNEL.but("large_offset", {"x": normal(2, 5, 11, scale=4, shift=100)}, hard=True),
            _CHANNEL.but("empty_batch", {"x": normal(0, 5, 11)}, hard=True),
        ],
        [*_BAD, BadInput({"x": normal(2, 5, 0)}, "no empty axis")],
        torch="F.layer_norm",
        differences="Over axis 1: `layer_norm` between two transposes.",
    ),
    OpRecord(
        ops.batch_norm2d,
        [
            _BATCH,
            _BATCH.but("tracking", _RUNNING),
            _BATCH.but("evaluation", {**_RUNNING, "training": False}),
            _BATCH.but("one_pixel_without_bias", {"x": normal(9, 5, 1, 1), "bias": None}),
            _BATCH.but("large_offset", {"x": normal(3, 5, 3, 7, shift=100)}, hard=True),
            _BATCH.but("one_value", {"x": normal(1, 5, 1, 1)}, hard=True),
            _BATCH.but("empty_batch", {"x": normal(0, 5, 3, 7)}, hard=True),
        ],
        [
            *_BAD,
            BadInput({"training": False}, "running_mean is None"),
            BadInput({"running_mean": normal(5)}, "running_var is None"),
            BadInput({**_RUNNING, "running_var": uniform(4)}, r"running_var has shape \[4\]"),
            BadInput({"momentum": 1.5}, "momentum is 1.5, expected a number from 0 to 1"),
        ],
        torch="F.batch_norm",
        differences=(
            "Trains by default. The running variance is biased unless `unbiased_running_var`. "
            "One value per channel gives the bias, where PyTorch raises."
        ),
        updates=("running_mean", "running_var"),
    ),
    OpRecord(
        ops.group_norm,
        [
            _GROUPS,
            _GROUPS.but(
                "no_affine", {"x": normal(3, 6), "num_groups": 1, "weight": None, "bias": None}
            ),
            _GROUPS.but("large_offset", {"x": normal(2, 6, 131, scale=4, shift=100)}, hard=True),
            _GROUPS.but("empty_batch", {"x": normal(0, 6, 5)}, hard=True),
        ],
        [
            BadInput({"num_groups": 4}, "expected a divisor of 6 channels"),
            BadInput({"weight": normal(4)}, r"weight has shape \[4\], expected \[6\]"),
            BadInput({"x": normal(6)}, r"x has shape \[6\]"),
        ],
        torch="F.group_norm",
    ),
]
