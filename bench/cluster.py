"""Hosts on one machine, for jobs that cross a network. Linux only, and root only.

Each host has its own network, name, process ids and shared memory, and an ssh server. All share the
machine's files. One more, `login`, holds the bridge, so no packet can reach the machine's network.
The namespaces have no names: they end with the process that made them, however that ends.
"""

import os
import shlex
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any, Self

from bench.process import OPEN_MPI, ROOT, launcher

LOGIN = "login"
_SUBNET = "10.0.0"
_PACKAGES = {
    "unshare": "util-linux",
    "ip": "iproute2",
    "ssh": "openssh-client",
    "dropbear": "dropbear-bin",
    "vde_switch": "vde-switch",
    "wirefilter": "vde-wirefilter",
}
_UNSHARE = ("unshare", "--net", "--uts", "--ipc", "--pid", "--fork", "--mount-proc")
_SSH = "exec ssh -F none -o IdentityAgent=none -o StrictHostKeyChecking=no -o LogLevel=error"

_JOB_VARIABLES = {
    # Only TCP, on the hosts' links.
    "OMPI_MCA_pml": "ob1",
    "OMPI_MCA_btl": "tcp,self",
    "OMPI_MCA_btl_tcp_if_include": "eth0",
    "OMPI_MCA_oob_tcp_if_include": "eth0",
    "MPIR_CVAR_CH4_NETMOD": "ofi",
    "FI_PROVIDER": "tcp",
    # Open MPI names its folders by host and process id, which two clusters have in common.
    "OMPI_MCA_orte_tmpdir_base": "/dev/shm",
    "PRTE_MCA_prte_tmpdir_base": "/dev/shm",
    # The hosts share the cores, which no MPI can know.
    "OMPI_MCA_mpi_yield_when_idle": "1",
    "MPIR_CVAR_ENABLE_HEAVY_YIELD": "1",
    "RUDA_NP_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
}


def obstacle() -> str | None:
    """Why this machine cannot make hosts, if it cannot."""
    if missing := [package for tool, package in _PACKAGES.items() if not shutil.which(tool)]:
        return f"making hosts needs Linux, and Debian's {', '.join(missing)}"
    trial = subprocess.run([*_UNSHARE, "true"], capture_output=True, text=True)
    return f"no right to make namespaces ({trial.stderr.strip()})" if trial.returncode else None


