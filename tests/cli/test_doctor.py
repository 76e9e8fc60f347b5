"""`ruda-np doctor` finds each fault, says how to mend it, and survives it."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from ruda_np.backend import ReferenceBackend, lookup
from ruda_np.backend.findings import Finding
from ruda_np.cli._doctor import devices, mpi, self_check, software
from ruda_np.cli._doctor.report import DoctorReport
from ruda_np.comm import Communicator, world
from ruda_np.common import cpus
from ruda_np_cpu import health, threads
from tests.cli.support import run_cli
from tests.support.mpi import environment, launcher, mpirun, run_on_ranks

DOCTOR = ("-m", "ruda_np", "doctor")
PINNED = {
    "OMPI_MCA_hwloc_base_binding_policy": "hwthread",
    "PRTE_MCA_hwloc_default_binding_policy": "hwthread",
    "HYDRA_BINDING": "hwthread",
}


def only(findings, subject):
    (found,) = (finding for finding in findings if finding.subject == subject)
    return found


@pytest.fixture
def programs(tmp_path, monkeypatch):
    """A function that puts a shell script first on the PATH."""
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)

    def add(name, script):
        (tmp_path / name).write_text(f"#!/bin/sh\n{script}\n")
        (tmp_path / name).chmod(0o755)

    return add


@pytest.fixture
def no_library(tmp_path):
    return {"MPI4PY_LIBMPI": str(tmp_path / "libmpi.so")}


def test_a_sound_installation(monkeypatch):
    monkeypatch.setenv("PATH", str(Path(launcher()).parent), prepend=os.pathsep)
    outcome = run_cli("doctor")
    assert outcome.code == 0, outcome.out
    for subject in ("Python", "BLAS", "threads", "kernel cache", "library", r"\[plot\]"):
        assert re.search(rf"^  ok +{subject} ", outcome.out, re.MULTILINE), subject
    assert "matches the library: it started 2 ranks" in outcome.out
    assert re.search(r"ok +cpu kernels +a training step agrees with float64 to", outcome.out)


@pytest.mark.parametrize(
    ("variables", "text"),
    [
        # What a rank sees under another MPI's launcher: its variables, and a world of one.
        ({"PMI_SIZE": "2"}, r"broken +this job +the launcher started 2.*\n +-> Use that library's"),
        ({"RUDA_NP_COLLECTIVE_TIMEOUT": "5m"}, "broken .*RUDA_NP_COLLECTIVE_TIMEOUT is '5m'"),
    ],
)
def test_it_reports_a_job_that_cannot_start(variables, text):
    command = [sys.executable, *DOCTOR]
    done = subprocess.run(command, env=environment(**variables), capture_output=True, text=True)
    assert done.returncode == 1
    assert re.search(text, done.stdout), done.stdout + done.stderr
    assert "1 broken" in done.stdout


def test_under_a_launcher_without_a_library_one_rank_reports(no_library):
    done = mpirun(2, *DOCTOR, check=False, **no_library)
    assert done.returncode != 0
    assert done.stdout.count("no MPI library could be loaded") == 1
    assert "1 broken" in done.stdout
    assert "Traceback" not in done.stderr


def test_no_mpi_at_all_is_no_fault(no_library, monkeypatch):
    monkeypatch.setenv("MPI4PY_LIBMPI", no_library["MPI4PY_LIBMPI"])
    monkeypatch.setattr(mpi.shutil, "which", lambda *_, **__: None)
    library, found = mpi.examine(Communicator(), None)
    assert (library.status, found.status) == ("absent", "absent")
    assert "ruda-np[mpich]" in library.remedy


def test_a_foreign_launcher_on_the_path_is_found_by_trying_it(programs):
    # Like one, this starts two processes that know nothing of each other.
    programs("mpirun", '[ "$1" = --version ] && exit; shift 2; "$@"; "$@"')
    found = only(mpi.examine(Communicator(), None), "launcher")
    assert found.status == "broken"
    assert "each rank believes that it is alone" in found.text


@pytest.mark.skipif(cpus.usable(cpus.neighbours()) < 2, reason="one CPU cannot be left idle")
def test_a_rank_that_its_launcher_pinned():
    script = "from ruda_np_cpu import health; print(*next(health.examine()))"
    out = mpirun(1, "-c", script, RUDA_NP_NUM_THREADS="", **PINNED).stdout
    assert re.search(r"bound the job to \d of the .* so the rest are idle warning", out)
    assert "--bind-to none" in out


@pytest.mark.parametrize(
    ("variables", "status", "remedy"),
    [
        ({"RUDA_NP_NUM_THREADS": "1"}, "ok", ""),
        ({"RUDA_NP_NUM_THREADS": "many"}, "broken", "unset it"),
        ({"RUDA_NP_NUM_THREADS": "9999"}, "warning", "unset RUDA_NP_NUM_THREADS"),
        ({"MPI_LOCALNRANKS": "9999"}, "warning", "start at most"),
    ],
)
def test_threads(variables, status, remedy, monkeypatch):
    monkeypatch.setattr(threads, "thread_count", threads.thread_count.__wrapped__)
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    found = only(health.examine(), "threads")
    assert found.status == status
    assert remedy in found.remedy


def test_a_missing_extra_is_no_fault(monkeypatch):
    monkeypatch.setattr(software, "requirements", lambda extra: ["not-installed-here>=1"])
    found = only(software.examine(), "[hf]")
    assert (found.status, found.text) == ("absent", "lacks not-installed-here")
    assert found.remedy.endswith("pip install 'ruda-np[hf]'")


@pytest.mark.parametrize(("has_gpu", "status"), [(False, "absent"), (True, "warning")])
def test_no_cupy_matters_only_beside_a_gpu(has_gpu, status, programs, monkeypatch):
    monkeypatch.setitem(sys.modules, "cupy", None)
    monkeypatch.delitem(lookup._loaded, "cuda", raising=False)
    programs("nvidia-smi", "echo '0, NVIDIA H100, 81559 MiB, 580.65'" * has_gpu)
    findings = list(devices.examine())
    assert only(findings, "cuda").status == status
    assert ("ruda-np[cuda13]" in only(findings, "cuda").remedy) == has_gpu
    assert (Finding("GPU 0", "NVIDIA H100, 81559 MiB, driver 580.65") in findings) == has_gpu


class WrongProducts(ReferenceBackend):
    name = "wrong"

    def matmul(self, a, b, **options):
        return super().matmul(a * 1.01, b, **options)


class Crashing(ReferenceBackend):
    name = "crashing"

    def examine(self):
        raise OSError("no such library")

    def matmul(self, a, b, **options):
        raise ZeroDivisionError("in a kernel")


def test_the_self_check_finds_wrong_and_crashing_kernels(monkeypatch):
    backends = [WrongProducts(), Crashing()]
    for backend in backends:
        monkeypatch.setitem(lookup._loaded, backend.name, backend)
    wrong, crashing = self_check.alone(backends)
    assert (wrong.status, crashing.status) == ("broken", "broken")
    assert "is off by" in wrong.text
    assert crashing.text == "ZeroDivisionError: in a kernel"
    assert only(devices.examine(), "crashing").text == "fails: OSError: no such library"


def examine_then_spoil_one_ranks_messages():
    comm, outcome = world(), run_cli("doctor")
    assert outcome.code == 0, outcome.out
    print(outcome.out, end="", flush=True)
    if comm.rank == 1:
        honest = Communicator.broadcast
        Communicator.broadcast = lambda *arguments: honest(*arguments) + 1
    report = DoctorReport(comm)
    report.add("Ranks", [self_check._collectives(ReferenceBackend(), comm)])
    assert not report.healthy


def test_on_ranks_it_speaks_once_and_names_the_fault_of_one():
    # The batch has three rows, so the ranks get unequal shares.
    out, spoilt = run_on_ranks(2, examine_then_spoil_one_ranks_messages).stdout.split("Ranks\n")
    for text in ("2 ranks on 1 node", "are exact", "sharded over 2 ranks agrees", "Nothing is"):
        assert out.count(text) == 1, out
    assert re.search(r"broken +reference messages rank 1: wrong results from broadcast\n", spoilt)
