"""A script's runs under mpirun. tests/cli/test_ranks.py calls them in its launches."""

from unittest import mock

import numpy as np
import pytest

import ruda_np as rn
from ruda_np import distributed as dist
from ruda_np import nn, optim, training
from ruda_np.training import rescue
from tests.training import support
from tests.training.support import X, Y, adamw, errors, line


def fit(out, steps, loss=errors, **options):
    options = {"steps": steps, "batch_size": 5, "progress": False, **options}
    return training.Trainer(line(), loss, (X, Y), adamw, out=out, resume=True, **options)


def check_scripts(folder, tensor):
    comm = dist.world()
    mesh = dist.Mesh(comm, tensor=tensor)
    for form in support.FORMS:
        for size in (None, 2):
            support.check_the_mean(form, micro_batch_size=size)
    check_a_split_of_one_s_own(mesh)
    support.check_two_tokens()
    support.check_experts(mesh=mesh)
    support.check_experts(mesh=mesh, micro_batch_size=1, recompute=True)

    def stop_on_the_last_rank(trainer, metrics):
        if (metrics["step"], comm.rank) == (2, comm.size - 1):
            trainer.stop()

    assert fit(folder / "script", 4, on_step=stop_on_the_last_rank).run()["step"] == 2
    check_rescues(folder)
    check_a_rank_that_fails_alone()
    check_a_changed_base(folder, mesh)
    check_refusals(comm, folder)


def check_rescues(folder):
    """Only the last rank fails."""
    comm = dist.world()

    def add_text(trainer, metrics):
        if (trainer.step, comm.rank) == (3, comm.size - 1):
            metrics["sample"] = "text"

    def picky(model, batch):
        found = errors(model, batch)
        if not model.training and trainer.step == 3 and comm.rank == comm.size - 1:
            raise ValueError("bad row")
        return found

    for name, message, options in [
        ("hook", "'sample' is 'text'", {"on_step": add_text}),
        ("held out", "bad row", {"loss": picky, "eval_data": (X, Y), "eval_every": 3}),
    ]:
        trainer = fit(folder / name, 4, **options)
        with pytest.raises(ValueError, match=message):
            trainer.run()
        assert fit(folder / name, 4).step == 3
        assert [metrics["step"] for metrics in training.read_metrics(folder / name)] == [1, 2, 3]


def check_a_rank_that_fails_alone():
    """It raises while the others wait for it in a collective."""
    comm, save = dist.world().split(0), mock.Mock()

    def fail_or_wait():
        with rescue.rescuing(comm, save):
            if comm.rank == 0:
                raise KeyError("alone")
            comm.barrier()
            raise SystemExit

    raises = pytest.raises(SystemExit if comm.rank else KeyError)
    with mock.patch.object(rescue, "_PATIENCE_SECONDS", 0.01), raises:
        fail_or_wait()
    if comm.rank == 0:
        comm.barrier()
    else:
        comm._channels.duplicate("rescue").Ibarrier().Wait()
    save.assert_not_called()


def check_a_changed_base(folder, mesh):
    """The base is a LoRA run, so it has both weights in files and merged ones."""
    base = training.load_frozen(folder / "lora", dtype="float64")
    nn.attach_lora(base.model, "q_proj", 2, 2.0)

    def build():
        arguments = base.model, errors, (X, Y), adamw
        training.Trainer(
            *arguments, steps=1, batch_size=1, mesh=mesh, out=folder / "x", frozen=base
        )

    build()
    build()  # now sharded, and read
    if mesh.world.rank == mesh.world.size - 1:
        base.model.model.embed_tokens.weight.data[...] = 0
        base.model.blocks[0].mlp.up_proj.weight.data[...] = 0
    with pytest.raises(ValueError, match=r"embed_tokens.weight', '[\w.]*up_proj.weight' are not"):
        build()


def check_a_split_of_one_s_own(mesh):
    model = dist.column_parallel(nn.Linear(3, 2, dtype="float64"), mesh.tensor, gather_output=True)
    residual = model(X).numpy()[:, 0] - Y
    _, gradients = support.first_step(model, errors, support.InOrder(X, Y), mesh=mesh)
    np.testing.assert_allclose(gradients["weight"][0], 2 * residual @ X / 7, rtol=1e-12)


def check_refusals(comm, folder):
    def refused(message, model, optimizer=adamw, data=(X, Y), **options):
        with pytest.raises(ValueError, match=message):
            training.Trainer(model, errors, data, optimizer, steps=1, batch_size=2, **options)

    model = line()
    refused("built before the model was sharded", model, adamw(model))
    refused("sharded over 1 rank", dist.fully_shard(line(), dist.Communicator()))
    refused("the data is .* on rank 0 and", line(), data=(X, Y + comm.rank))
    for name, options in {
        "out": {"out": None if comm.rank else folder / "a"},
        "resume": {"out": folder / "a", "resume": comm.rank == 0},
        "overwrite": {"out": folder / "a", "overwrite": comm.rank == 0},
        "eval_first": {"eval_data": (X, Y), "eval_first": comm.rank == 0},
        r"schedule\(0\)": {"schedule": lambda step: comm.rank},
        "lr": {"optimizer": lambda model: optim.SGD(model.parameters(), 1 + comm.rank)},
    }.items():
        refused(f"{name} is .* on rank 0 and", line(), **options)
    rn.manual_seed(comm.rank)
    refused("seed is 0 on rank 0 and 1 on rank 1", model)


def check_resume_alone(folder):
    """Of the run that `check_scripts` stopped."""
    for name in ("script", "unbroken"):
        fit(folder / name, 4).run()
    found, expected = (
        [metrics["loss"] for metrics in training.read_metrics(folder / name)]
        for name in ("script", "unbroken")
    )
    np.testing.assert_allclose(found, expected, rtol=1e-10)
