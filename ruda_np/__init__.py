"""Neural network training on NumPy and CuPy, with hand-written gradients, under mpirun."""

import importlib
from types import ModuleType

from ml_dtypes import bfloat16

from ruda_np import ops
from ruda_np.arrays import keep_tensors
from ruda_np.autograd import (
    GradientWarning,
    Node,
    Parameter,
    Tape,
    TapeError,
    Tensor,
    gradcheck,
    manual_seed,
    no_grad,
    random_step,
    recompute,
    tensor,
    vjp,
)
from ruda_np.backend import BackendError, exact_mode, use_backend

__version__ = "0.1.0"

__all__ = [
    "BackendError",
    "GradientWarning",
    "Node",
    "Parameter",
    "Tape",
    "TapeError",
    "Tensor",
    "bfloat16",
    "exact_mode",
    "gradcheck",
    "keep_tensors",
    "manual_seed",
    "no_grad",
    "ops",
    "random_step",
    "recompute",
    "tensor",
    "use_backend",
    "vjp",
]

_LOADED_ON_USE = (
    "checkpoint",
    "distributed",
    "losses",
    "models",
    "nn",
    "optim",
    "reference",
    "training",
)


def __getattr__(name: str) -> ModuleType:
    if name in _LOADED_ON_USE:
        return importlib.import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
