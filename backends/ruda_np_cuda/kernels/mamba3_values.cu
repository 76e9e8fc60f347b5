// Mamba-3's values on their way into and out of the scan. One warp for each chunk and head.
//
//   v_r = x·mimo_x_r      o_r = O_r + d·v_r      y = Σ_r mimo_o_r·norm(o_r)·silu(z·mimo_z_r)
//
// Defined by the launcher: Half.

#include "mamba3.cuh"
#include "rows.cuh"

// A head's row for each rank, of an array [H, RANK, P].
struct Scales {
    Row rows[RANK] = {};

    Scales() = default;

    DEVICE Scales(const Team& warp, const float* array, int head) {
        UNROLL for (int r = 0; r < RANK; ++r) {
            rows[r] = warp.load_row(array + (head * RANK + r) * warp.width);
        }
    }

    DEVICE void store(const Team& warp, float* target) const {
        UNROLL for (int r = 0; r < RANK; ++r) warp.store_row(target + r * warp.width, rows[r]);
    }
};

extern "C" __global__ void mamba3_values(
    Heads<const Half> x, const float* mimo_x, const Span* chunks, Sizes sizes, Heads<Half> value) {
    const Share share(chunks, sizes.value_heads);
    const Team warp{lane_index(), WARP_SIZE, sizes.value_size};
    const Scales scales(warp, mimo_x, share.head);
    for (int t = 0; t < share.tokens(); ++t) {
        const Row input = warp.load_row(share.token(x, t));
        UNROLL for (int r = 0; r < RANK; ++r) {
            warp.store_row(share.row(value, t, r), input * scales.rows[r]);
        }
    }
}

// v̄ = V̄ + d·Ō. `sums` [chunks, H, RANK, P] gets each chunk's term of the gradient of mimo_x.
extern "C" __global__ void mamba3_values_backward(
    Heads<const Half> x, Heads<const Half> value_grad, Heads<const Half> read_grad,
    const float* mimo_x, const float* d, const Span* chunks, Sizes sizes, Heads<Half> x_grad,
    float* sums) {
    const Share share(chunks, sizes.value_heads);
    const Team warp{lane_index(), WARP_SIZE, sizes.value_size};
    const Scales scales(warp, mimo_x, share.head);
    const float skip = d[share.head];
    Scales scale_grads;
    for (int t = 0; t < share.tokens(); ++t) {
        const Row input = warp.load_row(share.token(x, t));
        Row total = {};
        UNROLL for (int r = 0; r < RANK; ++r) {
            const Row grad = warp.load_row(share.row(value_grad, t, r)) +
                             skip * warp.load_row(share.row(read_grad, t, r));
            total = total + grad * scales.rows[r];
            scale_grads.rows[r] = scale_grads.rows[r] + grad * input;
        }
        warp.store_row(share.token(x_grad, t), total);
    }
    scale_grads.store(warp, sums + Index(blockIdx.x) * RANK * warp.width);
}

// The steps from one rank's O to its term of y. z and norm_weight may be null.
struct Reading {
    Row value, unit, weighted, opening;
    float inverse_rms;
};

struct Output {
    Share share;
    Team warp;
    Heads<const Half> read, z;
    const float *mimo_x, *mimo_z, *mimo_o, *d, *norm_weight;
    float eps;

    Scales of_x{warp, mimo_x, share.head}, of_z{warp, mimo_z, share.head};
    Scales of_o{warp, mimo_o, share.head};
    Row weight = norm_weight ? warp.load_row(norm_weight + share.head * warp.width) : 1.0f + Row{};
    float skip = d[share.head];

    DEVICE Row gate(int t) const { return z.data ? warp.load_row(share.token(z, t)) : Row{}; }

