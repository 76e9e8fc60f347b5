"""The block-scaled formats on numbers worked out from their definitions, and their cases."""

import ml_dtypes
import numpy as np
import pytest

from ruda_np import reference
from ruda_np.reference.functional import block_products as products
from ruda_np.reference.functional import block_quantizers as quantizers

E4M3, E2M1, E8M0 = ml_dtypes.float8_e4m3fn, ml_dtypes.float4_e2m1fn, ml_dtypes.float8_e8m0fnu
DTYPES_OF = {
    "fp8_block": (E4M3, np.float32),
    "mxfp8": (E4M3, E8M0),
    "mxfp4": (E2M1, E8M0),
    "nvfp4": (E2M1, E4M3),
}


def test_ties_go_to_the_even_code_and_large_values_saturate():
    x = np.array([[0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5, -5, 7.9]])
    values, scales = quantizers.mxfp4_quantize(x)
    assert values.tolist() == [[0, 1, 1, 2, 2, 4, 4, -4, 6]]
    assert scales.tolist() == [[1]]
    values, _ = quantizers.mxfp8_quantize(np.array([[2.0**-10, 3 * 2.0**-10, 17, 19, -511]]))
    assert values.tolist() == [[0, 2.0**-8, 16, 20, -448]]


@pytest.mark.parametrize(
    ("rule", "expected"),
    [("floor", [1, 1, 1, 1, 2]), ("ceil", [1, 1, 2, 2, 2]), ("even", [1, 1, 1, 2, 2])],
)
def test_each_scale_rule_steps_up_at_its_own_place(rule, expected):
    amax = np.array([[4], [6], [6.5], [7], [8.0]])
    assert quantizers.mxfp4_quantize(amax, scale_rule=rule).scales.ravel().tolist() == expected


def test_nvfp4_rounds_its_scale_and_then_divides_by_the_rounded_one():
    values, scales = quantizers.nvfp4_quantize(np.array([[3.15, 1.28]]), tensor_scale=2.0**-8)
    assert scales.tolist() == [[128]]  # of 134.4
    assert values.tolist() == [[6, 3]]  # of 6.3 and 2.56


@pytest.mark.parametrize("name", DTYPES_OF)
def test_zeros_stay_zeros_and_what_is_not_finite_spoils_its_own_block_alone(name):
    x = np.zeros((3, 130))
    x[1:, -1] = np.inf, np.nan
    values, scales = getattr(quantizers, f"{name}_quantize")(x)
    assert not values[:, :128].any()
    assert not values[0].any()
    assert np.isfinite(scales[:, :-1]).all()
    assert np.isnan(values[1:, 128:]).all()
    assert np.isnan(scales[1:, -1]).all()


@pytest.mark.parametrize("name", DTYPES_OF)
def test_the_product_of_quantized_operands_is_near_that_of_the_operands(name):
    a, b = np.random.default_rng(0).normal(size=(2, 130, 200)) * np.linspace(1, 9, 200)
    quantize = getattr(quantizers, f"{name}_quantize")
    as_weight = {"block_rows": 128} if name == "fp8_block" else {}
    found = getattr(products, f"{name}_matmul")(*quantize(a), *quantize(b, **as_weight))
    error = np.linalg.norm(found - a @ b.T) / np.linalg.norm(a @ b.T)
    assert 0.01 < error < (0.2 if "fp4" in name else 0.05)


@pytest.mark.parametrize("dtype", ["float64", "float32", "float16", "bfloat16"])
@pytest.mark.parametrize("name", DTYPES_OF)
def test_a_kernel_loses_nothing_when_it_casts_a_cases_operands(name, dtype):
    record = reference.find_record(f"{name}_matmul")
    for case in record.cases:
        arguments = record.arguments(case, dtype)
        for key in ("a", "a_scales", "b", "b_scales"):
            given = arguments[key].astype(np.float64)
            narrow = given.astype(DTYPES_OF[name]["scales" in key])
            np.testing.assert_array_equal(narrow.astype(np.float64), given, f"{case.name}, {key}")
