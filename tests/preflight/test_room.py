"""Runs that have no room in memory or on the disk, and the limits that say so."""

import os
import subprocess
import sys
from unittest import mock

import numpy as np
import pytest

import ruda_np as rn
from ruda_np import models, nn, optim, training
from ruda_np.autograd import parameter
from ruda_np.backend import Backend
from ruda_np.common import memory
from ruda_np.data import text
from tests.cli.support import BRIEF, refusal, succeed
from tests.preflight.rank_checks import SMALL, TRAIN, save_model

V2 = "0::/job/step", "30 25 0:26 / {} rw - cgroup2 cgroup2 rw"
V1 = "4:memory:/job/step", "40 36 0:36 / {} rw - cgroup cgroup rw,memory"


@pytest.mark.parametrize(
    ("version", "swap", "files", "expected"),
    [
        (V2, 0, {"job/step/memory.max": "max", "job/memory.max": 300}, [300]),
        (V2, 1, {"job/memory.max": 300, "job/memory.swap.max": "max"}, [1324]),
        (V2, 1, {"job/step/memory.max": 300, "job/step/memory.swap.max": 0}, [300]),
        (V1, 0, {"job/memory.limit_in_bytes": 300, "memory.limit_in_bytes": 2**63 - 4096}, [300]),
        (V1, 1, {"job/memory.limit_in_bytes": 300, "job/memory.memsw.limit_in_bytes": 400}, [400]),
        (V1, 0, {"job/memory.limit_in_bytes": 300, "job/memory.use_hierarchy": 0}, []),
    ],
)
def test_limits_of_the_node_and_its_cgroups(tmp_path, version, swap, files, expected):
    (tmp_path / "self").mkdir()
    (tmp_path / "job/step").mkdir(parents=True)
    files = files | {"self/cgroup": version[0], "self/mountinfo": version[1].format(tmp_path)}
    files["meminfo"] = f"MemTotal:  8 kB\nMemFree:  1 kB\nSwapTotal:  {swap} kB"
    for name, content in files.items():
        (tmp_path / name).write_text(f"{content}\n")
    shared = [limit.bytes for limit in memory.host_limits(tmp_path) if limit.pool is not None]
    assert shared == [1024 * (8 + swap), *expected]


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces the limit")
def test_an_address_space_limit_is_named_with_the_flags_that_help(tmp_path):
    command = ["sh", "-c", 'ulimit -v 4000000; exec "$@"', "sh", sys.executable, "-m", "ruda_np"]
    command += ["train", "--out", tmp_path / "run", "--seq-len", "32768", "--batch-size", "4"]
    threads = dict.fromkeys(("OPENBLAS_NUM_THREADS", "RUDA_NP_NUM_THREADS"), "1")
    done = subprocess.run(command, capture_output=True, text=True, env=os.environ | threads)
    assert done.returncode == 2
    assert "(ulimit -v) to 4.1 GB; try --recompute, a smaller --micro-batch-size" in done.stderr
    assert not list(tmp_path.iterdir())


def limited(size):
    limits = [memory.MemoryLimit(size, "there are", None)]
    return mock.patch.object(Backend, "_memory_limits", return_value=limits)


@pytest.mark.parametrize(
    "command",
    [
        ("train", "--model"),
        ("train", "--lora-rank", 2, "--model"),
        ("distill", "--teacher"),
        ("dpo", "--data", __file__, "--model"),
    ],
)
def test_a_model_is_refused_before_its_weights_or_the_text_are_read(tmp_path, command):
    save_model(tmp_path / "model")
    with (
        limited(50_000),
        mock.patch.object(text, "open_corpus", None),
        mock.patch.object(parameter.Parameter, "data", None),
    ):
        message = refusal(*command, tmp_path / "model", "--out", tmp_path / "run")
    assert "the process needs at least" in message
    assert ("frozen weights" in message) == (command != ("train", "--model"))
    assert ("--lora-rank" in message) == (command[0] != "distill" and "--lora-rank" not in command)
    assert not (tmp_path / "run").exists()


def test_distill_counts_activations_before_it_aligns(tmp_path):
    save_model(tmp_path / "model", layer_types=("full_attention",) * 2)
    flags = ("--teacher", tmp_path / "model", "--train-all", "--out", tmp_path / "run")
    with limited(5_000_000), mock.patch.object(parameter.Parameter, "data", None):
        assert "(activations" in refusal("distill", *flags, "--seq-len", 4096)


def test_eval_is_refused_too_unless_the_check_is_off(tmp_path, monkeypatch):
    save_model(tmp_path)
    with limited(50_000):
        assert "--dtype bfloat16" in refusal("eval", "--model", tmp_path, "--passkey")
        assert "a smaller --batch-size" in refusal("eval", "--model", tmp_path)
        monkeypatch.setenv("RUDA_NP_CHECK_ROOM", "0")
        succeed("eval", "--model", tmp_path, *BRIEF[:-2])


def test_a_script_s_own_model_is_judged_by_its_optimizer():
    def build(kind):
        def optimizer(model):
            return kind(model.parameters())

        model, data = nn.Linear(100, 100, bias=False), np.zeros((2, 100), "float32")
        training.Trainer(model, lambda f, x: f(x).sum(), data, optimizer, steps=2, batch_size=2)

    with limited(80_000):
        build(optim.SGD)
        with pytest.raises(ValueError, match=r"160\.0 kB \(optimizer state 80\.0 kB, weights 40"):
            build(optim.AdamW)


def test_a_disk_must_hold_the_checkpoints_that_are_there_at_once(tmp_path):
    def with_free(share):
        blocks = int(share * size)
        disk = os.statvfs_result((1, 1, 10 * size, blocks, blocks, 9, 9, 9, 0, 255))
        return mock.patch.object(os, "statvfs", return_value=disk)

    first, second = ((*TRAIN, "--out", tmp_path / name) for name in "ab")
    succeed(*first, "--dtype", "bfloat16", "--stop-after", 1)
    size = sum(path.stat().st_size for path in tmp_path.glob("a/checkpoint/*.safetensors"))
    with with_free(0.9):
        assert "a checkpoint takes at least" in refusal(*second, "--dtype", "bfloat16")
        assert "2 are there at once" in refusal(*first, "--resume")
    with with_free(1):
        assert "at once" in refusal(*second, "--dtype", "bfloat16", "--save-every", 1)
        assert not (tmp_path / "b").exists()
        succeed(*first, "--resume")
    with with_free(0):
        succeed(*first, "--resume")  # it is finished, and saves nothing
        succeed(*first, "--dtype", "bfloat16", "--overwrite")


class Wrapped(nn.Module):
    def __init__(self, inner):
        self.inner = inner

    def forward(self, *arguments, **options):
        return self.inner(*arguments, **options)


@pytest.mark.parametrize("part", ["embed_tokens", "lm_head"])
def test_a_decoder_with_a_scripts_own_table_or_head_trains(part):
    losses = []
    for wrap in (Wrapped, lambda module: module):
        rn.manual_seed(0)
        model = models.Decoder(SMALL)
        owner = model if part == "lm_head" else model.model
        setattr(owner, part, wrap(getattr(owner, part)))
        data, _ = training.load_text(None, model.tokenizer, seq_len=8)
        optimizer = optim.AdamW(model.parameters())
        run = training.Trainer(
            model, training.next_token_loss, data, optimizer, steps=2, batch_size=2
        )
        losses.append(run.run()["loss"])
    assert losses[0] == losses[1]
