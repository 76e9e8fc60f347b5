// The element-wise work of AdamW (Loshchilov and Hutter, arXiv 1711.05101) and Muon, in one pass
// each and on many tensors in a launch, as in Apex's multi-tensor apply.
//
// A launch gets a table with a row for each tensor: its Extent, addresses, and then floats.
// `working` is null, or the half-precision parameter of a float32 master.
//
// Defined by the launcher: Stored (a weight and its state), Gradient, Working and VECTOR.

#include "stretches.cuh"

struct Extent {
    Index first_block, size;

    DEVICE Stretch of_block() const { return stretch_of(size, blockIdx.x - first_block); }
};

// The last row that starts at or before this block. An empty tensor's row is never found.
template <class Row>
DEVICE Row row_of_block(const Index* table, int rows) {
    const Row* row = reinterpret_cast<const Row*>(table);
    while (rows > 1) {
        const int half = rows / 2;
        if (row[half].extent.first_block <= blockIdx.x) row += half;
        rows -= half;
    }
    return *row;
}

// What `working` gets. As the portable round_dithered, if that is asked for.
DEVICE Vector to_round(const Vector& masters, bool dithered) {
    const auto rounded = [](float x) {
        const unsigned bits = __float_as_uint(x), dither = (bits >> 16) * 40503u & 0xFFFFu;
        return x == x ? __uint_as_float((bits + dither) & 0xFFFF0000u) : x;
    };
    return dithered ? map(rounded, masters) : masters;
}

struct AdamWRow {
    Extent extent;
    Stored* weight;
    const Gradient* grad;
    Working* working;
    Stored *exp_avg, *exp_avg_sq, *max_exp_avg_sq;
    const double* grad_scale;
    float beta1, beta2, eps, keep, rate, root_correction, cautious, dithered;
    float rest1, rest2;  // 1 − β, formed in float64
};

// θ ← keep·θ − rate·m / (root_correction·√v + eps)
extern "C" __global__ void __launch_bounds__(THREADS) adamw_update(const Index* table, int rows) {
    const auto row = row_of_block<AdamWRow>(table, rows);
    const float scale = *row.grad_scale;
    const auto step = [&](float theta, float m, float v) {
        const bool decays = !row.cautious || (theta >= 0.0f) == (m >= 0.0f);
        const float change = row.rate * m / (row.root_correction * sqrtf(v) + row.eps);
        return (decays ? row.keep * theta : theta) - change;
    };
    const bool is_aligned = are_aligned(
        row.weight, row.grad, row.working, row.exp_avg, row.exp_avg_sq, row.max_exp_avg_sq);
    row.extent.of_block().for_each_place(is_aligned, [&](auto place) {
        const Vector theta = place.read(row.weight), g = scale * place.read(row.grad);
        const Vector m = row.beta1 * place.read(row.exp_avg) + row.rest1 * g;
        Vector v = row.beta2 * place.read(row.exp_avg_sq) + row.rest2 * g * g;
        place.write(row.exp_avg, m);
        place.write(row.exp_avg_sq, v);
        if (row.max_exp_avg_sq) {
            v = map(Larger{}, v, place.read(row.max_exp_avg_sq));
            place.write(row.max_exp_avg_sq, v);
        }
        const Vector updated = map(step, theta, m, v);
        place.write(row.weight, updated);
        place.write(row.working, to_round(updated, row.dithered));
    });
}

struct MomentumRow {
    Extent extent;
    Stored* momentum;
    const Gradient* grad;
    Working* direction;
    const double* grad_scale;
    float decay, inflow, ahead, direct;
};

