"""The examples under examples/mpi, as their headers say to run them."""

import os
import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest

from ruda_np import models, training
from ruda_np.nn.mixers import base
from tests.cli.support import TINY, column
from tests.support.mpi import ROOT, environment, launcher, mpirun

FOLDER = ROOT / "examples" / "mpi"
OWN = FOLDER / "own_mixer_and_optimizer.py"
SUPERVISED = {*FOLDER.glob("*.py")} - {OWN, FOLDER / "grpo.py"}


def losses_in(output):
    return [float(loss) for loss in re.findall(r"loss (\S+)", output)]


@pytest.mark.parametrize("script", sorted(path.name for path in SUPERVISED))
def test_two_ranks_learn_as_one_process_does(script, capsys, monkeypatch):
    monkeypatch.setattr(sys, "argv", [script])
    runpy.run_path(str(FOLDER / script))
    alone = losses_in(capsys.readouterr().out)
    assert alone[-1] < alone[0] / 3
    together = losses_in(mpirun(2, FOLDER / script).stdout)
    assert together == pytest.approx(alone, abs=1e-3)


def test_a_mixer_and_an_optimizer_of_one_s_own_train_resume_and_load(tmp_path, monkeypatch, capsys):
    assert len(OWN.read_text().splitlines()) < 80
    monkeypatch.setattr(base, "_registry", dict(base._registry))
    main = runpy.run_path(str(OWN))["main"]
    main(tmp_path / "alone", 20)
    assert "2 ranks" in mpirun(2, OWN, tmp_path / "run", 10).stdout
    main(tmp_path / "run", 20)
    assert "resuming after step 10" in capsys.readouterr().out
    losses = column(tmp_path / "run", "loss")
    # The sign of a gradient near zero is up to rounding.
    assert losses == pytest.approx(column(tmp_path / "alone", "loss"), abs=1e-2)
    assert losses[-1] < losses[0] - 2

    model = models.load(tmp_path / "run")
    _, held_out = training.load_text(None, model.tokenizer, 64)
    found = training.evaluate(model, training.next_token_loss, held_out, rows=16)["loss"]
    assert found == pytest.approx(column(tmp_path / "run", "eval_loss")[-1], 1e-5)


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
