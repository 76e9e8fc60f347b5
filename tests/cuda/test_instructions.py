"""The warp instructions of hardware.cuh, against the lane layouts that NVIDIA's CuTe tabulates.

The kernels and the emulator could otherwise agree on a wrong layout.
"""

import cupy
import numpy as np
import pytest

from ruda_np.backend import BFLOAT16, FLOAT16
from ruda_np_cuda import sources

KERNELS = """
extern "C" __global__ void product(const unsigned* a, const unsigned* b, float* c) {
    const int lane = threadIdx.x;
    const unsigned left[4] = {a[4 * lane], a[4 * lane + 1], a[4 * lane + 2], a[4 * lane + 3]};
    Floats<4> sums = {};
    mma<Half>(sums.items, left, b[2 * lane], b[2 * lane + 1]);
    store(c + 4 * lane, sums);
}

extern "C" __global__ void loads(const unsigned* rows, unsigned* results) {
    auto& own = static_shared<Packed<unsigned, 4>[32]>()[threadIdx.x];
    start_copy(&own, rows + 4 * threadIdx.x, true);
    finish_copies();
    __syncthreads();
    unsigned plain[4], transposed[4];
    load_blocks(plain, &own);
    load_transposed_blocks(transposed, &own);
    for (int i = 0; i < 4; ++i) {
        results[4 * threadIdx.x + i] = plain[i];
        results[128 + 4 * threadIdx.x + i] = transposed[i];
        results[256 + 4 * threadIdx.x + i] = transpose_block(plain[i]);
    }
}
"""


def layout(shape, strides):
    """[lane, value] → element. As in CuTe, the first axis is the fastest; the lanes come first."""
    places = np.tensordot(strides, np.indices(shape), 1)
    return places.reshape(32, -1, order="F")


# Elements of m16n8k16 are numbered m + 16k, n + 8k and m + 16n.
A = layout((4, 8, 2, 2, 2), (32, 1, 16, 8, 128))
B = layout((4, 8, 2, 2), (16, 1, 8, 64))
C = layout((4, 8, 2, 2), (32, 1, 16, 8))
LDMATRIX = layout((32, 2, 4), (2, 1, 64))
LDMATRIX_TRANSPOSED = layout((4, 8, 2, 4), (16, 1, 8, 64))


def run(name, half, *arrays):
    """Gives the last array, afterwards."""
    source = sources.specialised("common.cuh", Half=half) + KERNELS
    on_device = tuple(cupy.asarray(np.ascontiguousarray(array)) for array in arrays)
    cupy.RawKernel(source, name, sources.COMPILER_OPTIONS)((1,), (32,), on_device)
    return on_device[-1].get()


@pytest.mark.parametrize("half", [FLOAT16, BFLOAT16], ids=str)
def test_mma(half):
    a, b = np.split(np.random.default_rng(0).integers(-50, 50, (24, 16)), [16])
    fragments = a.ravel("F")[A].astype(half), b.ravel("F")[B].astype(half)
    found = run("product", half, *fragments, np.zeros((32, 4), np.float32))
    np.testing.assert_array_equal(found, (a @ b.T).ravel("F")[C])


def test_ldmatrix_and_movmatrix():
    found = run("loads", BFLOAT16, np.arange(256, dtype=np.uint16), np.zeros((3, 32, 8), np.uint16))
    np.testing.assert_array_equal(found, [LDMATRIX, LDMATRIX_TRANSPOSED, LDMATRIX_TRANSPOSED])
