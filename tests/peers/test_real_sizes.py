"""Broken kernels that one budget a tensor, or short memory, would pass; and their honest twins."""

import functools

import numpy as np
import pytest
import torch
from torch.nn import functional as F

from ruda_np import reference
from tests.peers.equivalents.scans import gated_delta

check = functools.partial(reference.check, framework="torch", hard=False, save=False)


def wrong_tensors(report):
    assert not any(case.failure for case in report.cases), report
    return {t.key: t for case in report.cases for t in case.tensors if not t.passed}


@pytest.mark.parametrize(
    ("share", "wrong"), [(1, set()), (0, {"grad.logits"}), (0.7, {"grad.logits"})]
)
def test_the_softmax_term_counts_beside_the_label(share, wrong):
    def cross_entropy(logits, labels):
        total = logits.float().logsumexp(-1)
        total = total.detach() + share * (total - total.detach())
        return total - logits.float().gather(-1, labels[:, None])[:, 0]

    shapes = {"logits": (4, 151_936), "labels": (4,)}
    report = check("cross_entropy_terms", cross_entropy, dtype="bfloat16", shapes=shapes)
    assert wrong_tensors(report).keys() == wrong


@pytest.mark.parametrize("factor", [1, 1.05])
def test_the_late_rows_of_causal_attention_count_beside_the_first(factor):
    def attention(q, k, v, *, causal):
        output = F.scaled_dot_product_attention(q, k, v, is_causal=causal)
        return torch.cat([output[:, :, :2048], output[:, :, 2048:] * factor], 2)

    shapes = dict.fromkeys("qkv", (1, 1, 4096, 64))
    options = {"shapes": shapes, "inputs": {"causal": True}, "gradients": False}
    report = check("flash_attention", attention, dtype="bfloat16", **options)
    assert report.slack["out.output"] < 0.05
    steps = [tensor.first_bad_step for tensor in wrong_tensors(report).values()]
    assert steps == ([] if factor == 1 else [pytest.approx(2048, abs=8)])


def stepped_by(optimizer, rate):
    def steps(weight, gradients, *, lr):
        stepper = optimizer([weight], lr=lr * rate)
        for weight.grad in gradients:
            stepper.step()
        return {"weight": weight}

    return steps


@pytest.mark.parametrize(
    ("op", "optimizer", "lr"),
    [
        ("adamw_steps", torch.optim.AdamW, 1e-3),
        ("muon_steps", functools.partial(torch.optim.Muon, weight_decay=0), 0.02),
    ],
)
@pytest.mark.parametrize("rate", [1, 0, 0.8])
def test_an_optimizer_is_judged_by_its_update(op, optimizer, lr, rate):
    shapes = {"weight": (256, 256), "gradients": (3, 256, 256)}
    options = {"shapes": shapes, "inputs": {"lr": lr}, "outputs": ["weight"]}
    report = check(op, stepped_by(optimizer, rate), dtype="bfloat16", **options)
    assert wrong_tensors(report).keys() == (set() if rate == 1 else {"out.weight"}), report
    assert all(t.factor == pytest.approx(rate, abs=0.01) for t in wrong_tensors(report).values())


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("forgets", [False, True])
def test_a_gated_delta_kernel_must_remember_more_than_two_chunks(dtype, forgets):
    def kernel(query, key, value, *, beta, log_decay):
        outputs = []
        for start in range(0, 512, 64):
            window = slice(max(start - 64, 0) if forgets else 0, start + 64)
            q, k, v, b, g = (x[:, :, window].float() for x in (query, key, value, beta, log_decay))
            outputs.append(
                gated_delta.gated_delta_rule(q, k, v, beta=b, log_decay=g)[0][:, :, -64:]
            )
        return torch.cat(outputs, 2).to(query.dtype)

    shapes = dict.fromkeys(("query", "key", "value"), (1, 2, 512, 32))
    shapes |= dict.fromkeys(("beta", "log_decay"), (1, 2, 512))
    options = {"shapes": shapes, "outputs": ["output"], "gradients": False, "repeats": 1}
    wrong = wrong_tensors(check("gated_delta_rule", kernel, dtype=dtype, **options))
    assert [tensor.first_bad_step for tensor in wrong.values()] == [128] * forgets


def test_a_leak_between_documents_is_found_without_an_initial_state():
    def kernel(query, key, value, *, beta, log_decay, initial_state=None, cu_seqlens=None):
        if initial_state is None:
            cu_seqlens = None
        gates = {"beta": beta, "log_decay": log_decay}
        return gated_delta.gated_delta_rule(
            query, key, value, **gates, initial_state=initial_state, cu_seqlens=cu_seqlens
        )[0]

    options = {"outputs": ["output"], "gradients": False, "fail_fast": True}
    report = check("gated_delta_rule", kernel, dtype="float32", **options)
    assert wrong_tensors(report).keys() == {"out.output"}


def in_tf32(x, truncate):
    bits = x.detach().view(torch.int32) + (0 if truncate else 0x1000)
    return x + ((bits & -0x2000).view(torch.float32) - x).detach()


@pytest.mark.parametrize("truncate", [False, True])
def test_tf32_products_pass_as_tf32_alone(truncate):
    def product(a, b, factor=1.0):
        return in_tf32(a, truncate) @ in_tf32(b, truncate) * factor

    shapes = {"a": (64, 2048), "b": (2048, 96)}
    assert check("matmul", product, dtype="tf32", shapes=shapes)
    assert not check("matmul", product, dtype="float32", shapes=shapes)
    assert not check(
        "matmul", functools.partial(product, factor=1.005), dtype="tf32", shapes=shapes
    )
    assert not check(
        "matmul", lambda a, b: (a.bfloat16() @ b.bfloat16()).float(), dtype="tf32", shapes=shapes
    )


def test_the_slack_is_where_faults_begin_to_fail():
    shapes = {"x": (200, 1024), "weight": (1024,)}

    def rows_that_fail(share):
        def norm(x, weight):
            return F.rms_norm(x.double(), [1024], weight.double(), 1e-5) * (1 + share)

        report = check("rms_norm", norm, dtype="bfloat16", shapes=shapes, gradients=False)
        [tensor] = report.cases[0].tensors
        return np.mean((tensor.errors > tensor.budget).any(-1)), report.slack["out.output"]

    _, slack = rows_that_fail(0)
    assert 0.9 <= rows_that_fail(slack * 1.001)[0] < 0.92
    assert rows_that_fail(slack / 2)[0] == 0
