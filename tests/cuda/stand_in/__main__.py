"""`python -m tests.cuda.stand_in MODULE ARGUMENTS` runs a module with the stand-in as CuPy."""

import runpy
import sys

from tests.cuda import stand_in

stand_in.install()
del sys.argv[0]
runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
