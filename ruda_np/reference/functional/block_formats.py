"""The block-scaled formats: narrow values, each block of which shares one scale.

FP8 by blocks is DeepSeek-V3's (arXiv 2412.19437), MXFP8 and MXFP4 are the OCP's microscaling
formats (Rouhani et al., arXiv 2310.10537), and NVFP4 is NVIDIA's (arXiv 2509.25149).

No dtype of these widths is common to all stacks, so values and scales travel as the numbers that
they stand for. Every E4M3 and E2M1 value is exact in each float dtype, and every scale in float32.
"""

from typing import NamedTuple

import ml_dtypes
import numpy as np

from ruda_np.backend import FLOAT32, DType, HostArray


class Element(NamedTuple):
    """A narrow float."""

    dtype: DType
    largest: float
    mantissa_bits: int

    def rounded(self, x: HostArray) -> HostArray:
        """The nearest value, in float32. Ties go to even, and what is too large saturates."""
        return np.clip(x, -self.largest, self.largest).astype(self.dtype).astype(FLOAT32)

    def magnitudes(self) -> HostArray:
        """All values from 0 up, in float64."""
        count = int(np.array(self.largest, self.dtype).view(np.uint8)) + 1
        return np.arange(count, dtype=np.uint8).view(self.dtype).astype(np.float64)


E4M3 = Element(np.dtype(ml_dtypes.float8_e4m3fn), 448.0, 3)
E2M1 = Element(np.dtype(ml_dtypes.float4_e2m1fn), 6.0, 1)


class BlockFormat(NamedTuple):
    name: str
    element: Element
    width: int
    """How many neighbours in a row share a scale."""

    weight_rows: int = 1
    """How many rows of a product's second operand share it."""

    def scales_shape(self, rows: int, columns: int, block_rows: int = 1) -> tuple[int, int]:
        return -(-rows // block_rows), -(-columns // self.width)


FP8_BLOCK = BlockFormat("fp8_block", E4M3, 128, weight_rows=128)
MXFP8 = BlockFormat("mxfp8", E4M3, 32)
MXFP4 = BlockFormat("mxfp4", E2M1, 32)
NVFP4 = BlockFormat("nvfp4", E2M1, 16)
