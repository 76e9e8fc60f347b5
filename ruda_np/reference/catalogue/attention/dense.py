"""Records for `ops/attention.py`."""

import math
from typing import Any

import numpy as np

from ruda_np import ops
from ruda_np.autograd import Operand, data_of
from ruda_np.reference.evaluation import PERTURB_SAVED
from ruda_np.reference.records import BadInput, Case, OpRecord
from ruda_np.reference.samples import Sample, booleans, integers, normal


def _hiding(*shape: int) -> Sample:
    """An additive mask that hides about a third of the keys, but never the first."""
    return normal(*shape).then(lambda x: np.where(x < -0.4, -np.inf, x)).with_value((..., 0), 0)


def _from_the_saved_output(
    q: Operand, k: Operand, v: Operand, mask: Any = None, scale: float | None = None, **options: Any
) -> Operand:
    """Flash kernels take Σ dO·O from the rounded output, whose error then acts as a gradient of
    each row's log-sum-exp (Dao et al., arXiv:2205.14135, B.4)."""
    output = ops.scaled_dot_product_attention(q, k, v, mask, scale=scale, **options)
    if (perturb := PERTURB_SAVED.get()) is None or not output.size:
        return output
    scores = ops.scale(ops.matmul(q, ops.transpose(k, -1, -2)), scale or q.shape[-1] ** -0.5)
    added = np.zeros(scores.shape[-2:])
    if options.get("causal"):
        added[np.triu_indices_from(added, 1)] = -np.inf
    if mask is not None:
        mask = mask.reshape(scores.shape) if mask.size == math.prod(scores.shape) else mask
        added = added + (np.where(mask, 0, -np.inf) if mask.dtype == bool else mask)
    # A row that sees no key has an output of 0, and so no error.
    added = np.where(np.isinf(added).all(axis=-1, keepdims=True), 0, added)
    totals = ops.logsumexp(ops.add(scores, added), -1, keepdim=True)
    # Twice as large, since it is one number a row, which two draws may both understate.
    error = 2 * (perturb(data_of(output)) - data_of(output))
    return ops.add(output, ops.mul(ops.sub(totals, data_of(totals)), error))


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
        kernel_form=_from_the_saved_output,
    ),
]
