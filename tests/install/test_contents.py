"""What the wheel holds."""

import zipfile

import pytest

from tests.support.mpi import ROOT

PACKAGES = {"ruda_np": ROOT, "ruda_np_cpu": ROOT / "backends", "ruda_np_cuda": ROOT / "backends"}


@pytest.fixture
def names(wheel):
    with zipfile.ZipFile(wheel) as archive:
        return set(archive.namelist())


def test_one_wheel_serves_every_platform(wheel):
    assert wheel.name.endswith("-py3-none-any.whl")


def test_it_holds_the_three_packages_and_nothing_else(names):
    tops = {name.partition("/")[0] for name in names}
    assert {top for top in tops if not top.endswith(".dist-info")} == {*PACKAGES}


@pytest.mark.parametrize("package", PACKAGES)
def test_it_holds_every_file_of_a_package(package, names, repository):
    folder = repository / PACKAGES[package].relative_to(ROOT)
    files = (path for path in (folder / package).rglob("*") if path.is_file())
    found = {name for name in names if name.startswith(f"{package}/")}
    assert found == {str(path.relative_to(folder)) for path in files}
    assert f"{package}/py.typed" in found


def test_it_holds_the_cuda_sources(names):
    assert {"ruda_np_cuda/kernels/norms.cu", "ruda_np_cuda/kernels/common.cuh"} <= names
