"""What ranks must refuse together. Each function runs on all ranks of one launch."""

import json
import os
import shutil
import socket
import subprocess
from contextlib import chdir, contextmanager
from dataclasses import replace
from pathlib import Path
from unittest import mock

import numpy as np
import pytest

import ruda_np as rn
from ruda_np import checkpoint, models, nn, optim, training
from ruda_np import distributed as dist
from ruda_np.backend import Backend
from ruda_np.comm import shared_files
from ruda_np.common.memory import MemoryLimit
from ruda_np.data import cache, checksums
from ruda_np.training.preflight import agreement
from tests.cli.support import BRIEF, column, run_cli, succeed

SMALL = models.DecoderConfig(hidden_size=32, intermediate_size=32, layer_types=("full_attention",))
TRAIN = ("train", *BRIEF, "--hidden-size", 32, "--layer-types", "full_attention", "--steps", 2)
IDS = np.arange(32).reshape(4, 8)
TEXT = "".join(f"Line {number} of the text.\n" for number in range(99))


def refused(message, *arguments):
    outcome = run_cli(*arguments)
    assert outcome.code == 2, outcome
    assert dist.world().rank or message in outcome.err, outcome.err


@contextmanager
def leaving_as_it_is(folder):
    def listing():
        dist.world().barrier()
        found = sorted(folder.rglob("*"))
        dist.world().barrier()
        return found

    before = listing()
    yield
    assert listing() == before


def trainer(optimizer=lambda model: optim.AdamW(model.parameters()), config=SMALL, **options):
    def loss(model, ids):
        return model(ids, labels=ids)

    options = {"steps": 1000, "batch_size": 2, "progress": False, **options}
    return training.Trainer(models.Decoder(config), loss, IDS, optimizer, **options)


def save_model(folder, seed=0, **changes):
    rn.manual_seed(seed)
    models.save(models.Decoder(replace(SMALL, **changes)), folder, overwrite=True)
    rn.manual_seed(0)


def on_one_machine(folder):
    comm, folder = dist.world(), Path(folder)
    own = folder / f"rank{comm.rank}"
    own.mkdir()
    (own / "a.txt").write_text(TEXT)
    (own / "c.toml").write_text(f"lr = 0.00{comm.rank + 1}")
    save_model(own / "model")
    with mock.patch.object(shared_files, "_PATIENCE_SECONDS", 0.01), chdir(own):
        with leaving_as_it_is(folder):
            check_working_folders(comm, folder)
            check_flags(comm, folder)
            check_scripts(comm)
            check_memory_of_a_node(comm, folder)
        check_what_may_differ(comm, folder)
        check_model_files(comm, folder)
        check_checkpoints(comm, folder)
        check_a_late_view(comm, folder)


def check_working_folders(comm, folder):
    found = f"--out is {folder}/rank0/a/run on rank 0 and {folder}/rank1/a/run on rank 1, as they"
    for command in (TRAIN, ("distill", "--teacher", "model"), ("dpo", "--model", "model")):
        refused(found, *command, "--out", "a/run")
    with pytest.raises(ValueError, match="different working folders"):
        trainer(out="run")


def check_flags(comm, folder):
    train, evaluate = (*TRAIN, "--out", folder / "run"), ("eval", "--model", folder / "rank0/model")
    for message, first, other in [
        ("--lr is 0.001 on rank 0 and 0.002 on rank 1", ("--config", "c.toml"), None),
        ("--tensor-parallel is not set on rank 0 and 2 on", (), ("--tensor-parallel", 2)),
        ("--replicas is 2 on rank 0 and not set on", ("--replicas", 2), ()),
        ("--resume is False on rank 0 and True on", (), ("--resume",)),
        ("--stop-after is 1 on rank 0 and not set on", ("--stop-after", 1), ()),
        ("--eval-data is 'given' on rank 0 and not", ("--eval-data", "a.txt"), ()),
        ("on rank 0 and 'none' on", ("--tokenizer", "model"), ("--tokenizer", "none")),
    ]:
        refused(message, *train, *(other if comm.rank and other is not None else first))
    refused("the command is 'train' on rank 0 and 'eval'", *(evaluate if comm.rank else train))
    generate = ("generate", *evaluate[1:], "--prompt", "a")
    refused("some ranks run train, and others something", *(train if comm.rank else generate))
    refused("'eval' on rank 0 and 'eval --passkey'", *evaluate, *["--passkey"][: comm.rank])
    refused("--seq-len is 8 on rank 0 and 9", *evaluate, "--seq-len", 8 + comm.rank)
    refused("--trials is 1 on rank 0 and 2", *evaluate, "--passkey", "--trials", 1 + comm.rank)

    agreement._version.cache_clear()
    with mock.patch.object(rn, "__version__", f"1.{comm.rank}"):
        refused("the version of ruda-np is '1.0, source", *train)
        with pytest.raises(ValueError, match=r"on rank 0 and '1\.1, source"):
            trainer()
    agreement._version.cache_clear()


