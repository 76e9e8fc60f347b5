import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ruda_np.backend import BFLOAT16, FLOAT32, FLOAT64, FLOAT_DTYPES, get_backend, work_dtype
from ruda_np_cpu.matmul import gemm, matmul
from tests.cpu.support import UNITS, matrix_unit, on_each_unit, output_of, start_python, threads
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
PRODUCTS = {
    "batches": BATCHES,
    "layouts": st.tuples(*[st.sampled_from(list(LAYOUTS))] * 3),
    "mode": st.sampled_from(["new", "wide", "into", "accumulate"]),
    "thread_count": st.sampled_from([1, 2, 3]),
}


@settings(max_examples=150)
@given(sizes=st.tuples(SIZES, SIZES, SIZES), dtype=st.sampled_from(FLOAT_DTYPES), **PRODUCTS)
def test_matches_float64(**product):
    with matrix_unit("off"):
        check_product(**product)


@on_each_unit
@settings(max_examples=200)
@given(sizes=st.tuples(*[SIZES | st.sampled_from([31, 32, 96, 641])] * 3), **PRODUCTS)
def test_a_unit_matches_float64(unit, **product):
    with matrix_unit(unit):
        check_product(dtype=BFLOAT16, **product)


def check_product(sizes, batches, dtype, layouts, mode, thread_count):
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
@pytest.mark.parametrize(
    ("dtype", "unit"), [(FLOAT32, "off"), *((BFLOAT16, unit) for unit in ["off", *UNITS])], ids=str
)
def test_the_thread_count_changes_no_bit(shape, dtype, unit):
    rng = np.random.default_rng(0)
    a, b = (rng.normal(size=size).astype(dtype) for size in (shape[:2], shape[1:]))
    for right in b, LAYOUTS["columns"](b):
        results = []
        for count in 1, 2, 3, 16:
            with threads(count), matrix_unit(unit):
                results.append(CPU.matmul(a, right))
        assert len({result.tobytes() for result in results}) == 1
        assert_close(results[0], a.astype(FLOAT64) @ b.astype(FLOAT64), ONE_ROUNDING[dtype.name])


def integers(*shape):
    """Their products' sums are exact in float32, so no term can go missing unseen."""
    return np.random.default_rng(shape).integers(-4, 5, shape).astype(BFLOAT16)


@on_each_unit
@pytest.mark.parametrize("out_dtype", ["float32", "bfloat16", "float16"])
@pytest.mark.parametrize("shape", [(1190, 700, 530), (40, 1400, 1000), (150, 70, 4500)])
def test_a_unit_is_exact_over_several_strips_panels_and_depths(unit, out_dtype, shape):
    m, k, n = shape
    a, b, start = integers(m, k), integers(k, n), integers(m, n + 9).astype(out_dtype)
    expected = start.copy()
    expected[:, :n] = a.astype(FLOAT64) @ b.astype(FLOAT64) + start[:, :n].astype(FLOAT64)
    for left, right in (a, b), (LAYOUTS["columns"](a), LAYOUTS["columns"](b)):
        out = start.copy()
        with matrix_unit(unit), threads(1):
            CPU.matmul(left, right, out=out[:, :n], accumulate=True)
        assert out.tobytes() == expected.tobytes()


@on_each_unit
@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_on_a_unit_a_bad_element_reaches_only_its_row_or_column(unit, value):
    a, b = np.ones((45, 70), BFLOAT16), np.ones((70, 39), BFLOAT16)
    a[44, 69] = b[0, 33] = value
    expected = np.full((45, 39), 70, FLOAT32)
    expected[44] = expected[:, 33] = value
    with matrix_unit(unit):
        np.testing.assert_array_equal(CPU.matmul(a, b).astype(FLOAT32), expected)


@pytest.mark.parametrize("unit", ["off", *UNITS])
@pytest.mark.parametrize("thread_count", [1, 3])
@pytest.mark.parametrize(("size", "depth"), [(3, 5), (77, 40), (610, 700)])
def test_a_lower_triangle_with_factors_and_another_addend(unit, thread_count, size, depth):
    a, c = integers(2, size, depth), integers(2, size, size)
    out, wide = np.full(c.shape, np.nan, BFLOAT16), a.astype(FLOAT64)
    with matrix_unit(unit), threads(thread_count):
        gemm(CPU, a, a.mT, out, alpha=0.5, beta=-3.0, c=c, is_lower=True)
    expected = (0.5 * wide @ wide.mT - 3 * c.astype(FLOAT64)).astype(BFLOAT16)
    np.testing.assert_array_equal(np.tril(out.astype(FLOAT64)), np.tril(expected.astype(FLOAT64)))
    if size > 600:
        assert np.isnan(out).mean() > 0.3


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
        from ruda_np_cpu.runtime.processor import VECTOR_BYTES

        a, b = np.random.default_rng(0).integers(-3, 4, (2, 91, 301)).astype("float16")
        product = get_backend("cpu").matmul(a, b.T)
        print(VECTOR_BYTES, np.array_equal(product, a.astype(int) @ b.T.astype(int)))
    """
    process = start_python(
        code, NUMBA_CPU_NAME="generic", NUMBA_CPU_FEATURES="", RUDA_NP_NUM_THREADS="1"
    )
    assert output_of(process) == "16 True\n"


@pytest.mark.parametrize("dtype", FLOAT_DTYPES)
@pytest.mark.parametrize("rows", [1, 3, 4, 9, 16, 21, 48])
@pytest.mark.parametrize("width", [301, 302])
def test_a_few_rows_times_a_weight(rows, width, dtype):
    """As in decoding. No size is a multiple of a vector or of a block."""
    rng = np.random.default_rng(0)
    x, weight, bias = (rng.uniform(-0.5, 1, (n, width)).astype(dtype) for n in (rows, 991, rows))
    expected, tolerance = x.astype(FLOAT64) @ weight.astype(FLOAT64).T, ONE_ROUNDING[dtype.name]
    with threads(2):
        assert_close(CPU.matmul(x, weight.T), expected, tolerance)
        found = matmul(CPU, x, weight[:width].T, None, bias.copy(), True)
    assert_close(found, expected[:, :width] + bias.astype(FLOAT64), tolerance)
