"""Versions, BLAS libraries and extras."""

import importlib
import platform
import re
import sys
from collections.abc import Iterator
from importlib import metadata
from pathlib import Path

import ruda_np
from ruda_np.backend.findings import Finding
from ruda_np.common.extras import install_command, requirements

_EXTRAS = {
    "hf": "hub names, pretrained tokenizers and chat templates",
    "data": "Parquet, Arrow, zstd, xz and bz2",
    "plot": "plots and error maps",
}
_DEPENDENCIES = ("numpy", "ml_dtypes", "mpi4py")


def examine() -> Iterator[Finding]:
    yield Finding("ruda-np", f"{ruda_np.__version__} in {Path(ruda_np.__file__).parent}")
    system = f"{platform.system()} {platform.machine()}"
    yield Finding("Python", f"{platform.python_version()} on {system}, {sys.executable}")
    yield _packages("packages", _DEPENDENCIES, "install ruda-np again, with its dependencies")
    yield from _blas()
    for extra, purpose in _EXTRAS.items():
        names = tuple(re.split(r"[^\w.-]", line)[0] for line in requirements(extra))
        remedy = f"for {purpose}, run: {install_command(extra)}"
        found = _packages(f"[{extra}]", names, remedy)
        yield found if found.status == "ok" else found._replace(status="absent")


def _packages(subject: str, names: tuple[str, ...], remedy: str) -> Finding:
    versions, missing = [], []
    for name in names:
        try:
            versions.append(f"{name} {metadata.version(name)}")
        except metadata.PackageNotFoundError:
            missing.append(name)
    if missing or not names:
        return Finding(subject, f"lacks {', '.join(missing) or 'its packages'}", "broken", remedy)
    return Finding(subject, ", ".join(versions))


def _blas() -> Iterator[Finding]:
    try:
        pools = importlib.import_module("threadpoolctl").threadpool_info()
    except ImportError as error:
        remedy = "install threadpoolctl again"
        yield Finding("BLAS", f"cannot be named: {error}", "broken", remedy)
        return
    libraries = sorted(
        f"{pool['internal_api']} {pool['version']}"
        + (f" for {pool['architecture']}" if pool.get("architecture") else "")
        + f", {Path(pool['filepath']).parent.name}/{Path(pool['filepath']).name}"
        for pool in pools
        if pool["user_api"] == "blas"
    )
    for library in libraries or ["NumPy's, of a kind that threadpoolctl does not know"]:
        yield Finding("BLAS", library)
