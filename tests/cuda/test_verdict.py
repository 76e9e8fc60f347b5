"""`make gpu-verdict`: what it records when things go wrong, and that its rows run."""

import importlib.metadata
import json
import math
import os
import socket
import subprocess
import sys
import time
import zipfile
from unittest import mock

import pytest

from bench.gpu import environment
from bench.gpu.parts import Benchmarks, Launcher, run_tests
from bench.gpu.record import BENCH_PARTS, PARTS, Record, anonymous, fingerprints
from tests.cuda.support import emulated_only
from tests.support import mpi

pytestmark = emulated_only

MACHINE = {"card": "A Card"}


def only_record(folder):
    (path,) = folder.glob("*.json")
    return path.name, json.loads(path.read_text())


def finished(folder, statuses, *, small=False):
    record = Record(folder, MACHINE, list(statuses), small)
    for part, status in statuses.items():
        record.update(part, status=status)
    return record


def test_a_whole_run_is_partial_until_its_last_part_ends(tmp_path):
    record = Record(tmp_path, MACHINE, PARTS, small=False)
    for part in PARTS:
        name, found = only_record(tmp_path)
        assert (name, found["verdict"], found["whole"]) == ("partial-a-card.json", "partial", False)
        assert record.exit_status == 3
        record.update(part, status="passed")
    name, found = only_record(tmp_path)
    assert (name, found["verdict"], found["whole"]) == ("verdict-a-card.json", "passed", True)
    assert record.exit_status == 0

    record.update("delta", missing=["a peer"])
    found = only_record(tmp_path)[1]
    assert (found["verdict"], found["missing"]) == ("passed, with something missing", ["a peer"])
    assert record.exit_status == 0
    assert "Missing: a peer" in record.summary()

    record.update("tests", status="failed", failed={"a test": "why"})
    assert (only_record(tmp_path)[1]["verdict"], record.exit_status) == ("failed", 1)


@pytest.mark.parametrize(
    ("statuses", "small", "exit_status"),
    [
        ({"tests": "passed"}, False, 0),
        (dict.fromkeys(PARTS, "passed"), True, 0),
        (dict.fromkeys(PARTS, "passed") | {"tests": "unfinished"}, False, 3),
    ],
    ids=["chosen parts", "small sizes", "cut short"],
)
def test_a_partial_run_cannot_pass_for_a_whole_one(tmp_path, statuses, small, exit_status):
    whole = finished(tmp_path, dict.fromkeys(PARTS, "passed")).path
    before = whole.read_text()
    record = finished(tmp_path, statuses, small=small)
    found = json.loads(record.path.read_text())
    assert record.path.name.startswith("partial-")
    assert (found["verdict"], found["whole"], record.exit_status) == ("partial", False, exit_status)
    assert whole.read_text() == before


def test_messages_lose_the_folders_and_the_name_of_the_machine():
    message = f"{socket.gethostname()}: File '/home/me/a-b/x.py' in tests/cuda, 1/2\nmore"
    assert anonymous(message) == "HOST: File 'x.py' in tests/cuda, 1/2"


@pytest.mark.parametrize(
    "file",
    ["backends/ruda_np_cuda/kernels/a.cuh", "ruda_np/optim/a.py", "tests/a.py", "bench/a.py"],
)
def test_each_kind_of_source_changes_a_fingerprint(tmp_path, file):
    (path := tmp_path / file).parent.mkdir(parents=True)
    path.write_text("1")
    before = fingerprints(tmp_path)
    path.with_suffix(".json").write_text("a record")
    assert fingerprints(tmp_path) == before
    path.write_text("2")
    assert len(fingerprints(tmp_path).items() - before.items()) == 1


def test_the_backends_and_the_wheels_need_no_install(tmp_path):
    (wheels := tmp_path / "wheels").mkdir()
    (scratch := tmp_path / "scratch").mkdir()
    with zipfile.ZipFile(wheels / "mpich-1-py3-none-any.whl", "w") as wheel:
        launcher = zipfile.ZipInfo("mpich-1.data/data/bin/mpirun")
        launcher.external_attr = 0o755 << 16
        wheel.writestr(launcher, "")
    variables = environment.prepare(scratch, wheels)
    assert os.access(variables["MPIRUN"], os.X_OK)
    assert str(scratch) in variables["PYTHONPATH"].split(os.pathsep)
    (declared,) = importlib.metadata.distributions(path=[str(scratch)])
    assert declared.entry_points["cuda"].value == "ruda_np_cuda:CudaBackend"


SOME_TESTS = """
import os, time, pytest
def test_passes(): pass
def test_lacks_a_launcher(): pytest.skip("missing: a launcher")
def test_is_not_meant_for_it(): pytest.skip("examines the emulator")
def test_last(): {}
"""


@pytest.mark.parametrize(
    ("last", "seconds", "status", "failed"),
    [
        ("pass", math.inf, "passed", []),
        ("assert 0", math.inf, "failed", ["test_last"]),
        ("os._exit(0)", math.inf, "unfinished", ["pytest"]),
        ("raise KeyboardInterrupt", math.inf, "unfinished", ["pytest"]),
        ("time.sleep(600)", 15, "unfinished", []),
    ],
)
def test_what_is_recorded_of_tests(tmp_path, last, seconds, status, failed):
    (file := tmp_path / "test_some.py").write_text(SOME_TESTS.format(last))
    variables = mpi.environment(PYTEST_DISABLE_PLUGIN_AUTOLOAD="1")
    launcher = Launcher([sys.executable, "-m"], variables, tmp_path)
    record = Record(tmp_path, MACHINE, ["tests"], small=False)
    run_tests("tests", [str(file)], launcher, record, time.monotonic() + seconds)
    found = only_record(tmp_path)[1]
    part = found["parts"]["tests"]
    assert (part["status"], part["passed"]) == (status, 1 + (status == "passed"))
    assert [name.rpartition(":")[2] for name in part["failed"]] == failed
    assert part["skipped"] == {"missing: a launcher": 1, "examines the emulator": 1}
    assert found["missing"] == ["a launcher"]
    assert (record.exit_status == 0) == (status == "passed")


