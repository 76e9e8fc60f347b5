"""`ruda-np train --device cuda`, and what a training step waits for."""

import collections

import numpy as np
import pytest

import ruda_np as rn
from ruda_np import distributed as dist
from ruda_np import losses, models, nn, optim, training
from ruda_np.models.parallelize import parallelize
from tests.cli.support import TINY, column, succeed
from tests.cuda import support
from tests.models.support import IDS, tiny
from tests.support.mpi import mpirun, run_on_ranks

TRAIN = ("train", *TINY, "--steps", 3, "--eval-every", 0)


@pytest.fixture(scope="module")
def text(tmp_path_factory):
    folder = tmp_path_factory.mktemp("text")
    (folder / "text.txt").write_text(" ".join(f"{n} squared is {n * n}." for n in range(300)))
    return "--data", folder / "text.txt", "--cache-dir", folder / "cache"


def on_cpu(*arguments):
    with rn.use_backend("portable"):
        succeed(*arguments)


@pytest.mark.parametrize(
    ("options", "tolerance"),
    [
        ((), 1e-4),
        (("--dtype", "bfloat16", "--tensor-parallel", 2), 1e-2),
        (("--batch-size", 1, "--context-parallel", 2), 1e-4),
    ],
    ids=["sharded", "bfloat16, tensor-parallel", "context-parallel"],
)
def test_two_ranks_train_as_one_process_does_on_the_cpu(tmp_path, text, options, tolerance):
    on_cpu(*TRAIN, *text, *options[:2], "--out", tmp_path / "cpu")
    arguments = (*TRAIN, *text, *options, "--device", "cuda", "--out", tmp_path / "cuda")
    mpirun(2, *support.module_arguments("ruda_np"), *arguments)
    for name in ("loss", "eval_loss"):
        found, expected = (column(tmp_path / run, name) for run in ("cuda", "cpu"))
        np.testing.assert_allclose(found, expected, rtol=tolerance)
    assert min(column(tmp_path / "cuda", "peak_memory_bytes")) > 0


def test_a_script_s_experts_and_metrics_in_uneven_micro_batches():
    def last_metrics(device, balance_weight):
        def loss(model, x):
            rows = (model(rn.tensor(x, device=device)) ** 2).mean(1)
            return losses.LossTerms(rows).reweighted(abs(x[:, 0])), {"rows": rows, "one": 1}

        rn.manual_seed(0)
        arguments = nn.MoE(4, 4, 3, 2, device=device), loss, support.normal(5, 4).astype("float32")
        options = {"micro_batch_size": 2, "balance_weight": balance_weight, "progress": False}
        found = training.Trainer(
            *arguments, lambda m: optim.SGD(m.parameters(), 1.0), steps=2, batch_size=5, **options
        ).run()
        return [found[name] for name in ("loss", "balance_loss", "rows", "one")]

    for weight in (0, 0.5):
        with rn.use_backend("portable"):
            expected = last_metrics("cpu", weight)
        assert last_metrics("cuda", weight) == pytest.approx(expected, rel=1e-4)


def test_the_other_commands(tmp_path, text):
    run, cuda = tmp_path / "run", ("--device", "cuda")
    succeed(*TRAIN, *text, *cuda, "--out", run, "--dtype", "float16", "--sample-tokens", 2)
    succeed("train", "--resume", "--out", run, "--steps", 4)
    assert column(run, "step") == [1, 2, 3, 4]
    assert succeed("generate", "--model", run, "--prompt", "12", "--max-new-tokens", 2, *cuda)
    assert "loss" in succeed(
        "eval", "--model", run, *text, "--seq-len", 16, "--eval-rows", 2, *cuda
    )

    teacher, student = tmp_path / "teacher", tmp_path / "student"
    models.save(tiny("llama", "float32"), teacher)
    short = ("--steps", 2, "--batch-size", 2, "--seq-len", 8)
    quiet = ("--eval-rows", 2, "--sample-tokens", 0)
    succeed("distill", "--teacher", teacher, *text, *short, *quiet, *cuda, "--out", student)
    assert np.isfinite(column(student, "loss")).all()


def steps_wait_for_nothing():
    support.prepare()
    from tests.cuda.stand_in import waits

    for tensor in (1, 2):
        mesh = dist.Mesh(dist.world(), tensor=tensor)
        model = tiny(dtype="bfloat16").to(device="cuda").train()
        parallelize(model, mesh, grad_dtype="float32")
        inner = optim.MuonAdamW(*models.muon_split(model), 0.01)
        optimizer = optim.Fp32MasterOptimizer(inner, clipping=optim.ClipByGlobalNorm(1.0))
        for _ in range(2):  # the first step has the self-checks
            with waits.watched() as log:
                with rn.Tape() as tape:
                    loss = model(IDS, labels=IDS, cu_seqlens=[0, 4, 22]).global_mean(mesh.data)
                tape.backward(loss)
                optimizer.step()
                optimizer.zero_grad()
        assert log == [], "\n".join(log)


@support.emulated_only
def test_a_sharded_step_never_waits_for_the_device():
    run_on_ranks(2, steps_wait_for_nothing)


def unfused_losses_wait_for_nothing():
    support.prepare()
    from tests.cuda.stand_in import waits

    comm, layout = dist.world(), losses.VocabParallelLossLayout([8, 8], 15)
    whole = support.normal(3, 16)
    logits = rn.tensor(whole[:, 8 * comm.rank :][:, :8], dtype="float32", device="cuda")
    for _ in range(2):
        with waits.watched() as log:
            terms = losses.VocabParallelCrossEntropy(layout).forward_terms(logits, [0, 9, 14], comm)
    assert log == [], "\n".join(log)
    expected = np.log(np.exp(whole[:, :15]).sum(axis=1)) - whole[range(3), [0, 9, 14]]
    np.testing.assert_allclose(terms.values.numpy(), expected, rtol=1e-5)
    with pytest.raises(ValueError, match="99"):
        losses.VocabParallelCrossEntropy(layout).forward_terms(logits, [0, 9, 99 * comm.rank], comm)


@support.emulated_only
def test_a_sharded_loss_on_logits_never_waits_for_the_device():
    run_on_ranks(2, unfused_losses_wait_for_nothing)


@support.emulated_only
def test_the_training_loop_waits_only_to_log(tmp_path, text):
    from tests.cuda.stand_in import waits

    counts = []
    for steps in (1, 2, 5):  # the first run has the self-checks
        with waits.watched() as log:
            options = ("--steps", steps, "--dtype", "bfloat16", "--device", "cuda")
            succeed(*TRAIN, *text, *options, "--out", tmp_path / str(steps))
        counts.append(collections.Counter(log))
    in_three_steps = counts[2] - counts[1]
    assert in_three_steps.total() == 3 * len(["loss", "gradient norm", "step time"]), in_three_steps
