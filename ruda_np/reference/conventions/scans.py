"""Other forms of the gated delta rule and of Mamba-3."""

from typing import Any

from ruda_np import ops
from ruda_np.autograd import Operand
from ruda_np.reference.conventions.forms import Convention, Op, changing, setting, swapping


def _swap_axes(x: Operand | None, first: int, second: int) -> Operand:
    return None if x is None else ops.transpose(x, first, second)


def _token_major(op: Op, **arguments: Any) -> Any:
    names = "query", "key", "value", "beta", "log_decay"
    result = op(**(arguments | {name: _swap_axes(arguments[name], 1, 2) for name in names}))
    return result._replace(output=_swap_axes(result.output, 1, 2))


def _value_major_state(op: Op, **arguments: Any) -> Any:
    result = op(**(arguments | {"initial_state": _swap_axes(arguments["initial_state"], 2, 3)}))
    return result._replace(final_state=_swap_axes(result.final_state, 2, 3))


def _error_before_decay(op: Op, **arguments: Any) -> Any:
    """S = a·S + βk(v − Sᵀk)ᵀ is our rule with β/a in place of β and a·v in place of v."""
    value, beta, log_decay = (arguments[name] for name in ("value", "beta", "log_decay"))
    decay = ops.exp(log_decay)
    value = ops.mul(value, ops.cast(ops.unsqueeze(decay, -1), value.dtype))
    return op(**(arguments | {"value": value, "beta": ops.div(ops.cast(beta, decay.dtype), decay)}))


def _tiled_heads(op: Op, **arguments: Any) -> Any:
    group = arguments["value"].shape[1] // arguments["query"].shape[1]
    tiled = {name: ops.concat([arguments[name]] * group, 1) for name in ("query", "key")}
    return op(**(arguments | tiled))


_GATED_DELTA = [
    Convention("token-major layout, [B, T, H, ·], as in flash-linear-attention", _token_major),
    Convention("the state's layout is [V, K]", _value_major_state),
    setting("no query scale (query_scale=1)", query_scale=1.0),
    setting("the query scale is fixed at K^−½", query_scale=None),
    swapping("the other gate order: beta and log_decay are swapped", "beta", "log_decay"),
    Convention("the error is taken before the decay gate acts", _error_before_decay),
    changing("beta is a logit, and gets a sigmoid", "beta", ops.sigmoid),
    setting("queries and keys are normalised (l2norm=True)", l2norm=True),
    setting("queries and keys are not normalised (l2norm=False)", l2norm=False),
    Convention("grouped heads are tiled, not repeated", _tiled_heads),
]

_MAMBA3_SCAN = [
    setting('the raw angle is the rotation rate (angle_map="identity")', angle_map="identity"),
    setting('π·tanh(angle) is the rotation rate (angle_map="tanh_pi")', angle_map="tanh_pi"),
    setting('rotary pairing of neighbours (pairing="interleaved")', pairing="interleaved"),
    setting('rotary pairing of split halves (pairing="half")', pairing="half"),
    setting(
        'oarust\'s scan (angle_map="identity", pairing="interleaved")',
        angle_map="identity",
        pairing="interleaved",
    ),
    swapping("b and c are swapped", "b", "c"),
]

_MAMBA3_PREPROCESS = [
    changing(
        "dt is clipped, as in oarust (dt_limit=(0.001, 0.1))",
        "config",
        lambda config: config._replace(dt_limit=(0.001, 0.1)),
    ),
    changing(
        'the decay rate is a softplus, as in early official code (a_map="softplus")',
        "config",
        lambda config: config._replace(a_map="softplus"),
    ),
    setting("the norms of b and c have no weights", b_norm_weight=None, c_norm_weight=None),
]

CONVENTIONS = {
    "mamba3_preprocess": _MAMBA3_PREPROCESS,
    **dict.fromkeys(("gated_delta_rule", "chunk_gated_delta_rule"), _GATED_DELTA),
    **dict.fromkeys(
        ("mamba3_siso", "mamba3_mimo", "mamba3_siso_step", "mamba3_mimo_step"), _MAMBA3_SCAN
    ),
}
