"""The hosts come from `bench.cluster`, which the benchmarks use too."""

import pytest

from bench.cluster import Cluster, obstacle
from tests.cli.support import succeed
from tests.hosts.jobs import TRAIN


@pytest.fixture
def cluster():
    """Four hosts, with no job yet."""
    if reason := obstacle():
        pytest.skip(reason)
    with Cluster(4) as cluster:
        yield cluster


@pytest.fixture(scope="session")
def alone(tmp_path_factory):
    """The run in one process. It also fills the caches, so that no rank is long in starting."""
    if reason := obstacle():
        pytest.skip(reason)
    run = tmp_path_factory.mktemp("alone")
    succeed(*TRAIN, "--out", run)
    return run
