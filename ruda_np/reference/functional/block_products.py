"""Products of block-scaled operands, a·bᵀ, which are exact but for their accumulation.

A last block may be short. The result has the dtype that holds the values. There are no gradients.
"""

from dataclasses import dataclass

from ruda_np.autograd import Node, Operand
from ruda_np.backend import Array
from ruda_np.ops import checks as check
from ruda_np.reference.functional.block_formats import FP8_BLOCK, MXFP4, MXFP8, NVFP4, BlockFormat


def fp8_block_matmul(a: Operand, a_scales: Operand, b: Operand, b_scales: Operand) -> Operand:
    """DeepSeek-V3's a·bᵀ: E4M3 values, times a float32 scale for each 1×128 of a and 128×128 of b.

    a [M, K], a_scales [M, ⌈K/128⌉], b [N, K], b_scales [⌈N/128⌉, ⌈K/128⌉] → [M, N].
    The values must be exact in E4M3, so that `a.to(torch.float8_e4m3fn)` loses nothing.
    """
    return _product(FP8_BLOCK, a, a_scales, b, b_scales)


def mxfp8_matmul(a: Operand, a_scales: Operand, b: Operand, b_scales: Operand) -> Operand:
    """a·bᵀ in MXFP8: E4M3 values, times a power of two (E8M0) for each 32 in a row.

    a [M, K], a_scales [M, ⌈K/32⌉], b [N, K], b_scales [N, ⌈K/32⌉] → [M, N].
    Values and scales must be exact in their formats, so that a cast to them loses nothing.
    """
    return _product(MXFP8, a, a_scales, b, b_scales)


def mxfp4_matmul(a: Operand, a_scales: Operand, b: Operand, b_scales: Operand) -> Operand:
    """a·bᵀ in MXFP4: E2M1 values, times a power of two (E8M0) for each 32 in a row.

    a [M, K], a_scales [M, ⌈K/32⌉], b [N, K], b_scales [N, ⌈K/32⌉] → [M, N].
    Values and scales must be exact in their formats, so that a cast to them loses nothing.
    """
    return _product(MXFP4, a, a_scales, b, b_scales)


def nvfp4_matmul(
    a: Operand, a_scales: Operand, b: Operand, b_scales: Operand, *, tensor_scale: float = 1.0
) -> Operand:
    """tensor_scale·a·bᵀ in NVFP4: E2M1 values, times an E4M3 scale for each 16 in a row.

    a [M, K], a_scales [M, ⌈K/16⌉], b [N, K], b_scales [N, ⌈K/16⌉] → [M, N]. `tensor_scale` is the
    product of the two operands' tensor scales, which kernels call alpha.
    Values and scales must be exact in their formats, so that a cast to them loses nothing.
    """
    factor = check.positive("nvfp4_matmul", "tensor_scale", tensor_scale)
    return _product(NVFP4, a, a_scales, b, b_scales, factor)


@dataclass
class _Product(Node):
    form: BlockFormat
    factor: float

    constant_inputs = (0, 1, 2, 3)

    def forward(self, a: Array, a_scales: Array, b: Array, b_scales: Array) -> Array:
        left, right = self._scaled(a, a_scales, 1), self._scaled(b, b_scales, self.form.weight_rows)
        return self.backend.cast(self.backend.matmul(left, right.T) * self.factor, a.dtype)

    def _scaled(self, values: Array, scales: Array, block_rows: int) -> Array:
        values = self.backend.widen(values)
        spread = self.backend.cast(scales, values.dtype)
        spread = self.xp.repeat(self.xp.repeat(spread, block_rows, 0), self.form.width, 1)
        return values * spread[: len(values), : values.shape[1]]


def _product(
    form: BlockFormat,
    a: Operand,
    a_scales: Operand,
    b: Operand,
    b_scales: Operand,
    factor: float = 1.0,
) -> Operand:
    op = f"{form.name}_matmul"
    check.float_dtype(op, a=a, b=b)
    check.float_dtype(op, a_scales=a_scales, b_scales=b_scales)
    check.shape(op, "a", a, ("M", "K"))
    check.shape(op, "b", b, ("N", a.shape[1]))
    check.not_empty(op, "b", b)
    (rows, width), columns = a.shape, b.shape[0]
    check.shape(op, "a_scales", a_scales, form.scales_shape(rows, width))
    check.shape(op, "b_scales", b_scales, form.scales_shape(columns, width, form.weight_rows))
    check.constants(op, a=a, a_scales=a_scales, b=b, b_scales=b_scales)
    return _Product(form, factor).apply(a, a_scales, b, b_scales)
