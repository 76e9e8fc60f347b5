"""cuBLAS's two factors, and the plans that are kept from one product to the next."""

from unittest import mock

import numpy as np
import pytest

from ruda_np.backend import BFLOAT16, FLOAT32, FLOAT64, to_host
from tests.cuda.support import emulated_only, normal
from tests.support.compare import assert_close


@pytest.mark.parametrize(
    ("dtype", "tolerance"), [(FLOAT64, 1e-14), (FLOAT32, 1e-6), (BFLOAT16, 2.0**-8)], ids=str
)
@pytest.mark.parametrize(("depth", "step"), [(4, 1), (4, 2), (0, 1)])
def test_both_factors_apply_before_the_one_rounding(backend, depth, step, dtype, tolerance):
    shapes = (2, 3, depth), (2, depth, 5), (2, 3, 5 * step)
    hosts = [normal(*shape).astype(dtype).astype(FLOAT64) for shape in shapes]
    for alpha, beta in (0.3, -1.7), (-2.1, 0.0):
        a, b, out = (backend.asarray(x, dtype) for x in hosts)
        backend._products.gemm(alpha, a, b, beta, out[..., ::step], False)
        expected = alpha * hosts[0] @ hosts[1] + beta * hosts[2][..., ::step]
        assert_close(to_host(out)[..., ::step], expected, tolerance)


def test_a_plan_serves_other_arrays_only_if_they_lie_alike(backend):
    host = normal(3, 4, 4).astype(FLOAT32)
    x = backend.asarray(host)
    for i, j in (0, 1), (1, 2), (2, 0):
        assert_close(to_host(backend.matmul(x[i], x[j])), host[i] @ host[j], 1e-6)
        assert_close(to_host(backend.matmul(x[i].T, x[j])), host[i].T @ host[j], 1e-6)
        with pytest.raises(TypeError, match="float32 and int32"):
            backend.matmul(x[i], x[j].view(np.int32))


@emulated_only
@pytest.mark.parametrize("tokens", [slice(None), slice(-1, None)], ids=["all", "the last"])
def test_a_batch_times_one_matrix_is_one_product(backend, tokens):
    from tests.cuda.stand_in import cublas

    x, weight = normal(3, 4, 5)[:, tokens], normal(6, 5)
    with mock.patch.object(cublas, "gemmEx", wraps=cublas.gemmEx) as gemm:
        found = backend.matmul(
            backend.asarray(normal(3, 4, 5))[:, tokens], backend.asarray(weight).T
        )
    assert gemm.call_count == 1
    assert_close(to_host(found), x @ weight.T, 1e-14)
