"""The catalogue's cases on the CPU backend, with every tuned form taken and every kernel split."""

import numpy as np
import pytest

import ruda_np_cpu
from ruda_np.backend import BFLOAT16, FLOAT32, get_backend
from ruda_np.backend.portable import embedding, gated_delta, invariants, newton_schulz, sums
from ruda_np.reference import catalogue
from ruda_np_cpu.runtime import parallel
from ruda_np_cpu.runtime.launch import RangeKernel
from tests.cpu.pieces import in_pieces, name_of
from tests.cpu.support import UNITS, matrix_unit
from tests.support.catalogue_checks import assert_matches_float64, strided
from tests.support.compare import assert_close
from tests.support.differentiate import normals
from tests.support.tuned import instances_in, replaced_kernels, tuned_calls

CPU, PORTABLE = get_backend("cpu"), get_backend("portable")


def beyond_the_catalogue(backend):
    """Gradients that arrive twice, several matrices for Newton-Schulz, decoding, and exact mode."""
    shapes = (9, 300), (9, 300), (3, 5, 7)
    table, rows, matrices = (array.astype(BFLOAT16) for array in normals(*shapes))
    embedding.add_rows_into(backend, table, rows, np.array([8, 0, 3, 3, 1, 8, 5, 6, 3]))
    newton_schulz.orthogonalize_in_place(backend, matrices, ((1.5, -0.5, 0.1),), 1e-7, False)
    results = [table, sums.wide_sum(backend, table, rows), matrices]
    x, weight = (array.astype(BFLOAT16) for array in normals((5, 30), (200, 30)))
    results.append(backend.matmul(x, weight.T))
    q, k, v, state = normals((2, 2, 1, 19), (2, 2, 1, 19), (2, 4, 1, 21), (2, 4, 19, 21))
    for gates in normals((2, 4, 1), (2, 4, 1, 19)):
        arrays = q, k, v, np.full((2, 4, 1), 0.7), -abs(gates), state
        inputs = gated_delta.Inputs(*(array.astype(FLOAT32) for array in arrays))
        options = gated_delta.Options(0.3, True, None, None, recurrent=False)
        results += gated_delta.scan_forward(backend, inputs, options, False)[:2]
    return results + exact_reductions(backend)


def exact_reductions(backend):
    flat = np.minimum(*normals((9000,)), -0.0).astype(FLOAT32)
    invariants.unsign_zeros(backend, flat)
    peak = invariants.largest_magnitude(backend, flat)
    total = invariants.fixed_point_sum(backend, flat, 20, True)
    mark = invariants.position_hash(backend, flat, np.array([[0, 7, flat.size]]))
    return [np.array(number, float) for number in (peak, total, mark)]


# One test, so that it knows what all the cases reach under pytest-xdist too. With no kernels in the
# cache, it compiles them all.
@pytest.mark.timeout(1800)
def test_every_tuned_form_runs_and_every_kernel_is_right_in_pieces(pytestconfig):
    chosen = pytestconfig.getoption("family")
    families = map(catalogue.family_records, chosen or catalogue.families())
    cases = [(record, case) for family in families for record in family for case in record.cases]
    with matrix_unit(UNITS[0]), in_pieces() as split, tuned_calls(CPU) as ran:
        for record, case in cases:
            for dtype, layout in (FLOAT32, strided), (BFLOAT16, np.asarray):
                try:
                    assert_matches_float64(record, case, dtype, layout=layout)
                except AssertionError as error:
                    error.add_note(f"In {record.name}, {case.name}, {dtype}")
                    raise
        for pair in zip(beyond_the_catalogue(CPU), beyond_the_catalogue(PORTABLE), strict=True):
            assert_close(*pair, 2.0**-7)

    if not chosen:
        kernels = {name_of(kernel) for kernel in instances_in(ruda_np_cpu, RangeKernel)}
        assert sorted(split) == sorted(kernels), "add a case that gives the kernel several items"
        assert sorted(ran) == sorted(replaced_kernels(CPU)), "add a case that the form covers"


SOUND, SHARED_SUM, ONE_TOO_MANY, FROM_ZERO, NEIGHBOUR = range(5)


@parallel
def doubled(start, stop, x, out, total, fault):
    """Every fault leaves the results right on one thread."""
    for i in range(start, min(stop + 1, len(x)) if fault == ONE_TOO_MANY else stop):
        if fault == SHARED_SUM:
            total[0] += x[i]
        if fault == NEIGHBOUR and i:
            out[i] = out[i - 1] + 2 * (x[i] - x[i - 1])
        else:
            out[i] = 2 * x[i - start if fault == FROM_ZERO else i]


def check_doubled(fault):
    x, out = np.arange(1.0, 24.0), np.zeros(23)
    doubled.run(len(x), 1, x, out, np.zeros(1), fault)
    np.testing.assert_array_equal(out, 2 * x)


@pytest.mark.parametrize("fault", [SHARED_SUM, ONE_TOO_MANY, FROM_ZERO, NEIGHBOUR])
def test_a_planted_fault_is_found_and_its_kernel_named(fault):
    check_doubled(fault)
    with in_pieces() as split:
        check_doubled(SOUND)
    assert split == {name_of(doubled)}
    with pytest.raises(AssertionError, match=name_of(doubled)), in_pieces():
        check_doubled(fault)
