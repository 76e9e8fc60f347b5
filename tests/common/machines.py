"""A made-up node: its /proc, its /sys, and the rank that looks at them."""

import functools
import os
import shutil

from ruda_np.common import cgroups, cpus, processes

_folders = cgroups.folders
OWN_PID = 999


def variables(text):
    return dict(each.split("=", 1) for each in text.split())


def parent(command, environment="", allowed="0-31", terminal=False, maps=""):
    """An ancestor. Its words are split at "|" if there is one, or else at spaces."""
    return {
        "cmdline": "\0".join(command.split("|" if "|" in command else None)) + "\0",
        "environ": "\0".join(environment.split()),
        "status": f"Name:\tx\nPPid:\t{{parent}}\nCpus_allowed_list:\t{allowed}\n",
        "maps": maps,
        "input": "/dev/pts/1" if terminal else "/dev/null",
    }


class Machine:
    def __init__(self, root, monkeypatch):
        self.root, self._patch = root, monkeypatch.setattr
        self._patch(processes, "_PROC", root / "proc")
        self._patch(cpus, "_CPU_FOLDER", root / "cpu")
        self._patch(cpus, "_BOOT_ID", root / "boot_id")
        self._patch(cpus, "_everyones", [])
        self._patch(cgroups, "folders", functools.partial(_folders, process=root / "self"))

    def write(self, name, text):
        (self.root / name).parent.mkdir(parents=True, exist_ok=True)
        (self.root / name).write_text(text)

    def become(self, environment, *ancestors, allowed="0-31", node="a"):
        """The parent comes first, and has the pid 100."""
        shutil.rmtree(self.root / "proc", ignore_errors=True)
        for pid, files in enumerate(ancestors, 100):
            above = pid + 1 if pid - 99 < len(ancestors) else 0
            for name, text in files.items():
                self.write(f"proc/{pid}/{name}", text.replace("{parent}", str(above)))
            (self.root / f"proc/{pid}/fd").mkdir()
            (self.root / f"proc/{pid}/fd/0").symlink_to(files["input"])
        self.write("boot_id", node)
        self._patch(os, "environ", variables(environment))
        self._patch(os, "getppid", lambda: 100 if ancestors else 0)
        self._patch(os, "getpid", lambda: OWN_PID)
        self._patch(os, "sched_getaffinity", lambda _: set(processes.parse_cpus(allowed)))

    def join_cgroup(self, path, version=2):
        system = "cgroup2 none rw" if version == 2 else "cgroup none rw,cpu,cpuacct"
        self.write("self/cgroup", f"0::{path}\n" if version == 2 else f"3:cpu,cpuacct:{path}\n")
        self.write("self/mountinfo", f"1 0 0:1 / {self.root}/cgroup rw - {system}\n")

    def pair_threads(self, cores):
        """CPUs n and n + cores are one core."""
        for cpu in range(2 * cores):
            pair = f"{cpu % cores},{cpu % cores + cores}\n"
            self.write(f"cpu/cpu{cpu}/topology/thread_siblings_list", pair)
