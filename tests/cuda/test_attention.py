"""The paths of attention that the shared workloads do not take."""

from unittest import mock

import numpy as np
import pytest

from ruda_np import ops
from ruda_np.backend import BFLOAT16, FLOAT32, to_host
from ruda_np.reference.evaluation import evaluate
from ruda_np.reference.records import Case
from tests.cuda import workloads
from tests.cuda.support import normal
from tests.cuda.workloads import record_and_case
from tests.support.catalogue_checks import assert_matches_float64

OP = "flash_attention"
BLOCKS = "ruda_np_cuda.kernels._attention_blocks"
FORWARD, STATISTICS, KEYS = "forward", "statistics", "key_gradients"


@pytest.fixture
def launched(backend):
    """Gives attention's launches so far, self-checks aside."""
    from ruda_np_cuda.kernels.attention import family
    from ruda_np_cuda.launch import Launcher

    assert family.is_trusted(backend, BFLOAT16)
    assert family.is_trusted(backend, FLOAT32)
    with mock.patch.object(
        Launcher, "__call__", autospec=True, side_effect=Launcher.__call__
    ) as spy:
        names = lambda: (call.args[0].name for call in spy.call_args_list)  # noqa: E731
        yield lambda: [x.removeprefix("attention_") for x in names() if "attention" in x]


def multiprocessors(count):
    return mock.patch(f"{BLOCKS}.device_attribute", return_value=count)


def check(arguments, dtype="bfloat16"):
    record, _ = record_and_case(OP, "small")
    assert_matches_float64(record, Case("attention", arguments), dtype, device="cuda")


@pytest.mark.parametrize(
    "name", ["heads of 128, grouped", "heads of 256", "masked", "dropout", "dropout, packed"]
)
def test_backward_without_scratch_memory(launched, name):
    with mock.patch(f"{BLOCKS}.SCRATCH_BYTES", 0), multiprocessors(1):
        check(workloads.ATTENTION[name])
    assert launched() == [FORWARD, STATISTICS, KEYS, "replay"]


def test_backward_in_rounds(launched):
    """Three of the four key heads fit, so each of two rounds takes two."""
    with (
        mock.patch(f"{BLOCKS}.SCRATCH_BYTES", 3 * 2 * 128 * 128 * 2),
        multiprocessors(1),
    ):
        check(workloads.attention(70, 70, 8, batch=2, group=2, dropout=0.2, seed=3))
    assert launched() == [FORWARD, STATISTICS, *[KEYS, "query_gradient"] * 2]


@pytest.mark.parametrize(("room", "kernel"), [(2**20, "query_gradient"), (0, "replay")])
def test_a_group_is_cut_up_to_fill_the_card(launched, room, kernel):
    with mock.patch(f"{BLOCKS}.SCRATCH_BYTES", room), multiprocessors(2):
        check(workloads.attention(30, 40, 8, 16, batch=2, group=4, dropout=0.2, seed=3))
    assert launched() == [FORWARD, STATISTICS, KEYS, kernel, "sum_shares", "sum_shares"]


@pytest.mark.parametrize("offset", [0, 1, 63])
def test_a_window_that_lies_across_tiles(offset):
    """A tile of queries then reaches the most tiles of keys that the scratch memory allows for."""
    check(workloads.attention(200, 270, 8, window=3, query_offset=offset))


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize("rise", [0.02, 0.3, 4.0])
def test_scores_that_keep_rising(dtype, rise):
    """By less than forward rescales for, by more, and to sizes that take the careful exp."""
    arguments = workloads.attention(200, 200, 8, scale=1.0)
    arguments["q"][..., 0], arguments["k"][..., 0] = rise, np.arange(200) // 8 * 8
    record, _ = record_and_case(OP, "small")
    inputs = record.arguments(Case("rising", arguments), dtype)
    found = evaluate(record, inputs, device="cuda")
    q, k, v = (inputs[name].astype(np.float64) for name in "qkv")
    scores = np.where(np.tri(200, dtype=bool), q @ k.mT, -np.inf)
    weights = np.exp(scores - scores.max(-1, keepdims=True))
    weights /= weights.sum(-1, keepdims=True)
    ((y,), (grad,)) = found.outputs.values(), found.cotangents.values()
    tolerance = {"atol": 0.03 if dtype == "bfloat16" else 0.005}
    np.testing.assert_allclose(y.astype(np.float64), weights @ v, **tolerance)
    dv = weights.mT @ grad.astype(np.float64)
    np.testing.assert_allclose(found.gradients["v"].astype(np.float64), dv, 0.01, **tolerance)


@pytest.mark.parametrize("scale", [0.0, -0.5])
def test_a_scale_that_is_not_positive(scale):
    check(workloads.attention(20, 20, 8, scale=scale))


def test_dropout_drops_the_same_weights_as_on_the_host(backend):
    """The values are the identity, so the result is the weights."""
    q, v = (
        np.zeros((2, 2, 130, 8), BFLOAT16),
        np.tile(np.eye(130, 136, dtype=BFLOAT16), (2, 2, 1, 1)),
    )
    options = {"causal": True, "window": 70, "dropout": 0.5, "seed": 2**63 + 1, "head_offset": 5}
    found = ops.flash_attention(*map(backend.asarray, (q, q, v)), **options)
    expected = ops.flash_attention(*(x.astype(np.float64) for x in (q, q, v)), **options)
    np.testing.assert_array_equal(to_host(found) != 0, expected != 0)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize(("keys", "kernels"), [(100, ["decode"]), (1100, ["decode", "merge"])])
def test_decoding_reads_a_cache_in_place(backend, launched, dtype, keys, kernels):
    q = backend.asarray(normal(1, 4, 1, 64), dtype)
    stores = [backend.asarray(normal(1, 2, 1200, 64, seed=seed), dtype) for seed in (1, 2)]
    for store in stores:
        store[:, :, keys:] = backend.asarray(np.array(np.nan), dtype)
    k, v = (store[:, :, :keys] for store in stores)
    with mock.patch(f"{BLOCKS}._uploaded", side_effect=AssertionError):
        found = ops.flash_attention(q, k, v, causal=True, query_offset=keys - 1)
    assert launched() == kernels
    expected = ops.flash_attention(*(to_host(x).astype(float) for x in (q, k, v)), causal=False)
    tolerance = 1e-5 if dtype == "float32" else 4e-3
    np.testing.assert_allclose(to_host(found).astype(float), expected, tolerance, tolerance / 100)


def test_only_documents_need_a_table_and_it_is_uploaded_once(backend, launched):
    from ruda_np_cuda.kernels._attention_blocks import _uploaded

    _uploaded.cache_clear()
    check(workloads.attention(20, 30, 8, window=5, query_offset=10))
    assert _uploaded.cache_info().misses == 0
    for _ in range(2):
        check(workloads.attention(20, 20, 8, cu_seqlens=np.array([0, 7, 20])))
    assert _uploaded.cache_info().misses == 1
