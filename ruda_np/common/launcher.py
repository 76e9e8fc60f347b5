"""What mpirun or srun tells a rank through its environment, before MPI has started.

Those variables are inherited. So one launcher's may lie under another's, and a process may have
them that no launcher started.
"""

import os
import re
from collections.abc import Mapping
from typing import Literal, TypeAlias

from ruda_np.common.processes import Process, ancestors

Kind: TypeAlias = Literal["Open MPI", "Hydra", "PMIx", "Slurm", "PMI"]

_PMI = {
    "size": ("PMI_SIZE",),
    "rank": ("PMI_RANK", "PMI_ID"),  # with `-pmi-port`, Hydra gives only the second, and no size
    "local_rank": ("MPI_LOCALRANKID", "MV2_COMM_WORLD_LOCAL_RANK", "PALS_LOCAL_RANKID"),
    "local_size": ("MPI_LOCALNRANKS", "MV2_COMM_WORLD_LOCAL_SIZE", "PALS_LOCAL_SIZE"),
}
_VARIABLES: dict[Kind, dict[str, tuple[str, ...]]] = {
    "Open MPI": {
        "size": ("OMPI_COMM_WORLD_SIZE",),
        "rank": ("OMPI_COMM_WORLD_RANK",),
        "local_rank": ("OMPI_COMM_WORLD_LOCAL_RANK",),
        "local_size": ("OMPI_COMM_WORLD_LOCAL_SIZE",),
    },
    "Hydra": _PMI,
    "PMIx": {
        "size": (),
        "rank": ("PMIX_RANK",),
        # prterun gives no local rank. It fills one node after another, so the rank deals GPUs too.
        "local_rank": ("PALS_LOCAL_RANKID", "PMIX_RANK"),
        "local_size": ("PALS_LOCAL_SIZE",),
    },
    "Slurm": {
        "size": ("SLURM_STEP_NUM_TASKS",),
        "rank": ("SLURM_PROCID",),
        "local_rank": ("SLURM_LOCALID",),
        "local_size": ("SLURM_STEP_TASKS_PER_NODE",),
    },
    "PMI": _PMI,
}
_IDENTITY = (
    *("OMPI_COMM_WORLD_RANK", "PMIX_NAMESPACE", "PMIX_RANK", "PMI_RANK", "PMI_ID", "PMI_PORT"),
    *("OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "SLURM_STEP_NUM_TASKS"),
    *("MPI_LOCALRANKID", "SLURM_JOB_ID", "SLURM_STEP_ID", "SLURM_PROCID"),
)


def kind() -> Kind | None:
    """The innermost launcher above this process. Hydra is MPICH's and Intel MPI's."""
    found = os.environ
    if "OMPI_COMM_WORLD_SIZE" in found:
        return "Open MPI"
    if "MPI_LOCALNRANKS" in found or "PMI_ID" in found:
        return "Hydra"
    if "PMIX_RANK" in found and not found.get("PMIX_NAMESPACE", "").startswith("slurm."):
        return "PMIx"
    # A batch script and salloc's shell have SLURM_NTASKS too, but SLURM_STEP_* come from srun.
    if "SLURM_STEP_NUM_TASKS" in found:
        return "Slurm" if _is_slurm_task() else None
    return "PMI" if "PMI_SIZE" in found or "PMI_RANK" in found else None


def lookup(meaning: str) -> dict[str, str]:
    """That launcher's variables of that meaning that are set, the most trusted first."""
    names = _VARIABLES[launcher][meaning] if (launcher := kind()) else ()
    return {name: os.environ[name] for name in names if name in os.environ}


def is_launched() -> bool:
    """Whether this process is a rank. One that a rank has started in turn is not."""
    if kind() is None:
        return False
    wrappers, launcher = lineage()
    if launcher and kind() == "PMIx":  # Open MPI sets these in a process that it starts alone
        wrappers.append(launcher)
    return not any(process.has_loaded("/mpi4py/MPI.") for process in wrappers)


def is_open_mpi() -> bool:
    return "OMPI_COMM_WORLD_SIZE" in os.environ


def is_rank_zero() -> bool:
    return rank() == 0


def rank() -> int:
    return _number("rank")


def local_rank() -> int:
    """This process's number among the ranks of its node."""
    return _number("local_rank")


def local_size() -> int:
    """How many ranks this node has, or 1 if the launcher does not say."""
    if kind() != "Slurm":
        return max(1, _number("local_size"))
    # Slurm writes the counts of all nodes, such as "4(x2),3".
    runs = re.findall(r"(\d+)(?:\(x(\d+)\))?", os.environ.get("SLURM_STEP_TASKS_PER_NODE", ""))
    counts = [int(count) for count, nodes in runs for _ in range(int(nodes or 1))]
    node = os.environ.get("SLURM_NODEID", "")
    return next(iter(counts[int(node) if node.isdecimal() else 0 :]), 1) or 1


def lineage() -> tuple[list[Process], Process | None]:
    """The ancestors that started with this rank's variables, and then the launcher, if in sight."""

    def identity(variables: Mapping[str, str]) -> list[str | None]:
        return [variables.get(name) for name in _IDENTITY]

    wrappers: list[Process] = []
    for process in ancestors():
        # Two of Hydra's jobs, one inside the other, may give a rank the same variables.
        if "pmi_proxy" in process.program() or (
            identity(process.environment()) != identity(os.environ)
        ):
            return wrappers, process
        wrappers.append(process)
    return wrappers, None


def _number(meaning: str) -> int:
    return next((int(text) for text in lookup(meaning).values() if text.isdecimal()), 0)


def _is_slurm_task() -> bool:
    """False in the shell of `srun --pty bash`, and in a batch script submitted from a step."""
    wrappers, launcher = lineage()
    if launcher and launcher.arguments()[0].endswith(".batch]"):  # "slurmstepd: [7.batch]"
        return False
    if "SLURM_PTY_PORT" not in os.environ or os.environ.get("SLURM_PROCID", "0") != "0":
        return True
    # That variable is no proof: `srun --pty python` has it, and so has an srun from such a shell.
    if any(process.is_interactive_shell() for process in wrappers):
        return False
    line = {str(pid) for pid in (os.getpid(), *(process.pid for process in wrappers))}
    is_detached = os.environ.get("SLURM_TASK_PID") not in line
    return not is_detached or "PMI_RANK" in os.environ or "PMIX_RANK" in os.environ
