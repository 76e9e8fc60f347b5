"""Sinks, soft caps and the log-sum-exp, as FlexAttention, gpt-oss and Gemma 2 have them."""

import math
from types import SimpleNamespace

import pytest
import torch
from torch.nn.attention.flex_attention import AuxRequest, flex_attention
from transformers.models.gemma2 import modeling_gemma2 as gemma2
from transformers.models.gpt_oss import modeling_gpt_oss as gpt_oss

from ruda_np import reference


def _eager(model, q, k, v, scale, causal, sinks=None, **options):
    module = SimpleNamespace(
        num_key_value_groups=q.shape[1] // k.shape[1], sinks=sinks, training=False
    )
    mask = torch.full((q.shape[2], k.shape[2]), -math.inf).triu(1).to(q) if causal else None
    scale = q.shape[-1] ** -0.5 if scale is None else scale
    output, _ = model.eager_attention_forward(module, q, k, v, mask, scaling=scale, **options)
    return output.transpose(1, 2)


def gpt_oss_attention(q, k, v, scale=None, *, causal, sinks):
    return _eager(gpt_oss, q, k, v, scale, causal, sinks)


def gemma2_attention(q, k, v, scale=None, *, causal, soft_cap):
    return _eager(gemma2, q, k, v, scale, causal, softcap=soft_cap)


def assert_all_pass(kernel, dtype, cases, **options):
    report = reference.check(
        "attention", kernel, framework="torch", dtype=dtype, cases=cases, **options
    )
    assert report.passed, report
    assert all(case.tensors for case in report.cases), report


@pytest.mark.parametrize("dtype", ["float64", "float32"])
def test_sinks_are_gpt_osss(dtype):
    cases = ["sinks", "sinks_full", "sinks_grouped", "huge_sink", "sink_turned_off"]
    assert_all_pass(gpt_oss_attention, dtype, cases, outputs=["output"])


def test_the_cap_is_gemma_2s():
    cases = ["soft_cap", "soft_cap_full", "soft_cap_of_50"]
    assert_all_pass(gemma2_attention, "float32", cases, outputs=["output"])


@pytest.mark.filterwarnings("ignore:flex_attention called without")
def test_the_log_sum_exp_is_flex_attentions_also_where_a_query_sees_nothing():
    def flex(q, k, v, scale=None, *, causal, key_mask=None, soft_cap=None):
        def modified(score, batch, head, query, key):
            score = score if soft_cap is None else soft_cap * torch.tanh(score / soft_cap)
            visible = key <= query if key_mask is None else (key <= query) & key_mask[batch, key]
            return torch.where(visible, score, -math.inf)

        wanted = AuxRequest(lse=True)
        output, more = flex_attention(q, k, v, modified, enable_gqa=True, return_aux=wanted)
        return output, more.lse

    # On the CPU it has no backward pass.
    assert_all_pass(flex, "float32", ["left_padding", "soft_cap_padding"], gradients=False)
