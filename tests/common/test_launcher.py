"""The variables and the process trees are those of Slurm 22.05, Open MPI 4 and 5, and MPICH 5."""

import pytest

from ruda_np.common import launcher
from tests.common.machines import OWN_PID, parent

BATCH_SCRIPT = "SLURM_NTASKS=8 SLURM_PROCID=0 SLURM_LOCALID=0"
SRUN = "SLURM_STEP_NUM_TASKS=11 SLURM_PROCID=6 SLURM_STEP_TASKS_PER_NODE=4(x2),3 SLURM_LOCALID=2"
ONE_TASK = "SLURM_STEP_NUM_TASKS=1 SLURM_PROCID=0 SLURM_STEP_TASKS_PER_NODE=1 SLURM_LOCALID=0"
OPEN_MPI = (
    "OMPI_COMM_WORLD_SIZE=6 OMPI_COMM_WORLD_RANK=0 OMPI_COMM_WORLD_LOCAL_SIZE=3 "
    "OMPI_COMM_WORLD_LOCAL_RANK=0"
)
HYDRA = "PMI_SIZE=4 PMI_RANK=3 MPI_LOCALNRANKS=2 MPI_LOCALRANKID=1"
PMI_PORT = "PMI_PORT=node:4055 PMI_ID=1 MPI_LOCALNRANKS=2 MPI_LOCALRANKID=1"
PRTERUN = "PMIX_NAMESPACE=prterun-node-17@1 PMIX_RANK=1 PRTE_LAUNCHED=1"
PTY = "SLURM_STEP_NUM_TASKS=4 SLURM_PROCID=0 SLURM_PTY_PORT=3803 SLURM_TASK_PID=100"
PTY_PMI = f"{PTY} PMI_SIZE=4 PMI_RANK=0"
STEP = parent("slurmstepd: [7.0]|")
MPI4PY = "7f00-7f01 r-xp 0 0:0 1 /env/site-packages/mpi4py/MPI.openmpi.cpython-311.so\n"


@pytest.mark.parametrize(
    ("variables", "size", "rank", "local_rank", "local_size"),
    [
        (SRUN, ["11"], 6, 2, 4),
        (f"{SRUN} SLURM_NODEID=2", ["11"], 6, 2, 3),
        (f"{SRUN} PMIX_NAMESPACE=slurm.pmix.7.0 PMIX_RANK=6", ["11"], 6, 2, 4),
        (f"{SRUN} {OPEN_MPI}", ["6"], 0, 0, 3),
        (f"{BATCH_SCRIPT} {HYDRA}", ["4"], 3, 1, 2),
        (PMI_PORT, [], 1, 1, 2),
        (f"{ONE_TASK} {PMI_PORT}", [], 1, 1, 2),
        (f"{ONE_TASK} PMI_SIZE=1 PMI_RANK=0 {PRTERUN}", [], 1, 1, 1),
        ("PMIX_RANK=13 PALS_LOCAL_SIZE=8 PALS_LOCAL_RANKID=5", [], 13, 5, 8),
        ("PMI_RANK=0 MPI_LOCALNRANKS= MV2_COMM_WORLD_LOCAL_SIZE=5", [], 0, 0, 5),
    ],
)
def test_the_innermost_launcher_is_believed(machine, variables, size, rank, local_rank, local_size):
    machine.become(variables)
    assert launcher.is_launched()
    assert (list(launcher.lookup("size").values()), launcher.rank()) == (size, rank)
    assert (launcher.local_rank(), launcher.local_size()) == (local_rank, local_size)


ALONE = {
    "no launcher": [""],
    "a batch script": [BATCH_SCRIPT],
    "salloc's shell": ["SLURM_NTASKS=4 SLURM_JOB_ID=7"],
    "srun's shell": [PTY, parent("/bin/bash", PTY, terminal=True), STEP],
    "make in srun's login shell": [
        PTY_PMI,
        *(parent(command, PTY_PMI, terminal=True) for command in ("make", "-zsh -l")),
        STEP,
    ],
    "detached from srun's shell": [PTY.replace("=100", "=55"), parent("init")],
    "a script submitted there": [
        PTY,
        parent("sh job", PTY),
        parent("slurmstepd: [8.batch]|"),
    ],
    "a rank's child": [HYDRA, parent("sh -c x", HYDRA), parent("python", HYDRA, maps=MPI4PY)],
    "the child of Open MPI's lone process": ["PMIX_RANK=0", parent("python", maps=MPI4PY)],
}
RANKS = {
    "a Python wrapper": [HYDRA, parent("python wrap.py", HYDRA), parent("hydra_pmi_proxy")],
    "srun --pty python": [PTY.replace("=100", f"={OWN_PID}"), STEP],
    "srun --pty script": [PTY, parent("bash run.sh", PTY, terminal=True), STEP],
    "a script on standard input": [PTY, parent("bash -s", PTY), STEP],
    "a container, in which the task is out of sight": [PTY_PMI],
    "mpirun in srun's shell": [
        f"{PTY} {OPEN_MPI}",
        *(parent(command, PTY, terminal=True) for command in ("mpirun", "bash")),
    ],
    "a job that a rank has started": [
        HYDRA,
        parent("/opt/bin/hydra_pmi_proxy", HYDRA),
        parent("python", HYDRA, maps=MPI4PY),
    ],
}


@pytest.mark.parametrize("case", ALONE | RANKS)
def test_inherited_variables_do_not_make_a_rank(machine, case):
    machine.become(*(ALONE | RANKS)[case])
    assert launcher.is_launched() == (case in RANKS)
