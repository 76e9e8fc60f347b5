"""Parameter: a trainable leaf that knows its role, counts its updates and may be deferred."""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, Literal, TypeAlias, get_args

import numpy as np

from ruda_np.autograd.recording import warn
from ruda_np.autograd.tensor import Tensor, _for_new_leaf, data_of
from ruda_np.backend import (
    BFLOAT16,
    FLOAT32,
    FLOAT64,
    Array,
    DType,
    DTypeLike,
    HostArray,
    Shape,
    as_float_dtype,
    backend_for,
    backend_of,
    to_backend,
    to_host,
)
from ruda_np.common import checks

if TYPE_CHECKING:
    from ruda_np.comm import Placement

FlatSource: TypeAlias = Callable[[int, int], HostArray]
"""Gives elements `start` to `stop` of a flattened tensor, in new memory, in any float dtype."""

Role: TypeAlias = Literal["matrix", "stack", "table", "filter", "gain", "bias"]
"""What a parameter is to its layer. Weight decay and Muon choose their parameters by it.

A matrix maps features to features, and a stack holds one for each expert. A table has a vector for
each token, class, expert or head. A filter is a convolution's. Gains scale, and biases shift.
"""
ROLE = checks.one_of(*get_args(Role))


@dataclass(frozen=True)
class _Deferred:
    shape: Shape
    dtype: DType
    device: str
    source: FlatSource

    def read(self, start: int, stop: int) -> HostArray:
        values = self.source(start, stop)
        if (values.dtype, self.dtype) == (FLOAT64, BFLOAT16):
            values = values.astype(FLOAT32)  # only some releases of ml_dtypes take this step
        values = values.astype(self.dtype, copy=False)
        # A slice would keep the whole tensor alive.
        return values if values.base is None else values.copy()

    def __deepcopy__(self, _: object) -> "_Deferred":
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        """A source may be a closure or an open file, so a pickle holds the values."""
        source = functools.partial(_copy_of_part, self.read(0, math.prod(self.shape)))
        return _Deferred, (self.shape, self.dtype, self.device, source)


def _copy_of_part(values: HostArray, start: int, stop: int) -> HostArray:
    return values[start:stop].copy()


