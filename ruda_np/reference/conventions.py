"""Where stacks disagree: the known alternatives to each op, written in terms of our own ops."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

from ruda_np import ops
from ruda_np.autograd import Operand, data_of
from ruda_np.backend import FLOAT64
from ruda_np.reference.functional.loss_terms import kl_terms

Op: TypeAlias = Callable[..., Any]


class Convention(NamedTuple):
    description: str
    apply: Callable[..., Any]
    """Takes our op, then all its arguments by name, and gives the other convention's result."""


def _with(description: str, **options: Any) -> Convention:
    return Convention(description, lambda op, **arguments: op(**(arguments | options)))


def _changing(description: str, name: str, change: Callable[[Any], Any]) -> Convention:
    return Convention(description, lambda op, **a: op(**(a | {name: change(a.get(name))})))


def _swapping(description: str, first: str, second: str) -> Convention:
    return Convention(description, lambda op, **a: op(**(a | {first: a[second], second: a[first]})))


def _swap_axes(x: Operand | None, first: int, second: int) -> Operand:
    return None if x is None else ops.transpose(x, first, second)


_GELU = [
    _with('GELU in the erf form (approximate="none")', approximate="none"),
    _with('GELU in the tanh form (approximate="tanh")', approximate="tanh"),
    Convention(
        "GELU as x·sigmoid(1.702x)",
        lambda _, x, approximate: ops.sigmoid_gate(x, ops.scale(x, 1.702)),
    ),
]

_ROPE = [
    _with("RoPE pairing of neighbours (interleaved=True)", interleaved=True),
    _with("RoPE pairing of split halves (interleaved=False)", interleaved=False),
    _changing("RoPE positions that start at 1", "position_offset", lambda offset: offset + 1),
]


def _rms_norm_rounding_to(dtype: str) -> Convention:
    def apply(_: Op, x: Operand, weight: Operand, eps: float, weight_offset: float) -> Operand:
        ones = ops.add(ops.scale(data_of(weight), 0.0), 1.0)
        normalized = ops.cast(ops.cast(ops.rms_norm(x, ones, eps), dtype), x.dtype)
        return ops.mul(normalized, ops.add(weight, weight_offset))

    return Convention(f"RMSNorm rounds to {dtype} before the weight, as Llama does", apply)


def _rms_norm_eps_outside(
    _: Op, x: Operand, weight: Operand, eps: float, weight_offset: float
) -> Operand:
    wide = ops.cast(x, FLOAT64)
    root = ops.sqrt(ops.mean(ops.mul(wide, wide), -1, keepdim=True))
    return ops.mul(
        ops.cast(ops.div(wide, ops.add(root, eps)), x.dtype), ops.add(weight, weight_offset)
    )


_SMALLER_EPS = _with("eps is 1e-6", eps=1e-6)

_RMS_NORM = [
    _SMALLER_EPS,
    *map(_rms_norm_rounding_to, ("bfloat16", "float16")),
    _with("RMSNorm scales by 1 + weight (weight_offset=1)", weight_offset=1.0),
    Convention("RMSNorm adds eps outside the root", _rms_norm_eps_outside),
]


def _gate_before_norm(
    _: Op, x: Operand, weight: Operand, bias: Operand | None, gate: Operand, eps: float
) -> Operand:
    y = ops.rms_norm(ops.swiglu(gate, x), weight, eps)
    return y if bias is None else ops.add(y, bias)