class Cluster:
    """Hosts named host0, host1 and so on, joined by a bridge. Use it in a `with` block."""

    def __init__(self, count: int) -> None:
        self.hosts = [f"host{number}" for number in range(count)]
        self._numbers = {host: number for number, host in enumerate([LOGIN, *self.hosts], 1)}
        self._inits: dict[str, subprocess.Popen[str]] = {}
        self._stack = ExitStack()

    def __enter__(self) -> Self:
        with ExitStack() as self._stack:
            self._folder = Path(self._stack.enter_context(tempfile.TemporaryDirectory()))
            self._write_configuration()
            for host in self._numbers:
                self._boot(host)
            self._stack = self._stack.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._stack.close()

    def start(
        self,
        hosts: Sequence[str],
        *python_arguments: object,
        launch_from: str = LOGIN,
        variables: Mapping[str, str] | None = None,
        **streams: Any,
    ) -> "subprocess.Popen[str]":
        """Start `python ARGUMENTS` under mpirun, with a rank on each of these hosts.

        Among the environment's `variables`, SSH_OPTIONS holds options for ssh.
        """
        path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
        environment = {**os.environ, **OPEN_MPI, **_JOB_VARIABLES, "PYTHONPATH": path}
        environment |= variables or {}
        agent = str(self._folder / "ssh")
        if "HYDRA" in subprocess.check_output([launcher(), "--version"], text=True):
            options = ["-launcher", "ssh", "-launcher-exec", agent, "-hosts", ",".join(hosts)]
        else:
            options = ["--mca", "plm_rsh_agent", agent, "--host", ",".join(hosts)]
            options += ["--map-by", "node"]
            options += [word for name in environment for word in ("-x", name)]
        job = [launcher(), *options, "-n", len(hosts), sys.executable, *python_arguments]
        return self._spawn(launch_from, job, env=environment, **streams)

    def run(
        self, hosts: Sequence[str], *python_arguments: object, timeout: float = 300, **options: Any
    ) -> str:
        """The same, to its end. It gives the output of a job that has succeeded."""
        streams = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
        job = self.start(hosts, *python_arguments, **streams, **options)
        output, _ = job.communicate(timeout=timeout)
        if job.returncode:
            raise RuntimeError(f"the job ended with status {job.returncode}:\n{output}")
        return output

    def slow_down(self, hosts: Iterable[str], delay_ms: float, bytes_a_second: float) -> None:
        """Move these hosts behind one line, with that delay and rate in each direction.

        Do it before they have sent anything. Among themselves they stay as close as they were.
        """
        hosts = list(hosts)
        bridge, far, near = (f"{hosts[0]}-{part}" for part in ("bridge", "far", "near"))
        shape = f"root tbf rate {bytes_a_second:.0f}bps burst 8kb limit 16mb"
        lines = [f"ip link add {bridge} up type bridge"]
        for tap, master in ((far, bridge), (near, "eth0")):
            lines += [f"ip tuntap add {tap} mode tap", f"ip link set {tap} master {master} up"]
            lines += [f"ip link set {tap} txqueuelen 20000", f"tc qdisc add dev {tap} {shape}"]
        self._shell(LOGIN, *lines, *(f"ip link set {host} master {bridge}" for host in hosts))
        # Unlike netem, wirefilter needs nothing of the kernel. It ends when its input does.
        hub = self._folder / bridge
        self._shell(LOGIN, f"vde_switch --daemon --hub --tap {far} --sock {hub}")
        line = ["wirefilter", "-v", f"{hub}:tap://{near}", "-d", delay_ms]
        quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        self._spawn(LOGIN, line, stdin=subprocess.PIPE, **quiet)
        wait_until(lambda: "LOWER_UP" in self._shell(LOGIN, f"ip link show {near}"))

    def cut(self, host: str) -> None:
        """Lose every packet to and from that host. No end of a connection is told."""
        self._shell(LOGIN, f"ip link set {host} nomaster")

    def cut_between(self, one: str, other: str) -> None:
        """The same for the packets between two hosts, which still reach all others."""
        for host, peer in ((one, other), (other, one)):
            self._shell(host, f"ip neigh replace {self._neighbour(peer, 'ff')}")

    def kill(self, host: str) -> None:
        """End all of a host's processes. Its peers are told, unless its link was cut before."""
        # The network lasts while this file is open, so that the connections' last packets leave.
        network = os.open(f"/proc/{self._inits[host].pid}/ns/net", os.O_RDONLY)
        self._stack.callback(os.close, network)
        self._shut_down(host)

    def programs(self, host: str) -> list[str]:
        """The names of the programs that run on a host."""
        found = []
        for status in Path(f"/proc/{self._inits[host].pid}/root/proc").glob("[0-9]*/stat"):
            with suppress(OSError):
                name, _, fields = status.read_text().partition("(")[2].rpartition(") ")
                found += [] if fields.startswith("Z") else [name]
        return found

    def bytes_sent(self, host: str) -> int:
        """What has left the host by its link, with the packets' headers."""
        table = Path(f"/proc/{self._inits[host].pid}/net/dev").read_text()
        return int(table.partition("eth0:")[2].split()[8])

    def _write_configuration(self) -> None:
        """The hosts know only each other's names, and one account, with a key made for them."""
        folder = self._folder
        (folder / "hosts").write_text(
            "127.0.0.1 localhost\n"
            + "".join(f"{self._address(host)} {host}\n" for host in self._numbers)
        )
        (folder / "nsswitch.conf").write_text("passwd: files\ngroup: files\nhosts: files\n")
        (folder / "passwd").write_text(f"root:*:0:0::{folder}:/bin/sh\n")
        (folder / "ssh").write_text(f'#!/bin/sh\n{_SSH} -i {folder}/key $SSH_OPTIONS "$@"\n')
        (folder / "ssh").chmod(0o700)
        (folder / ".ssh").mkdir(0o700)
        for command in (["ssh-keygen", "-N", "", "-f", "key"], ["dropbearkey", "-f", "host_key"]):
            subprocess.run([*command, "-t", "ed25519"], cwd=folder, check=True, capture_output=True)
        (folder / "key.pub").rename(folder / ".ssh/authorized_keys")

    def _boot(self, host: str) -> None:
        command = [*_UNSHARE, "sh", "-c", "echo; read line"]
        init = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
        self._inits[host] = init
        self._stack.callback(self._shut_down, host)
        if not (init.stdout and init.stdout.readline()):
            raise RuntimeError(f"could not make the namespaces of {host}")
        link = "ip link add eth0 type bridge"
        if host != LOGIN:
            link = f"ip link add {host} up master eth0 type veth peer name eth0 netns {init.pid}"
        enter = f"--net=/proc/{self._inits[LOGIN].pid}/ns/net"
        subprocess.run(["nsenter", enter, *link.split()], check=True)
        files = ("hosts", "nsswitch.conf", "passwd")
        self._shell(
            host,
            f"echo {host} >/proc/sys/kernel/hostname",
            *(f"mount --bind {self._folder / name} /etc/{name}" for name in files),
            "mount -t tmpfs none /dev/shm",
            "mount -t sysfs none /sys",
            "ip link set lo up",
            f"ip link set eth0 addrgenmode none address {self._hardware_address(host)}",
            f"ip address add {self._address(host)}/24 dev eth0",
            "ip link set eth0 up",
            f"ip route replace {_SUBNET}.0/24 dev eth0 congctl cubic",  # Linux's default
            # With fixed neighbours, not even a failed ARP request betrays a cut.
            *(f"ip neigh add {self._neighbour(peer)}" for peer in self._numbers if peer != host),
            f"dropbear -Es -r {self._folder}/host_key -p {self._address(host)}:22 -P /dev/shm/pid",
        )

    def _shut_down(self, host: str) -> None:
        """The host's first process ends with its input, and then the kernel kills the others."""
        if (init := self._inits[host]).returncode is None:
            init.communicate()

    def _address(self, host: str) -> str:
        return f"{_SUBNET}.{self._numbers[host]}"

    def _hardware_address(self, host: str, group: str = "00") -> str:
        return f"02:00:00:00:{group}:{self._numbers[host]:02x}"

    def _neighbour(self, host: str, group: str = "00") -> str:
        return f"{self._address(host)} lladdr {self._hardware_address(host, group)} dev eth0"

    def _inside(self, host: str, command: Iterable[object]) -> list[str]:
        pid = self._inits[host].pid
        spaces = ["--net", "--uts", "--ipc", "--mount", f"--pid=/proc/{pid}/ns/pid_for_children"]
        return ["nsenter", f"--target={pid}", *spaces, "env", "-C", str(ROOT), *map(str, command)]

    def _shell(self, host: str, *lines: str) -> str:
        command = self._inside(host, ["sh", "-ec", "\n".join(lines)])
        # Into a file, since a server that it starts would keep a pipe open.
        with tempfile.TemporaryFile("w+") as log:
            status = subprocess.call(command, stdin=subprocess.DEVNULL, stdout=log, stderr=log)
            log.seek(0)
            if status:
                raise RuntimeError(f"{shlex.join(command)} failed: {log.read()}")
            return log.read()

    def _spawn(
        self, host: str, command: Iterable[object], **options: Any
    ) -> "subprocess.Popen[str]":
        options = {"stdin": subprocess.DEVNULL, **options}
        process = subprocess.Popen(self._inside(host, command), text=True, **options)
        self._stack.enter_context(process)
        self._stack.callback(self._shut_down, host)
        return process


def wait_until(condition: Callable[[], object], seconds: float = 120) -> None:
    deadline = time.monotonic() + seconds
    while not condition():
        if time.monotonic() > deadline:
            raise TimeoutError(f"the condition was not met in {seconds:g} s")
        time.sleep(0.05)