    DEVICE Reading reading(int t, int r, const Row& input, const Row& gate) const {
        const Row value = input * of_x.rows[r];
        const Row o = warp.load_row(share.row(read, t, r)) + skip * value;
        const float factor = norm_weight ? rsqrtf(warp_sum(dot(o, o)) / warp.width + eps) : 1.0f;
        const Row opening = z.data ? silu(gate * of_z.rows[r]) : 1.0f + Row{};
        return {value, factor * o, factor * o * weight, opening, factor};
    }
};

extern "C" __global__ void mamba3_output(
    Heads<const Half> read, Heads<const Half> x, Heads<const Half> z, const float* mimo_x,
    const float* mimo_z, const float* mimo_o, const float* d, const float* norm_weight, float eps,
    const Span* chunks, Sizes sizes, Heads<Half> y) {
    const Share share(chunks, sizes.value_heads);
    const Team warp{lane_index(), WARP_SIZE, sizes.value_size};
    const Output output{share, warp, read, z, mimo_x, mimo_z, mimo_o, d, norm_weight, eps};
    for (int t = 0; t < share.tokens(); ++t) {
        const Row input = warp.load_row(share.token(x, t)), gate = output.gate(t);
        Row total = {};
        UNROLL for (int r = 0; r < RANK; ++r) {
            const Reading own = output.reading(t, r, input, gate);
            total = total + output.of_o.rows[r] * own.weighted * own.opening;
        }
        warp.store_row(share.token(y, t), total);
    }
}

// `sums` [chunks, H, 2·RANK + 2, P] gets each chunk's terms of the gradients of mimo_z, mimo_o,
// norm_weight and d, the last for each column.
extern "C" __global__ void mamba3_output_backward(
    Heads<const Half> read, Heads<const Half> x, Heads<const Half> z, const float* mimo_x,
    const float* mimo_z, const float* mimo_o, const float* d, const float* norm_weight, float eps,
    Heads<const Half> y_grad, const Span* chunks, Sizes sizes, Heads<Half> read_grad,
    Heads<Half> z_grad, float* sums) {
    const Share share(chunks, sizes.value_heads);
    const Team warp{lane_index(), WARP_SIZE, sizes.value_size};
    const Output output{share, warp, read, z, mimo_x, mimo_z, mimo_o, d, norm_weight, eps};
    Scales z_sums, o_sums;
    Row weight_sum = {}, skip_sum = {};
    for (int t = 0; t < share.tokens(); ++t) {
        const Row input = warp.load_row(share.token(x, t)), gate = output.gate(t);
        const Row upstream = warp.load_row(share.token(y_grad, t));
        Row gate_grad = {};
        UNROLL for (int r = 0; r < RANK; ++r) {
            const Reading own = output.reading(t, r, input, gate);
            o_sums.rows[r] = o_sums.rows[r] + upstream * own.weighted * own.opening;
            Row grad = upstream * output.of_o.rows[r];

            const Row of_gate = grad * own.weighted * silu_slope(gate * output.of_z.rows[r]);
            gate_grad = gate_grad + of_gate * output.of_z.rows[r];
            z_sums.rows[r] = z_sums.rows[r] + of_gate * gate;
            grad = grad * own.opening;

            weight_sum = weight_sum + grad * own.unit;
            grad = grad * output.weight;
            if (norm_weight) {
                const float along = warp_sum(dot(grad, own.unit)) / warp.width;
                grad = own.inverse_rms * (grad - along * own.unit);
            }
            skip_sum = skip_sum + grad * own.value;
            warp.store_row(share.row(read_grad, t, r), grad);
        }
        if (z.data) warp.store_row(share.token(z_grad, t), gate_grad);
    }
    float* own = sums + Index(blockIdx.x) * (2 * RANK + 2) * warp.width;
    z_sums.store(warp, own);
    o_sums.store(warp, own + RANK * warp.width);
    warp.store_row(own + 2 * RANK * warp.width, weight_sum);
    warp.store_row(own + (2 * RANK + 1) * warp.width, skip_sum);
}
