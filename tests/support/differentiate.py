"""Running a function forward and backward on seeded arrays."""

import numpy as np

import ruda_np as rn
from tests.support.compare import assert_close


def normals(*shapes, seed=0):
    rng = np.random.default_rng([seed, len(shapes)])
    return [rng.standard_normal(shape) for shape in shapes]


def value_and_gradients(function, *arrays):
    """The one result, and then each input's gradient under a random cotangent."""
    output, pullback = rn.vjp(function, *arrays)
    return [output, *pullback(*normals(output.shape, seed=1))]


def assert_backends_agree(function, *arrays, tolerance=1e-12):
    found = value_and_gradients(function, *arrays)
    with rn.use_backend("reference"):
        expected = value_and_gradients(function, *arrays)
    for index, pair in enumerate(zip(found, expected, strict=True)):
        assert_close(*pair, tolerance, f"gradient {index - 1}" if index else "the result")
