import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ruda_np.backend import BFLOAT16, FLOAT32, FLOAT64, FLOAT_DTYPES, get_backend, work_dtype
from ruda_np_cpu.matmul import matmul
from tests.cpu.support import output_of, start_python, threads
from tests.support.compare import assert_close

CPU = get_backend("cpu")
ONE_ROUNDING = {"float64": 1e-14, "float32": 2e-6, "float16": 2.0**-11 + 2e-6, "bfloat16": 2.0**-8}
LAYOUTS = {
    "rows": np.ascontiguousarray,
    "columns": lambda x: np.ascontiguousarray(x.mT).mT,
    "padded": lambda x: np.concatenate([x, x], axis=-1)[..., : x.shape[-1]],
    "reversed": lambda x: x[..., ::-1, :].copy()[..., ::-1, :],
    "scattered": lambda x: np.stack([x, x], axis=-1)[..., 0],
}
SIZES = st.sampled_from([1, 2, 5, 7, 16, 33, 49, 64, 130, 259, 594])
BATCHES = st.sampled_from(
    [((), ()), ((), ()), ((3,), ()), ((), (2,)), ((2, 1), (3,)), ((2, 1, 2), (2, 2, 1))]
)


@settings(max_examples=150)
@given(
    st.tuples(SIZES, SIZES, SIZES),
    BATCHES,
    st.sampled_from(FLOAT_DTYPES),
    st.tuples(*[st.sampled_from(list(LAYOUTS))] * 3),
    st.sampled_from(["new", "wide", "into", "accumulate"]),
    st.sampled_from([1, 2, 3]),
)
def test_matches_float64(sizes, batches, dtype, layouts, mode, thread_count):
    (m, k, n), rng = (
        (size % 100 for size in sizes) if any(batches) else sizes,
        np.random.default_rng(0),
    )
    shapes = (*batches[0], m, k), (*batches[1], k, n), (*np.broadcast_shapes(*batches), m, n)
    a, b, out = (
        LAYOUTS[layout](rng.uniform(-0.5, 1, shape).astype(dtype))
        for layout, shape in zip(layouts, shapes, strict=True)
    )
    expected = a.astype(FLOAT64) @ b.astype(FLOAT64)
    if mode == "accumulate":
        expected += out.astype(FLOAT64)
    else:
        out[...] = np.nan
    result_dtype = work_dtype(dtype) if mode == "wide" else dtype
    out = None if mode in ("new", "wide") else out
    with threads(thread_count):
        found = matmul(CPU, a, b, result_dtype, out, mode == "accumulate")
    assert found.dtype == result_dtype
    assert out is None or found is out
    assert_close(found, expected, ONE_ROUNDING[result_dtype.name])


@pytest.mark.parametrize("shape", [(1, 600, 700), (5, 600, 700), (100, 600, 300), (1100, 300, 9)])
@pytest.mark.parametrize("dtype", [FLOAT32, BFLOAT16], ids=str)
def test_the_thread_count_changes_no_bit(shape, dtype):
    rng = np.random.default_rng(0)
    a, b = (rng.normal(size=size).astype(dtype) for size in (shape[:2], shape[1:]))
    for right in b, LAYOUTS["columns"](b):
        results = []
        for count in 1, 2, 3, 16:
            with threads(count):
                results.append(CPU.matmul(a, right))
        assert len({result.tobytes() for result in results}) == 1
        assert_close(results[0], a.astype(FLOAT64) @ b.astype(FLOAT64), ONE_ROUNDING[dtype.name])


def test_the_output_may_be_an_operand_or_of_another_precision():
    a = np.random.default_rng(0).normal(size=(300, 300)).astype(FLOAT32)
    expected = a.astype(FLOAT64) @ a
    assert_close(CPU.matmul(a, a, dtype=FLOAT64), expected, 2e-6)
    assert_close(CPU.matmul(a, a, out=a), expected, 2e-6)


def test_empty_operands_and_wrong_shapes():
    b = np.ones((600, 600), FLOAT32)
    assert CPU.matmul(np.ones((0, 5, 600), FLOAT32), b).shape == (0, 5, 600)
    np.testing.assert_array_equal(CPU.matmul(b[:, :0], b[:0]), np.zeros((600, 600), FLOAT32))
    with pytest.raises(ValueError, match=r"cannot multiply \[600, 599\] by \[600, 600\]"):
        CPU.matmul(b[:, 1:], b)
    with pytest.raises(ValueError, match=r"into \[599, 600\]"):
        CPU.matmul(b, b, out=b[1:].copy())


def test_is_right_on_a_cpu_without_wide_vectors():
    code = """
        import numpy as np
        from ruda_np.backend import get_backend
        from ruda_np_cpu.runtime.vectors import VECTOR_BYTES

        a, b = np.random.default_rng(0).integers(-3, 4, (2, 91, 301)).astype("float16")
        product = get_backend("cpu").matmul(a, b.T)
        print(VECTOR_BYTES, np.array_equal(product, a.astype(int) @ b.T.astype(int)))
    """
    process = start_python(
        code, NUMBA_CPU_NAME="generic", NUMBA_CPU_FEATURES="", RUDA_NP_NUM_THREADS="1"
    )
    assert output_of(process) == "16 True\n"
