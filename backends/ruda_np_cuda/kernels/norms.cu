// RMSNorm, LayerNorm and gated RMSNorm, each row read once:
//
//   x̂ = r·x, with r = (mean(x²) + eps)^−½ and x centred first for LayerNorm
//   y = (x̂·(weight + offset) + bias)·silu(gate)
//
// The bias may be null. Weight and bias are [groups, width], and row i uses their row
// i mod groups. A block takes every gridDim.x-th row; gridDim.x is a multiple of groups.
//
// Defined by the launcher: Stored, Weight, and GATED, which is 0 without a gate.

#include "rows.cuh"

constexpr int MAX_THREADS = 512;

struct Norm {
    Team block;
    bool centred;
    float eps;

    DEVICE float mean(const Row& x) const { return block_sum(sum(x)) / block.width; }
    DEVICE Row without_mean(const Row& x) const { return block.lowered(x, mean(x)); }

    // Turns x into x̂, and gives r.
    DEVICE float normalize(Row& x) const {
        if (centred) x = without_mean(without_mean(x));  // twice, for what rounding left of it
        const float r = 1.0f / sqrtf(mean(x * x) + eps);
        x = r * x;
        return r;
    }

    // dx = r·(h − mean(h) − x̂·mean(h·x̂)), from the gradient h of x̂.
    DEVICE Row input_gradient(Row h, const Row& unit, float r) const {
        if (centred) h = without_mean(h);
        return r * (h - mean(h * unit) * unit);
    }

    DEVICE Row parameter(const Weight* array, int groups) const {
        return array ? block.load_row(array + Index(blockIdx.x % groups) * block.width) : Row{};
    }
};

extern "C" __global__ void __launch_bounds__(MAX_THREADS, 1) norm_forward(
    Rows<const Stored> x, const Weight* weight, const Weight* bias, Rows<const Stored> gate,
    Index rows, int width, int groups, bool centred, float eps, float offset, Rows<Stored> y) {
    const Team block{int(threadIdx.x), int(blockDim.x), width};
    const Norm norm{block, centred, eps};
    const Row scale = offset + norm.parameter(weight, groups), shift = norm.parameter(bias, groups);

    for (Index i = blockIdx.x; i < rows; i += gridDim.x) {
        Row row = block.load_row(x[i]);
        const Row gates = GATED ? block.load_row(gate[i]) : Row{};
        norm.normalize(row);
        row = row * scale + shift;
        block.store_row(y[i], GATED ? row * silu(gates) : row);
    }
}

// `terms` [gridDim.x, 2, width] gets each block's part of dweight and of dbias.
extern "C" __global__ void __launch_bounds__(MAX_THREADS) norm_backward(
    Rows<const Stored> grad, Rows<const Stored> x, const Weight* weight, const Weight* bias,
    Rows<const Stored> gate, Index rows, int width, int groups, bool centred, float eps,
    float offset, Rows<Stored> dx, Rows<Stored> dgate, float* terms) {
    const Team block{int(threadIdx.x), int(blockDim.x), width};
    const Norm norm{block, centred, eps};
    // Read again from the cache wherever it is needed: wide rows leave no registers for it.
    const auto scale = [&] { return offset + norm.parameter(weight, groups); };

    Row dweight = {}, dbias = {};
    for (Index i = blockIdx.x; i < rows; i += gridDim.x) {
        Row unit = block.load_row(x[i]), upstream = block.load_row(grad[i]);
        const float r = norm.normalize(unit);
        if (GATED) {
            const Row gates = block.load_row(gate[i]);
            const Row ungated = unit * scale() + norm.parameter(bias, groups);
            block.store_row(dgate[i], upstream * ungated * silu_slope(gates));
            upstream = upstream * silu(gates);
        }
        dweight = dweight + upstream * unit;
        dbias = dbias + upstream;
        block.store_row(dx[i], norm.input_gradient(upstream * scale(), unit, r));
    }
    block.store_row(terms + Index(2 * blockIdx.x) * width, dweight);
    block.store_row(terms + Index(2 * blockIdx.x + 1) * width, dbias);
}
