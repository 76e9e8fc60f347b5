"""Other forms of softmax attention."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from ruda_np import ops
from ruda_np.autograd import Operand, data_of
from ruda_np.reference.conventions.forms import Convention, Op, changing, setting
from ruda_np.reference.functional.attention import AttentionResult

_BOTTOM_RIGHT = (
    "the mask is aligned to the bottom right, so that the last query stands at the last key "
    "(query_offset=Sk−Sq)"
)


def _surplus_keys(arguments: dict[str, Any]) -> int:
    surplus: int = arguments["k"].shape[-2] - arguments["q"].shape[-2]
    if not ((surplus and arguments["causal"]) or (surplus > 0 and arguments.get("window"))):
        raise ValueError("the case has no mask to move")
    return surplus


def _bottom_right_by_offset(op: Op, **arguments: Any) -> Any:
    """Queries that stand before the first key see none, and give zeros."""
    surplus, q = _surplus_keys(arguments), arguments["q"]
    if surplus > 0:
        return op(**(arguments | {"query_offset": surplus}))
    later = op(**(arguments | {"q": ops.slice(q, -2, -surplus, q.shape[-2]), "query_offset": 0}))
    if not isinstance(later, AttentionResult):
        return ops.pad(later, (0, 0, -surplus, 0))
    if arguments["sinks"] is not None:
        raise ValueError("no kernel is known to have sinks for queries before the first key")
    sums = ops.pad(later.log_sum_exp, (-surplus, 0), -math.inf)
    return AttentionResult(ops.pad(later.output, (0, 0, -surplus, 0)), sums)


def _bottom_right_by_mask(op: Op, **arguments: Any) -> Any:
    q, k, mask = (arguments[name] for name in ("q", "k", "mask"))
    visible = np.tri(q.shape[-2], k.shape[-2], _surplus_keys(arguments), dtype=bool)
    if mask is not None:
        mask = data_of(mask)
        if mask.ndim == 2 and len(mask) > q.shape[-2]:  # flattened to rows
            mask = mask.reshape(*q.shape[:-1], -1)
        visible = np.where(visible, mask, np.array(mask.dtype != bool and -np.inf, mask.dtype))
    return op(**(arguments | {"mask": visible, "causal": False}))


def _with_log_sum_exp(description: str, change: Callable[[Operand], Operand]) -> Convention:
    def apply(op: Op, **arguments: Any) -> AttentionResult:
        output, log_sum_exp = op(**arguments)
        return AttentionResult(output, change(log_sum_exp))

    return Convention(description, apply)


def _sinks_left_out(op: Op, **arguments: Any) -> AttentionResult:
    if arguments["sinks"] is None:
        raise ValueError("the case has no sinks")
    return AttentionResult(op(**arguments).output, op(**(arguments | {"sinks": None})).log_sum_exp)


def _plus_infinity_if_empty(sums: Operand) -> Operand:
    return ops.where(data_of(sums) == -math.inf, np.full(sums.shape, math.inf, sums.dtype), sums)


_LOG_SUM_EXP = [
    _with_log_sum_exp(
        "the log-sum-exp is in base 2, so log₂e times ours",
        lambda sums: ops.scale(sums, math.log2(math.e)),
    ),
    _with_log_sum_exp(
        "a query that sees no key has a log-sum-exp of +∞, as in FlashAttention-2",
        _plus_infinity_if_empty,
    ),
    Convention("the sinks are not in the log-sum-exp", _sinks_left_out),
]

_ANY = [
    setting("scores are not scaled (scale=1)", scale=1.0),
    changing("the other setting of `causal`", "causal", lambda causal: not causal),
]

_FLASH = [
    *_ANY,
    changing(
        "the window holds one key more, as it does not count the query's own position",
        "window",
        lambda window: window + 1,
    ),
    setting("the mask is aligned to the top left (query_offset=0)", query_offset=0),
    Convention(_BOTTOM_RIGHT, _bottom_right_by_offset),
]

CONVENTIONS = {
    "scaled_dot_product_attention": [*_ANY, Convention(_BOTTOM_RIGHT, _bottom_right_by_mask)],
    "flash_attention": _FLASH,
    "attention": [*_LOG_SUM_EXP, *_FLASH],
}
