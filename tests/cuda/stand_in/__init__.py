"""A strict stand-in for CuPy, so that the CUDA backend's own code runs without a GPU.

It offers only names that the real package has, binds each call to the real signature, refuses what
CuPy refuses or leaves undefined, counts waits for the device, and runs kernels on the emulator.
"""

import importlib
import sys
from types import ModuleType


def install():
    """From now on `import cupy` gives the stand-in."""
    if is_installed():
        return
    importlib.import_module("tests.cuda.stand_in.real")  # before its name is taken
    from tests.cuda.stand_in import functions, nccl

    # It is loaded lazily, by anything that inspects the modules, and would then meet the stand-in.
    sys.modules.pop("cupyx", None)
    module = ModuleType("cupy")
    module.__getattr__ = functions.lookup
    module.is_stand_in = True
    sys.modules.update({"cupy": module, "cupy.cuda.nccl": nccl})


def is_installed():
    return hasattr(sys.modules.get("cupy"), "is_stand_in")
