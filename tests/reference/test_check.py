import json

import numpy as np
import pytest

from ruda_np import ops, reference
from ruda_np.reference.verdicts import judge_tensor


def check(op, function, dtype="float32", **options):
    options = {"save": False, "sweep": False, **options}
    return reference.check(op, function, framework="numpy", dtype=dtype, **options)


def rms_norm(x, weight, eps=1e-5):
    return x / np.sqrt((x * x).mean(-1, keepdims=True) + eps) * weight


def linear(x, w, b):
    return x @ w.T + (0 if b is None else b)


def linear_backward(grad, x, w, b):
    rows = grad.reshape(-1, len(w))
    return grad @ w, rows.T @ x.reshape(-1, x.shape[-1]), rows.sum(0)


def test_a_forward_alone_passes_and_says_what_was_not_checked():
    report = check("rms_norm", rms_norm)
    assert report.passed
    assert [case.case for case in report.cases if case.not_run] == ["weight_offset"]
    assert "1 more were not run. Gradients were not checked." in str(report)


def test_a_supplied_backward_is_checked_by_position_or_by_name():
    assert check("linear", linear, backward=linear_backward).gradients_checked

    def halved(grad, x, w, b):
        dx, dw, db = linear_backward(grad, x, w, b)
        return {"weight": dw / 2, "x": dx, "bias": db}

    reference.assert_matches(
        "linear", linear, framework="numpy", dtype="float64", backward=linear_backward, sweep=False
    )
    [wrong] = [t for t in check("linear", linear, backward=halved).cases[0].tensors if not t.passed]
    assert (wrong.key, wrong.factor) == ("grad.weight", pytest.approx(0.5))
    with pytest.raises(AssertionError, match=r"grad\.weight .* 0\.5 times the expected"):
        reference.assert_matches(
            "linear",
            linear,
            framework="numpy",
            dtype="float32",
            backward=halved,
            sweep=False,
            save=False,
        )


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: np.where(x == x.max(initial=0), np.nan, np.tanh(x)), "is nan where"),
        (lambda x: np.tanh(x)[None], "has shape"),
        (lambda x: None, "is missing"),
        (lambda x: x.no_such_method(), "no attribute 'no_such_method' (test_check.py, line"),
        (lambda x, y, z: x, "cannot be called with"),
    ],
)
def test_what_never_passes(function, message):
    report = check("tanh", function, "bfloat16")
    assert not report
    assert message in str(report)


def test_an_optional_form_may_be_refused_but_not_answered_wrongly():
    def refuses(x, num_heads, head_dim):
        if x.ndim == 4:
            raise ValueError("no head axis")
        return ops.rope(x, num_heads, head_dim)

    def ignores(x, num_heads, head_dim):
        return x if x.ndim == 4 else ops.rope(x, num_heads, head_dim)

    report = check("rope", refuses, cases=["plain", "head_axis"])
    assert report.passed
    assert "optional" in report.cases[1].not_run
    assert [case.case for case in check("rope", ignores).failures] == ["head_axis"]


def test_a_result_of_another_shape_refuses_an_optional_form():
    def flat(x, num_heads, head_dim):
        return ops.rope(x, num_heads, head_dim).reshape(-1, num_heads * head_dim)

    report = check(
        "rope", flat, cases=["plain", "head_axis", "batched"], inputs={"theta_base": 1e4}
    )
    assert [(case.failed, bool(case.not_run)) for case in report.cases] == [
        (False, False),
        (False, True),
        (True, False),
    ]


def test_a_missing_gradient_fails():
    report = check("linear", linear, backward=lambda *a: linear_backward(*a)[:2])
    assert [t.problem for t in report.cases[0].tensors if not t.passed] == ["is missing"]


def test_rounding_passes_and_one_percent_fails_at_any_scale():
    x = np.random.default_rng(0).normal(size=100) * 1e6
    assert check("scale", lambda x, s: x * s, inputs={"x": x, "s": 1.1})
    assert not check("scale", lambda x, s: x * s * 1.01, inputs={"x": x, "s": 1.1})


def test_an_overflow_is_right_only_where_the_dtype_cannot_hold_the_value():
    def verdict(expected):
        return judge_tensor("y", np.array([np.inf]), np.array([expected]), 1.0, np.dtype("float16"))

    assert verdict(7e4).passed
    assert not verdict(6e4).passed


def glitch_at_step_40(query, key, value, *, beta, log_decay):
    log_decay = np.where(np.arange(log_decay.shape[2]) == 40, log_decay - 1, log_decay)
    return ops.gated_delta_rule(query, key, value, beta=beta, log_decay=log_decay).output


SHAPES = {
    **dict.fromkeys(("query", "key", "value"), (1, 2, 50, 4)),
    **dict.fromkeys(("beta", "log_decay"), (1, 2, 50)),
}


