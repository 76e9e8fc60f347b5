"""Training a model whole and divided, side by side, on every rank."""

import functools
import shutil
import tempfile
from contextlib import contextmanager
from pathlib import Path

import numpy as np

import ruda_np as rn
from ruda_np import distributed as dist
from ruda_np import losses, nn, ops

EXACT = 1e-10
F64 = {"dtype": "float64"}


def normal(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape)


def share(count, comm):
    """This rank's rows of a batch. The last ranks get fewer, or none."""
    size = -(-count // comm.size)
    return range(min(comm.rank * size, count), min((comm.rank + 1) * size, count))


def twins(build, count=2):
    """Modules with the same initial weights."""
    modules = []
    for _ in range(count):
        rn.manual_seed(3)
        modules.append(build())
    return modules


@functools.cache
def meshes(comm, with_data_only=False):
    """Every grid that the ranks can form."""
    sizes = range(1 if with_data_only or comm.size == 1 else 2, comm.size + 1)
    return [dist.Mesh(comm, tensor=size) for size in sizes if comm.size % size == 0]


@contextmanager
def scratch_folder(comm):
    """One folder for all ranks. After a failure it stays, since the others may not follow."""
    folder = comm.run_on_root(tempfile.mkdtemp)
    yield Path(folder)
    comm.barrier()
    comm.run_on_root(lambda: shutil.rmtree(folder))


def with_adapters(model, targets):
    """Adapters with dropout, and with a second factor that is not zero."""
    nn.attach_lora(model, targets, 2, 3.0, dropout=0.2)
    for name, parameter in model.named_parameters():
        if name.endswith("lora_b"):
            parameter.data = normal(*parameter.shape) / 4
    return model


def total(x):
    """The sum of all elements, of which there may be none."""
    return losses.LossTerms(ops.flatten(x)).loss_sum()


def backward(compute_loss):
    with rn.Tape() as tape:
        loss = compute_loss()
    tape.backward(loss)
    return loss.item()


def assert_same_gradients(divided, dense, tolerance=EXACT):
    """Relative to the model's largest gradient, since some are zero but for rounding."""
    expected = {name: parameter.grad for name, parameter in dense.named_parameters()}
    scale = max(float(np.abs(grad).max()) for grad in expected.values() if grad is not None)
    assert [name for name, _ in divided.named_parameters()] == list(expected)
    for name, parameter in divided.named_parameters():
        assert (parameter.grad is None) == (expected[name] is None), name
        if parameter.grad is not None:
            placement = dist.placement_of(parameter)
            whole = placement.gather(parameter.grad)
            error = np.abs(whole.astype("float64") - expected[name].astype("float64")).max()
            assert error <= tolerance * scale, f"the gradient of {name} is off by {error:.3g}"
            np.testing.assert_array_equal(placement.cut(whole), parameter.grad, "padding")


def assert_same_weights(divided, dense, tolerance=EXACT):
    found, expected = dist.full_state_dict(divided), dense.state_dict()
    assert list(found) == list(expected)
    for name in expected:
        # A key bias starts at zero and has no true gradient, so it holds rounding noise alone.
        scale = max(np.abs(expected[name]).max(), 0.01)
        np.testing.assert_allclose(
            found[name], expected[name], rtol=0, atol=tolerance * scale, err_msg=name, strict=True
        )


class Checks(list):
    """Functions of a communicator. They share one launch, since each costs a second a rank."""

    def add(self, check):
        self.append(check)
        return check

    def run(self):
        comm = dist.world()
        for check in self:
            rn.manual_seed(0)
            check(comm)
        comm.barrier()
        if comm.rank == 0:
            print(f"{len(self)} checks passed on {comm.size} ranks")