class Parameter(Tensor):
    """A trainable leaf. It holds a C-ordered copy of `data`.

    `version` rises with each update, so that a tape can refuse a backward pass through weights
    that changed after the forward pass. `placement` says how it is divided among ranks, if it is.
    Without a `role`, two axes make it a matrix, more a stack, and a vector is taken for a bias.
    """

    __slots__ = ("_deferred", "_grad_dtype", "_loads", "_role", "name", "placement", "version")

    def __init__(
        self,
        data: Any,
        *,
        requires_grad: bool = True,
        name: str | None = None,
        role: Role | None = None,
    ) -> None:
        self._deferred: _Deferred | None = None
        self._grad_dtype: DType | None = None
        self._loads = 0
        self.name = name
        self.version = 0
        self.placement: Placement | None = None
        array = _for_new_leaf(data)
        super().__init__(backend_of(array).copy(array), requires_grad=requires_grad)
        self.role = role

    @classmethod
    def deferred(
        cls,
        shape: Sequence[int],
        source: FlatSource,
        *,
        dtype: DTypeLike = "float32",
        device: str = "cpu",
        role: Role | None = None,
    ) -> "Parameter":
        """A parameter that takes no memory until its `.data` is first read.

        Sharding reads only this rank's slice from `source`, so no rank holds the whole model.
        """
        backend_for(device)
        parameter = cls(np.empty(0, as_float_dtype(dtype)))
        parameter._deferred = _Deferred(tuple(shape), parameter.dtype, device, source)
        parameter._data, parameter.role = None, role
        return parameter

    def _defer(self, source: FlatSource, shape: Sequence[int] | None = None) -> None:
        """Drop the values, and take new ones from `source` when they are next needed."""
        shape = self.shape if shape is None else tuple(shape)
        self._deferred = _Deferred(shape, self.dtype, self.device, source)
        self._data = None
        self.version += 1

    @property
    def is_deferred(self) -> bool:
        return self._deferred is not None

    def _flat_source(self) -> FlatSource:
        """A reader of the present values, which leaves a deferred parameter deferred."""
        if self._deferred:
            return self._deferred.read
        flat = self._data.reshape(-1)
        return lambda start, stop: to_host(flat[start:stop]).copy()

    @property
    def data(self) -> Array:
        if plan := self._deferred:
            values = plan.read(0, self.size).reshape(plan.shape)
            self._data, self._deferred = backend_for(plan.device).asarray(values), None
        return self._data

    @data.setter
    def data(self, array: Array) -> None:
        """Adopt the array, without a copy if it is C-ordered."""
        backend = backend_of(data_of(array))
        self._data, self._deferred = backend.contiguous(backend.asarray(data_of(array))), None
        self.version += 1

    def _load(self, array: Array) -> None:
        """Adopt saved values. They are counted, since they overrule an optimizer's master."""
        self.data = array
        self._loads += 1

    def mark_updated(self) -> None:
        """Call this after changing `.data` in place."""
        self.version += 1

    def _clear_grad(self, set_to_none: bool) -> None:
        grad, self.grad = self.grad, None
        if grad is not None and not set_to_none:
            self.grad = backend_for(self.device).zeros(grad.shape, grad.dtype)

    def _convert(self, *, dtype: DTypeLike | None = None, device: str | None = None) -> None:
        """Change the dtype or the device of this parameter and its gradient, in place."""
        dtype = self.dtype if dtype is None else as_float_dtype(dtype)
        backend = backend_for(device or self.device)
        if (dtype, backend.device) == (self.dtype, self.device):
            return
        if plan := self._deferred:
            self._deferred = replace(plan, dtype=dtype, device=backend.device, source=plan.read)
            self.version += 1
        else:
            self.data = to_backend(self._data, backend, dtype)
        if self.grad is not None:
            self.grad = to_backend(self.grad, backend, self.grad_dtype)

    @property
    def shape(self) -> Shape:
        return (self._deferred or self._data).shape

    @property
    def whole_shape(self) -> Shape:
        """The shape before any division among ranks. `shape` is that of this rank's part."""
        return self.placement.shape if self.placement else self.shape

    @property
    def role(self) -> Role:
        if self._role:
            return self._role
        if len(shape := self.whole_shape) == 2:
            return "matrix"
        # A vector that is shaped to broadcast, such as [1, C, 1, 1], is still a vector.
        return "stack" if sum(size != 1 for size in shape) > 1 else "bias"

    @role.setter
    def role(self, role: Role | None) -> None:
        if role is not None:
            ROLE(self._describe(), "role", role)
        axes = len(self.whole_shape)
        if (role == "matrix" and axes != 2) or (role == "stack" and axes < 3):
            raise ValueError(
                f"{self._describe()} has {axes} axes, so its role cannot be {role!r}: a matrix "
                "has 2, and a stack 3 or more"
            )
        self._role = role

    @property
    def dtype(self) -> DType:
        return (self._deferred or self._data).dtype

    @property
    def device(self) -> str:
        return self._deferred.device if self._deferred else super().device

    @property
    def ndim(self) -> int:
        """That of this rank's part, which under `fully_shard` is flat."""
        if len(self.shape) != len(self.whole_shape):
            warn(
                "{call} reads the ndim of a parameter that fully_shard has made a flat slice, so "
                "it is 1 for every weight; use len(p.whole_shape) or p.role, or choose the "
                "optimizer's groups before sharding"
            )
        return len(self.shape)

    @property
    def grad_dtype(self) -> DType:
        """The parameter's dtype, unless set: float32 keeps the low bits of half gradients."""
        return self.dtype if self._grad_dtype is None else self._grad_dtype

    @grad_dtype.setter
    def grad_dtype(self, dtype: DTypeLike | None) -> None:
        self._grad_dtype = None if dtype is None else as_float_dtype(dtype)

    def _describe(self) -> str:
        """How an error message refers to this parameter."""
        return f"parameter {self.name!r}" if self.name else f"a parameter of shape {self.shape}"
