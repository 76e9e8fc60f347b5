import numpy as np
import pytest
from threadpoolctl import threadpool_info, threadpool_limits

from ruda_np_cpu.runtime import parallel
from ruda_np_cpu.runtime.blas import SINGLE_THREADED_BLAS, _libraries, gemm
from tests.support.compare import assert_close


@parallel(blas=True)
def products(start, stop, c, gram, a, b):
    for i in range(start, stop):
        gemm(c[i], a, b, 2.0, 1.0)
        gemm(c[i], a, b.T.copy().T, 1.0, 1.0)
        gemm(gram[i, 0], a, a.T, 1.0, 0.0)
        gemm(gram[i, 1], b.T, b, 1.0, 0.0)


@pytest.mark.parametrize(("size", "depth"), [(9, 5), (1, 5), (9, 1)])
def test_blas_takes_leading_dimensions_and_transposes(size, depth):
    storage = np.random.default_rng(0).normal(size=(2, 12, 12))
    a, b = storage[0, :size, :depth], storage[1, :depth, :size]
    c, gram = np.ones((2, size, size)), np.zeros((2, 2, size, size))
    products.run(2, 1 << 20, c, gram, a, b)
    assert_close(c, [1 + 3 * a @ b] * 2, 1e-14)
    assert_close(gram, [[a @ a.T, b.T @ b]] * 2, 1e-14)


def test_the_users_blas_threads_are_limited_only_inside_our_calls():
    libraries = _libraries()
    with threadpool_limits(2, "blas"):
        before = threadpool_info()
        with SINGLE_THREADED_BLAS, SINGLE_THREADED_BLAS:
            assert {library.get_num_threads() for library in libraries} == {1}
        assert threadpool_info() == before
