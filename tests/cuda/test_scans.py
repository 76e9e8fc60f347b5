"""What is particular to the chunked scans: long sequences cut into stretches, and few launches."""

from unittest import mock

import numpy as np
import pytest

import ruda_np as rn
from ruda_np import ops
from ruda_np.backend import BFLOAT16, FLOAT32, to_host
from ruda_np.reference import catalogue
from ruda_np.reference.evaluation import evaluate, widened
from ruda_np.reference.records import Case
from ruda_np_cuda.kernels import _scans
from tests.cuda import workloads
from tests.cuda.workloads import delta, kda, mamba, with_channels, with_decays
from tests.support.catalogue_checks import assert_matches_float64

DELTA, SISO, MIMO = "chunk_gated_delta_rule", "mamba3_siso", "mamba3_mimo"
DOCUMENTS = np.array([0, 0, 330, 331, 400, 400, 656])


def writing_little(arguments):
    return {**arguments, "beta": arguments["beta"] / 20}


def remembering(arguments):
    """No decay, and so little writing that the initial state reaches the last token."""
    return writing_little(with_decays(arguments, 0.0))


LONG = {
    "delta": (DELTA, 1, remembering(delta(330, 72, 72, l2norm=True))),
    "delta, a batch": (DELTA, 2, remembering(delta(390, 16, 8, batch=2, initial_state=None))),
    "delta, packed": (DELTA, 1, remembering(delta(656, 16, 8, group=2, cu_seqlens=DOCUMENTS))),
    "delta, two stretches": (DELTA, 2, remembering(delta(256, 16, 8))),
    "delta, erased": (DELTA, 1, with_decays(remembering(delta(330, 16, 8)), -np.inf, [150])),
    "delta, growing": (DELTA, 1, with_decays(remembering(delta(330, 16, 8)), 0.005)),
    "KDA": (DELTA, 1, with_channels(writing_little(kda(330, 72, 16)), 0, -0.002, -1, 0.005)),
    "KDA, packed": (DELTA, 2, remembering(kda(656, 16, 8, group=2, cu_seqlens=DOCUMENTS))),
    "siso, packed": (SISO, 1, mamba(656, 16, 8, 4, cu_seqlens=DOCUMENTS, steepest=-0.005)),
    "mimo": (MIMO, 2, mamba(110, 72, 72, 8, rank=4, heads=1, steepest=-0.01)),
}


def check(op, arguments, dtype):
    assert_matches_float64(catalogue.all_records()[op], Case(op, arguments), dtype, device="cuda")


def multiprocessors(count):
    return mock.patch.object(_scans, "device_attribute", return_value=count)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize("name", LONG)
def test_stretches_with_long_memory_match_float64(name, dtype):
    op, chunks, arguments = LONG[name]
    with _scans.stretches_of(chunks):
        check(op, arguments, dtype)


def test_a_state_that_nothing_writes_to_crosses_the_stretches_unrounded(backend):
    arguments = with_decays(delta(330, 16, 8, beta=np.zeros((1, 1, 330))), 0.0)
    state = arguments.pop("initial_state").astype(FLOAT32)
    arguments = {name: backend.asarray(x, BFLOAT16) for name, x in arguments.items()}
    with _scans.stretches_of(1):
        found = ops.chunk_gated_delta_rule(**arguments, initial_state=backend.asarray(state))
    np.testing.assert_array_equal(to_host(found.final_state), state)


@pytest.mark.parametrize(
    ("longest", "total", "blocks", "expected"),
    [
        (32, 128, 32, None),  # the batch fills the card
        (128, 128, 64, None),  # two stretches would take longer than one
        (128, 128, 32, 32),
        (128, 256, 8, 16),
        (512, 512, 1, 24),  # no more stretches than chunks in each
        (16, 16, 2, None),  # too short to pay for the launches
        (100, 2000, 8, None),  # the other documents keep the card busy
        (512, 512, 256, None),
    ],
)
def test_a_sequence_is_cut_only_where_the_card_would_wait(longest, total, blocks, expected):
    with multiprocessors(132):
        assert _scans.stretch_chunks(longest, total, blocks) == expected


def test_a_long_sequence_with_one_head_is_cut(launched):
    with multiprocessors(132):
        check(DELTA, remembering(delta(1600, 8, 8)), "bfloat16")
    assert [name for name in launched() if name.startswith("chunk")] == [
        name
        for direction in ("forward", "backward")
        for name in (f"chunk_summaries_{direction}", "chunk_fold", f"chunk_scan_{direction}")
    ]


