"""Comparisons by error relative to the largest expected value."""

import numpy as np

from ruda_np.reference.evaluation import relative_error


def assert_close(found, expected, tolerance, what="the result"):
    found, expected = np.asarray(found), np.asarray(expected)
    assert found.shape == expected.shape, f"{what} has shape {found.shape}, not {expected.shape}"
    error = relative_error(found, expected)
    assert error <= tolerance, f"{what} is off by {error:.3g}, over {tolerance:.3g}"


def assert_all_close(found, expected, tolerance, what=""):
    """The same for two dicts of arrays."""
    assert found.keys() == expected.keys()
    for name in expected:
        assert_close(found[name], expected[name], tolerance, f"{what} {name}".strip())
