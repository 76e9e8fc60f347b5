"""The examples under examples/mpi, as their headers say to run them."""

import os
import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest

from tests.cli.support import TINY, column
from tests.support.mpi import ROOT, environment, launcher, mpirun

FOLDER = ROOT / "examples" / "mpi"


def losses_in(output):
    return [float(loss) for loss in re.findall(r"loss (\S+)", output)]


@pytest.mark.parametrize("script", sorted(path.name for path in FOLDER.glob("*.py")))
def test_two_ranks_learn_as_one_process_does(script, capsys, monkeypatch):
    monkeypatch.setattr(sys, "argv", [script])
    runpy.run_path(str(FOLDER / script))
    alone = losses_in(capsys.readouterr().out)
    assert alone[-1] < alone[0] / 3
    together = losses_in(mpirun(2, FOLDER / script).stdout)
    assert together == pytest.approx(alone, abs=1e-3)


def test_the_slurm_script_trains_and_resumes(tmp_path):
    srun = tmp_path / "srun"
    srun.write_text(
        "#!/bin/bash\n"
        "while [[ $1 == --* ]]; do shift; done\n"
        f'exec "{launcher()}" -n "$SLURM_NTASKS" "$@"\n'
    )
    srun.chmod(0o755)
    path = os.pathsep.join([str(tmp_path), str(Path(sys.executable).parent), os.environ["PATH"]])
    for tasks, steps in ((2, 2), (1, 3)):
        arguments = [FOLDER / "train.slurm", tmp_path / "run", *TINY, "--steps", steps]
        variables = environment(PATH=path, SLURM_NTASKS=str(tasks))
        subprocess.run(["bash", *map(str, arguments)], env=variables, check=True, timeout=400)
    assert column(tmp_path / "run", "step") == [1, 2, 3]
