from pathlib import Path

import pytest

from ruda_np.common import cgroups

V2 = "30 25 0:26 {} /sys/fs/cgroup rw,nosuid shared:4 - cgroup2 cgroup2 rw"
V1 = "37 36 0:33 {} /sys/fs/cgroup/cpu,cpuacct rw - cgroup cgroup rw,cpu,cpuacct"
CPUSET = "38 36 0:34 / /sys/fs/cgroup/cpuset rw - cgroup cgroup rw,cpuset"


@pytest.mark.parametrize(
    ("memberships", "mounts", "expected"),
    [
        (["0::/job/step"], [V2.format("/")], ["job/step", "job", ""]),
        (["0::/"], [V2.format("/")], [""]),
        (["0::/a pod/task"], [V2.format(r"/a\040pod")], ["task", ""]),
        (["0::/../other"], [V2.format("/")], []),
        (["0::/job"], [], []),
        (
            ["3:cpuset:/set", "2:cpu,cpuacct:/job", "0::/unified"],
            [V2.format("/"), V1.format("/"), CPUSET],
            ["cpu,cpuacct/job", "cpu,cpuacct"],
        ),
        (["2:cpu,cpuacct:/docker/1f"], [V1.format("/docker/1f")], ["cpu,cpuacct"]),
    ],
)
def test_folders_go_from_the_innermost_to_the_mount(tmp_path, memberships, mounts, expected):
    (tmp_path / "cgroup").write_text("".join(f"{line}\n" for line in memberships))
    (tmp_path / "mountinfo").write_text("".join(f"{line}\n" for line in mounts))
    assert cgroups.folders("cpu", tmp_path) == [Path("/sys/fs/cgroup", x) for x in expected]


def test_a_system_without_cgroups_has_none(tmp_path):
    assert cgroups.folders("memory", tmp_path) == []
