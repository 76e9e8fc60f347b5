import pytest

from ruda_np.common import cpus
from ruda_np_cpu import threads


@pytest.fixture
def count_with(monkeypatch):
    def count(value, share):
        monkeypatch.setenv("RUDA_NP_NUM_THREADS", value)
        monkeypatch.setattr(cpus, "share", lambda _: share)
        return threads.thread_count.__wrapped__()

    return count


@pytest.mark.parametrize(("value", "share", "expected"), [("", 8, 8), ("", 0, 1), ("5", 2, 5)])
def test_the_variable_comes_before_the_share(count_with, value, share, expected):
    assert count_with(value, share) == expected


@pytest.mark.parametrize("value", ["0", "-1", "many", "1.5"])
def test_a_bad_count_is_named(count_with, value):
    with pytest.raises(ValueError, match=f"RUDA_NP_NUM_THREADS is '{value}', expected a whole"):
        count_with(value, 2)