def _halves_swapped(x: Operand) -> Operand:
    return ops.concat(ops.split(x, x.shape[-1] // 2, -1)[::-1], -1)


def _smoothing_over_wrong_classes(op: Op, **arguments: Any) -> Any:
    """α over the C − 1 wrong classes is α·C/(C − 1) over all of them."""
    if "vocabulary_size" in arguments:
        classes = arguments["vocabulary_size"]
    elif "logits" in arguments:
        classes = arguments["logits"].shape[-1]
    else:
        classes = arguments["weight"].shape[arguments.get("weight_layout") == "in_out"]
    smoothing = arguments.get("label_smoothing", 0.0) * classes / max(classes - 1, 1)
    return op(**(arguments | {"label_smoothing": smoothing}))


_SMOOTHING = [
    Convention("label smoothing spread over the wrong classes only", _smoothing_over_wrong_classes)
]


def _reverse_kl(_: Op, targets: Any, visible: Any, log_target: bool, **student: Any) -> Operand:
    classes = student.pop("vocabulary_size", None)
    ((kind, first),) = student.items()
    if classes is not None:
        first, targets = (ops.slice(ops.concat(x, -1), -1, 0, classes) for x in (first, targets))
    log_student = ops.log_softmax(first) if kind == "logits" else first
    log_teacher = targets if log_target else ops.log(targets)
    return kl_terms(log_teacher, log_student, visible=visible, log_target=True)


_KL = [
    Convention("KL in the reverse direction, KL(predictions ‖ targets)", _reverse_kl),
    _with("KL with targets as log-probabilities (log_target=True)", log_target=True),
    _with("KL with targets as probabilities (log_target=False)", log_target=False),
]

_DISTILLATION = [
    _with('KL in the forward direction (divergence="forward_kl")', divergence="forward_kl"),
    _with('KL in the reverse direction (divergence="reverse_kl")', divergence="reverse_kl"),
    Convention(
        "the divergence is multiplied by the temperature squared",
        lambda op, **a: ops.scale(op(**a), a.get("temperature", 1.0) ** 2),
    ),
]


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
    _with("no query scale (query_scale=1)", query_scale=1.0),
    _with("the query scale is fixed at K^−½", query_scale=None),
    _swapping("the other gate order: beta and log_decay are swapped", "beta", "log_decay"),
    Convention("the error is taken before the decay gate acts", _error_before_decay),
    _changing("beta is a logit, and gets a sigmoid", "beta", ops.sigmoid),
    _with("queries and keys are normalised (l2norm=True)", l2norm=True),
    _with("queries and keys are not normalised (l2norm=False)", l2norm=False),
    Convention("grouped heads are tiled, not repeated", _tiled_heads),
]

_MAMBA3_SCAN = [
    _with('the raw angle is the rotation rate (angle_map="identity")', angle_map="identity"),
    _with('π·tanh(angle) is the rotation rate (angle_map="tanh_pi")', angle_map="tanh_pi"),
    _with('rotary pairing of neighbours (pairing="interleaved")', pairing="interleaved"),
    _with('rotary pairing of split halves (pairing="half")', pairing="half"),
    _with(
        'oarust\'s scan (angle_map="identity", pairing="interleaved")',
        angle_map="identity",
        pairing="interleaved",
    ),
    _swapping("b and c are swapped", "b", "c"),
]

_MAMBA3_PREPROCESS = [
    _changing(
        "dt is clipped, as in oarust (dt_limit=(0.001, 0.1))",
        "config",
        lambda config: config._replace(dt_limit=(0.001, 0.1)),
    ),
    _changing(
        'the decay rate is a softplus, as in early official code (a_map="softplus")',
        "config",
        lambda config: config._replace(a_map="softplus"),
    ),
    _with("the norms of b and c have no weights", b_norm_weight=None, c_norm_weight=None),
]

_MUON = [
    _with('Muon\'s momentum is a moving average (momentum_mode="ema")', momentum_mode="ema"),
    _with('Muon\'s momentum is a plain sum (momentum_mode="sgd")', momentum_mode="sgd"),
    _with("Muon's momentum is not Nesterov's (nesterov=False)", nesterov=False),
    _with(
        'Muon scales by √max(1, rows/columns) (adjust_lr_fn="original")', adjust_lr_fn="original"
    ),
    _with(
        'Muon scales by 0.2·√max(rows, columns) (adjust_lr_fn="match_rms_adamw")',
        adjust_lr_fn="match_rms_adamw",
    ),
    _with(
        'Muon scales for an [in, out] weight (matrix_layout="input_output")',
        matrix_layout="input_output",
    ),
]

_ADAMW = [
    _with("RUDA's defaults (eps=1e-5, weight_decay=1e-4)", eps=1e-5, weight_decay=1e-4),
    _with("no weight decay (weight_decay=0)", weight_decay=0.0),
]

_ATTENTION = [
    _with("scores are not scaled (scale=1)", scale=1.0),
    _changing("the other setting of `causal`", "causal", lambda causal: not causal),
]

_CONVENTIONS: Mapping[str, Sequence[Convention]] = {
    "gelu": _GELU,
    "rope": _ROPE,
    "rms_norm": _RMS_NORM,
    "layer_norm": [_SMALLER_EPS],
    "rms_norm_gated": [
        _SMALLER_EPS,
        Convention("the gate comes before the norm", _gate_before_norm),
    ],
    "silu_mul": [_changing("the gate is the second half", "x", _halves_swapped)],
    "linear_distillation": _DISTILLATION,
    "mamba3_preprocess": _MAMBA3_PREPROCESS,
    "muon_steps": _MUON,
    "adamw_steps": _ADAMW,
    **dict.fromkeys(("scaled_dot_product_attention", "flash_attention"), _ATTENTION),
    **dict.fromkeys(("gated_delta_rule", "chunk_gated_delta_rule"), _GATED_DELTA),
    **dict.fromkeys(
        ("mamba3_siso", "mamba3_mimo", "mamba3_siso_step", "mamba3_mimo_step"), _MAMBA3_SCAN
    ),
    **dict.fromkeys(
        ("cross_entropy_terms", "sharded_cross_entropy_terms", "linear_cross_entropy"), _SMOOTHING
    ),
    **dict.fromkeys(
        ("kl_terms", "kl_logits_terms", "sharded_kl_terms", "sharded_kl_logits_terms"), _KL
    ),
}


def conventions_of(op_name: str) -> Sequence[Convention]:
    return _CONVENTIONS.get(op_name, ())
