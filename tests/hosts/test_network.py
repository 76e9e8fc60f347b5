"""The hosts are what the other tests take them for."""

import json
import socket
import subprocess
from pathlib import Path

from bench.cluster import Cluster, wait_until

MEGABYTE = 10**6
GATHER = f"""
import json, socket, numpy as np
from ruda_np import distributed as dist
comm = dist.world()
total = int(comm.all_gather(np.full({MEGABYTE}, comm.rank, np.uint8)).sum())
names = comm.all_gather_values(socket.gethostname())
if comm.rank == 0:
    print(json.dumps([names, total]))
"""


def test_messages_cross_the_links(cluster):
    cluster.slow_down(["host2", "host3"], delay_ms=1, bytes_a_second=50 * MEGABYTE)
    hosts = ["host3", "host1", "host2"]
    printed = cluster.run(hosts, "-c", GATHER)
    assert json.dumps([hosts, 3 * MEGABYTE]) in printed
    # Whatever the algorithm, each rank must get the other two's bytes.
    assert 6 * MEGABYTE < sum(map(cluster.bytes_sent, hosts)) < 7 * MEGABYTE
    assert cluster.bytes_sent("host0") < 1000


def test_hosts_leave_nothing_behind(cluster):
    def traces():
        return socket.gethostname(), socket.if_nameindex(), Path("/etc/hosts").read_text()

    before = traces()
    with Cluster(1) as other:
        job = other.start(["host0"], "-c", "import time; time.sleep(99)", stderr=subprocess.DEVNULL)
        wait_until(lambda: any(name.startswith("python") for name in other.programs("host0")))
        assert cluster.programs("host0") == ["sh", "dropbear"]
        assert traces() == before
    assert job.returncode not in (None, 0)
    assert other.programs("host0") == []
