"""MLX, which has no float64 in its files, opens the vectors and can answer them."""

import json

import mlx.core as mx
import numpy as np
import pytest

from ruda_np import reference
from ruda_np.reference.expectations import expect
from ruda_np.reference.vector_files import encode_vector, read_arrays


def assert_opens_alike(path):
    theirs, metadata = mx.load(str(path), return_metadata=True)
    ours, written = read_arrays(path)
    assert (theirs.keys(), metadata) == (ours.keys(), dict(written))
    for key, array in ours.items():
        assert (theirs[key].shape, str(theirs[key].dtype)) == (
            array.shape,
            f"mlx.core.{array.dtype}",
        )
        found = theirs[key].view(mx.uint16) if array.dtype == "bfloat16" else theirs[key]
        assert np.array(found).tobytes() == array.tobytes()


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
def test_mlx_opens_a_vector_of_every_op(record, dtype, tmp_path):
    for case in record.cases[0], record.cases[-1]:
        arguments = record.arguments(case, dtype)
        expectation = expect(record, case.name, arguments, np.dtype(dtype))
        path = tmp_path / f"{case.name}.safetensors"
        path.write_bytes(encode_vector(arguments, expectation, 0))
        assert_opens_alike(path)


def test_mlx_opens_values_beyond_float32(tmp_path):
    [path] = reference.export_vectors(tmp_path, "exp", inputs={"x": np.array([1.0, 100.0])})
    assert_opens_alike(path)
    assert {"bits.out.output", "budget.out.output"} < mx.load(str(path)).keys()


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_mlx_answers_vectors_and_judges_itself(dtype, tmp_path):
    (tmp_path / "mine/silu").mkdir(parents=True)
    for path in reference.export_vectors(tmp_path / "expected", "silu", dtype=dtype, hard=False):
        given, metadata = mx.load(str(path), return_metadata=True)
        assert json.loads(metadata["options"]) == {}
        x, seed = (given[key].astype(mx.float32) for key in ("in.x", "cotangent.output"))
        [y], [dx] = mx.vjp(lambda x: x * mx.sigmoid(x), [x], [seed])
        found = {"out.output": y.astype(given["in.x"].dtype), "grad.x": dx}
        for key, values in found.items():
            error = values.astype(mx.float32) - given[key] - given.get(f"remainder.{key}", 0)
            assert mx.all(mx.abs(error) <= given[f"budget.{key}"])
        mx.save_safetensors(str(tmp_path / "mine/silu" / path.name), found)
    report = reference.compare_vectors(tmp_path / "expected", tmp_path / "mine")
    assert report.passed, report
