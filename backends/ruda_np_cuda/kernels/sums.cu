// The sums of the columns of x [rows, width], in a fixed order. A block takes LANES vectors of
// columns, in one share of the rows. Blocks along y are the shares, each with a row of `sums`.
//
// Defined by the launcher: Stored and VECTOR.

#include "common.cuh"

constexpr int THREADS = 512;
constexpr int LANES = 4;  // 64 bytes of a row, the least that memory moves at full speed

using Vector = Floats<VECTOR>;

extern "C" __global__ void __launch_bounds__(THREADS) column_sums(
    Rows<const Stored> x, Index rows, int width, float* sums) {
    constexpr int DEPTH = THREADS / LANES, WARPS = THREADS / WARP_SIZE;
    const int lane = threadIdx.x % LANES, column = (blockIdx.x * LANES + lane) * VECTOR;

    Vector total = {};
    if (column < width) {
        const Index first = blockIdx.y * DEPTH + threadIdx.x / LANES, step = gridDim.y * DEPTH;
        _Pragma("unroll 4") for (Index row = first; row < rows; row += step) {
            total = total + load<VECTOR>(x[row] + column);
        }
    }
    UNROLL for (int mask = LANES; mask < WARP_SIZE; mask *= 2) {
        total = map([&](float part) { return part + exchange(part, mask); }, total);
    }

    auto& by_warp = static_shared<Vector[WARPS][LANES]>();
    if (lane_index() < LANES) by_warp[warp_index()][lane] = total;
    __syncthreads();
    if (threadIdx.x >= LANES || column >= width) return;
    UNROLL for (int warp = 1; warp < WARPS; ++warp) total = total + by_warp[warp][lane];
    store(sums + Index(blockIdx.y) * width + column, total);
}
