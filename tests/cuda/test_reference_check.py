"""`reference.check` hands a CuPy function device arrays, and reads its results back."""

import pytest

from ruda_np import reference


@pytest.mark.parametrize(("factor", "passes"), [(1.0, True), (1.01, False)])
def test_a_cupy_function_and_its_backward_are_judged(backend, factor, passes):
    def forward(x):
        assert backend.owns(x)
        return backend.xp.tanh(x)

    def backward(grad, x):
        return grad * (1 - forward(x) ** 2) * factor

    report = reference.check("tanh", forward, framework="cupy", dtype="float32", backward=backward)
    assert (report.passed, report.gradients_checked) == (passes, True), report
    assert not any(case.failure or case.not_run for case in report.cases), report
