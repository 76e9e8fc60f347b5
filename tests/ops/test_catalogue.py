"""The routine tests of every op, generated from the catalogue."""

import inspect
import itertools
import warnings
import weakref

import numpy as np
import pytest

import ruda_np as rn
from ruda_np import ops
from ruda_np.autograd import trees
from ruda_np.reference import catalogue
from ruda_np.reference.evaluation import (
    as_function_of_arrays,
    evaluate,
    named_outputs,
    with_arrays,
)
from ruda_np.reference.records import is_listed
from tests.support.catalogue_checks import assert_matches_float64, strided

BACKENDS = ["portable", "cpu"]


def test_every_public_op_has_a_record():
    public = {name for name in ops.__all__ if inspect.isfunction(getattr(ops, name))}
    assert sorted(public - catalogue.all_records().keys()) == []


def test_record_is_complete(record):
    names = [case.name for case in record.cases]
    assert names
    assert len(set(names)) == len(names)
    assert all(name.replace("_", "").isalnum() for name in names), "case names become file names"
    assert record.bad_inputs
    assert record.function.__doc__


def test_gradients_match_finite_differences(record):
    smooth = [case for case in record.cases if case.smooth]
    assert smooth
    with_inputs = [case for case in record.cases if record.differentiable(record.arguments(case))]
    assert not with_inputs or any(case.smooth for case in with_inputs)
    with rn.use_backend("portable"):
        for case in smooth:
            arguments = record.arguments(case)
            if inputs := record.differentiable(arguments):
                try:
                    rn.gradcheck(as_function_of_arrays(record, arguments), *inputs.values())
                except AssertionError as error:
                    pytest.fail(f"{case.name}, inputs {list(inputs)}: {error}")


@pytest.mark.parametrize("dtype", ["float64", "float32", "float16", "bfloat16"])
def test_matches_the_float64_reference_on_each_backend_and_with_any_strides(record, dtype):
    backends = ["cpu"] if dtype == "float64" else BACKENDS
    layouts = [np.asarray, strided] if dtype == "float32" else [np.asarray]
    for case in record.cases:
        expected = None
        for backend, layout in itertools.product(backends, layouts):
            try:
                with rn.use_backend(backend):
                    expected = assert_matches_float64(
                        record, case, dtype, layout=layout, expected=expected
                    )
            except AssertionError as error:
                error.add_note(f"on the backend {backend}, laid out by {layout.__name__}")
                raise


@pytest.mark.parametrize("backend", BACKENDS)
def test_leaves_inputs_alone_and_gives_unshared_gradients(record, backend):
    for case in record.cases:
        arguments, untouched = (record.arguments(case, "float32") for _ in range(2))
        with rn.use_backend(backend):
            found = evaluate(record, arguments)
            cotangents = {name: array.copy() for name, array in found.cotangents.items()}
            again = evaluate(record, record.arguments(case, "float32"), found.cotangents)
        np.testing.assert_equal(found.cotangents, cotangents)
        np.testing.assert_equal(again.outputs, found.outputs)
        np.testing.assert_equal(again.gradients, found.gradients)
        for path, array in trees.arrays(arguments).items():
            if not is_listed(path, record.updates):
                np.testing.assert_array_equal(array, trees.arrays(untouched)[path], path)

        others = trees.arrays([arguments, found.outputs, found.cotangents]).values()
        gradients = found.gradients.values()
        for a, b in [*itertools.product(gradients, others), *itertools.combinations(gradients, 2)]:
            assert not np.shares_memory(a, b), case.name


def test_gives_plain_arrays_for_plain_arrays(record):
    for case in record.cases:
        outputs = named_outputs(record.function(**record.arguments(case, "float32")))
        assert outputs
        assert all(type(output) is np.ndarray for output in outputs.values()), case.name


def test_each_gradient_can_be_asked_for_alone(record):
    case = record.cases[0]
    together = evaluate(record, record.arguments(case, "float32"))
    for path, expected in together.gradients.items():
        arguments = record.arguments(case, "float32")

        def function(array, path=path, arguments=arguments):
            return named_outputs(record.function(**with_arrays(arguments, {path: array})))

        _, pullback = rn.vjp(function, trees.arrays(arguments)[path])
        np.testing.assert_array_equal(pullback(together.cotangents)[0], expected, path)


def test_a_constant_that_is_recorded_gets_its_gradient_or_a_warning(record):
    if record.function.__module__.endswith("optimizers"):  # whose arguments are no part of a loss
        return
    for case in (case for case in record.cases if case.smooth):
        arguments = record.arguments(case)
        for path, array in trees.arrays(arguments).items():
            if array.dtype != np.float64 or not is_listed(path, record.constants):
                continue

            def function(x, path=path, arguments=arguments):
                return named_outputs(record.function(**with_arrays(arguments, {path: x})))

            with warnings.catch_warnings(record=True) as caught:
                warnings.simplefilter("always", rn.GradientWarning)
                rn.vjp(function, array)
            name = path.partition(".")[0]
            if not any(f"takes {name} as a constant" in str(each.message) for each in caught):
                rn.gradcheck(function, array)


def test_an_array_given_as_none_or_as_a_list_of_floats_or_of_uneven_rows_is_refused_by_name(record):
    parameters = inspect.signature(record.function).parameters
    arguments = record.arguments(record.cases[0])
    for name, value in arguments.items():
        if not trees.arrays(value) or name not in parameters:
            continue
        is_optional = "None" in str(parameters[name].annotation) or parameters[name].default is None
        for bad in [[0.5], [[0], [0, 1]]] + [None] * (not is_optional):
            with pytest.raises(ValueError, match=name):
                record.function(**{**arguments, name: bad})


def test_bad_inputs_are_refused_before_anything_is_recorded(record):
    for bad in record.bad_inputs:
        arguments = record.arguments(record.cases[0].but("bad", bad.arguments))
        leaves = {
            path: rn.Tensor(array, requires_grad=True)
            for path, array in record.differentiable(arguments).items()
        }
        with rn.Tape() as tape, pytest.raises(bad.error, match=bad.message):
            record.function(**with_arrays(arguments, leaves))
        assert tape._entries == []


def test_no_node_pins_an_input_that_is_a_sharded_weight(record):
    arguments = record.arguments(record.cases[0])
    inputs = record.differentiable(arguments)
    memories = {}

    def function(*leaves):
        """Each input is a copy that only nodes hold afterwards, as a gathered weight is."""
        for path, leaf in zip(inputs, leaves, strict=True):
            leaf.data = leaf.data.copy()
            rn.autograd.current_tape()._register_unsharded(leaf.data, inputs[path].copy)
            memories[path] = weakref.ref(leaf.data)
        outputs = as_function_of_arrays(record, arguments)(*leaves)
        for tensor in (*leaves, *outputs.values()):
            if isinstance(tensor, rn.Tensor):
                tensor.data = tensor.data.copy()
        return outputs

    with rn.use_backend("portable"):
        expected = evaluate(record, arguments)
        _, pullback = rn.vjp(function, *inputs.values())
        assert [path for path, memory in memories.items() if memory() is not None] == []
        found = dict(zip(inputs, pullback(expected.cotangents), strict=True))
    np.testing.assert_equal(found, expected.gradients)
