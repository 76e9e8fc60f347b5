"""Register a kernel's faults, and measure how large each is without the checker."""

import functools
import inspect
from collections.abc import Callable
from typing import NamedTuple
from unittest import mock

import torch

from ruda_np import reference
from ruda_np.autograd import trees
from ruda_np.reference import trials
from ruda_np.reference.rows import as_rows


class Fault(NamedTuple):
    op: str
    kernel: Callable
    """Takes a fault's name, or None to be honest, and then the op's arguments."""

    name: str
    witness: Callable
    """Gives float64 arguments, by name, on which the fault shows."""

    side_effect: bool = False
    """It overwrites an input or keeps state, and need change no number of one call."""


class Registry(list):
    def plant(self, op, kernel, name, witness, *, side_effect=False):
        self.append(Fault(op, kernel, name, witness, side_effect))


def check(op, kernel, name, dtype, **options):
    function = functools.partial(kernel, name)
    with mock.patch.object(trials, "matching_conventions", return_value=[]):  # to save time
        return reference.check(op, function, framework="torch", dtype=dtype, save=False, **options)


def missed(faults, dtype):
    """Those of one op that pass. Their honest kernels must pass, and no fault may raise."""
    for op, kernel in {(fault.op, fault.kernel) for fault in faults}:
        report = check(op, kernel, None, dtype)
        assert report.passed, report
    for fault in faults:
        report = check(fault.op, fault.kernel, fault.name, dtype, fail_fast=True)
        assert not any(case.failure for case in report.cases), report
        if not report.failures:
            yield fault


def must_be_caught(fault, dtype):
    return dtype == "float32" or size_of(fault) > 0.05


def size_of(fault):
    """The largest relative L2 error of a row, in any result or gradient, in float64."""
    if fault.side_effect:
        return torch.inf
    honest, faulty = (_tensors(fault, name) for name in (None, fault.name))
    return max(_worst_row(faulty[key], right) for key, right in honest.items() if right.numel())


def _tensors(fault, name):
    record = reference.find_record(fault.op)
    arguments = trees.map_arrays(lambda _, x: x.detach(), fault.witness())
    leaves = {
        path: x.requires_grad_()
        for path, x in trees.arrays(arguments).items()
        if x.is_floating_point() and path.partition(".")[0] not in record.constants
    }
    is_optimizer = "gradients" in inspect.signature(record.function).parameters
    start = arguments["weight"].clone() if is_optimizer else None
    results = trees.arrays({"out": fault.kernel(name, **arguments)})
    if is_optimizer:
        return {
            k: y - start if k in ("out.weight", "out.master") else y for k, y in results.items()
        }
    generator = torch.Generator().manual_seed(0x5EED)  # of no witness, whose input it would repeat
    seeds = {
        k: torch.randn(y.shape, generator=generator, dtype=y.dtype) for k, y in results.items()
    }
    live = [key for key, y in results.items() if y.requires_grad]
    torch.autograd.backward([results[key] for key in live], [seeds[key] for key in live])
    grads = {path: torch.zeros_like(x) if x.grad is None else x.grad for path, x in leaves.items()}
    return {key: y.detach() for key, y in (results | grads).items()}


def _worst_row(found, right):
    found, right = (as_rows(x.double().numpy()) for x in (found, right))
    found, right = torch.from_numpy(found), torch.from_numpy(right)
    errors = torch.where(found == right, 0, found - right).nan_to_num(torch.inf).norm(dim=-1)
    lengths = right.nan_to_num(0, 0, 0).norm(dim=-1)
    # A row that cancels to nothing has no relative error.
    return float((errors / lengths.clamp_min(1e-6 * lengths.max() + 1e-300)).max())
