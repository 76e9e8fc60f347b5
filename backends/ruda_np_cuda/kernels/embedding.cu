// table[index] += the rows that have that index, in a fixed order and so without atomics.
//
// `order` lists the rows by index, and block b has the run of it from starts[b] to starts[b + 1].
// Its warps share the run, as one token can fill most of a batch. Along y are shares of the width.
//
// Defined by the launcher: Stored, Table and VECTOR.

#include "common.cuh"

constexpr int THREADS = 128;

using Vector = Floats<VECTOR>;

extern "C" __global__ void __launch_bounds__(THREADS) add_rows(
    Rows<const Stored> rows, const Index* order, const Index* starts, const Index* indices,
    int width, Rows<Table> table) {
    constexpr int WARPS = THREADS / WARP_SIZE;
    const int column = (blockIdx.y * WARP_SIZE + lane_index()) * VECTOR;

    Vector total = {};
    const Index stop = column < width ? starts[blockIdx.x + 1] : 0;
    _Pragma("unroll 4") for (Index i = starts[blockIdx.x] + warp_index(); i < stop; i += WARPS) {
        total = total + load<VECTOR>(rows[order[i]] + column);
    }
    auto& by_warp = static_shared<Vector[WARPS][WARP_SIZE]>();
    by_warp[warp_index()][lane_index()] = total;
    __syncthreads();
    if (warp_index() > 0 || column >= width) return;
    UNROLL for (int warp = 1; warp < WARPS; ++warp) total = total + by_warp[warp][lane_index()];
    Table* target = table[indices[blockIdx.x]] + column;
    store(target, load<VECTOR>(target) + total);
}
