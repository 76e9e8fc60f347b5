"""A convention is named only if it explains the error. tests/peers has those that do."""

import functools

import numpy as np
import pytest

import ruda_np as rn
from ruda_np import ops, reference
from ruda_np.autograd import trees
from ruda_np.backend import as_float_dtype
from ruda_np.backend.host import HostBackend
from ruda_np.reference import discrepancies
from ruda_np.reference.conventions import conventions_of, following
from ruda_np.reference.diagnosis import matching_conventions
from ruda_np.reference.evaluation import evaluate, widened
from ruda_np.reference.expectations import expect
from ruda_np.reference.rounding_noise import may_have_products
from ruda_np.reference.selection import chosen_cases
from ruda_np.reference.verdicts import judge

WITH_CONVENTIONS = [record for record in reference.all_records().values() if conventions_of(record)]
DELTA = {
    **dict.fromkeys(("query", "key", "value"), (1, 1, 256, 16)),
    **dict.fromkeys(("beta", "log_decay"), (1, 1, 256)),
}
LONG = {
    "gated_delta_rule": DELTA,
    "chunk_gated_delta_rule": DELTA,
    "flash_attention": {"q": (1, 1, 200, 16), **dict.fromkeys("kv", (1, 1, 300, 16))},
    "muon_steps": {"weight": (64, 96), "gradients": (3, 64, 96)},
    "rms_norm": {"x": (8, 2048), "weight": (2048,)},
}


def garbage(expectation, arguments):
    rng = np.random.default_rng(0)

    def an_input(y):
        fitting = (x for x in trees.arrays(arguments).values() if x.shape == y.shape)
        return next(fitting, np.zeros(y.shape))

    kinds = {
        "zeros": np.zeros_like,
        "ones": np.ones_like,
        "nan": lambda y: y * np.nan,
        "infinity": lambda y: np.full(y.shape, np.inf),
        "input": an_input,
        "noise": lambda y: rng.normal(size=y.shape),
        "noisy": lambda y: y * rng.normal(1, 0.3, y.shape),
        "faintly_noisy": lambda y: y * rng.normal(1, 3e-4, y.shape),
        "reversed": np.flip,
        **{f"times {s}": functools.partial(np.multiply, s) for s in (-1, 0.7, 0.9993, 1.001, 3)},
    }
    for kind, spoil in kinds.items():
        found = {key: np.asarray(spoil(y), float) for key, y in expectation.expected.items()}
        yield kind, found


def diagnoses_of_garbage(record, case, dtype):
    arguments = record.arguments(case, dtype)
    whole = expect(record, case.name, arguments, as_float_dtype(dtype))
    told = {}
    for expectation in whole, whole.forward_only():
        with np.errstate(all="ignore"):
            spoiled = list(garbage(expectation, arguments))
        for kind, found in spoiled:
            verdicts = judge(expectation, found)
            if names := matching_conventions(record, arguments, expectation, found, verdicts):
                told[case.name, kind] = names
    return told


@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
@pytest.mark.parametrize("op", WITH_CONVENTIONS, ids=lambda op: op.name)
def test_garbage_matches_no_convention(op, dtype):
    cases = [op.cases[0]]
    if op.name in LONG:
        cases += chosen_cases(op, None, False, LONG[op.name], {}, sweep=False)
    for case in cases:
        assert diagnoses_of_garbage(op, case, dtype) == {}


def test_zeros_in_a_long_bfloat16_scan_are_not_told_of_swapped_gates():
    def zeros(query, key, value, *, beta, log_decay):
        return np.zeros_like(value), np.zeros((1, 1, 16, 16), np.float32)

    options = {"framework": "numpy", "dtype": "bfloat16", "shapes": DELTA, "save": False}
    report = reference.check("gated_delta_rule", zeros, **options)
    assert (report.passed, report.diagnosis) == (False, [])


@pytest.mark.parametrize("op", WITH_CONVENTIONS, ids=lambda op: op.name)
def test_each_convention_is_recognised_in_some_case(op):
    def is_recognised(convention, case):
        arguments = op.arguments(case, "float32")
        expectation = expectation_of(case.name)
        try:
            with rn.use_backend("portable"), np.errstate(all="ignore"):
                call = widened((arguments, expectation.cotangents))
                found = evaluate(following(op, [convention]), *call).by_key()
        except (ValueError, IndexError):
            return None
        verdicts = judge(expectation, found)
        if all(verdict.passed for verdict in verdicts):
            return None
        names = matching_conventions(op, arguments, expectation, found, verdicts)
        return convention.description in names

    @functools.cache
    def expectation_of(name):
        return expect(op, name, op.arguments(op.case(name), "float32"), np.dtype("float32"))

    for convention in conventions_of(op):
        outcomes = []
        for case in op.cases:
            outcomes.append(is_recognised(convention, case))
            if outcomes[-1]:
                break
        assert True in outcomes or False not in outcomes, convention.description


def test_budgets_are_measured_only_for_a_convention_that_comes_near(monkeypatch):
    measured = []

    def counting(*args, **kwargs):
        measured.append(args)
        return expect(*args, **kwargs)

    def diagnosis(change, **options):
        def kernel(query, key, value, *, beta, log_decay):
            gates = {"beta": beta, "log_decay": change(log_decay)}
            return ops.gated_delta_rule(query, key, value, **gates, **options)

        usual = {"framework": "numpy", "dtype": "float32", "sweep": False, "save": False}
        return reference.check("gated_delta_rule", kernel, shapes=DELTA, **usual).diagnosis

    monkeypatch.setattr(discrepancies, "expect", counting)
    assert (diagnosis(lambda g: 2 * g), len(measured)) == ([], 0)
    assert diagnosis(lambda g: g, query_scale=1.0) == ["no query scale (query_scale=1)"]
    assert len(measured) == 1


def test_every_op_that_forms_a_product_may_be_told_of_tf32(monkeypatch):
    matmul, calls = HostBackend.matmul, []

    def counting(*args, **kwargs):
        calls.append(None)
        return matmul(*args, **kwargs)

    def forms_products(record):
        calls.clear()
        with rn.use_backend("portable"):
            record.function(**record.arguments(record.cases[0]))
        return bool(calls)

    monkeypatch.setattr(HostBackend, "matmul", counting)
    records = reference.all_records().values()
    others = [r.name for r in records if forms_products(r) and not may_have_products(r)]
    assert others == ["muon_steps"]  # whose noise is told in another way
    assert not any(may_have_products(reference.find_record(n)) for n in ("rms_norm", "softmax"))
