"""Every op's whole sweep passes our CPU kernels, and PyTorch's and JAX's where they are right.

It also catches the faults that the checker was tuned on, which share its costly answers here.
"""

import pytest
from transformers.models.qwen3_next import modeling_qwen3_next as qwen

from ruda_np import reference
from tests.peers.equivalents import comparable_cases
from tests.peers.faults import tuning_1, tuning_2
from tests.peers.faults.planting import missed, must_be_caught
from tests.peers.honest import JAX_OPS, check_pytorch, head_major, jax_attention
from tests.support.checker import check_ours, shared_answers

DTYPES = ["float32", "bfloat16"]

# What docs/peers.md lists. In bfloat16, these tensors; widened to float32, the ops must pass.
SUMMED_IN_BFLOAT16 = {
    "layer_norm": {"grad.weight", "grad.bias"},
    "channel_norm": {"grad.weight", "grad.bias"},
    "embedding": {"grad.weight"},
    "short_conv": {"grad.weight", "grad.bias"},  # Its form here calls F.conv1d for each document.
    "rnn_scan": {"grad.weight_hh", "grad.bias_hh"},
}
GATES_IN_BFLOAT16 = {"gru_cell", "gru_scan", "lstm_scan"}
# In any dtype, the cases with this word in their names.
WRONG_CASES = {
    "kl_terms": "zero_targets",
    "kl_logits_terms": "zero_targets",
    "group_norm": "no_weight",
}
# The PyTorch forms of these go token by token, and channel by channel.
SLOW = {op: {"tokens": range(1, 66)} for op in ("mamba3_siso", "mamba3_mimo")}


def unexplained(record, report):
    different = {case.name for case in record.cases} - {c.name for c in comparable_cases(record)}
    failures = (case for case in report.failures if case.case not in different)
    return [case for case in failures if WRONG_CASES.get(record.name) not in case.case.split(",")]


@pytest.mark.parametrize("dtype", DTYPES)
def test_ours_and_pytorchs_and_planted_faults(record, dtype):
    with shared_answers():
        report = check_ours(record, dtype)
        assert report.passed, report
        faults = [f for f in (*tuning_1.FAULTS, *tuning_2.FAULTS) if f.op == record.name]
        assert [f.name for f in missed(faults, dtype) if must_be_caught(f, dtype)] == []
        options = {"limits": SLOW.get(record.name), "repeats": 1}
        is_lossy = dtype == "bfloat16" and record.name in {*SUMMED_IN_BFLOAT16, *GATES_IN_BFLOAT16}
        report = check_pytorch(record, dtype, widen=is_lossy, **options)
        assert unexplained(record, report) == report.doubts == [], report
        if is_lossy and record.name in SUMMED_IN_BFLOAT16:
            report = check_pytorch(record, dtype, **options)
            wrong = {t.key for case in report.cases for t in case.tensors if not t.passed}
            assert wrong <= SUMMED_IN_BFLOAT16[record.name], report


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("op", "function"), [*JAX_OPS.items(), ("flash_attention", jax_attention)])
def test_jax(op, function, dtype):
    reference.assert_matches(op, function, framework="jax", dtype=dtype, repeats=1, save=False)


@pytest.mark.parametrize("dtype", DTYPES)
def test_the_chunked_rule_of_transformers(dtype):
    kernel = head_major(qwen.torch_chunk_gated_delta_rule)
    options = {"framework": "torch", "dtype": dtype, "repeats": 1, "save": False}
    report = reference.check("chunk_gated_delta_rule", kernel, **options)
    kinds = {case.case.rpartition(",")[2] for case in report.failures}
    assert kinds <= {"one_huge_gate", "huge_gates", "erased_state"}, report
    assert not report.doubts