// M ← decay·M + inflow·g, and then U = ahead·M + direct·g, rounded to the iteration's type.
extern "C" __global__ void __launch_bounds__(THREADS) momentum_update(
    const Index* table, int rows) {
    const auto row = row_of_block<MomentumRow>(table, rows);
    const float scale = *row.grad_scale;
    const bool is_aligned = are_aligned(row.momentum, row.grad, row.direction);
    row.extent.of_block().for_each_place(is_aligned, [&](auto place) {
        const Vector g = scale * place.read(row.grad);
        const Vector m = row.decay * place.read(row.momentum) + row.inflow * g;
        place.write(row.momentum, m);
        place.write(row.direction, row.ahead * m + row.direct * g);
    });
}

struct DirectionRow {
    Extent extent;
    Stored* weight;
    const Gradient* direction;
    Working* working;
    float keep, rate, dithered;
};

// θ ← keep·θ − rate·direction
extern "C" __global__ void __launch_bounds__(THREADS) direction_update(
    const Index* table, int rows) {
    const auto row = row_of_block<DirectionRow>(table, rows);
    const bool is_aligned = are_aligned(row.weight, row.direction, row.working);
    row.extent.of_block().for_each_place(is_aligned, [&](auto place) {
        const Vector theta = place.read(row.weight), direction = place.read(row.direction);
        const Vector updated = row.keep * theta - row.rate * direction;
        place.write(row.weight, updated);
        place.write(row.working, to_round(updated, row.dithered));
    });
}

struct ScaleRow {
    Extent extent;
    Stored* array;
    const double* factor;
};

extern "C" __global__ void __launch_bounds__(THREADS) scale_tensors(const Index* table, int rows) {
    const auto row = row_of_block<ScaleRow>(table, rows);
    const float factor = *row.factor;
    if (factor == 1.0f) return;
    row.extent.of_block().for_each_place(are_aligned(row.array), [&](auto place) {
        place.write(row.array, factor * place.read(row.array));
    });
}

struct CopyRow {
    Extent extent;
    Stored* target;
    const Gradient* source;
};

extern "C" __global__ void __launch_bounds__(THREADS) copy_tensors(const Index* table, int rows) {
    const auto row = row_of_block<CopyRow>(table, rows);
    row.extent.of_block().for_each_place(are_aligned(row.target, row.source), [&](auto place) {
        place.write(row.target, place.read(row.source));
    });
}

struct NormRow {
    Extent extent;
    const Stored* array;
    double* norm;
};

// Each block's part of its tensor's Σ x².
extern "C" __global__ void __launch_bounds__(THREADS) sum_squares(
    const Index* table, int rows, double* terms) {
    const auto row = row_of_block<NormRow>(table, rows);
    const double total = sum_of_squares(row.array, row.extent.of_block());
    if (threadIdx.x == 0) terms[blockIdx.x] = total;
}

// One block for each tensor.
extern "C" __global__ void __launch_bounds__(THREADS) finish_norms(
    const Index* table, const double* terms) {
    const NormRow row = reinterpret_cast<const NormRow*>(table)[blockIdx.x];
    const Index count = (row.extent.size + STRETCH - 1) / STRETCH;
    const double norm = root_of_sum(terms + row.extent.first_block, count);
    if (threadIdx.x == 0) *row.norm = norm;
}

// One block for each column of norms [rows, columns], as x·√Σ(norm/x)² with x the largest.
extern "C" __global__ void __launch_bounds__(THREADS) joint_norms(
    const double* norms, int rows, double* joint) {
    const auto at = [&](int row) { return norms[Index(row) * gridDim.x + blockIdx.x]; };
    const auto larger = [](double a, double b) { return a > b ? a : b; };
    double largest = 0.0, total = 0.0;
    for (int row = threadIdx.x; row < rows; row += THREADS) largest = larger(at(row), largest);
    largest = reduce_doubles(largest, larger);
    const double unit = largest > 0.0 && largest < infinity() ? largest : 1.0;
    for (int row = threadIdx.x; row < rows; row += THREADS) {
        total += (at(row) / unit) * (at(row) / unit);
    }
    total = sum_doubles(total);
    if (threadIdx.x == 0) joint[blockIdx.x] = unit * sqrt(total);
}
