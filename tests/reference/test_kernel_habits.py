"""Faults that no single call on contiguous arrays shows, and what a report does about a failure."""

import functools
import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from ruda_np import ops, reference

check = functools.partial(reference.check, framework="numpy", dtype="float32", save=False)


def problems(report):
    return {(t.key, t.problem) for case in report.cases for t in case.tensors if not t.passed}


def test_an_overwritten_input_fails_unless_it_is_declared():
    def in_place(x):
        return np.tanh(x, out=x)

    def backward(grad, x):
        grad *= 1 - np.tanh(x) ** 2
        return grad

    report = check("tanh", in_place, cases=["plain"])
    assert problems(report) == {("in.x", "was overwritten")}
    assert "pass overwrites=['x']" in str(report)
    report = check("tanh", in_place, backward=backward, overwrites=["x"], cases=["plain"])
    assert problems(report) == {("cotangent.output", "was overwritten")}
    assert check(
        "tanh", in_place, backward=backward, overwrites=["x", "cotangent"], cases=["plain"]
    )


def test_an_optimizer_may_step_in_place():
    def sgd(weight, gradients, *, lr):
        weight -= lr * gradients.sum(0)
        return weight

    assert check("sgd_steps", sgd, cases=["plain"])


def test_a_total_that_is_never_cleared_fails():
    total = np.zeros((3, 5), np.float32)

    def accumulating(x):
        return np.add(total, np.tanh(x), out=total).copy()

    report = check("tanh", accumulating, cases=["plain"])
    assert problems(report) == {
        ("out.output", "is right in the first run, and wrong in a later one")
    }


def test_a_buffer_that_calls_share_fails():
    saved = []

    def forward(x):
        saved[:] = [np.tanh(x)]
        return saved[0]

    def backward(grad, x):
        return grad * (1 - saved[0] ** 2)

    assert check("tanh", forward, backward=backward, cases=["plain"], repeats=1)
    report = check("tanh", forward, backward=backward, cases=["plain"])
    assert [key for key, _ in problems(report)] == ["grad.x"]


def test_runs_may_differ_by_rounding():
    rng = np.random.default_rng(0)
    assert check("tanh", lambda x: np.tanh(x) * rng.uniform(1 - 1e-7, 1 + 1e-7), cases=["plain"])


def test_strides_may_be_refused_but_not_ignored():
    def refuses(x):
        assert x.flags.c_contiguous
        return np.tanh(x)

    def reads_memory_order(x):
        return np.tanh(x.ravel("K")).reshape(x.shape)

    report = check("tanh", refuses, hard=False)
    assert report.passed
    assert any("strided" in case.not_run for case in report.cases if case.not_run)
    failed = check("tanh", reads_memory_order, hard=False).failures
    assert failed
    assert all("strided" in case.case for case in failed)


def test_a_function_that_declines_nearly_all_does_not_pass():
    def tiny_only(x, weight, eps=1e-5):
        if x.size > 200:
            raise NotImplementedError
        return ops.rms_norm(x, weight, eps)

    report = check("rms_norm", tiny_only, hard=False)
    assert (report.passed, report.failures) == (False, [])
    assert "too little to pass" in str(report)
    assert json.loads(report.to_json())["doubts"] == report.doubts != []
    assert check("rms_norm", tiny_only, cases=["plain"])


def test_a_check_that_could_not_have_failed_does_not_pass():
    assert check("tanh", np.tanh, cases=["empty"]).doubts == ["no value was compared"]
    inputs = {"x": np.random.default_rng(0).uniform(1e4, 2e4, 100)}
    report = check("sin", np.sin, dtype="bfloat16", inputs=inputs)
    assert (report.passed, report.failures) == (False, [])
    assert "out.output could be off by half" in str(report)


def test_an_exception_keeps_its_traceback():
    def inner(x):
        raise RuntimeError("first line\nsecond line")

    report = check("tanh", lambda x: inner(x), cases=["plain"])
    traceback = report.cases[0].traceback
    assert "in inner" in traceback
    assert "second line" in traceback
    assert "calling.py" not in traceback
    assert traceback in str(report)


def test_a_users_arrays_are_cut_down_to_the_row_that_fails(tmp_path):
    x = np.random.default_rng(0).normal(size=(300, 40))
    x[211, 3] = 200

    def without_the_maximum(x):
        with np.errstate(all="ignore"):
            return np.exp(x) / np.exp(x).sum(-1, keepdims=True)

    report = check("softmax", without_the_maximum, inputs={"x": x}, save=tmp_path)
    assert report.shrunk.tensors[0].errors.shape == (1, 40)
    with reference.repeating(Path(report.script).with_name("case.safetensors")) as reports:
        check("softmax", without_the_maximum)
        check("softmax", ops.softmax)
        check("tanh", np.tanh, cases=["plain"])
    assert [(len(each.cases), each.passed) for each in reports] == [(1, False), (1, True)]


PROGRAM = """
import os
from ruda_np import ops, reference

def run():
    def kernel(x, weight, eps=1e-5):
        y = ops.rms_norm(x, weight, eps)
        if not os.environ.get("MENDED"):
            y[..., 1000:] *= 1.1
        return y

    options = dict(framework="numpy", dtype="bfloat16", fail_fast=True, save="fäiled 'cases'")
    reference.assert_matches("rms_norm", kernel, **options)

def test_kernel():
    run()

if __name__ == "__main__":
    run()
"""


@pytest.mark.parametrize("runner", [[], ["-m", "pytest"]], ids=["script", "pytest"])
def test_the_saved_script_repeats_the_failure_until_it_is_mended(tmp_path, monkeypatch, runner):
    def python(*arguments, cwd):
        command = [sys.executable, *arguments]
        return subprocess.run(command, cwd=cwd, capture_output=True, text=True, check=False)

    monkeypatch.delenv("PYTEST_CURRENT_TEST")
    (tmp_path / "test_mine.py").write_text(PROGRAM, encoding="utf-8")
    assert python(*runner, "test_mine.py", cwd=tmp_path).returncode == 1
    [script] = tmp_path.glob("*/*/repeat.py")
    repeated = python(script, cwd=tmp_path.parent)
    assert repeated.returncode == 1
    assert "0 of 1 cases agree" in repeated.stdout
    assert ", 100" in repeated.stdout  # the first columns that are wrong
    monkeypatch.setenv("MENDED", "1")
    assert python(script, cwd=tmp_path.parent).returncode == 0
