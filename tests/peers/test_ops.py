"""Every op against PyTorch in float64, values and gradients.

`equivalents/<family>.py` has one PyTorch function for each op of that family of the catalogue,
with the op's name and signature: PyTorch's own where it has one, otherwise a plain forward.
"""

import numpy as np
import pytest
import torch

import ruda_np as rn
from ruda_np.autograd import trees
from ruda_np.reference.evaluation import evaluate, named_outputs
from tests.peers.equivalents import comparable_cases, equivalent_of
from tests.support.compare import assert_all_close


def evaluate_in_torch(record, arguments, cotangents):
    paths = list(record.differentiable(arguments))
    tensors = trees.map_arrays(
        lambda path, array: torch.tensor(array, requires_grad=path in paths), arguments
    )
    outputs = named_outputs(equivalent_of(record)(**tensors))
    seeded = [name for name in cotangents if outputs[name].requires_grad]
    torch.autograd.backward(
        [outputs[name] for name in seeded], [torch.tensor(cotangents[name]) for name in seeded]
    )
    leaves = {path: trees.arrays(tensors)[path] for path in paths}
    return (
        {name: output.detach().numpy() for name, output in outputs.items()},
        {p: np.zeros(x.shape) if x.grad is None else x.grad.numpy() for p, x in leaves.items()},
    )


@pytest.mark.parametrize("backend", ["reference", "cpu"])
def test_agrees_with_pytorch_in_float64(record, backend):
    cases = comparable_cases(record)
    assert cases
    for case in cases:
        with rn.use_backend(backend):
            ours = evaluate(record, record.arguments(case))
        outputs, gradients = evaluate_in_torch(record, record.arguments(case), ours.cotangents)
        assert_all_close(ours.outputs, outputs, 1e-10, f"{case.name}: output")
        assert_all_close(ours.gradients, gradients, 1e-10, f"{case.name}: gradient of")