def check_scripts(comm):
    def adamw(**options):
        return {"optimizer": lambda model: optim.AdamW(model.parameters(), **options)}

    rank = comm.rank
    for message, options in {
        "weight_decay of the optimizer's group 0 is 0": adamw(weight_decay=rank),
        "clipping of the optimizer's group 0": adamw(clipping=optim.ClipByGlobalNorm(1 + rank)),
        "the optimizer's skip_nonfinite is False": adamw(skip_nonfinite=bool(rank)),
        "schedule's final_ratio": {"schedule": optim.WarmupDecay(1, 1000, final_ratio=rank / 9)},
        "schedule's peak_lr": {"schedule": (lambda n: 1) if rank else optim.WarmupDecay(1, 9)},
        "the model's rope_theta": {"config": replace(SMALL, rope_theta=9 + rank)},
    }.items():
        with pytest.raises(ValueError, match=message):
            trainer(**options)
    with pytest.raises(ValueError, match="Mesh: tensor is 1 on rank 0 and 2 on rank 1"):
        dist.Mesh(comm, tensor=1 + rank)
    check_a_scripts_schedule(comm)


def check_a_scripts_schedule(comm):
    """It may keep state, so it is asked only in order. Rank 0's rates count."""
    asked, used = [], []

    def schedule(step):
        asked.append(step)
        return 0.5**step * (1 + comm.rank * [0, 1e-15, 1, 1][step])

    def on_step(_, metrics):
        used.append(metrics["lr"])

    with mock.patch.object(agreement._logger, "warning") as warning:
        trainer(schedule=schedule, steps=4, on_step=on_step).run()
    assert (asked, used) == ([0, 0, 1, 2, 3], [1, 0.5, 0.25, 0.125])
    assert [call.args[1] for call in warning.call_args_list] == [2] * bool(comm.rank)


def check_memory_of_a_node(comm, folder):
    """float32 with AdamW takes 16 bytes a parameter, once for each replica."""
    size = 16 * sum(each.size for each in models.Decoder(SMALL).parameters())

    def fits(share, pool, **mesh):
        limits = [MemoryLimit(int(share * size), "there are", pool)]
        with mock.patch.object(Backend, "_memory_limits", return_value=limits):
            try:
                return bool(trainer(mesh=dist.Mesh(comm, **mesh)))
            except ValueError as error:
                assert "does not fit in memory" in str(error)  # noqa: PT017
                return False

    assert [fits(share, "node") for share in (0.99, 1.5)] == [False, True]
    assert [fits(share, "node", replicate=2) for share in (1.99, 2.01)] == [False, True]
    assert [fits(share, None, replicate=2) for share in (0.99, 1.01)] == [False, True]
    assert [fits(share, None, tensor=2) for share in (0.49, 0.55)] == [False, True]
    huge = ("--hidden-size", 32768, "--layers", 64)
    refused("rank 0 and 1 more beside it need at least", "train", *huge, "--out", folder / "run")


def check_what_may_differ(comm, folder):
    """Each rank has its own working folder, copies of the files and a cache."""
    flags = (*BRIEF, "--steps", 2, "--model", "model", "--data", "a.txt", "--cache-dir", "cache")
    succeed("train", *flags, "--out", "../run")
    assert column(folder / "run", "step") == [1, 2]
    Path("b.txt").write_text(TEXT + "!" * comm.rank)
    refused(
        "is not the same text on rank 1 as on", "train", *flags, "--data", "b.txt", "--out", "../b"
    )


def check_model_files(comm, folder):
    def differs(name, *command):
        found = f"{folder}/rank1/other/{name} on rank 1 differs from {folder}/rank0/other/{name}"
        refused(found, *command, "--model", "other")

    save_model("other", seed=comm.rank)
    differs("model.safetensors", "eval")
    save_model("other", rope_theta=9 + comm.rank)
    differs("config.json", "train", "--from-scratch", "--out", "../b")
    save_model("other")
    path = Path("other/tokenizer.json")
    path.write_text(json.dumps(json.loads(path.read_bytes()) | {"version": str(comm.rank)}))
    differs("tokenizer.json", "train", "--out", "../b")


def check_checkpoints(comm, folder):
    model = dist.fully_shard(nn.Linear(4, 4), comm)
    with pytest.raises(checkpoint.CheckpointError, match="different working folders"):
        checkpoint.save("saved", model)
    assert not list(Path("saved").glob("*"))

    checkpoint.save(folder / "saved", model, extra="old")
    shutil.copytree(folder / "saved", "copy")
    assert checkpoint.load("copy", model) == "old"
    checkpoint.save(folder / "rank0/copy", model, extra="new")
    with pytest.raises(checkpoint.CheckpointError, match=r"manifest\.json on rank 1 differs"):
        checkpoint.load("copy", model)
    checkpoint.save(folder / "rank0/only", model)
    with pytest.raises(checkpoint.CheckpointError, match=r"rank 1 has no .* do not share"):
        checkpoint.load("only", model)