def test_tests_in_several_processes_are_counted_once(tmp_path):
    (file := tmp_path / "test_some.py").write_text(SOME_TESTS.format("pass"))
    launcher = Launcher([sys.executable, "-m"], mpi.environment(), tmp_path)
    record = Record(tmp_path, MACHINE, ["tests"], small=False)
    run_tests("tests", [str(file), "--numprocesses=2"], launcher, record, math.inf)
    part = only_record(tmp_path)[1]["parts"]["tests"]
    assert (part["status"], part["passed"]) == ("passed", 2)


def test_a_part_that_skips_everything_has_not_passed(tmp_path):
    (file := tmp_path / "test_some.py").write_text(SOME_TESTS.format("pass"))
    launcher = Launcher([sys.executable, "-m"], mpi.environment(), tmp_path)
    record = Record(tmp_path, MACHINE, ["sanitizer"], small=False)
    run_tests("sanitizer", [str(file), "-k", "lacks"], launcher, record, math.inf)
    assert only_record(tmp_path)[1]["parts"]["sanitizer"]["status"] == "skipped"
    assert (record.missing, record.exit_status) == (["a launcher"], 0)


def test_no_row_keeps_the_others_from_running(tmp_path):
    python = [sys.executable, "-m", "tests.cuda.faulty_rows"]
    record = Record(tmp_path, MACHINE, ["norms"], small=True)
    bench = Benchmarks("norms", ["--small"], Launcher(python, mpi.environment(), tmp_path), record)
    bench.measure(math.inf, patience=15)
    found = only_record(tmp_path)[1]
    part = found["parts"]["norms"]
    assert (part["status"], record.exit_status) == ("failed", 1)
    assert part["failed"] == {
        "raises": "FileNotFoundError: [Errno 2] No such file or directory: 'file'",
        "dies": "its process ended with status 9",
        "hangs": "it hung for 15 s",
        "differs": "differs from Peer (compiled) by 0.091",
        "is not a number": "differs from Peer (eager) by nan",
    }
    assert found["missing"] == ["Peer (compiled) fails on has a peer that dies", "absent_package"]
    sound = part["rows"][-1]
    fastest = min(form["ms"] for form in sound["forms"].values())
    assert sound["speedup"] == pytest.approx(fastest / sound["ours"]["ms"], abs=1e-3)


def test_the_worker_that_has_rehearsed_waits_and_then_measures(tmp_path):
    launcher = Launcher([sys.executable, "-m", "tests.cuda.stand_in"], mpi.environment(), tmp_path)
    record = Record(tmp_path, MACHINE, ["mamba"], small=True)
    bench = Benchmarks("mamba", ["--small"], launcher, record)
    with mock.patch.object(Launcher, "start", autospec=True, side_effect=Launcher.start) as start:
        bench.rehearse(math.inf)
        time.sleep(1)
        assert only_record(tmp_path)[1]["parts"]["mamba"]["status"] == "not run"
        bench.measure(math.inf, math.inf)
    assert (start.call_count, record.exit_status) == (1, 0)


def test_a_signal_ends_the_run_and_leaves_a_partial_record(tmp_path):
    command = [sys.executable, "-m", "bench.gpu", "--stand-in", "--out", tmp_path]
    with subprocess.Popen([*command, "--parts", "all-bench"], env=mpi.environment()) as process:
        while process.poll() is None and not list(tmp_path.glob("*.json")):
            time.sleep(0.1)
        process.terminate()
    name, found = only_record(tmp_path)
    assert (process.returncode, name) == (3, "partial-small-all-bench-stand-in.json")
    assert found["parts"][BENCH_PARTS[-1]] == {"status": "not run"}


def verdict(folder, *arguments, **variables):
    command = [mpi.ROOT / "bench/gpu/verdict.sh", "--out", "records", *arguments]
    variables = {**os.environ, "PYTHON": sys.executable, **variables}
    return subprocess.run(command, env=variables, cwd=folder, capture_output=True, text=True)


@pytest.mark.parametrize("part", BENCH_PARTS)
def test_the_rows_run_and_agree_with_whichever_peers_are_installed(tmp_path, part):
    run = verdict(tmp_path, "--stand-in", "--parts", part, "--minutes", "60")
    assert run.returncode == 0, run.stdout + run.stderr
    _, found = only_record(tmp_path / "records")
    assert (found["card"], found["sizes"], found["verdict"]) == ("Stand-in", "small", "partial")
    assert min(row["ours"]["ms"] for row in found["parts"][part]["rows"]) > 0


def test_without_a_gpu_it_says_so_and_records_nothing(tmp_path):
    run = verdict(tmp_path, CUDA_VISIBLE_DEVICES="")
    assert run.returncode == 2
    assert 'device "cuda" needs an NVIDIA GPU' in run.stderr
    assert not list(tmp_path.rglob("*.json"))
