import json
from typing import NamedTuple

import numpy as np
import pytest

import ruda_np as rn
from ruda_np import ops, reference
from ruda_np.autograd import trees
from ruda_np.reference.evaluation import named_outputs
from ruda_np.reference.expectations import expect
from ruda_np.reference.stored_calls import describe_call, infer_call, options_of, rebuild_call
from ruda_np.reference.vector_files import encode_vector, read_vector


class Pair(NamedTuple):
    first: object
    second: object


def saved_and_read(arguments, folder):
    relu = reference.find_record("relu")
    expectation = expect(relu, "own", {"x": np.ones(2)}, np.dtype(float))
    (folder / "vector").write_bytes(encode_vector(arguments, expectation, 0))
    return read_vector(folder / "vector")


def test_the_calls_of_the_catalogue_come_back_whole(record):
    for case in record.cases:
        arguments = record.arguments(case, "bfloat16")
        call = json.loads(json.dumps(describe_call(arguments), allow_nan=False))
        assert repr(rebuild_call(call, trees.arrays(arguments))) == repr(arguments)


def test_a_file_without_a_call_gives_one_with_the_same_results(record):
    for case in record.cases[:6]:
        arguments = record.arguments(case)
        arrays = dict(sorted(trees.arrays(arguments).items()))
        rebuilt = rebuild_call(infer_call(list(arrays), options_of(arguments)), arrays)
        with rn.use_backend("portable"):
            found, expected = (named_outputs(record.function(**a)) for a in (rebuilt, arguments))
        np.testing.assert_equal(found, expected)


def test_a_vector_gives_its_arguments_back(tmp_path):
    arguments = {
        "xs": [np.ones(2, rn.bfloat16), (None, np.arange(3))],
        "config": ops.Mamba3Config(8, 4, 2, 1, dt_limit=(0.0, np.inf)),
        "words": {"text": "Infinity", "number": -np.inf, "array": 1},
        "key": (..., slice(None, -1, 2)),
        "dtype": np.dtype(rn.bfloat16),
    }
    others = {"pair": Pair(np.zeros(1), 2.0), "act": np.tanh, "phase": np.ones(2, complex)}
    vector = saved_and_read(arguments | others, tmp_path)
    found = vector.arguments()
    pair = found.pop("pair")
    assert repr(found) == repr(arguments)
    assert (pair.first.tolist(), pair.second) == ([0.0], 2.0)
    assert list(vector.unsaved) == ["act", "phase"]
    assert "act" not in vector.options


@pytest.mark.parametrize("node", [{"array": "y"}, {"dtype": "os.system"}, [1], {"float": "1"}])
def test_a_damaged_call_is_refused(node):
    with pytest.raises(ValueError, match="no argument of this file"):
        rebuild_call({"x": {"tuple": [node]}}, {"x": np.ones(1)})
