"""Functions that follow another convention, written in PyTorch, are told which one.

Most are our own, so a peer may change its convention. optax's and PyTorch's optimizers are real.
"""

import functools
import math

import optax
import pytest
import torch
from torch.nn import functional as F
from torch.nn.attention.bias import causal_lower_right
from torch.utils._python_dispatch import TorchDispatchMode
from transformers.models.qwen3_next.modeling_qwen3_next import torch_chunk_gated_delta_rule

from ruda_np import reference
from ruda_np.reference.rounding_noise import BFLOAT16_ITERATION, TF32_PRODUCTS
from tests.peers.equivalents import optimizers
from tests.peers.equivalents.attention import rotary
from tests.peers.equivalents.scans import gated_delta, mamba3


def norm_in_float32(x, weight, eps=1e-5):
    return F.rms_norm(x.float(), weight.shape, eps=eps).to(x.dtype) * weight


def smoothing_of_wrong_classes(logits, labels, *, label_smoothing):
    right = F.one_hot(labels, logits.shape[1]).to(logits.dtype)
    targets = right * (1 - label_smoothing) + (1 - right) * label_smoothing / (logits.shape[1] - 1)
    return F.cross_entropy(logits, targets, reduction="none")


def token_major(query, key, value, *, beta, log_decay, initial_state=None):
    query, key, value, beta, log_decay = (
        x.transpose(1, 2) for x in (query, key, value, beta, log_decay)
    )
    output, state = gated_delta.gated_delta_rule(
        query, key, value, beta=beta, log_decay=log_decay, initial_state=initial_state
    )
    return output.transpose(1, 2), state


def value_major_state(query, key, value, *, beta, log_decay, initial_state):
    output, state = gated_delta.gated_delta_rule(
        query, key, value, beta=beta, log_decay=log_decay, initial_state=initial_state.mT
    )
    return output, state.mT


def gates_swapped(query, key, value, *, beta, log_decay, initial_state):
    return gated_delta.gated_delta_rule(
        query, key, value, beta=log_decay, log_decay=beta, initial_state=initial_state
    )


def decay_after_the_error(query, key, value, *, beta, log_decay, initial_state):
    state, outputs = initial_state, []
    for q, k, v, b, g in zip(
        *(x.unbind(2) for x in (query, key, value, beta, log_decay)), strict=True
    ):
        error = v[..., None, :] - k[..., None, :] @ state
        state = g.exp()[..., None, None] * state + (b[..., None] * k)[..., None] * error
        outputs.append(q[..., None, :] @ state / k.shape[-1] ** 0.5)
    return torch.cat(outputs, 2), state


def lower_right(q, k, v, *, causal):
    mask = causal_lower_right(q.shape[-2], k.shape[-2])
    return F.scaled_dot_product_attention(q, k, v, mask)


def lower_right_by_mask(q, k, v, *, causal):
    mask = torch.ones(q.shape[-2], k.shape[-2]).tril(k.shape[-2] - q.shape[-2]).bool()
    return F.scaled_dot_product_attention(q, k, v, mask)


def window_of_earlier_keys(q, k, v, *, causal, window):
    mask = torch.ones(q.shape[-2], k.shape[-2]).triu(-window).tril(0 if causal else window).bool()
    return F.scaled_dot_product_attention(q, k, v, mask)


def with_log_sum_exp(change):
    def attention(q, k, v, *, causal, query_offset=0, window=None, sinks=None):
        mask = torch.ones(q.shape[-2], k.shape[-2]).tril(query_offset)
        mask = mask.triu(1 - window) if window else mask
        scores = (q @ k.mT / q.shape[-1] ** 0.5).masked_fill(mask == 0, -math.inf)
        sums = scores.logsumexp(-1)
        total = sums if sinks is None else torch.logaddexp(sums, sinks[:, None])
        return (scores - total[..., None]).exp().nan_to_num() @ v, change(sums)

    return attention


def forcing(function, **options):
    @functools.wraps(function)
    def forced(*args, **kwargs):
        return function(*args, **(kwargs | options))

    return forced


