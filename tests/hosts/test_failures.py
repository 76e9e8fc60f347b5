"""A job that loses a host or a link ends, says why, and goes on from its checkpoint elsewhere."""

import re

import pytest

from bench.cluster import LOGIN, wait_until
from tests.cli.support import succeed
from tests.hosts import jobs

TIME_LIMIT = {"RUDA_NP_COLLECTIVE_TIMEOUT": "4"}
OVERDUE = r"ruda_np: rank \d waited more than 4 s in (all_|reduce_scatter|vote)"
PATIENCE_SECONDS = 60
"""Far less than the quarter of an hour for which TCP keeps trying."""


class Job:
    """It has come to the pause that `function` makes."""

    def __init__(self, cluster, hosts, folder, function, *arguments, **options):
        self.cluster, self.folder, self.run = cluster, folder, folder / "run"
        with (folder / "log").open("w") as log:
            python = jobs.call(function, folder, *arguments)
            self.launcher = cluster.start(hosts, *python, stdout=log, stderr=log, **options)
        pauses = [folder / f"paused-{rank}" for rank in range(len(hosts))]
        wait_until(lambda: all(path.exists() for path in pauses) or self.launcher.poll())
        assert self.launcher.poll() is None, self.output()

    def output(self):
        return (self.folder / "log").read_text()

    def ending(self, but=("ssh",)):
        """Let it go on, and give its output once nothing of it is left on any host."""

        def left():
            hosts = [LOGIN, *self.cluster.hosts]
            return {name for host in hosts for name in self.cluster.programs(host)} - expected

        expected = {"sh", "dropbear", *but}
        (self.folder / "go").touch()
        try:
            wait_until(lambda: not left(), PATIENCE_SECONDS)
        except TimeoutError:
            pytest.fail(f"{left()} still run. The job printed:\n{self.output()}")
        assert self.launcher.wait() != 0
        assert not self.run.exists() or jobs.saved_step(self.run) == 2
        return self.output()


def resume(cluster, hosts, run, *flags):
    cluster.run(hosts, "-m", "ruda_np", "train", "--resume", "--out", run, *flags)


def test_rank_0s_host_is_killed_and_two_others_resume(cluster, alone, tmp_path):
    job = Job(cluster, ["host0", "host1"], tmp_path, jobs.train_with_a_pause)
    cluster.kill("host0")
    assert "host0" in job.ending(but=())
    resume(cluster, ["host2", "host3"], job.run, "--context-parallel", 2)
    jobs.assert_same_losses(job.run, alone)


def test_a_host_is_killed_in_a_save_and_the_other_three_resume(cluster, alone, tmp_path):
    job = Job(cluster, cluster.hosts, tmp_path, jobs.train_until_half_saved, 2)
    cluster.kill("host2")
    job.ending(but=())
    resume(cluster, ["host3", "host0", "host1"], job.run)
    jobs.assert_same_losses(job.run, alone)


def test_a_cut_link_is_named_also_by_ranks_of_other_groups(cluster, alone, tmp_path):
    options = {"launch_from": "host0", "variables": TIME_LIMIT}
    flags = ("--tensor-parallel", 2)
    job = Job(cluster, cluster.hosts, tmp_path, jobs.train_with_a_pause, *flags, **options)
    cluster.cut("host3")
    output = job.ending()
    assert re.search(OVERDUE, output)
    named = re.findall(r"gets no answer from (.*)", output)
    assert set(named) == {"rank 3 on host3. A host is down, or a link is cut"}
    succeed("train", "--resume", "--out", job.run, "--tensor-parallel", 1)
    jobs.assert_same_losses(job.run, alone)


def test_the_host_of_rank_0_and_the_launcher_is_cut_off(cluster, alone, tmp_path):
    """No abort gets through in either direction. Only its own keep-alive ends an ssh."""
    ssh = {"SSH_OPTIONS": "-o ServerAliveInterval=1 -o ServerAliveCountMax=12"}
    options = {"launch_from": "host0", "variables": TIME_LIMIT | ssh}
    job = Job(cluster, ["host0", "host1", "host1"], tmp_path, jobs.train_with_a_pause, **options)
    cluster.cut("host0")
    output = job.ending(but=())
    assert re.search(OVERDUE, output)
    assert "Rank 0 on host0 gets no answer from ranks 1-2 on host1" in output
    assert "perhaps this host's own" in output


def test_a_cut_between_two_hosts_that_reach_all_others_is_named(cluster, alone, tmp_path):
    job = Job(cluster, cluster.hosts[:3], tmp_path, jobs.train_with_a_pause, variables=TIME_LIMIT)
    cluster.cut_between("host1", "host2")
    named = re.findall(r"on (\w+) gets no answer from rank \d on (\w+)", job.ending(but=()))
    assert named
    assert set(named) <= {("host1", "host2"), ("host2", "host1")}


def test_a_launcher_on_a_login_host_ends_when_rank_0s_host_loses_power(cluster, alone, tmp_path):
    """No rank can end this launcher. Open MPI's must notice first, as it does by default."""
    keepalive = {f"OMPI_MCA_oob_tcp_keepalive_{name}": "1" for name in ("time", "intvl", "probes")}
    variables = TIME_LIMIT | keepalive
    job = Job(cluster, ["host0", "host1"], tmp_path, jobs.train_with_a_pause, variables=variables)
    cluster.cut("host0")
    cluster.kill("host0")
    assert re.search("Remote daemon.* host0|no answer from rank 0 on host0", job.ending())


def test_only_the_lost_rank_is_named_where_few_pairs_have_talked(cluster, tmp_path):
    """As in a large job, where most ranks hear of each other through others."""
    hosts = ["host0", "host0", "host1", "host1", "host2", "host3"]
    job = Job(cluster, hosts, tmp_path, jobs.barriers_with_a_pause, launch_from="host0")
    cluster.cut("host3")
    named = re.findall(r"gets no answer from (.*?)\.", job.ending())
    assert len(set(named)) == 1
    assert re.fullmatch(r"rank \d on host3", named[0])
