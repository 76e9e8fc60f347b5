"""Who bound a rank to its CPUs, and the flag that would give it more."""

import os
import re

from ruda_np.common import launcher
from ruda_np.common.processes import Process, ancestors

# Options that name CPUs, or say how many a rank gets, as flags and as MCA parameters.
_NAMES_CPUS = re.compile(
    r"(^-+|_)(cpu.set|cpu.list|slot.list|cpus.per.(proc|rank)|rf$|rank.?file)"
    r"|(^|[:=])(pe=\d|pe-list=|rankfile|user:\d)",
    re.IGNORECASE,
)
_UNBOUND = re.compile(r"(bind-to|binding_policy)[ =]none")


def is_chosen(parent: Process | None) -> bool:
    """Whether this rank's CPUs are the user's own choice, given the launcher's process."""
    kind = launcher.kind()
    if kind == "Slurm":
        return not os.environ.get("SLURM_CPU_BIND_LIST")
    prefixes = ("OMPI_MCA_", "PRTE_MCA_", "HYDRA_BINDING")
    options = [f"{name}={text}" for name, text in os.environ.items() if name.startswith(prefixes)]
    options += parent.arguments() if parent else []
    if kind == "Hydra":  # its ranks' parent is a proxy, which mpirun has started
        mpiruns = (each for each in ancestors() if each.program().startswith(("mpirun", "mpiexec")))
        options += next(map(Process.arguments, mpiruns), [])
    if any(map(_NAMES_CPUS.search, options)):
        return True
    # If the launcher binds nothing, it was a wrapper such as taskset or numactl.
    if kind == "Hydra":
        return not {"HYDRA_USER_PROVIDED_BINDING", "HYDRA_BINDING"} & os.environ.keys()
    is_open_mpi = kind == "Open MPI" or "PRTE_LAUNCHED" in os.environ
    return not is_open_mpi or bool(_UNBOUND.search(" ".join(options)))


def remedy(cpus_a_rank: int) -> str:
    if launcher.kind() == "Slurm":
        return f"start it with `srun --cpus-per-task={cpus_a_rank}`"
    return f"start it with `{'prterun' if launcher.kind() == 'PMIx' else 'mpirun'} --bind-to none`"
