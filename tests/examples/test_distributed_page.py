"""The Python blocks of docs/distributed.md form one script."""

import re

from tests.support.mpi import ROOT, mpirun


def test_the_script_learns_on_two_ranks():
    page = (ROOT / "docs" / "distributed.md").read_text()
    script = "".join(re.findall(r"^```python\n(.*?)^```$", page, re.DOTALL | re.MULTILINE))
    (accuracy,) = re.findall(r"accuracy (\S+)", mpirun(2, "-c", script).stdout)
    assert float(accuracy) > 0.8
