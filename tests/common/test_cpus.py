import pytest

from ruda_np.common import cpus
from tests.common.machines import parent

OPEN_MPI = "OMPI_COMM_WORLD_SIZE={n} OMPI_COMM_WORLD_LOCAL_SIZE={n} OMPI_COMM_WORLD_RANK={rank}"
HYDRA = "PMI_SIZE={n} MPI_LOCALNRANKS={n} PMI_RANK={rank}"
PRTERUN = "PMIX_RANK={rank} PRTE_LAUNCHED=1"
SRUN = (
    "SLURM_STEP_NUM_TASKS={n} SLURM_STEP_TASKS_PER_NODE={n} SLURM_PROCID={rank} "
    "SLURM_CPU_BIND_LIST=0x1"
)
EIGHTS = ["0-7", "8-15", "16-23", "24-31"]


def seats(machine, variables, masks, command="mpirun", offered="0-31", node="a"):
    """Each rank is behind two wrapper scripts."""
    found = []
    for rank, mask in enumerate(masks):
        own = variables.format(n=len(masks), rank=rank)
        above = [parent("bash wrap.sh", own, mask)] * 2 + [parent(command, "", offered)]
        if command.startswith("mpiexec"):
            above.insert(2, parent("hydra_pmi_proxy", "", offered))
        machine.become(own, *above, allowed=mask, node=node)
        found.append(cpus.own_seat())
    return found


def shares(found):
    counts = []
    for rank, seat in enumerate(found):
        cpus.learn([seat, *found[:rank], *found[rank + 1 :]])
        counts.append(cpus.share(cpus.neighbours()))
    return counts


@pytest.mark.parametrize(
    ("variables", "masks", "offered", "expected"),
    [
        (OPEN_MPI, EIGHTS, "0-31", 8),
        (HYDRA, EIGHTS, "0-31", 8),
        (f"{SRUN} SLURM_CPUS_ON_NODE=32", EIGHTS, "0-127", 8),
        (f"{SRUN} SLURM_CPUS_ON_NODE=8", ["8-15"] * 4, "0-127", 2),
        (f"{SRUN} SLURM_CPUS_ON_NODE=8", ["0-127"] * 4, "0-127", 2),  # Slurm enforces nothing
        (HYDRA, ["0-31"] * 4, "0-31", 8),
        (HYDRA, ["0-29"] * 3, "0-29", 10),
        (HYDRA, ["4-7"] * 2, "4-7", 2),
        (OPEN_MPI, ["0-15", "16-31"] * 2, "0-31", 8),
        (OPEN_MPI, ["0", "1"], "0-31", 1),
        (OPEN_MPI, ["0-1"] * 3, "0-1", 0),
    ],
)
def test_a_share_is_the_same_before_mpi_starts_and_after(
    machine, variables, masks, offered, expected
):
    found = seats(machine, variables, masks, offered=offered)
    assert cpus.share(cpus.neighbours()) == expected
    assert shares(found) == [expected] * len(masks)


@pytest.mark.parametrize(
    ("variables", "masks", "expected"),
    [
        (OPEN_MPI, ["0-15", "16-31", "0-15"], [8, 16, 8]),
        (OPEN_MPI, ["0-7"] * 4, [2] * 4),
        (HYDRA, ["0-7", "4-11"], [6, 6]),
        (PRTERUN, ["0-31"] * 4, [8] * 4),
    ],
)
def test_ranks_tell_each_other_what_no_launcher_does(machine, variables, masks, expected):
    assert shares(seats(machine, variables, masks)) == expected


def test_other_nodes_do_not_count(machine):
    first, second = (seats(machine, HYDRA, ["0-7"] * n, node=str(n)) for n in (1, 2))
    assert shares(first + second) == [8, 4, 4]


@pytest.mark.parametrize(
    ("version", "files", "expected"),
    [
        (2, {"cpu.max": "250000 100000"}, 3),
        (2, {"a/cpu.max": "600000 100000", "a/b/cpu.max": "max 100000"}, 6),
        (2, {"a/cpu.max": "600000 100000", "a/b/cpu.max": "100000 50000"}, 2),
        (2, {"other/cpu.max": "100000 100000", "a/b/cpu.max": "what"}, 32),
        (1, {"a/cpu.cfs_quota_us": "400000\n", "a/cpu.cfs_period_us": "100000\n"}, 4),
        (1, {"a/b/cpu.cfs_quota_us": "-1\n", "a/b/cpu.cfs_period_us": "100000\n"}, 32),
    ],
)
def test_quotas(machine, version, files, expected):
    machine.join_cgroup("/a/b", version)
    for name, text in files.items():
        machine.write(f"cgroup/{name}", text)
    machine.become("")
    assert cpus.share(cpus.neighbours()) == expected


