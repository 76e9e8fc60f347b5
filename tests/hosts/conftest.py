"""The hosts come from `bench.cluster`, which the benchmarks use too."""

import pytest

from bench.cluster import Cluster, obstacle
from tests.support.mpi import launcher


@pytest.fixture
def cluster():
    """Four hosts, with no job yet."""
    if reason := obstacle():
        pytest.skip(reason)
    with Cluster(4, launcher()) as cluster:
        yield cluster