def check_a_late_view(comm, folder):
    """On a file system that caches, what a rank does not see at first is waited for."""
    exists, looks = Path.exists, []

    def late(path):
        looks.append(path)
        return looks.count(path) > 3 and exists(path)

    with mock.patch.object(Path, "exists", late):
        with mock.patch.object(shared_files, "_may_be_cached", return_value=True):
            shared_files.require_shared(folder / "late", comm)
        with pytest.raises(ValueError, match="do not see each other's files"):
            shared_files.require_shared(folder / "late", comm)


def on_nodes(folder):
    """Each rank has namespaces of its own. Ranks 0 and 1 act as one node, and 2 and 3 another."""
    comm, folder = dist.world(), Path(folder)
    node = f"node{comm.rank // 2}"
    socket.sethostname(node)
    local, shared = folder / "local", folder / "shared"
    for path in (local, shared, folder / node):
        path.mkdir(exist_ok=True)
    mount("--bind", folder / node, local)
    comm.run_on_root(lambda: (shared / "a.txt").write_text(TEXT))
    with mock.patch.object(shared_files, "_PATIENCE_SECONDS", 0.01):
        check_local_disks(comm, local, shared)
        check_caches(comm, local, shared)


def mount(*arguments):
    subprocess.run(["mount", *map(str, arguments)], check=True)


def check_local_disks(comm, local, shared):
    unshared = "but rank 2 (node1) and rank 0 do not see each other's files there"
    with leaving_as_it_is(local):
        refused(f"--out is {local}/run, {unshared}", *TRAIN, "--out", local / "run")
    succeed(*TRAIN, "--out", shared / "run", "--stop-after", 1)
    if comm.rank == 2:
        shutil.copytree(shared / "run", local / "run")
    comm.barrier()
    succeed("train", "--out", shared / "run", "--resume")
    if comm.rank == 0:
        shutil.copytree(shared / "run", local / "run")
        (local / "a.txt").write_text(TEXT)
        save_model(local / "model")
    with leaving_as_it_is(local):
        refused(unshared, "train", "--out", local / "run", "--resume")
        refused("manifest.json on rank 2 (node1) differs", "eval", "--model", local / "run")
        refused("rank 2 (node1) has no", "eval", "--model", local / "model")
    with leaving_as_it_is(shared):
        flags = ("--data", local / "a.txt", "--cache-dir", local, "--out", shared / "b")
        refused("--data: on rank 2 (node1), no file", *TRAIN, *flags)

    (read_only := shared / "read-only").mkdir(exist_ok=True)
    if comm.rank == 3:
        mount("--bind", "-o", "ro", read_only, read_only)
    with leaving_as_it_is(shared):
        found = f"rank 3 (node1) cannot write in {read_only} (Read-only file system)"
        refused(found, *TRAIN, "--out", read_only / "run")


def check_caches(comm, local, shared):
    def work(folder):
        """The ranks that tokenise, those that check, and rank 0's notes."""
        with (
            mock.patch.object(cache, "write_corpus", wraps=cache.write_corpus) as write,
            mock.patch.object(checksums, "damage_of", wraps=checksums.damage_of) as check,
            mock.patch("ruda_np.data.text._logger.warning") as warn,
        ):
            rows, _ = training.load_text(shared / "a.txt", tokenizer, 8, cache_dir=folder)
        assert rows.corpus.tokens.tolist() == [*TEXT.encode(), tokenizer.eos_id]
        counts = np.array(comm.all_gather_values([write.call_count, check.call_count]))
        notes = comm.broadcast_value(str(warn.call_args_list))
        return *(np.flatnonzero(each).tolist() for each in counts.T), notes

    def damage(folder, rank):
        if comm.rank == rank:
            (path,) = folder.glob("*/tokens")
            path.write_bytes(path.read_bytes().replace(b"L", b"M"))
        comm.barrier()

    tokenizer, common, own = models.ByteTokenizer(), shared / "cache", local / "cache"
    assert [work(common), work(common)] == [([0], [], "[]"), ([], [0], "[]")]
    assert [work(own), work(own)] == [([0, 2], [], "[]"), ([], [0, 2], "[]")]
    damage(common, 0)
    assert work(common)[:2] == ([0], [0])
    damage(own, 2)
    made, checked, notes = work(own)
    assert (made, checked) == ([2], [0, 2])
    assert "rank 2 (node1)" in notes

    damage(common, 0)
    mount("--bind", "-o", "ro", common, common)
    assert os.statvfs(common).f_flag & os.ST_RDONLY
    assert "kept for this job only" in work(common)[2]
