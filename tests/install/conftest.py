"""Clean environments outside the checkout, which share one download of the dependencies."""

import shutil
import sys
import tomllib
from pathlib import Path

import pytest

from tests.install.environments import Environment, run
from tests.support.mpi import ROOT


@pytest.fixture(scope="session")
def repository(tmp_path_factory):
    """A git repository of the working tree as it is, without the files that git ignores."""
    folder = tmp_path_factory.mktemp("repository")
    listing = run("git", "ls-files", "-z", "--cached", "--others", "--exclude-standard", cwd=ROOT)
    for name in filter(None, listing.split("\0")):
        if (ROOT / name).is_file():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, folder / name)
    author = ("-c", "user.name=test", "-c", "user.email=test@example.invalid")
    for step in (("init", "--quiet"), ("add", "--all"), (*author, "commit", "--message", "Test")):
        run("git", *step, cwd=folder)
    return folder


@pytest.fixture(scope="session")
def built(repository, tmp_path_factory):
    """An sdist, and the wheel that is built from it."""
    folder = tmp_path_factory.mktemp("dist")
    run(sys.executable, "-m", "build", "--outdir", folder, repository, cwd=folder)
    return folder


@pytest.fixture(scope="session")
def wheel(built):
    (path,) = built.glob("*.whl")
    return path


@pytest.fixture(scope="session")
def sdist(built):
    (path,) = built.glob("*.tar.gz")
    return path


@pytest.fixture(scope="session")
def dependencies(tmp_path_factory):
    """What pyproject.toml requires, and no extra."""
    project = tomllib.loads(Path(ROOT, "pyproject.toml").read_text())["project"]
    shared = Environment(tmp_path_factory.mktemp("dependencies"))
    shared.pip("install", *project["dependencies"])
    return shared


@pytest.fixture
def fresh(dependencies, tmp_path):
    """An environment that has pip and the dependencies, but no ruda-np."""
    return Environment(tmp_path, dependencies)
