import pytest

from tests.common.machines import Machine


@pytest.fixture
def machine(tmp_path):
    with pytest.MonkeyPatch.context() as monkeypatch:
        yield Machine(tmp_path, monkeypatch)
