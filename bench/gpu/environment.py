"""An environment in which a bare checkout runs, with no install and no network."""

import os
import tomllib
import zipfile
from pathlib import Path

from bench.process import ROOT


def prepare(scratch: Path, wheels: Path | None) -> dict[str, str]:
    """The variables for child processes. The wheels are unpacked into `scratch`, and come first."""
    _declare_backends(scratch)
    for wheel in sorted(wheels.glob("*.whl")) if wheels else ():
        _unpack(wheel, scratch)
    paths = [ROOT, ROOT / "backends", scratch, os.environ.get("PYTHONPATH")]
    variables = {
        "OPENBLAS_NUM_THREADS": "1",
        "TORCHINDUCTOR_COMPILE_THREADS": "4",
        **os.environ,
        "PYTHONPATH": os.pathsep.join(str(path) for path in paths if path),
        "PYTHONUNBUFFERED": "1",
        "HF_HUB_OFFLINE": "1",
    }
    for prefix in scratch.glob("mpich-*.data/data"):
        variables["MPIRUN"] = str(prefix / "bin/mpirun")
        variables["MPI4PY_LIBMPI"] = str(prefix / "lib/libmpi.so.12")
    return variables


def _declare_backends(folder: Path) -> None:
    """Backends are found by their entry points, which an install would have written."""
    project = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]
    lines = []
    for group, points in project["entry-points"].items():
        lines += [f"[{group}]", *(f"{name} = {target}" for name, target in points.items())]
    (info := folder / "ruda_np-0.dist-info").mkdir()
    (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {project['name']}\nVersion: 0\n")
    (info / "entry_points.txt").write_text("\n".join(lines))


def _unpack(wheel: Path, folder: Path) -> None:
    with zipfile.ZipFile(wheel) as archive:
        for member in archive.infolist():
            path = Path(archive.extract(member, folder))
            if member.external_attr >> 16 & 0o111:  # zipfile drops the permission to execute
                path.chmod(0o755)
