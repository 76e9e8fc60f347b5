"""Records for `ops/attention.py`."""

import numpy as np

from ruda_np import ops
from ruda_np.reference.records import BadInput, Case, OpRecord
from ruda_np.reference.samples import Sample, booleans, integers, normal


def _hiding(*shape: int) -> Sample:
    """An additive mask that hides about a third of the keys, but never the first."""
    return normal(*shape).then(lambda x: np.where(x < -0.4, -np.inf, x)).with_value((..., 0), 0)


_SOFTMAX = Case("plain", {"scores": normal(2, 3, 21), "mask": _hiding(2, 3, 21), "scale": 0.5})
_PLAIN = Case("plain", {"q": normal(2, 5, 4), "k": normal(2, 5, 4), "v": normal(2, 5, 4)})
_UNEQUAL = Case(
    "unequal", {"q": normal(2, 3, 5, 4), "k": normal(2, 3, 7, 4), "v": normal(2, 3, 7, 6)}
)

RECORDS = [
    OpRecord(
        ops.softmax_scaled_masked,
        [
            _SOFTMAX,
            _SOFTMAX.but("stretched_mask", {"mask": _hiding(2, 1, 21)}),
            _SOFTMAX.but("no_mask", {"mask": None, "scale": -2.0}),
            _SOFTMAX.but("boolean_mask", {"mask": booleans(3, 21)}),
            _SOFTMAX.but("hidden_row", {"mask": _hiding(3, 21).with_value(1, -np.inf)}, hard=True),
            _SOFTMAX.but("empty_batch", {"scores": normal(0, 21), "mask": _hiding(21)}, hard=True),
        ],
        [
            BadInput({"mask": normal(4, 2, 3, 21)}, r"broadcasts to \[2, 3, 21\]"),
            BadInput({"mask": integers(21, below=2)}, "mask has dtype int64"),
            BadInput({"mask": np.ones(21, np.float32)}, "mask has dtype float32"),
            BadInput({"scale": float("inf")}, "scale is inf"),
        ],
        constants=("mask",),
    ),
    OpRecord(
        ops.scaled_dot_product_attention,
        [
            _PLAIN,
            _PLAIN.but("causal", {"causal": True, "scale": 0.8}),
            _PLAIN.but("mask_by_rows", {"mask": _hiding(10, 5), "causal": True}),
            _UNEQUAL,
            _UNEQUAL.but("unequal_causal", {"causal": True}, hard=True),
            _UNEQUAL.but(
                "boolean_mask", {"mask": booleans(2, 1, 1, 7).with_value(np.s_[..., :2], True)}
            ),
            _PLAIN.but("hidden_row", {"mask": _hiding(5, 5).with_value(2, -np.inf)}, hard=True),
            Case("empty_batch", dict.fromkeys("qkv", normal(0, 5, 4)), hard=True),
        ],
        [
            BadInput({"k": normal(2, 5, 3)}, r"k has shape \[2, 5, 3\], expected \[2, Sk, 4\]"),
            BadInput({"v": normal(2, 6, 4)}, r"v has shape \[2, 6, 4\], expected \[2, 5, E\]"),
            BadInput({"mask": normal(4, 5)}, r"broadcasts to \[2, 5, 5\]"),
            BadInput({"q": normal(2, 0, 4)}, "no empty axis"),
            BadInput({"scale": float("nan")}, "scale is nan"),
        ],
        torch="F.scaled_dot_product_attention",
        differences="A mask and `causal` combine. The fifth argument is `scale`, so name the "
        "others. For grouped heads or long sequences, use `flash_attention`.",
        constants=("mask",),
        time_axes=dict.fromkeys(("q", "k", "v", "output"), -2),
    ),
]
