"""Records for `ops/rotary.py`."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from ruda_np import ops
from ruda_np.backend import FLOAT64, DType
from ruda_np.reference.records import BadInput, Case, OpRecord
from ruda_np.reference.samples import integers, normal, uniform

_PLAIN = Case("plain", {"x": normal(5, 3 * 8), "num_heads": 3, "head_dim": 8})
_BATCHED = _PLAIN.but("batched", {"x": normal(2, 5, 3 * 8), "theta_base": 100.0})


def _angles_in_float32(arguments: Mapping[str, Any], dtype: DType) -> dict[str, Any]:
    """Nearly every RoPE forms them so, which costs each angle about one rounding."""
    rates = arguments.get("inverse_frequencies")
    if rates is None:
        width = arguments.get("rotary_dim") or arguments["head_dim"]
        rates = arguments.get("theta_base", 10000.0) ** (-np.arange(0, width, 2) / width)
    return {} if dtype == FLOAT64 else {"inverse_frequencies": rates.astype(FLOAT64) * (1 + 2**-25)}


RECORDS = [
    OpRecord(
        ops.rope,
        [
            _PLAIN,
            _BATCHED,
            _PLAIN.but("head_axis", {"x": normal(2, 5, 3, 42), "head_dim": 42}, optional=True),
            _BATCHED.but("partial", {"rotary_dim": 4}),
            _BATCHED.but("interleaved", {"interleaved": True, "rotary_dim": 6}),
            _BATCHED.but("positions", {"positions": integers(2, 5, below=50)}),
            _BATCHED.but("scaled", {"inverse_frequencies": uniform(4), "scale": 1.25}),
            # An angle formed in float32 is off by up to 0.004 here.
            _PLAIN.but("far_offset", {"position_offset": 100_000}, hard=True),
            _PLAIN.but("empty_batch", {"x": normal(0, 5, 3 * 8)}, hard=True),
        ],
        [
            BadInput({"num_heads": 2}, r"x has shape \[5, 24\], expected \[T, 16\]"),
            BadInput({"num_heads": 8, "head_dim": 3}, "head_dim is 3, expected an even number"),
            BadInput({"rotary_dim": 10}, "rotary_dim is 10, expected an even number up to"),
            BadInput({"theta_base": 0.0}, "theta_base is 0.0"),
            BadInput({"position_offset": -1}, "position_offset is -1"),
            BadInput({"positions": np.arange(4)}, r"positions has shape \[4\]"),
            BadInput({"inverse_frequencies": uniform(8)}, r"shape \[8\], expected \[4\]"),
        ],
        constants=("inverse_frequencies",),
        kernel_options=_angles_in_float32,
    ),
]
