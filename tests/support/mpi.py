"""Run commands and functions on several ranks, under a real mpirun."""

import importlib
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]


def launcher():
    """The environment's own mpirun, as the MPICH wheel installs it, or else the system's."""
    beside_python = Path(sys.executable).with_name("mpirun")
    found = os.environ.get("MPIRUN") or (beside_python.exists() and str(beside_python))
    found = found or shutil.which("mpirun")
    assert found, "no mpirun: install an MPI, or `pip install '.[mpich]'`"
    return found


def environment(**extra):
    # Without stored bytecode, every rank of every launch would compile the sources again.
    inherited = {name: os.environ[name] for name in os.environ.keys() - {"PYTHONDONTWRITEBYTECODE"}}
    return {
        **inherited,
        "PYTHONPATH": os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")])),
        # Open MPI 4 and 5 refuse root and more ranks than cores. MPICH ignores these.
        "OMPI_ALLOW_RUN_AS_ROOT": "1",
        "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
        "OMPI_MCA_rmaps_base_oversubscribe": "1",
        "PRTE_MCA_rmaps_default_mapping_policy": ":oversubscribe",
        # Several jobs share the cores, so ranks must neither pin themselves nor spin.
        "OMPI_MCA_hwloc_base_binding_policy": "none",
        "PRTE_MCA_hwloc_default_binding_policy": "none",
        "OMPI_MCA_mpi_yield_when_idle": "1",
        "MPIR_CVAR_ENABLE_HEAVY_YIELD": "1",
        # This spares Open MPI's search for fabrics, which is half of a launch.
        "OMPI_MCA_pml": "ob1",
        **extra,
    }


def command(ranks, *python_arguments):
    return [launcher(), "-n", str(ranks), sys.executable, *map(str, python_arguments)]


def mpirun(ranks, *python_arguments, check=True, timeout=400, cwd=None, **extra_environment):
    """Run `python ARGUMENTS` on that many ranks, and give the finished process."""
    arguments, pipe = command(ranks, *python_arguments), subprocess.PIPE
    with subprocess.Popen(
        arguments,
        env=environment(**extra_environment),
        cwd=cwd,
        stdin=subprocess.DEVNULL,
        stdout=pipe,
        stderr=pipe,
        text=True,
    ) as process:
        try:
            stdout, stderr = process.communicate(timeout=timeout)
        finally:
            # Unlike a kill, this lets mpirun end its ranks.
            process.terminate()
    assert not check or process.returncode == 0, f"{ranks} ranks failed:\n{stdout}\n{stderr}"
    # Numba starts colorama, if that is installed, which resets the colours of Open MPI's terminal.
    stdout = stdout.replace("\x1b[0m", "")
    return subprocess.CompletedProcess(arguments, process.returncode, stdout, stderr)


def run_on_ranks(ranks, function, *arguments, **options):
    """Call a module-level function on every rank, with JSON arguments. Its assertions count."""
    call = (function.__module__, function.__name__, json.dumps(arguments, default=str))
    return mpirun(ranks, "-m", "mpi4py", "-m", "tests.support.mpi", *call, **options)


if __name__ == "__main__":
    module, name, encoded = sys.argv[1:]
    getattr(importlib.import_module(module), name)(*json.loads(encoded))
