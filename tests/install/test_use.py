"""An installed copy works, outside the checkout."""

import json
import math
import os
import re
import shlex
import shutil

import pytest

from ruda_np import models
from tests.cli.support import TINY

# Two batches of a few rows differ by more than one step gains.
TRAIN = ("train", "--out", "run", "--steps", 2, *TINY, "--batch-size", 96)
# Each install is new, so Numba would compile for each. The reference backend needs no compiler.
WITHOUT_COMPILING = """
import sys, ruda_np, ruda_np.cli
assert ruda_np.__file__.startswith(sys.prefix), ruda_np.__file__
with ruda_np.use_backend("reference"):
    ruda_np.cli.main()
"""


def assert_trained(installed):
    lines = (installed.work / "run" / "metrics.jsonl").read_text().splitlines()
    first, last = (json.loads(line)["loss"] for line in lines)
    assert first == pytest.approx(math.log(257), rel=0.05)
    assert last < first
    assert (installed.work / "run" / "checkpoint" / "manifest.json").is_file()


def train_without_compiling(installed, *launcher, **variables):
    installed.run(*launcher, installed.bin / "python", "-c", WITHOUT_COMPILING, *TRAIN, **variables)
    assert_trained(installed)


@pytest.mark.parametrize("source", ["sdist", "repository"])
def test_an_sdist_and_a_git_url_train(source, fresh, request):
    path = request.getfixturevalue(source)
    fresh.pip("install", path if source == "sdist" else f"git+{path.as_uri()}")
    assert "train" in fresh.ruda_np("--help")
    train_without_compiling(fresh)


def test_the_wheel_trains_read_only_with_no_extra_and_no_mpi(fresh, wheel, tmp_path):
    fresh.pip("install", wheel)
    assert not re.search(r"matplotlib|tokenizers|huggingface|cupy|mpich|torch", fresh.pip("list"))
    bare = {
        "PATH": str(fresh.bin),
        "MPI4PY_LIBMPI": str(tmp_path / "no-libmpi.so"),
        "XDG_CACHE_HOME": str(tmp_path / "cache"),
    }
    for path in (fresh.prefix, *fresh.prefix.rglob("*")):
        if not path.is_symlink():
            path.chmod(path.stat().st_mode & ~0o222)
    # Root ignores permissions, unless it gives up the capability to.
    bound = [shutil.which("setpriv"), "--bounding-set=-dac_override"] if os.geteuid() == 0 else []
    fresh.run(*bound, shutil.which("touch"), fresh.packages / "ruda_np_cpu" / "x", status=1)

    fresh.run(*bound, fresh.bin / "ruda-np", *TRAIN, **bare)
    assert_trained(fresh)
    assert list((tmp_path / "cache").rglob("*.nbc"))

    shutil.rmtree(fresh.work / "run")
    assert "Compiling" not in fresh.run(*bound, fresh.bin / "ruda-np", *TRAIN, **bare)
    report = fresh.run(*bound, fresh.bin / "ruda-np", "doctor", **bare)
    assert re.search(rf"ok +kernel cache .* under {re.escape(str(tmp_path))}/cache", report)
    assert re.search(r"absent +cuda .*CuPy, which is not installed", report)
    assert re.search(r"absent +library", report)


def test_a_missing_extra_gives_a_command_that_installs_it(fresh, wheel, tmp_path):
    download = shutil.copy(wheel, tmp_path)
    fresh.pip("install", download)
    (tmp_path / wheel.name).unlink()
    train_without_compiling(fresh)

    refusal = fresh.ruda_np("plot", "run", "--out", "curves.png", status=2)
    (command,) = re.findall(r"needs matplotlib, which is not installed; run: (.*)", refusal)
    fresh.run(*shlex.split(command))
    fresh.ruda_np("plot", "run", "--out", "curves.png")
    assert (fresh.work / "curves.png").read_bytes().startswith(b"\x89PNG")


def test_the_mpich_extra_brings_a_launcher_and_a_library(fresh, wheel):
    fresh.pip("install", f"{wheel}[mpich]")
    train_without_compiling(fresh, fresh.bin / "mpirun", "-n", 2, PATH=str(fresh.bin))
    assert len(list(fresh.work.glob("run/checkpoint/*.safetensors"))) == 2


def test_the_hf_extra_reads_a_pretrained_tokenizer(fresh, wheel):
    # Elsewhere transformers holds `tokenizers` back. Here it is the newest that the extra allows.
    fresh.pip("install", f"{wheel}[hf]")
    description = json.loads(models.ByteTokenizer().files["tokenizer.json"])
    description["model"]["vocab"]["ab"] = 256
    description["model"]["merges"] = ["a b"]
    description["added_tokens"][0]["id"] = 257
    models.save_config(models.Decoder(), fresh.work / "model")
    (fresh.work / "model" / "tokenizer.json").write_text(json.dumps(description))
    script = (
        "from ruda_np import models; tokenizer = models.load_tokenizer('model');"
        "print(*tokenizer.encode('abc'), tokenizer.decode([256]), tokenizer.vocab_size)"
    )
    assert fresh.run(fresh.bin / "python", "-c", script).split() == ["256", "99", "ab", "258"]
