"""Choose between the stand-in and a real GPU, here and in child processes."""

import os

import pytest

from tests.cuda import stand_in

ON_GPU = os.environ.get("RUDA_NP_TEST_GPU") == "1"

emulated_only = pytest.mark.skipif(ON_GPU, reason="examines the emulator or the stand-in")


def prepare():
    if not ON_GPU:
        stand_in.install()


def module_arguments(module):
    """What follows `python` to run a module with the same CuPy as this process has."""
    return ["-m", module] if ON_GPU else ["-m", "tests.cuda.stand_in", module]
