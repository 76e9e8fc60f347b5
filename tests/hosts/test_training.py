"""`ruda-np train` across hosts gives the losses of one process."""

from tests.hosts.jobs import TRAIN, assert_same_losses, call, run_commands

MESHES = {
    "data": (),
    "replicas": ("--replicas", 2),
    "replicas-and-context": ("--replicas", 2, "--context-parallel", 2),
    "context": ("--context-parallel", 4),
    "context-and-tensor": ("--context-parallel", 2, "--tensor-parallel", 2),
}


def test_the_command_on_two_hosts(cluster, alone, tmp_path):
    printed = cluster.run(["host0", "host1"], "-m", "ruda_np", *TRAIN, "--out", tmp_path)
    assert "2 ranks" in printed
    assert_same_losses(tmp_path, alone)


def test_every_mesh_on_four_hosts(cluster, alone, tmp_path):
    commands = [(*TRAIN, *flags, "--out", tmp_path / name) for name, flags in MESHES.items()]
    cluster.run(cluster.hosts, *call(run_commands, *commands))
    for name in MESHES:
        assert_same_losses(tmp_path / name, alone)


def test_a_rank_may_finish_long_after_the_others(cluster):
    """Over TCP, MPICH lets a rank leave alone, and a message to it then blocks for ever."""
    script = (
        "import time; from ruda_np import distributed as dist\n"
        "comm = dist.world(); comm.barrier()\n"
        "if comm.rank == 0: time.sleep(4); print('finished')"
    )
    assert "finished" in cluster.run(cluster.hosts[:3], "-c", script, timeout=60)
