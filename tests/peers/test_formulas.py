"""A user's own formula in the place of an op, in each framework."""

import functools

import jax
import jax.numpy as jnp
import mlx.core as mx
import numpy as np
import pytest
import torch
from torch.nn import functional as F

from ruda_np import reference

check = functools.partial(reference.check, save=False)
SHAPES = {"x": (33, 300), "weight": (300,)}
NAMESPACES = {"numpy": np, "torch": torch, "jax": jnp, "mlx": mx}


def dynamic_tanh(xp, widen, narrow):
    def kernel(x, weight, alpha=0.7, *, fault=1.0):
        return narrow(xp.tanh(alpha * widen(x)) * widen(weight) * fault, x)

    return kernel


KERNELS = {
    "torch": dynamic_tanh(torch, torch.Tensor.float, torch.Tensor.to),
    "jax": dynamic_tanh(jnp, jnp.float32, lambda y, x: y.astype(x.dtype)),
    "mlx": dynamic_tanh(mx, lambda x: x.astype(mx.float32), lambda y, x: y.astype(x.dtype)),
}


@pytest.mark.parametrize(("dtype", "fault"), [("float32", 1.0002), ("bfloat16", 1.05)])
@pytest.mark.parametrize(
    ("framework", "formula_framework"),
    [("torch", None), ("jax", None), ("mlx", None), ("mlx", "torch"), ("torch", "numpy")],
)
def test_a_formula_judges_results_and_gradients(framework, formula_framework, dtype, fault):
    def formula(x, weight, alpha=0.5):
        return NAMESPACES[formula_framework or framework].tanh(alpha * x) * weight

    options = {"framework": framework, "formula_framework": formula_framework, "dtype": dtype}
    options |= {"shapes": SHAPES, "hard": False}
    report = check(formula, KERNELS[framework], **options)
    assert report.passed, report
    assert report.slack.keys() == {"out.output", "grad.x", "grad.weight"}
    report = check(formula, functools.partial(KERNELS[framework], fault=fault), **options)
    assert [t.factor for t in report.cases[0].tensors] == [pytest.approx(fault, rel=2e-3)] * 3


def slow_attention(q, k, v):
    scores = q.float() @ k.float().mT * q.shape[-1] ** -0.5
    hidden = torch.ones(scores.shape[-2:], dtype=torch.bool).triu(1)
    return (scores.masked_fill(hidden, -torch.inf).softmax(-1) @ v.float()).to(q.dtype)


def fused_attention(q, k, v, causal=True):
    return F.scaled_dot_product_attention(q, k, v, is_causal=causal)


@pytest.mark.parametrize("dtype", ["float64", "float32", "bfloat16"])
def test_a_formula_gets_the_budgets_of_our_op_though_it_casts_to_float32(dtype):
    options = {"framework": "torch", "dtype": dtype, "hard": False}
    options["shapes"] = dict.fromkeys("qkv", (8, 8, 48, 32))
    ours = check("flash_attention", fused_attention, inputs={"causal": True}, **options)
    theirs = check(slow_attention, fused_attention, **options)
    assert ours.passed, ours
    assert theirs.passed, theirs
    assert theirs.slack == pytest.approx(ours.slack, rel=0.6)
    assert torch.get_default_dtype() == torch.float32


def test_named_sizes_are_swept_and_a_failure_is_shrunk(tmp_path):
    def formula(x):
        return x.square().sum(-1)

    def drops_the_tail(x):
        whole = x.shape[-1] if x.shape[-1] <= 256 else x.shape[-1] // 256 * 256
        return formula(x[:, :whole].float())

    options = {"framework": "torch", "dtype": "bfloat16", "shapes": {"x": ("rows", "width")}}
    assert check(formula, lambda x: formula(x.float()), **options)
    assert check(formula, drops_the_tail, limits={"width": range(256, 4097, 256)}, **options)
    report = check(formula, drops_the_tail, **options, save=tmp_path)
    assert 256 <= report.shrunk.tensors[-1].worst_index[-1] < 512


def test_a_step_is_judged_by_its_update():
    def lion(weight, momentum, gradient, lr=1e-3):
        return weight - lr * (0.9 * momentum + 0.1 * gradient).sign()

    options = {"framework": "torch", "dtype": "bfloat16", "gradients": False, "hard": False}
    options["shapes"] = dict.fromkeys(("weight", "momentum", "gradient"), (256, 256))
    assert check(lion, lambda *arrays: lion(*(x.float() for x in arrays)).bfloat16(), **options)
    assert "its update is 0" in str(check(lion, lambda weight, *_: weight, **options))


