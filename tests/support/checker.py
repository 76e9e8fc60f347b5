"""For running `reference.check` on many kernels of one op, and on our own."""

import contextlib
import functools
import inspect
from unittest import mock

from ruda_np import reference
from ruda_np.reference.evaluation import evaluate, named_outputs
from ruda_np.reference.trials import Trial


@contextlib.contextmanager
def shared_answers():
    """The checks inside work out each case's answers and budgets once. They must name no inputs."""

    def cached(method):
        known = {}

        def once(trial, case, *rest):
            key = trial.kernel.record.name, trial.precision, trial.gradients, case.name
            if key not in known:
                known[key] = method(trial, case, *rest)
            return known[key]

        return once

    methods = {name: cached(getattr(Trial, name)) for name in ("answers", "expectation")}
    with mock.patch.multiple(Trial, **methods):
        yield


def check_ours(record, dtype, device="cpu", **options):
    """The op on a tuned backend, as another stack's kernel with its own backward."""
    signature = inspect.signature(record.function)

    def by_name(args, kwargs):
        return dict(zip(signature.parameters, args, strict=False)) | kwargs

    @functools.wraps(record.function)
    def forward(*args, **kwargs):
        return named_outputs(record.function(**by_name(args, kwargs)))

    def backward(cotangent, *args, **kwargs):
        seeds = iter(cotangent if isinstance(cotangent, tuple) else [cotangent])

        def named(results):
            return {name: next(seeds) for name, y in results.items() if y.dtype.kind not in "iub"}

        return evaluate(record, by_name(args, kwargs), named, device=device).gradients

    framework = "numpy" if device == "cpu" else "cupy"
    options = {"backward": backward, "save": False, **options}
    return reference.check(record.name, forward, framework=framework, dtype=dtype, **options)