def kda_decay_gradients(arguments):
    """[T, K] in bfloat16, and from float64."""
    record = catalogue.all_records()[DELTA]
    rounded = record.arguments(Case(DELTA, arguments), BFLOAT16)
    found = evaluate(record, rounded, device="cuda")
    with rn.use_backend("portable"):
        exact = evaluate(record, widened(rounded), widened(found.cotangents))
    return found.gradients["log_decay"][0, 0], exact.gradients["log_decay"][0, 0]


def test_each_channel_of_kdas_decay_gradient_keeps_its_own_digits():
    """Those of the steepest channels are 10⁻¹⁷ of the others."""
    arguments = kda(150, 16, 64)
    arguments["log_decay"] -= np.resize([0, 1, 10, 40], 16)
    found, exact = kda_decay_gradients(arguments)
    assert (np.linalg.norm(found - exact, axis=0) < 0.01 * np.linalg.norm(exact, axis=0)).all()


def test_a_kda_gate_that_erases_has_no_gradient_at_any_place_in_a_chunk():
    arguments = kda(128, 64, 16)
    tokens, channels = np.arange(128), np.arange(128) % 64
    arguments["log_decay"][0, 0, tokens, channels] = -np.inf
    found, exact = kda_decay_gradients(arguments)
    assert not found[tokens, channels].any()
    assert np.linalg.norm(found - exact) < 0.01 * np.linalg.norm(exact)


def test_kdas_log_decay_may_lie_at_any_address(backend):
    arguments = kda(20, 16, 16, initial_state=None)
    log_decay = backend.asarray(arguments.pop("log_decay"), FLOAT32)
    given = {name: backend.asarray(x, BFLOAT16) for name, x in arguments.items() if x is not None}
    shifted = backend.empty((1, 1, 20, 17), FLOAT32)[..., 1:]
    shifted[...] = log_decay

    def results(g):
        output, pullback = rn.vjp(lambda g: ops.chunk_gated_delta_rule(**given, log_decay=g)[0], g)
        return [to_host(x) for x in (output, *pullback(output))]

    np.testing.assert_equal(results(shifted), results(log_decay))


def test_the_angles_gradient_does_not_gather_the_errors_of_all_later_tokens():
    """With a memory of a few tokens it is no larger at the start of a sequence than at the end."""
    arguments = mamba(4000, 8, 8, 4, heads=1, steepest=-1.0, state=None, return_state=False)
    check(SISO, arguments, "bfloat16")


@pytest.mark.parametrize(
    ("tokens", "backward", "kernels"),
    [(70, True, "prepare scan_forward scan_backward gradients"), (1, False, "step")],
)
@pytest.mark.parametrize("workload", [delta, kda])
def test_a_layers_call_needs_no_casts_or_norms(
    backend, launched, workload, tokens, backward, kernels
):
    arguments = workload(tokens, 16, 16, batch=2, heads=2)
    wide = {name: backend.asarray(arguments.pop(name), FLOAT32) for name in list(arguments)[4:]}
    halves = [backend.asarray(x, BFLOAT16) for x in arguments.values()]

    def rule(query, key, value, beta):
        return ops.chunk_gated_delta_rule(query, key, value, beta=beta, l2norm=True, **wide).output

    _, pullback = rn.vjp(rule, *halves)
    if backward:
        pullback(halves[2])
    scans = [name for name in launched() if name.startswith(("gated_delta", "chunk", "keys"))]
    for found, expected in zip(scans, kernels.split(), strict=True):
        assert found.endswith(expected)


@pytest.mark.parametrize(("op", "name"), [(SISO, "the usual sizes"), (MIMO, "small")])
def test_mamba_runs_on_the_tiles(launched, op, name):
    assert_matches_float64(*workloads.record_and_case(op, name), "bfloat16", device="cuda")
    assert {"chunk_scan_forward", "chunk_scan_backward", "mamba3_gradients"} <= set(launched())


def test_a_step_takes_a_state_at_any_address(backend):
    arguments = {name: backend.asarray(x, FLOAT32) for name, x in delta(1, 16, 16).items()}
    expected = ops.gated_delta_rule(**arguments)
    shifted = backend.empty((257,), FLOAT32)[1:].reshape(1, 1, 16, 16)
    shifted[...] = arguments["initial_state"]
    found = ops.gated_delta_rule(**{**arguments, "initial_state": shifted})
    np.testing.assert_array_equal(to_host(found.final_state), to_host(expected.final_state))
