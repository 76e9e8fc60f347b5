import os
import subprocess
import sys
import textwrap
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

import pytest

from ruda_np_cpu.threads import THREADS_VARIABLE, thread_count
from ruda_np_cpu.units import choice

ROOT = Path(__file__).parents[2]

UNITS = [unit.name for unit in choice.present_units()]
"""The plain one, and the real ones that this processor has."""

on_each_unit = pytest.mark.parametrize("unit", UNITS)


@contextmanager
def _setting(variable, value, reader):
    try:
        with mock.patch.dict(os.environ, {variable: str(value)}):
            reader.cache_clear()
            yield
    finally:
        reader.cache_clear()


def threads(count):
    """Split work as for that many threads."""
    return _setting(THREADS_VARIABLE, count, thread_count)


def unit_setting(value):
    return _setting(choice.UNIT_VARIABLE, value, choice.chosen_unit)


@contextmanager
def matrix_unit(name):
    """Multiply bfloat16 on that unit, or on none if it is "off". A fallback is a failure."""
    with unit_setting(name):
        assert getattr(choice.chosen_unit(), "name", "off") == name
        yield


def start_python(code, folder=ROOT, obey_modes=False, **variables):
    """With `obey_modes`, even root cannot write to what is read-only."""
    limit = ["setpriv", "--bounding-set=-dac_override"] * (obey_modes and os.geteuid() == 0)
    return subprocess.Popen(
        [*limit, sys.executable, "-c", textwrap.dedent(code)],
        cwd=folder,
        env=os.environ | variables,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )


def output_of(process):
    with process:
        try:
            output, _ = process.communicate(timeout=500)
        finally:
            process.kill()
    assert process.returncode == 0, output
    return output