def test_wide_arguments_stay_float32_and_labels_stay_integers():
    def formula(logits, labels, scale):
        return F.cross_entropy(logits.float() * scale, labels, reduction="none")

    def kernel(logits, labels, scale):
        assert (logits.dtype, labels.dtype, scale.dtype) == (torch.half, torch.int64, torch.float)
        return formula(logits, labels, scale)

    inputs = {"labels": np.array([0, 499, 7]), "scale": np.array(0.5)}
    options = {"shapes": {"logits": (3, 500)}, "inputs": inputs, "wide": ["scale", "output"]}
    report = check(formula, kernel, framework="torch", dtype="float16", hard=False, **options)
    assert report.passed, report


def test_gradients_are_chosen_by_name():
    def kl(predictions, targets):
        return F.kl_div(predictions, targets.detach(), reduction="none").sum(-1)

    options = {"framework": "torch", "dtype": "float32", "cases": ["plain"]}
    assert "pass gradients=['predictions']" in str(check("kl_terms", kl, **options))
    report = check("kl_terms", kl, gradients=["predictions"], **options)
    assert (report.passed, report.slack.keys()) == (True, {"out.output", "grad.predictions"})
    assert not check("kl_terms", kl, gradients=["targets"], **options)


@pytest.mark.parametrize(
    ("formula", "options", "message"),
    [
        (torch.tanh, {}, "has no signature"),
        (lambda x: None, {}, "the formula gave None"),
        (lambda y: y, {}, "x"),
        (lambda x: x, {"wide": ["scale"], "gradients": ["y"]}, "gradients names 'y', expected"),
        (np.i0, {"formula_framework": "numpy"}, "the formula has no gradient"),
        ("tanh", {"wide": ["x"]}, "expected only with a formula"),
    ],
)
def test_bad_input(formula, options, message):
    with pytest.raises(ValueError, match=message):
        check(formula, F.tanh, framework="torch", dtype="float32", shapes={"x": (3,)}, **options)


def test_a_tensor_subclass_is_refused():
    class Packed(torch.Tensor):
        pass

    report = check(
        "tanh",
        lambda x: x.tanh().as_subclass(Packed),
        framework="torch",
        dtype="float32",
        cases=["plain"],
    )
    assert "found a Packed, expected a plain torch.Tensor or a DTensor" in str(report)


def test_each_framework_may_name_its_own_dtype():
    for framework, dtype in ("mlx", mx.bfloat16), ("jax", jax.numpy.bfloat16):
        tanh = NAMESPACES[framework].tanh
        report = check(
            "tanh", lambda x, f=tanh: f(x), framework=framework, dtype=dtype, cases=["plain"]
        )
        assert (report.passed, report.cases[0].dtype) == (True, "bfloat16")


ROWS = {"framework": "torch", "dtype": "bfloat16", "shapes": {"x": (16, 4096)}, "hard": False}


def test_a_norm_is_not_taken_for_a_step():
    def norm(x):
        return F.layer_norm(x, x.shape[-1:])

    assert check(norm, norm, **ROWS).slack["out.output"] < 0.05


def test_a_sum_of_many_terms_is_judged_finely():
    options = {**ROWS, "gradients": False}
    assert check(lambda x: x.logsumexp(-1), lambda x: x.logsumexp(-1), **options)
    assert not check(lambda x: x.logsumexp(-1), lambda x: x[:, :3500].logsumexp(-1), **options)


def test_modules_and_in_place_formulas_serve():
    layer = torch.nn.Linear(4096, 8)
    assert check(lambda x, /: layer(x), lambda x: layer(x.float()), **ROWS)
    options = {**ROWS, "shapes": {"input": (4, 50)}}
    assert check(torch.nn.SiLU(inplace=True), F.silu, **options)
    assert check(torch.nn.SiLU(), torch.nn.SiLU(inplace=True), overwrites=["input"], **options)


def test_gradients_that_were_asked_for_must_have_been_judged():
    def detached(x):
        return x.detach().tanh()

    assert "formula's gradients are 0" in check(detached, detached, **ROWS).doubts[0]
    options = {"framework": "torch", "dtype": "float32", "cases": ["plain"]}
    report = check("cross_entropy", F.cross_entropy, gradients=["targets"], **options)
    assert "no case has a gradient of targets" in report.doubts[0]


def test_an_array_that_the_kernel_cannot_do_without_is_always_given():
    def kernel(x, weight, bias):
        return (F.layer_norm(x.float(), weight.shape) * weight + bias).to(x.dtype)

    report = check(
        "layer_norm",
        kernel,
        framework="torch",
        dtype="float32",
        gradients=False,
        hard=False,
        limits={"rows": range(1, 200)},
    )
    assert [case.case for case in report.failures] == ["no_bias"]  # the catalogue's


def test_a_users_shapes_are_shrunk_to_what_the_kernel_takes(tmp_path):
    def whole_blocks(x):
        assert (x.shape[0] % 32, x.shape[1] % 64) == (0, 0)
        return x.tanh() * 1.2

    options = {**ROWS, "shapes": {"x": (96, 128)}, "save": tmp_path}
    assert check(lambda x: x.tanh(), whole_blocks, **options).shrunk.case == "own,x=32x128"
