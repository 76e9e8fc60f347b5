"""Import CuPy, or say in one message what this machine lacks."""

import importlib
import importlib.util
import sys
from typing import Any

from ruda_np.backend import BackendError
from ruda_np.common.extras import install_command
from ruda_np_cuda import kernel_cache

_CUPY_VERSION = 14


def working_cupy() -> Any:
    """CuPy, once it has found a GPU and the libraries that the backend calls."""
    if "cupy" not in sys.modules and importlib.util.find_spec("cupy"):
        kernel_cache.make_writable()
    try:
        cupy = importlib.import_module("cupy")
    except ImportError as error:
        absent = isinstance(error, ModuleNotFoundError) and error.name == "cupy"
        problem = "is not installed" if absent else f"fails to load ({_first_line(error)})"
        raise _needs(f"CuPy, which {problem}", _install_advice()) from None

    if int(cupy.__version__.partition(".")[0]) < _CUPY_VERSION:
        raise _needs(f"CuPy {_CUPY_VERSION}, but found {cupy.__version__}", _install_advice())

    try:
        problem = "" if cupy.cuda.runtime.getDeviceCount() else "no device is visible"
    except RuntimeError as error:
        problem = _first_line(error)
    if problem:
        raise _needs(
            f"an NVIDIA GPU and its driver, and found none that works ({problem})",
            "Install the driver (580 or later for CUDA 13, 525 or later for CUDA 12), check that "
            '`nvidia-smi` lists the card and CUDA_VISIBLE_DEVICES allows it, or use "cpu"',
        )

    try:
        cupy.cuda.cublas  # noqa: B018  (loads the library)
    except ImportError as error:
        raise _needs(f"cuBLAS ({_first_line(error)})", _install_advice()) from None
    return cupy


def _needs(what: str, advice: str) -> BackendError:
    return BackendError(f'device "cuda" needs {what}. {advice}')


def _install_advice() -> str:
    return f"With a CUDA 13 driver (for CUDA 12, write cuda12), run: {install_command('cuda13')}"


def _first_line(error: Exception) -> str:
    lines = (line.strip() for line in str(error).splitlines())
    return next((line for line in lines if line.strip("=")), type(error).__name__)