def test_the_report_finds_the_first_bad_step_in_every_form(tmp_path):
    report = check(
        "gated_delta_rule", glitch_at_step_40, shapes=SHAPES, outputs=["output"], hard=False
    )
    [[tensor]] = [case.tensors for case in report.cases]
    assert tensor.first_bad_step == 40
    assert tensor.worst_index[2] >= 40
    assert "first wrong at step 40" in report.table()

    def refuse(constant):
        raise ValueError(constant)

    data = json.loads(report.to_json(), parse_constant=refuse)
    assert (data["passed"], data["cases"][0]["tensors"][0]["first_bad_step"]) == (False, 40)

    from matplotlib.image import imread

    report.save_error_map(tmp_path / "map.png")
    red, _, blue, _ = np.moveaxis(imread(tmp_path / "map.png"), -1, 0)
    middle = len(red) // 2
    assert (red - blue)[middle, : red.shape[1] // 2].max() < 0.1
    assert (red - blue)[middle, red.shape[1] // 2 : red.shape[1] * 7 // 8].max() > 0.25


def test_a_missing_result_fails_unless_it_is_left_out():
    report = check("gated_delta_rule", glitch_at_step_40, shapes=SHAPES)
    assert report.cases[0].tensors[1].problem == "is missing"


def test_a_result_that_is_left_out_is_the_only_finding():
    def output_only(x, weight, bias, *, initial_state):
        return ops.short_conv(x, weight, bias, initial_state=initial_state).output

    report = check("short_conv", output_only, cases=["plain"], backward=lambda *_: ())
    assert [t.key for t in report.cases[0].tensors] == ["out.output", "out.final_state"]
    assert "name them with outputs=" in str(report)


def test_a_default_of_its_own_is_overridden_and_a_fixed_option_is_named_or_set():
    assert check("rms_norm", lambda x, weight, eps=1e-6: rms_norm(x, weight, eps))

    def fixed(x, weight, **_):
        return rms_norm(x, weight, 1e-6)

    report = check("rms_norm", fixed, cases=["plain", "zero_row"])
    assert (report.passed, report.diagnosis[0]) == (False, "eps is 1e-6")
    assert "is 1 times" not in str(report)
    assert check("rms_norm", fixed, cases=["plain", "large_eps"], inputs={"eps": 1e-6})


def test_an_option_may_clash_with_some_cases_but_not_with_all():
    sgd = reference.find_record("sgd_steps").function
    report = check("sgd_steps", sgd, inputs={"nesterov": True, "momentum": 0.9})
    assert report.passed
    assert [case.case for case in report.cases if case.not_run] == ["dampened"]
    with pytest.raises(ValueError, match="lr is -1"):
        check("sgd_steps", sgd, inputs={"lr": -1})


def test_leeway_widens_the_budgets_and_the_slack_says_so():
    def relu(x):
        return np.maximum(x.astype(np.float32), 0) * 1.04

    tight, loose = (check("relu", relu, "bfloat16", cases=["plain"], leeway=n) for n in (1, 2))
    assert (tight.passed, loose.passed) == (False, True)
    assert loose.slack["out.output"] == pytest.approx(2 * tight.slack["out.output"])


def test_an_optional_array_can_be_left_out_of_every_case():
    def stateless(query, key, value, *, beta, log_decay):
        return ops.gated_delta_rule(query, key, value, beta=beta, log_decay=log_decay)

    report = check("gated_delta_rule", stateless, cases=["plain"])
    assert not report
    assert "takes no initial_state" in str(report)
    assert "no case was run" in str(report)
    assert check("gated_delta_rule", stateless, cases=["plain"], inputs={"initial_state": None})


def test_indices_at_a_users_shapes_reach_the_whole_axis():
    shapes = {"indices": (40,), "weight": (1000, 2)}
    assert check("embedding", lambda indices, weight: weight[indices], shapes=shapes)
    assert not check("embedding", lambda i, weight: weight[i.astype(np.uint8)], shapes=shapes)
    assert check("cross_entropy", lambda z, y: ops.cross_entropy(z, y), shapes={"logits": (5, 2)})


def test_a_wide_recurrence_is_not_drawn_so_chaotic_that_anything_passes():
    shapes = {"gates_i": (1, 128, 256), "weight_hh": (256, 256)}
    assert not check("rnn_scan", lambda g, w: ops.rnn_scan(g, w) * 1.001, shapes=shapes)
    chaotic = {"weight_hh": np.random.default_rng(0).normal(size=(256, 256))}
    assert "say little" in str(check("rnn_scan", ops.rnn_scan, shapes=shapes, inputs=chaotic))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"op": "rmsnorm"}, "no op 'rmsnorm'; did you mean rms_norm"),
        ({"dtype": "int8"}, "dtype is int8, expected float64"),
        ({"cases": ["big"]}, "no case 'big'; its cases are plain"),
        ({"shapes": {"y": (3,)}}, r"shapes names y, expected array arguments of rms_norm\(x, "),
        ({"shapes": {"x": (3, 99)}}, "weight has shape"),
        ({"inputs": {"x": np.ones((2, 3))}}, "missing a required argument: 'weight'"),
        ({"inputs": {"epsilon": 1e-6}}, "unexpected keyword argument 'epsilon'"),
        ({"cases": ["plain"], "shapes": {"x": (3, 21)}}, "expected only one of them"),
        ({"cases": []}, "cases is empty"),
        ({"save": __file__}, "which is a file, expected a folder"),
        ({"limits": {"width": [0]}}, "allows only 0"),
        ({"seed": -1}, "seed is -1"),
        ({"outputs": ["y"]}, "expected some of output"),
        ({"outputs": ["output", "state"]}, "expected some of output"),
    ],
)
def test_bad_input(options, message):
    with pytest.raises(ValueError, match=message):
        check(**{"op": "rms_norm", "function": rms_norm, **options})


def test_an_unknown_framework_is_refused():
    with pytest.raises(ValueError, match="framework is 'keras', expected 'numpy'"):
        reference.check("tanh", np.tanh, framework="keras", dtype="float32")
