import os
import subprocess
import sys
import textwrap
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

from ruda_np_cpu.threads import THREADS_VARIABLE, thread_count

ROOT = Path(__file__).parents[2]


@contextmanager
def threads(count):
    """Split work as for that many threads."""
    try:
        with mock.patch.dict(os.environ, {THREADS_VARIABLE: str(count)}):
            thread_count.cache_clear()
            yield
    finally:
        thread_count.cache_clear()


def start_python(code, folder=ROOT, **variables):
    return subprocess.Popen(
        [sys.executable, "-c", textwrap.dedent(code)],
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
