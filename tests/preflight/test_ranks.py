import shutil
import subprocess
import sys

import pytest

from tests.preflight import rank_checks
from tests.support import mpi


def test_ranks_that_differ_are_refused_together(tmp_path):
    mpi.run_on_ranks(2, rank_checks.on_one_machine, tmp_path)


def test_nodes_with_disks_of_their_own(tmp_path, monkeypatch):
    unshare = ["unshare", "--mount", "--uts"]
    trial = [*unshare, "mount", "--bind", tmp_path, tmp_path]
    if not shutil.which("unshare") or subprocess.run(trial, capture_output=True).returncode:
        pytest.skip("no right to make mount namespaces, which stand for the nodes' own disks")

    def command(ranks, *arguments):
        return [mpi.launcher(), "-n", str(ranks), *unshare, sys.executable, *arguments]

    monkeypatch.setattr(mpi, "command", command)
    mpi.run_on_ranks(4, rank_checks.on_nodes, tmp_path)
