"""Runs the GPU benchmarks' worker on the stand-in, with rows that go wrong in each way."""

import os
import runpy
import sys
import time

import numpy as np

from tests.cuda import stand_in


def rows(_):
    from bench.gpu.row import Row, Work

    def side(value=1.0, run=lambda: None):
        return lambda: Work(run, lambda: [np.array([value])])

    def row(name, ours=None, needs=(), **forms):
        return Row(name, ours or side(), "Peer", forms, needs=needs)

    return [
        row("raises", side(run=lambda: open("/no/such/file")), eager=side()),  # noqa: PTH123
        row("dies", side(run=lambda: os._exit(9)), eager=side()),
        row("hangs", side(run=lambda: time.sleep(600)), eager=side()),
        row("differs", eager=side(), compiled=side(1.1)),
        row("is not a number", side(np.nan), eager=side()),
        row("has no peer", needs=["absent_package"], eager=side()),
        row("has a peer that dies", eager=side(), compiled=side(run=lambda: os._exit(9))),
        row("is sound", eager=side(), compiled=side(1.01)),
    ]


if __name__ == "__main__":
    stand_in.install()
    sys.modules.update({"torch": None, "bench.gpu.rows.norms": sys.modules[__name__]})
    del sys.argv[0]
    runpy.run_module(sys.argv[0], run_name="__main__")
