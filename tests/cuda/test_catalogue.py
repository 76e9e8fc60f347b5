"""Every op of the catalogue, on the CUDA backend."""

import numpy as np
import pytest

import ruda_np as rn
from ruda_np.autograd import trees
from ruda_np.backend import to_host
from ruda_np.reference.evaluation import as_function_of_arrays, with_arrays
from ruda_np.reference.records import is_listed
from tests.support.catalogue_checks import assert_matches_float64
from tests.support.compare import assert_close


def on_device(backend, arguments):
    return trees.map_arrays(lambda _, array: backend.asarray(array), arguments)


def strided(backend, array):
    """The same values, with reversed axis order and gaps in memory."""
    if not array.ndim:
        return array
    view = backend.zeros((*array.shape[::-1], 2), array.dtype)[..., 0].T
    view[...] = array
    return view


def results_and_gradients(record, arguments):
    inputs = record.differentiable(arguments)
    outputs, pullback = rn.vjp(as_function_of_arrays(record, arguments), *inputs.values())
    cotangents = {name: y for name, y in outputs.items() if rn.backend.is_float(y.dtype)}
    return [*outputs.values(), *pullback(cotangents)]


@pytest.mark.parametrize("dtype", ["float64", "float32", "float16", "bfloat16"])
def test_matches_the_float64_reference(record, dtype):
    for case in record.cases:
        assert_matches_float64(record, case, dtype, device="cuda")


def test_takes_any_strides_and_leaves_inputs_alone(record, backend):
    for case in record.cases:
        on_host = record.arguments(case, "float32")
        expected = results_and_gradients(record, on_device(backend, on_host))
        views = trees.map_arrays(lambda _, x: strided(backend, x), on_device(backend, on_host))
        for found, plain in zip(results_and_gradients(record, views), expected, strict=True):
            assert backend.owns(found)
            assert_close(to_host(found), to_host(plain), 1e-4 * case.condition, case.name)
        for path, view in trees.arrays(views).items():
            if not is_listed(path, record.updates):
                np.testing.assert_array_equal(to_host(view), trees.arrays(on_host)[path], path)


def test_mixing_devices_is_an_error_that_names_both(record, backend):
    arguments = record.arguments(record.cases[0], "float32")
    floats = record.differentiable(arguments)
    for path in floats if len(floats) > 1 else ():
        mixed = with_arrays(on_device(backend, arguments), {path: floats[path]})
        with pytest.raises(ValueError, match=r"cpu.*cuda|cuda.*cpu"):
            record.function(**mixed)
