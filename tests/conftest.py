import pytest
from hypothesis import HealthCheck, settings

import ruda_np as rn

pytest.register_assert_rewrite("tests.support")
pytest_plugins = ["tests.support.hub"]

# The same examples on every run, and no deadline: a first call may compile a kernel.
settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=25,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


def pytest_configure(config):
    config.addinivalue_line("filterwarnings", "error::ruda_np.GradientWarning")


def pytest_addoption(parser):
    parser.addoption(
        "--family",
        action="append",
        help="run the catalogue's tests for one family, such as norms, or one module: norms.rows",
    )


def pytest_generate_tests(metafunc):
    """A test that takes `record` runs once for each op in the catalogue."""
    if "record" in metafunc.fixturenames:
        from ruda_np.reference import catalogue

        families = metafunc.config.getoption("family") or catalogue.families()
        records = [record for family in families for record in catalogue.family_records(family)]
        metafunc.parametrize("record", records, ids=lambda record: record.name)


@pytest.fixture(autouse=True)
def _fresh_seed():
    rn.manual_seed(0)
