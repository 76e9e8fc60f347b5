"""A block fuses its residual sums with its norms, unless somebody could tell."""

import dataclasses

import numpy as np
import pytest

import ruda_np as rn
from ruda_np import distributed as dist
from ruda_np import models, nn, ops
from tests.models.support import IDS, LLAMA, gradients
from tests.support.compare import assert_all_close


def build(norm="rms", dtype="float64"):
    rn.manual_seed(0)
    return models.Decoder(dataclasses.replace(LLAMA, norm=norm), dtype=dtype).eval()


@pytest.fixture
def fused(monkeypatch):
    """The branch of each fused call."""
    branches = []

    def watch(name):
        op = getattr(ops, name)

        def watched(x, branch, *arguments, **options):
            branches.append(branch)
            return op(x, branch, *arguments, **options)

        monkeypatch.setattr(ops, name, watched)

    watch("add_rms_norm")
    watch("add_layer_norm")
    return branches


@pytest.mark.parametrize("norm", ["rms", "zero_centered_rms", "layer"])
@pytest.mark.parametrize(("dtype", "tolerance"), [("float64", 1e-12), ("float32", 1e-5)])
def test_wrapped_norms_see_their_calls_and_give_the_same(fused, norm, dtype, tolerance):
    model, seen = build(norm, dtype), []
    found = gradients(model, lambda: model(IDS, labels=IDS).mean())
    assert [branch is None for branch in fused] == [True, False] * 2
    for block in model.blocks:
        for layer in (block.input_layernorm, block.post_attention_layernorm):
            layer.wrap_calls(lambda call, x: seen.append(x) or call(x))
    expected = gradients(model, lambda: model(IDS, labels=IDS).mean())
    assert len(fused) == len(seen) == 4
    assert_all_close(found, expected, tolerance)


@pytest.mark.parametrize("options", [{}, {"compute_dtype": "bfloat16"}])
def test_a_sharded_model_fuses_too(fused, options):
    dist.fully_shard(build(dtype="float32"), dist.world(), **options)(IDS)
    assert len(fused) == 4


def test_a_norm_with_its_own_compute_dtype_does_not_round_the_residual(fused):
    model = build(dtype="float32")
    dist.fully_shard(model.blocks[0].input_layernorm, dist.world(), compute_dtype="bfloat16")
    model(IDS)
    assert len(fused) == 3


class Silent(nn.RMSNorm):
    def forward(self, x):
        return x * 0


@pytest.mark.parametrize("how", ["subclass", "instance", "class"])
def test_a_changed_forward_is_called(monkeypatch, how):
    model = build()
    block, x = model.blocks[0], rn.tensor(np.ones((1, 2, 12)))
    for name in ("input_layernorm", "post_attention_layernorm"):
        if how == "subclass":
            setattr(block, name, Silent(12))
        elif how == "instance":
            getattr(block, name).forward = lambda x: x * 0
        else:
            monkeypatch.setattr(nn.RMSNorm, "forward", Silent.forward)
    np.testing.assert_array_equal(block(x, None, None), x)


def test_a_branch_may_broadcast_and_a_norm_may_lack_a_weight():
    block, x = build().blocks[0], rn.tensor(np.ones((1, 2, 12)))
    block.input_layernorm = nn.RMSNorm(12, elementwise_affine=False)
    block.self_attn.forward = lambda *_, **__: rn.tensor(np.ones(12))
    block.mlp.forward = lambda x: x * 0
    np.testing.assert_array_equal(block(x, None, None), x + 1)


@pytest.mark.parametrize("backend", ["reference", "cpu"])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_the_forward_has_the_bits_of_a_sum_and_a_norm(backend, dtype):
    x, branch = np.random.default_rng(0).normal(size=(2, 300, 131)).astype(dtype)
    with rn.use_backend(backend):
        total, normalized = ops.add_rms_norm(x, branch, x[0])
        np.testing.assert_array_equal(total, ops.add(x, branch), strict=True)
        np.testing.assert_array_equal(normalized, ops.rms_norm(total, x[0]), strict=True)


@pytest.mark.parametrize("backend", ["reference", "cpu"])
def test_the_residual_gradient_of_halves_is_not_rounded(backend):
    x = rn.Parameter(np.ones((1, 4), rn.bfloat16))
    x.grad_dtype = "float32"
    with rn.use_backend(backend), rn.Tape() as tape:
        total, normalized = ops.add_rms_norm(x, x.detach(), np.ones(4, rn.bfloat16))
        tape.backward(total * 256 + total + normalized * 0, np.ones((1, 4)))
    assert (x.grad == 257).all()