@pytest.mark.parametrize(("groups", "expected"), [("aa", [4, 4]), ("ab", [8, 8])])
def test_a_quota_is_divided_only_by_the_ranks_under_it(machine, groups, expected):
    found = []
    for group in groups:
        machine.join_cgroup(f"/{group}")
        machine.write(f"cgroup/{group}/cpu.max", "800000 100000")
        found += seats(machine, HYDRA, ["0-31"])
    assert shares(found) == expected
    assert cpus.usable(found) == sum(expected)


@pytest.mark.parametrize(
    ("variables", "remedy"),
    [
        (OPEN_MPI, "`mpirun --bind-to none`"),
        (PRTERUN, "`prterun --bind-to none`"),
        (f"{HYDRA} HYDRA_USER_PROVIDED_BINDING=1", "`mpirun --bind-to none`"),
        (f"{SRUN} SLURM_CPUS_ON_NODE=32", "`srun --cpus-per-task=16`"),
    ],
)
def test_idle_cores_come_with_the_launchers_own_flag(machine, variables, remedy):
    cpus.learn(seats(machine, variables, ["0", "1"], "mpirun train --data shape=4"))
    assert "to 2 of the 32 CPUs that it has on this node" in cpus.idleness().problem
    assert cpus.idleness().remedy.endswith(remedy)


def test_idle_cores_on_another_node(machine):
    full = seats(machine, OPEN_MPI, ["0"], offered="0")
    cpus.learn(full + seats(machine, OPEN_MPI, ["0"], node="b"))
    assert "1 of the 32 CPUs that it has on a node (1 of 2 nodes)" in cpus.idleness().problem


@pytest.mark.parametrize(
    ("variables", "command", "offered"),
    [
        (OPEN_MPI, "mpirun", "0-1"),  # a cpuset, or taskset round mpirun
        (OPEN_MPI, "mpirun", "0-2"),  # a third core would give neither rank a second thread
        (f"{OPEN_MPI} SLURM_CPUS_ON_NODE=2", "mpirun", "0-31"),
        (f"{SRUN} SLURM_CPUS_ON_NODE=2", "slurmstepd", "0-31"),
        (f"{OPEN_MPI} RUDA_NP_NUM_THREADS=1", "mpirun", "0-31"),
        (f"{OPEN_MPI} OMPI_MCA_hwloc_base_cpu_set=0,1", "orted", "0-31"),
        (OPEN_MPI, "prterun --map-by pe-list=0,1", "0-31"),
        (OPEN_MPI, "mpirun --map-by slot:PE=1", "0-31"),
        (OPEN_MPI, "mpirun --rankfile ranks.txt", "0-31"),
        (OPEN_MPI, "mpirun --bind-to none numactl", "0-31"),
        (HYDRA, "hydra_pmi_proxy", "0-31"),  # it binds nothing, so a wrapper did
        (f"{HYDRA} HYDRA_USER_PROVIDED_BINDING=1", "mpiexec -bind-to user:0,1", "0-31"),
        ("", "bash", "0-31"),
    ],
)
def test_no_alarm_if_the_job_was_given_just_those_cores(machine, variables, command, offered):
    cpus.learn(seats(machine, variables, ["0", "1"], command, offered))
    assert cpus.idleness() is None


def test_no_alarm_under_a_quota(machine):
    machine.join_cgroup("/")
    machine.write("cgroup/cpu.max", "200000 100000")
    cpus.learn(seats(machine, OPEN_MPI, ["0", "1"]))
    assert cpus.idleness() is None


def test_a_second_hardware_thread_is_no_idle_core(machine):
    machine.pair_threads(16)
    cpus.learn(seats(machine, f"{SRUN} SLURM_CPUS_ON_NODE=32", ["0-7", "8-15"]))
    assert cpus.idleness() is None
