"""Losses give on the GPU what they give on the CPU."""

import math
from unittest import mock

import numpy as np
import pytest

import ruda_np as rn
from ruda_np import distributed as dist
from ruda_np import losses, ops
from tests.cuda.support import assert_same_on_both_devices, normal, with_gradients

LABELS = np.array([[3, -100, 0], [10, 7, 7]])
VISIBLE = np.array([[True, True, False], [True, True, True]])
TOLERANCES = {"float64": 1e-12, "float32": 1e-5, "float16": 2.0**-8, "bfloat16": 2.0**-5}


def padded(width):
    return losses.VocabParallelLossLayout([width], width - 3)


def on_device_of(x, array):
    return rn.tensor(array, device=x.device)


# Each takes two arrays [2, 3, width].
LOSSES = {
    "hard labels": lambda x, _: losses.CrossEntropyLoss().forward_token_terms(x, LABELS, VISIBLE),
    "labels on the device": lambda x, _: losses.CrossEntropyLoss().forward_token_terms(
        x, on_device_of(x, LABELS), on_device_of(x, VISIBLE)
    ),
    "smoothed and weighted": lambda x, _: losses.CrossEntropyLoss(
        0.1, class_weights=np.linspace(0.5, 2, x.shape[-1])
    ).forward_token_terms(x, LABELS),
    "probabilities": lambda x, _: losses.CrossEntropyLoss(logits=False).forward_token_terms(
        ops.sigmoid(x), LABELS
    ),
    "soft labels": lambda x, t: losses.CrossEntropyLoss(0.1).forward_soft_token_terms(
        x, ops.softmax(t), VISIBLE
    ),
    "padded vocabulary": lambda x, _: losses.VocabParallelCrossEntropy(
        padded(x.shape[-1]), 0.1
    ).forward_token_terms(x, LABELS, dist.world()),
    "KL": lambda x, t: losses.KLDivLoss().forward_token_terms(x, ops.sigmoid(t), VISIBLE),
    "KL of logits": lambda x, t: losses.KLDivLoss().forward_token_logits_terms(x, ops.sigmoid(t)),
    "KL of logarithms": lambda x, t: losses.KLDivLoss(True).forward_sharded_token_logits_terms(
        x, t, padded(x.shape[-1]), dist.world(), VISIBLE
    ),
}


def compare(loss, shapes, dtype):
    def run(device):
        leaves = {
            f"input {i}": rn.tensor(
                normal(*shape, seed=i), dtype=dtype, device=device, requires_grad=True
            )
            for i, shape in enumerate(shapes)
        }

        def compute():
            terms = loss(*leaves.values())
            return terms.values, terms.mean(), terms.global_mean(dist.world())

        return with_gradients(compute, leaves)

    assert_same_on_both_devices(run, TOLERANCES[dtype])


@pytest.mark.parametrize("dtype", TOLERANCES)
@pytest.mark.parametrize("width", [15, 2056], ids=["odd", "several warps of vectors"])
@pytest.mark.parametrize("name", LOSSES)
def test_loss(name, width, dtype):
    compare(LOSSES[name], [(2, 3, width)] * 2, dtype)


@pytest.mark.parametrize("dtype", TOLERANCES)
def test_linear_cross_entropy(dtype):
    def loss(hidden, weight, bias):
        options = {"bias": bias, "label_smoothing": 0.1, "token_chunk_size": 2}
        return losses.linear_cross_entropy(hidden, weight, LABELS, **options)

    compare(loss, [(2, 3, 4), (16, 4), (16,)], dtype)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("layout", ["out_in", "in_out"])
@pytest.mark.parametrize(
    ("width", "real", "has_bias"),
    [(16, 16, False), (13, 13, True), (2051, 2051, False), (80, 77, True), (140, 11, False)],
)
def test_a_head_of_any_vocabulary(width, real, has_bias, layout, dtype):
    """Rows of NaN pad it in the layout, and the GPU pads it further for its products."""

    def loss(hidden, weight, bias):
        padding = np.where(np.arange(width) < real, 0, np.nan)
        padding = padding[:, None] if layout == "out_in" else padding
        return losses.linear_cross_entropy(
            hidden,
            weight + rn.tensor(padding, dtype=dtype, device=weight.device),
            LABELS,
            bias=bias if has_bias else None,
            token_chunk_size=2,
            weight_layout=layout,
            layout=losses.VocabParallelLossLayout([width], real),
            comm=dist.world(),
        )

    compare(loss, [(2, 3, 4), (width, 4) if layout == "out_in" else (4, width), (width,)], dtype)


def test_a_head_gives_cublas_only_sizes_for_the_tensor_cores(backend):
    hidden, weight = (
        rn.tensor(normal(*shape), dtype="bfloat16", device="cuda", requires_grad=True)
        for shape in ((2, 3, 8), (13, 8))
    )
    with mock.patch.object(backend, "matmul", wraps=backend.matmul) as spy, rn.Tape():
        losses.linear_cross_entropy(hidden, weight, LABELS)
    arrays = [x for call in spy.call_args_list for x in (*call.args, call.kwargs["out"])]
    assert len(arrays) == 9
    assert {max(x.strides) % 16 for x in arrays} == {0}


@pytest.mark.parametrize("dtype", TOLERANCES)
@pytest.mark.parametrize("divergence", ["forward_kl", "reverse_kl", "jsd"])
def test_linear_distillation(divergence, dtype):
    def loss(*arrays):
        options = {"divergence": divergence, "temperature": 2.0, "visible": VISIBLE}
        with pytest.warns(rn.GradientWarning, match="as a constant"):
            return losses.linear_distillation(
                *arrays, **options, layout=padded(16), comm=dist.world()
            )

    compare(loss, [(2, 3, 4), (16, 4), (2, 3, 5), (16, 5)], dtype)


def test_a_class_that_neither_side_allows_adds_nothing():
    student = rn.tensor(
        [[0, math.log(3), -math.inf]], dtype="float32", device="cuda", requires_grad=True
    )
    teacher = rn.tensor([[0.5, 0.5, 0]], dtype="float32", device="cuda")
    with rn.Tape() as tape:
        loss = losses.KLDivLoss().forward_logits_terms(student, teacher).mean()
    tape.backward(loss)
    assert loss.item() == pytest.approx(0.5 * math.log(4 / 3), rel=1e-6)
    np.testing.assert_allclose(student.grad.get(), [[-0.25, 0.25, 0]], atol=1e-6)


def test_extreme_logits():
    logits = normal(4, 2056) * 1e4
    logits[0, :2000], logits[1, 5], logits[2, 7] = -np.inf, np.nan, np.inf

    def run(device):
        x = rn.tensor(logits, dtype="float32", device=device, requires_grad=True)
        loss = losses.CrossEntropyLoss()
        return with_gradients(lambda: loss.forward_terms(x, [2001, 0, -100, 9]).values, {"x": x})

    assert_same_on_both_devices(run, 1e-6)
