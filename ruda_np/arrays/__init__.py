"""Tensor as an array: its operators and methods, and NumPy's functions. Importing installs them."""

from types import FunctionType
from typing import Any

from ruda_np.arrays import dispatch, einops_backend, in_place, methods, operators, results
from ruda_np.arrays.dispatch import keep_tensors
from ruda_np.autograd.tensor import ArrayTensor, Tensor

__all__ = ["keep_tensors"]


def _install(kind: type, members: dict[str, Any]) -> None:
    for name, member in members.items():
        if isinstance(member, FunctionType) and "<" in member.__qualname__:
            member.__name__, member.__qualname__ = (
                name,
                f"Tensor.{name}",
            )  # for a wrong call's error
        setattr(kind, name, member)


_install(Tensor, operators.MEMBERS | methods.MEMBERS | in_place.MEMBERS | dispatch.MEMBERS)
_install(ArrayTensor, results.MEMBERS)
einops_backend.register_on_import()
