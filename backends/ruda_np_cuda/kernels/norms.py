"""Launches norms.cu. Rows of more than 8192 elements take the portable forms."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import cupy

from ruda_np.backend import FLOAT32, Array, Backend, DType
from ruda_np.backend.portable import norms as portable
from ruda_np.backend.portable.sums import column_sums
from ruda_np_cuda.launch import WARP_SIZE, ceil_div, launcher, vector_length
from ruda_np_cuda.operands import dense, device_attribute, with_dense_rows
from ruda_np_cuda.self_check import Draw, Family

_MAX_THREADS = 512
_FEW_ITEMS, _MANY_ITEMS = 8, 16  # in a thread's registers
_SHARED_BLOCK = 128  # threads, where rows are so narrow that a block takes several
_THREADS_TO_FILL_A_MULTIPROCESSOR = 1024


def _example(backend: Backend, draw: Draw) -> list[Array | None]:
    x, gate, grad = draw(6, 264), draw(6, 264), draw(6, 264)
    weight, bias = draw(2, 264), draw(2, 264)
    wide, narrow = draw(6, 264, dtype=FLOAT32), (x[:, :24], weight[0, :24], 1e-5, 1.0)
    return [
        *portable.add_norm_forward(backend, x, gate, weight[0], None, 1e-5, 1.0, False),
        *portable.add_norm_backward(backend, wide, wide, x, weight[0], 1e-5, 1.0, False, True),
        *portable.rms_norm_backward(backend, grad[:, :24], *narrow),
        portable.layer_norm_forward(backend, x, weight[0], bias[0], 1e-5),
        *portable.layer_norm_backward(backend, grad, x, weight[0], 1e-5),
        portable.rms_norm_gated_forward(backend, x, weight, bias, gate, 1e-5),
        *portable.rms_norm_gated_backward(backend, grad, x, weight, bias, gate, 1e-5),
    ]


def _fits(*arguments: Any) -> bool:
    rows = arguments[1] if arguments[0] is None else arguments[0]
    return rows.shape[1] <= _MAX_THREADS * _MANY_ITEMS


family = Family(_example, covers=_fits)


class _Gradients(NamedTuple):
    dx: Array
    dweight: Array
    dbias: Array | None
    dgate: Array | None
    dbranch: Array | None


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
        members = ceil_div(width, self.items)
        if members > WARP_SIZE:
            self.threads = members = ceil_div(members, WARP_SIZE) * WARP_SIZE
        else:
            self.threads, members = _SHARED_BLOCK, 1 << (members - 1).bit_length()
        self.shape, self.teams = (rows, width, self.groups, members), self.threads // members
        filling = device_attribute("MultiProcessorCount") * _THREADS_TO_FILL_A_MULTIPROCESSOR
        blocks = min(ceil_div(rows, self.teams), filling // self.threads)
        self.blocks = ceil_div(blocks, self.groups) * self.groups

    def forward(self, branch: Array | None = None) -> tuple[Array, Array]:
        """x + branch, or x, and its norm."""
        total, y = None if branch is None else self._empty(), self._empty()
        self._launch("norm_forward", {"branch": with_dense_rows(branch)}, {}, total=total, y=y)
        return self.x if total is None else total, y

    def backward(
        self, backend: Backend, grad: Array, dtotal: Array | None = None, has_branch: bool = False
    ) -> _Gradients:
        dx = self._empty(None if dtotal is None else FLOAT32)
        dgate = None if self.gate is None else self._empty()
        dbranch = self._empty() if has_branch and dx.dtype != self.x.dtype else None
        parts, width = 2 if self.centred or self.gate is not None else 1, self.x.shape[1]
        terms = cupy.empty((self.blocks * self.teams, parts * width), FLOAT32)
        given = {"grad": with_dense_rows(grad), "dtotal": with_dense_rows(dtotal)}
        types = {"Upstream": grad.dtype, "Result": dx.dtype}
        types["Residual"] = self.x.dtype if dtotal is None else dtotal.dtype
        self._launch(
            "norm_backward", given, types, dx=dx, dbranch=dbranch, dgate=dgate, terms=terms
        )

        by_group = terms.reshape(len(terms) // self.groups, self.groups * parts * width)
        sums = column_sums(backend, by_group).reshape(*self.weight.shape[:-1], parts * width)
        dweight, dbias = (sums, None) if parts == 1 else (sums[..., :width], sums[..., width:])
        if has_branch and dbranch is None:
            dbranch = dx
        return _Gradients(dx, dweight, dbias, dgate, dbranch)

    def _empty(self, dtype: DType | None = None) -> Array:
        return cupy.empty(self.x.shape, self.x.dtype if dtype is None else dtype)

    def _launch(
        self, name: str, given: dict[str, Array], types: dict[str, DType], **results: Array
    ) -> None:
        stored = self.x.dtype
        launcher(
            "norms.cu",
            name,
            Stored=stored,
            Weight=self.weight.dtype,
            ITEMS=self.items,
            VECTOR=vector_length(self.x, self.gate, self.weight, self.bias, *given.values()),
            GATED=int(self.gate is not None),
            **(types or {"Upstream": stored, "Result": stored, "Residual": stored}),
        )(
            self.blocks,
            self.threads,
            x=self.x,
            weight=self.weight,
            bias=self.bias,
            gate=self.gate,
            shape=self.shape,
            centred=self.centred,
            eps=self.eps,
            offset=self.offset,
            **given,
            **results,
        )


@family.replaces(portable.rms_norm_forward)
def rms_norm_forward(
    backend: Backend, x: Array, weight: Array, eps: float, weight_offset: float
) -> Array:
    return _Norm(x, weight, eps, offset=weight_offset).forward()[1]


@family.replaces(portable.rms_norm_backward)
def rms_norm_backward(
    backend: Backend, grad: Array, x: Array, weight: Array, eps: float, weight_offset: float
) -> tuple[Array, Array]:
    return _Norm(x, weight, eps, offset=weight_offset).backward(backend, grad)[:2]


@family.replaces(portable.layer_norm_forward)
def layer_norm_forward(
    backend: Backend, x: Array, weight: Array, bias: Array | None, eps: float
) -> Array:
    return _Norm(x, weight, eps, bias, centred=True).forward()[1]


@family.replaces(portable.layer_norm_backward)
def layer_norm_backward(
    backend: Backend, grad: Array, x: Array, weight: Array, eps: float
) -> tuple[Array, Array, Array]:
    return _Norm(x, weight, eps, centred=True).backward(backend, grad)[:3]


@family.replaces(portable.add_norm_forward)
def add_norm_forward(
    backend: Backend,
    x: Array,
    branch: Array | None,
    weight: Array,
    bias: Array | None,
    eps: float,
    weight_offset: float,
    centred: bool,
) -> tuple[Array, Array]:
    return _Norm(x, weight, eps, bias, None, weight_offset, centred).forward(branch)


@family.replaces(portable.add_norm_backward)
def add_norm_backward(
    backend: Backend,
    dtotal: Array | None,
    grad: Array,
    total: Array,
    weight: Array,
    eps: float,
    weight_offset: float,
    centred: bool,
    has_branch: bool,
) -> tuple[Array, Array | None, Array, Array | None]:
    norm = _Norm(total, weight, eps, None, None, weight_offset, centred)
    found = norm.backward(backend, grad, dtotal, has_branch)
    return found.dx, found.dbranch, found.dweight, found.dbias


@family.replaces(portable.rms_norm_gated_forward)
def rms_norm_gated_forward(
    backend: Backend, x: Array, weight: Array, bias: Array | None, gate: Array, eps: float
) -> Array:
    return _Norm(x, weight, eps, bias, gate).forward()[1]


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
    return _Norm(x, weight, eps, bias, gate).backward(backend, grad)[:4]
