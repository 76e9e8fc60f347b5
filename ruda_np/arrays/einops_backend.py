"""What einops needs to work on Tensors. It finds backends among the subclasses of its own."""

import functools
import importlib
import sys
from typing import Any

import numpy as np

from ruda_np import ops
from ruda_np.arrays.functions import products, shapes
from ruda_np.autograd import Tensor
from ruda_np.backend import is_float


@functools.cache  # which keeps the class alive
def _backend_class() -> type:
    members = {
        "framework_name": "ruda_np",
        "is_appropriate_type": staticmethod(lambda x: isinstance(x, Tensor)),
        "from_numpy": staticmethod(Tensor),
        "to_numpy": staticmethod(Tensor.numpy),
        "arange": staticmethod(lambda start, stop: Tensor(np.arange(start, stop))),
        "is_float_type": staticmethod(lambda x: is_float(x.dtype)),
        "transpose": staticmethod(ops.permute),
        "add_axis": staticmethod(ops.unsqueeze),
        "tile": staticmethod(shapes.tile),
        "stack_on_zeroth_dimension": staticmethod(ops.stack),
        "concat": staticmethod(lambda tensors, axis: ops.concat(tensors, axis)),
        "einsum": staticmethod(products.einsum),
    }
    return type(
        "RudaBackend", (importlib.import_module("einops._backends").AbstractBackend,), members
    )


class _WhenEinopsLoads:
    """An import finder that finds nothing, but sees einops load its functions."""

    def find_spec(self, name: str, *_: Any) -> None:
        if name == "einops.einops":
            _backend_class()


def register_on_import() -> None:
    """Whichever of the two is imported first, and without importing einops for those who don't."""
    if "einops._backends" in sys.modules:
        _backend_class()
    else:
        sys.meta_path.insert(0, _WhenEinopsLoads())
