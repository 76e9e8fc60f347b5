"""The record for `functional/attention.py`: `flash_attention`'s cases, then sinks and caps."""

import numpy as np

from ruda_np.reference.catalogue.attention import flash
from ruda_np.reference.functional.attention import attention
from ruda_np.reference.records import BadInput, Case, OpRecord
from ruda_np.reference.samples import normal

(_FLASH,) = flash.RECORDS


def _case(name: str, length: int, *, hard: bool = False) -> Case:
    q, k, v = normal(2, 2, length, 6), normal(2, 2, length, 6), normal(2, 2, length, 5)
    return Case(name, {"q": q, "k": k, "v": v, "causal": True}, hard=hard)


def _inherited(case: Case) -> Case:
    """A window or a key mask may leave a log-sum-exp of −∞, which has no finite differences."""
    may_hide_all = "window" in case.arguments or "key_mask" in case.arguments
    return case.but(case.name, {}, smooth=case.smooth and not may_hide_all)


# A sink near the log of the length takes a share of the weight that shows. So does a cap near the
# scores' own size, where Gemma 2's 50 would change them by less than bfloat16's rounding.
_SINKS = _case("", 7).but("sinks", {"sinks": normal(2, shift=1)})
_CAPPED = _case("", 7).but("soft_cap", {"soft_cap": 1.5})
_BOTH = {"sinks": normal(2, shift=4), "soft_cap": 2.0}
_LONG = _case("", 131, hard=True)
_LARGE = {name: normal(2, 2, 7, 6, scale=6) for name in "qk"}

RECORDS = [
    OpRecord(
        attention,
        [
            *(_inherited(case) for case in _FLASH.cases if "dropout" not in case.arguments),
            _SINKS,
            _SINKS.but("sinks_full", {"causal": False, "scale": 0.9}),
            _FLASH.case("grouped_heads").but("sinks_grouped", {"sinks": normal(6, shift=1)}),
            _FLASH.case("grouped_merged").but("sinks_merged", {"sinks": normal(6, shift=1)}),
            _FLASH.case("decoding").but("sinks_decoding", {"sinks": normal(6, shift=4)}),
            _SINKS.but("only_a_sink", {"key_mask": np.arange(7) >= [[3], [7]]}, hard=True),
            # exp overflows in float32 unless the sink takes part in the running maximum.
            _SINKS.but("huge_sink", {"sinks": np.array([100.0, 0.5])}, hard=True),
            _SINKS.but("sink_turned_off", {"sinks": np.array([-np.inf, 0.5])}, hard=True),
            _CAPPED,
            _CAPPED.but("soft_cap_full", {"causal": False, "scale": 0.9}),
            _CAPPED.but("soft_cap_of_50", {**_LARGE, "soft_cap": 50.0}, hard=True, condition=8),
            # A mask that is added before the cap comes out as −soft_cap, and hides nothing.
            _CAPPED.but("soft_cap_padding", {"key_mask": np.arange(7) < [[7], [4]]}),
            _LONG.but("sinks_and_cap", _BOTH),
            _LONG.but("sinks_and_cap_window", {**_BOTH, "window": 40}),
            _LONG.but("sinks_and_cap_packed", {**_BOTH, "cu_seqlens": np.array([0, 1, 64, 131])}),
            _FLASH.case("empty_batch").but("sinks_empty_batch", {"sinks": normal(2)}),
        ],
        [
            *(bad for bad in _FLASH.bad_inputs if "dropout" not in bad.arguments),
            BadInput({"sinks": normal(1, 3)}, r"sinks has shape \[1, 3\], expected \[3\]"),
            BadInput(
                {"sinks": np.ones(3, np.float32)}, "sinks has dtype float32, expected float64"
            ),
            BadInput({"soft_cap": 0.0}, "soft_cap is 0.0"),
            BadInput({"soft_cap": np.inf}, "soft_cap is inf"),
        ],
        torch="flex_attention",
        differences=(
            "For checking only. Masks are `flash_attention`'s. The sinks are in the log-sum-exp."
        ),
        wide=["log_sum_exp"],
        time_axes={**_FLASH.time_axes, "log_sum_exp": -1},
    ),
]
