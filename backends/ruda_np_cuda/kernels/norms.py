"""Launches norms.cu. Rows of more than 8192 elements take the portable forms."""

from dataclasses import dataclass
from typing import Any

import cupy

from ruda_np.backend import FLOAT32, Array, Backend
from ruda_np.backend.portable import norms as portable
from ruda_np_cuda.launch import WARP_SIZE, ceil_div, launcher, vector_length
from ruda_np_cuda.operands import dense, device_attribute, with_dense_rows
from ruda_np_cuda.self_check import Draw, Family

_MAX_THREADS = 512
_FEW_ITEMS, _MANY_ITEMS = 8, 16  # in a thread's registers
_THREADS_TO_FILL_A_MULTIPROCESSOR = 1024


def _example(backend: Backend, draw: Draw) -> list[Array]:
    x, gate, grad = draw(6, 264), draw(6, 264), draw(6, 264)
    weight, bias = draw(2, 264), draw(2, 264)
    return [
        portable.layer_norm_forward(backend, x, weight[0], bias[0], 1e-5),
        *portable.layer_norm_backward(backend, grad, x, weight[0], 1e-5),
        portable.rms_norm_gated_forward(backend, x, weight, bias, gate, 1e-5),
        *portable.rms_norm_gated_backward(backend, grad, x, weight, bias, gate, 1e-5),
    ]


def _fits(*arguments: Any) -> bool:
    return arguments[0].shape[1] <= _MAX_THREADS * _MANY_ITEMS


family = Family(_example, covers=_fits)


@dataclass
class _Norm:
    x: Array
    weight: Array
    eps: float
    bias: Array | None = None
    gate: Array | None = None
    offset: float = 0.0
    centred: bool = False

    def __post_init__(self) -> None:
        self.x, self.gate = with_dense_rows(self.x), with_dense_rows(self.gate)
        alike = self.bias is None or self.bias.dtype == self.weight.dtype
        self.weight = dense(self.weight, self.weight.dtype if alike else FLOAT32)
        self.bias = dense(self.bias, self.weight.dtype)

        rows, width = self.x.shape
        self.groups = self.weight.size // width
        self.items = _FEW_ITEMS if width <= _MAX_THREADS * _FEW_ITEMS else _MANY_ITEMS
        self.threads = ceil_div(width, self.items * WARP_SIZE) * WARP_SIZE
        filling = device_attribute("MultiProcessorCount") * _THREADS_TO_FILL_A_MULTIPROCESSOR
        self.blocks = ceil_div(min(rows, filling // self.threads), self.groups) * self.groups

    def forward(self) -> Array:
        y = cupy.empty(self.x.shape, self.x.dtype)
        self._launch("norm_forward", y=y)
        return y

    def backward(self, grad: Array) -> tuple[Array, Array, Array, Array]:
        """dx, dweight, dbias and dgate."""
        shape, dtype = self.x.shape, self.x.dtype
        dx, dgate = (
            cupy.empty(shape, dtype),
            None if self.gate is None else cupy.empty(shape, dtype),
        )
        terms = cupy.empty((self.blocks // self.groups, self.groups, 2, shape[1]), FLOAT32)
        self._launch("norm_backward", grad=with_dense_rows(grad), dx=dx, dgate=dgate, terms=terms)
        dweight, dbias = (terms[:, :, i].sum(axis=0).reshape(self.weight.shape) for i in (0, 1))
        return dx, dweight, dbias, dgate

    def _launch(self, name: str, **arguments: Array) -> None:
        vector = vector_length(self.x, self.gate, self.weight, self.bias, arguments.get("grad"))
        definitions = {"Stored": self.x.dtype, "Weight": self.weight.dtype, "VECTOR": vector}
        launcher(
            "norms.cu", name, ITEMS=self.items, GATED=int(self.gate is not None), **definitions
        )(
            self.blocks,
            self.threads,
            x=self.x,
            weight=self.weight,
            bias=self.bias,
            gate=self.gate,
            rows=self.x.shape[0],
            width=self.x.shape[1],
            groups=self.groups,
            centred=self.centred,
            eps=self.eps,
            offset=self.offset,
            **arguments,
        )


@family.replaces(portable.rms_norm_forward)
def rms_norm_forward(
    backend: Backend, x: Array, weight: Array, eps: float, weight_offset: float
) -> Array:
    return _Norm(x, weight, eps, offset=weight_offset).forward()


@family.replaces(portable.rms_norm_backward)
def rms_norm_backward(
    backend: Backend, grad: Array, x: Array, weight: Array, eps: float, weight_offset: float
) -> tuple[Array, Array]:
    return _Norm(x, weight, eps, offset=weight_offset).backward(grad)[:2]


@family.replaces(portable.layer_norm_forward)
def layer_norm_forward(
    backend: Backend, x: Array, weight: Array, bias: Array | None, eps: float
) -> Array:
    return _Norm(x, weight, eps, bias, centred=True).forward()


@family.replaces(portable.layer_norm_backward)
def layer_norm_backward(
    backend: Backend, grad: Array, x: Array, weight: Array, eps: float
) -> tuple[Array, Array, Array]:
    return _Norm(x, weight, eps, centred=True).backward(grad)[:3]


@family.replaces(portable.rms_norm_gated_forward)
def rms_norm_gated_forward(
    backend: Backend, x: Array, weight: Array, bias: Array | None, gate: Array, eps: float
) -> Array:
    return _Norm(x, weight, eps, bias, gate).forward()


@family.replaces(portable.rms_norm_gated_backward)
def rms_norm_gated_backward(
    backend: Backend,
    grad: Array,
    x: Array,
    weight: Array,
    bias: Array | None,
    gate: Array,
    eps: float,
) -> tuple[Array, Array, Array, Array]:
    return _Norm(x, weight, eps, bias, gate).backward(grad)