def check(op, function, **options):
    usual = {"framework": "torch", "dtype": "float32", "sweep": False, "save": False}
    return reference.check(op, function, **(usual | options))


SMOOTHED = {"logits": torch.arange(4.0)[None], "labels": torch.tensor([3]), "label_smoothing": 0.1}
FEW = {"hard": False}


@pytest.mark.parametrize(
    ("op", "function", "options", "words"),
    [
        ("gelu", lambda x: F.gelu(x, approximate="none"), FEW, "erf form"),
        ("gelu", lambda x: x * torch.sigmoid(1.702 * x), FEW, "sigmoid(1.702x)"),
        ("rope", forcing(rotary.rope, interleaved=True), FEW, "pairing of neighbours"),
        ("rms_norm", norm_in_float32, {"dtype": "float64", **FEW}, "computes in float32"),
        (
            "rms_norm",
            lambda x, weight: F.rms_norm(x, weight.shape, eps=1e-5).bfloat16() * weight,
            FEW,
            "rounds to bfloat16 before the weight",
        ),
        (
            "rms_norm_gated",
            lambda x, weight, bias, gate: F.rms_norm(x * F.silu(gate), weight.shape, weight, 1e-5),
            {"cases": ["no_bias"]},
            "gate comes before the norm",
        ),
        ("cross_entropy_terms", smoothing_of_wrong_classes, {"inputs": SMOOTHED}, "wrong classes"),
        (
            "kl_logits_terms",
            lambda z, t: F.kl_div(t.log(), z.softmax(-1), reduction="none").sum(-1),
            FEW,
            "reverse direction",
        ),
        ("gated_delta_rule", token_major, FEW, "token-major"),
        ("gated_delta_rule", value_major_state, FEW, "[V, K]"),
        (
            "gated_delta_rule",
            forcing(gated_delta.gated_delta_rule, query_scale=1.0),
            {"cases": ["plain"]},
            "no query scale",
        ),
        ("gated_delta_rule", gates_swapped, {"cases": ["plain"]}, "gate order"),
        ("gated_delta_rule", decay_after_the_error, {"cases": ["plain"]}, "before the decay"),
        (
            "mamba3_siso",
            forcing(mamba3.mamba3_siso, angle_map="identity"),
            {"cases": ["plain"]},
            "raw angle",
        ),
        (
            "mamba3_mimo",
            forcing(mamba3.mamba3_mimo, pairing="interleaved"),
            {"cases": ["plain"]},
            "neighbours",
        ),
        ("flash_attention", lower_right, {"cases": ["more_keys"]}, "bottom right"),
        ("flash_attention", lower_right_by_mask, {"cases": ["more_queries"]}, "bottom right"),
        (
            "scaled_dot_product_attention",
            lower_right,
            {"cases": ["unequal_causal"], "dtype": "bfloat16"},
            "bottom right",
        ),
        (
            "flash_attention",
            window_of_earlier_keys,
            {"cases": ["window_both_ways"]},
            "one key more",
        ),
        (
            "attention",
            forcing(with_log_sum_exp(lambda sums: sums), query_offset=4),
            {"cases": ["more_keys"]},
            "bottom right",
        ),
        (
            "attention",
            forcing(with_log_sum_exp(lambda sums: sums), query_offset=0),
            {"cases": ["after_a_cache"]},
            "top left",
        ),
        (
            "attention",
            with_log_sum_exp(lambda sums: sums / math.log(2)),
            {"cases": ["causal"], "dtype": "bfloat16"},
            "base 2",
        ),
        (
            "attention",
            with_log_sum_exp(lambda sums: sums.where(sums.isfinite(), math.inf)),
            {"cases": ["past_the_keys"], "gradients": False},
            "+∞",
        ),
        ("attention", with_log_sum_exp(lambda sums: sums), {"cases": ["sinks"]}, "sinks are not"),
        (
            "muon_steps",
            forcing(optimizers.muon_steps, momentum_mode="ema"),
            {"cases": ["wide"]},
            "moving average",
        ),
        (
            "muon_steps",
            forcing(optimizers.muon_steps, adjust_lr_fn="match_rms_adamw"),
            {"cases": ["tall"]},
            "match_rms_adamw",
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_the_convention_is_named(op, function, options, words):
    report = check(op, function, **options)
    assert not report.passed
    assert words in "".join(report.diagnosis[:1]), report
    assert words in str(report)


def test_a_plain_bug_matches_no_convention():
    report = check("gelu", F.relu, hard=False)
    assert (report.passed, report.diagnosis) == (False, [])


def test_a_function_outside_autograd_is_told_the_way_out():
    report = check("tanh", lambda x: x.detach().tanh())
    assert not report.passed
    assert "pass backward= or gradients=False" in str(report)


def assert_all_explained(report, *phrases):
    """Each case is told all these conventions, and no other."""
    for case in report.cases:
        told = sorted(next((p for p in phrases if p in name), name) for name in case.conventions)
        assert told == sorted(phrases), report


def optax_steps(optimizer, weight, gradients):
    state = optimizer.init(weight)
    for gradient in gradients:
        updates, state = optimizer.update(gradient, state, weight)
        weight = optax.apply_updates(weight, updates)
    return weight, functools.partial(optax.tree.get, state)


def test_optax_muon_is_told_all_its_conventions():
    def muon(weight, gradients, *, lr):
        weight, state = optax_steps(optax.contrib.muon(lr), weight, gradients)
        return {"weight": weight, "momentum": state("mu", filtering=is_array)}

    def is_array(_, value):
        return hasattr(value, "shape")

    always = "moving average", "optax.contrib.muon"
    assert_all_explained(check("muon_steps", muon, framework="jax", cases=["square"]), *always)
    report = check("muon_steps", muon, framework="jax", cases=["wide", "several_tiles"])
    assert_all_explained(report, *always, "[in, out]")
    report = check("muon_steps", muon, framework="jax", cases=["several_tiles"], dtype="bfloat16")
    assert_all_explained(report, *always, "[in, out]", "coefficients are", BFLOAT16_ITERATION)


@pytest.mark.parametrize(
    ("op", "optimizer", "beta2", "phrases"),
    [
        ("adam_steps", optax.adam, 0.9999, ["formed in float32"]),
        ("adam_steps", optax.nadam, 0.999, ["nadam"]),
        ("adamw_steps", optax.adamw, 0.999, ["optax's default weight decay"]),
        ("adamw_steps", optax.nadamw, 0.999, ["nadam", "optax's default weight decay"]),
        ("adamw_steps", optax.nadamw, 0.9999, ["nadam", "default weight", "formed in float32"]),
    ],
)
def test_optax_adam_is_told_its_conventions(op, optimizer, beta2, phrases):
    def steps(weight, gradients, *, lr, betas):
        weight, state = optax_steps(optimizer(lr, *betas), weight, gradients)
        return {"weight": weight, "exp_avg": state("mu"), "exp_avg_sq": state("nu")}

    report = check(op, steps, framework="jax", cases=["plain"], inputs={"betas": (0.9, beta2)})
    assert_all_explained(report, *phrases)


def test_pytorchs_muon_is_told_that_it_iterates_in_bfloat16():
    def muon(weight, gradients, *, lr, **options):
        weight = weight.clone()
        optimizer = torch.optim.Muon([weight], lr, **options)
        for weight.grad in gradients:
            optimizer.step()
        return weight, optimizer.state[weight]["momentum_buffer"]

    cases = ["wide", "tall", "square", "several_tiles"]
    report = check("muon_steps", muon, cases=cases)
    assert_all_explained(report, "moving average", "weight_decay=0.1", BFLOAT16_ITERATION)
    report = check("muon_steps", lambda w, g, *, lr: muon(w, g, lr=lr, weight_decay=0), cases=cases)
    assert_all_explained(report, "moving average", BFLOAT16_ITERATION)


def muon_by_products(weight, gradients, *, lr, rounded=torch.float32, momentum=0.95, norm=1.0):
    buffer = torch.zeros_like(weight)
    for gradient in gradients:
        buffer = momentum * buffer + gradient
        x = (gradient + momentum * buffer).to(rounded)
        x = x / (norm * x.norm())
        for _ in range(5):
            gram = x @ x.T
            x = 3.4445 * x + (-4.775 * gram + 2.0315 * gram @ gram) @ x
        weight = weight - lr * x
    return weight, buffer


MATRIX = {"shapes": {"weight": (48, 64), "gradients": (3, 48, 64)}}


def test_an_iteration_that_rounds_in_other_places_is_told_too():
    muon = functools.partial(muon_by_products, rounded=torch.bfloat16)
    report = check("muon_steps", lambda w, g, *, lr: muon(w, g, lr=lr), **MATRIX)
    assert report.diagnosis == [BFLOAT16_ITERATION]


def stale_row(weight, gradients, *, lr):
    new, buffer = muon_by_products(weight, gradients, lr=lr)
    new[-1] = torch.lerp(new[-1], weight[-1], 0.1)
    return new, buffer


@pytest.mark.parametrize(
    "muon",
    [
        lambda w, g, *, lr: muon_by_products(w, g, lr=1.015 * lr),
        lambda w, g, *, lr: muon_by_products(w, g, lr=1.002 * lr),
        lambda w, g, *, lr: muon_by_products(w, g, lr=lr, norm=1.01),
        lambda w, g, *, lr: muon_by_products(w, g, lr=lr, momentum=0.93),
        lambda w, g, *, lr: muon_by_products(0.999 * w, g, lr=lr),
        forcing(optimizers.muon_steps, ns_coefficients=(3.44, -4.78, 2.03)),
        stale_row,
    ],
)
def test_a_small_bug_in_muon_is_not_called_rounding(muon):
    for options in MATRIX, {"cases": ["wide", "square"]}:
        report = check("muon_steps", muon, outputs=["weight"], **options)
        assert (report.passed, report.diagnosis) == (False, []), report


class TensorCores(TorchDispatchMode):
    """Products keep 10 bits of their operands' fractions."""

    def __init__(self, truncate):
        super().__init__()
        self.half = 0 if truncate else 0x1000

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        name = function.overloadpacket.__name__
        places = {"mm": (0, 1), "bmm": (0, 1), "addmm": (1, 2), "convolution": (0, 1)}
        args = [self.cut(x) if i in places.get(name, ()) else x for i, x in enumerate(args)]
        return function(*args, **(kwargs or {}))

    def cut(self, x):
        if x.dtype != torch.float32:
            return x
        return ((x.contiguous().view(torch.int32) + self.half) & ~0x1FFF).view(torch.float32)


def plain_attention(q, k, v, *, causal, scale=None):
    scores = q @ k.mT * (scale or q.shape[-1] ** -0.5)
    return (scores + torch.full(scores.shape[-2:], -math.inf).triu(1)).softmax(-1) @ v


def chunked_delta_rule(query, key, value, *, beta, log_decay):
    q, k, v, beta, g = (x.transpose(1, 2) for x in (query, key, value, beta, log_decay))
    output, state = torch_chunk_gated_delta_rule(q, k, v, g=g, beta=beta, output_final_state=True)
    return output.transpose(1, 2), state


def feed_forward(x, up, down, eps=1e-5, approximate="tanh"):
    hidden = F.linear(F.rms_norm(x, x.shape[-1:], eps=eps), up) / 8
    return F.linear(F.gelu(hidden, approximate=approximate), down)


LINEAR = {"shapes": {"x": (24, 64), "weight": (32, 64)}}
HEADS = {"shapes": dict.fromkeys("qkv", (1, 2, 40, 32))}
GATES = dict.fromkeys(("beta", "log_decay"), (1, 2, 130))
DELTA = {"shapes": {**dict.fromkeys(("query", "key", "value"), (1, 2, 130, 32)), **GATES}}
BLOCK = {"shapes": {"x": (24, 64), "up": (96, 64), "down": (64, 96)}}


@pytest.mark.parametrize("truncate", [False, True])
@pytest.mark.parametrize(
    ("op", "function", "options"),
    [
        ("linear", F.linear, LINEAR),
        ("linear", F.linear, {**LINEAR, "gradients": False}),
        ("conv2d", F.conv2d, {"cases": ["plain"]}),
        ("flash_attention", plain_attention, HEADS),
        ("gated_delta_rule", chunked_delta_rule, DELTA),
        (feed_forward, feed_forward, BLOCK),
    ],
)
def test_tf32_is_named_and_its_way_out_works(op, function, options, truncate):
    @functools.wraps(function)
    def kernel(*args, **kwargs):
        with TensorCores(truncate):
            return function(*args, **kwargs)

    assert_all_explained(check(op, kernel, **options), TF32_PRODUCTS)
    assert check(op, kernel, **options, dtype="tf32")


def test_tf32_in_muons_iteration_is_not_taken_for_bfloat16():
    def muon(weight, gradients, *, lr):
        with TensorCores(truncate=False):
            return muon_by_products(weight, gradients, lr=lr)

    shapes = {"weight": (128, 128), "gradients": (3, 128, 128)}
    assert check("muon_steps", muon, shapes=shapes).diagnosis == [TF32_PRODUCTS]


def test_tf32_in_the_backward_pass_alone_is_named():
    def backward(cotangent, x, weight):
        with TensorCores(truncate=True):
            return cotangent @ weight, cotangent.T @ x

    report = check("linear", lambda x, weight: x @ weight.T, backward=backward, **LINEAR)
    assert report.diagnosis == [TF32_PRODUCTS]


@pytest.mark.parametrize(
    ("op", "function", "options"),
    [
        ("linear", lambda x, weight: F.linear(x, weight) * 1.001, LINEAR),
        ("linear", lambda x, weight: F.linear(x, weight) * 0.9993, LINEAR),
        ("linear", lambda x, weight: F.linear(x, weight) + 1e-3, LINEAR),
        (
            "linear",
            lambda x, weight: F.linear(x, weight).half().float(),
            {**LINEAR, "gradients": False},
        ),
        ("linear", lambda x, w: F.linear(x.bfloat16().float(), w), LINEAR),
        ("flash_attention", forcing(plain_attention, scale=0.9993 * 32**-0.5), HEADS),
        ("silu", lambda x: F.silu(x.half().float()), {"shapes": {"x": (24, 64)}}),
        (feed_forward, forcing(feed_forward, eps=1e-3), BLOCK),
        (feed_forward, forcing(feed_forward, approximate="none"), BLOCK),
    ],
)
def test_a_small_bug_is_not_called_tf32(op, function, options):
    report = check(op, function, **options)
    assert (report.passed, report.diagnosis) == (False, []), report


def test_a_small_case_is_not_called_tf32_by_chance():
    function = forcing(plain_attention, scale=0.9993 * 6**-0.5)
    for seed in range(60):
        report = check("flash_attention", function, cases=["causal"], seed=seed, repeats=1)
        assert (report.passed, report.diagnosis) == (False, []), seed


def test_a_formula_gets_no_conventions_of_an_op_of_its_name_but_is_told_of_float32():
    def gelu(x):
        return F.gelu(x, approximate="tanh")

    shapes = {"x": (8, 32)}
    report = check(gelu, lambda x: F.gelu(x), shapes=shapes)
    assert (report.passed, report.diagnosis) == (False, [])
    report = check(gelu, lambda x: gelu(x.float()).double(), shapes=shapes, dtype="float64")
    assert "computes in float32" in report.diagnosis[0]


def test_a_convention_in_the_forward_pass_alone_is_not_named():
    def erf_forward(x):
        wrong = x * torch.sigmoid(x)
        return wrong + (F.gelu(x) - wrong).detach()

    assert check("gelu", erf_forward, cases=["plain"]).diagnosis == []
    assert "erf" in check("gelu", erf_forward, cases=["plain"], gradients=False).diagnosis[0]


def test_a_convention_in_the_backward_pass_alone_is_named_if_the_results_allow_it():
    def norm(x, weight):
        return F.rms_norm(x, weight.shape, weight, 1e-6)

    inputs = {"x": torch.zeros(2, 16), "weight": torch.ones(16)}
    report = check("rms_norm", norm, inputs=inputs)
    assert [t.key for t in report.cases[0].tensors if not t.passed] == ["grad.x"]
    assert report.diagnosis == ["eps is 1e-6"]
