// The angles θ_t = θ_(t−1) + ω_t·dt_t, in double precision, and the queries and keys that they
// rotate. One block for each chunk and head; a thread takes one pair of entries through the tokens.
//
// Defined by the launcher: Half.

#include "mamba3.cuh"

constexpr float PI = 3.14159265358979f;
constexpr double TURN = 6.283185307179586;

using Pair = Floats<2>;

// Sizes of the rotation, and its conventions as 0 or 1.
struct Rotary {
    int angles, angle_group, bounded, interleaved;
};

DEVICE double wrapped(double theta) { return theta - TURN * rint(theta * (1.0 / TURN)); }

struct Turn {
    float cos, sin;

    DEVICE Turn(double theta) {
        const float angle = wrapped(theta);
        cos = __cosf(angle), sin = __sinf(angle);
    }

    DEVICE Pair forward(Pair x) const { return {x[0] * cos - x[1] * sin, x[0] * sin + x[1] * cos}; }
    DEVICE Pair back(Pair x) const { return {x[0] * cos + x[1] * sin, x[1] * cos - x[0] * sin}; }
};

// This thread's angle. A pair that has none stays where it is.
struct Angle {
    Share share;
    Heads<const Half> raw;
    Heads<const float> dt;
    Rotary rotary;

    DEVICE bool exists() const { return int(threadIdx.x) < rotary.angles; }
    DEVICE Index of_chunk() const { return Index(blockIdx.x) * rotary.angles + threadIdx.x; }

    // ω
    DEVICE float rate(int t) const {
        if (!exists()) return 0.0f;
        const int token = share.rows.start / RANK + t, head = share.head / rotary.angle_group;
        const float x = widen(raw.at(share.rows.batch, head, token)[threadIdx.x]);
        return rotary.bounded ? PI * tanhf(x) : x;
    }

    DEVICE double step(int t, float rate) const {
        return exists() ? __fmul_rn(rate, *share.token(dt, t)) : 0.0f;
    }
};

// This thread's pair in a row of the inputs.
struct Places {
    int first, second;

    DEVICE Places(Rotary rotary, int size) {
        first = rotary.interleaved ? 2 * threadIdx.x : threadIdx.x;
        second = first + (rotary.interleaved ? 1 : size / 2);
    }

    template <class Stored>
    DEVICE Pair get(const Stored* row) const {
        return {widen(row[first]), widen(row[second])};
    }

    template <class Stored>
    DEVICE void put(Stored* row, Pair x) const {
        row[first] = round_to<Stored>(x[0]), row[second] = round_to<Stored>(x[1]);
    }
};

// What each chunk adds to θ.
extern "C" __global__ void mamba3_turns(
    Heads<const Half> angle, Heads<const float> dt, const Span* chunks, Sizes sizes, Rotary rotary,
    double* turns) {
    const Angle own{Share(chunks, sizes.value_heads), angle, dt, rotary};
    if (!own.exists()) return;
    double total = 0.0;
    for (int t = 0; t < own.share.tokens(); ++t) total += own.step(t, own.rate(t));
    turns[own.of_chunk()] = total;
}

// θ before each chunk, and after each sequence. One block for each sequence and head.
extern "C" __global__ void mamba3_angles(
    const double* turns, const float* initial, const Span* sequences, int heads, int angles,
    int chunk_rows, double* starts, double* finals) {
    if (int(threadIdx.x) >= angles) return;
    const Span whole = sequences[blockIdx.x / heads];
    const Index own = Index(blockIdx.x) * angles + threadIdx.x;
    double theta = initial[own];
    for (int n = 0; n * Index(chunk_rows) < whole.length; ++n) {
        const Index entry = Index(whole.first_piece + n) * heads + blockIdx.x % heads;
        starts[entry * angles + threadIdx.x] = theta;
        theta = wrapped(theta + turns[entry * angles + threadIdx.x]);
    }
    finals[own] = theta;
}

// q = rot(c + c_bias, θ) and k = rot(b + b_bias, θ). Head h reads group h / sizes.group.
extern "C" __global__ void mamba3_rotate(
    Heads<const Half> c, Heads<const Half> b, const float* c_bias, const float* b_bias,
    Heads<const Half> angle, Heads<const float> dt, const double* starts, const Span* chunks,
    Sizes sizes, Rotary rotary, Heads<Half> query, Heads<Half> key) {
    if (2 * int(threadIdx.x) >= sizes.key_size) return;
    const Share share(chunks, sizes.value_heads);
    const Angle own{share, angle, dt, rotary};
    const Places places(rotary, sizes.key_size);
    Pair c_biases[RANK], b_biases[RANK];
    UNROLL for (int r = 0; r < RANK; ++r) {
        c_biases[r] = places.get(c_bias + (share.head * RANK + r) * sizes.key_size);
        b_biases[r] = places.get(b_bias + (share.head * RANK + r) * sizes.key_size);
    }

    const int batch = share.rows.batch, group = sizes.key_head(share.head);
    double theta = own.exists() ? starts[own.of_chunk()] : 0.0;
    for (int t = 0; t < share.tokens(); ++t) {
        Pair q[RANK], k[RANK];
        UNROLL for (int r = 0; r < RANK; ++r) {
            q[r] = places.get(c.at(batch, group, share.rows.start + t * RANK + r)) + c_biases[r];
            k[r] = places.get(b.at(batch, group, share.rows.start + t * RANK + r)) + b_biases[r];
        }
        const Turn turn(theta += own.step(t, own.rate(t)));
        UNROLL for (int r = 0; r < RANK; ++r) {
            store(share.row(query, t, r) + 2 * threadIdx.x, turn.forward(q[r]));
            store(share.row(key, t, r) + 2 * threadIdx.x, turn.forward(k[r]));
        }
    }
}

// Θ_t, the gradient of ω_t·dt_t, sums θ̄ from t on. Beyond the chunk that is the sequence's `twists`
// and the chunk's four `twist_parts`: see mamba3_gradients.cu.
//
// c_grad, b_grad and angle_grad have a term for each head, dt_grad one for each warp, and
// bias_grads [chunks, H, 2, RANK, N] one for each chunk.
extern "C" __global__ void mamba3_rotate_backward(
    Heads<const Half> query_grad, Heads<const Half> key_grad, Heads<const float> theta_grad,
    const float* twists, const float* twist_parts, Heads<const Half> angle, Heads<const float> dt,
    const double* starts, const double* turns, const Span* chunks, Sizes sizes, Rotary rotary,
    Heads<Half> c_grad, Heads<Half> b_grad, Heads<float> angle_grad, Heads<float> dt_grad,
    float* bias_grads) {
    const Share share(chunks, sizes.value_heads);
    const Angle own{share, angle, dt, rotary};
    const Places places(rotary, sizes.key_size);
    const bool has_pair = 2 * int(threadIdx.x) < sizes.key_size;

    double theta = 0.0;
    float later = 0.0f;  // Θ
    if (own.exists()) {
        const Index of_sequence = Index(share.rows.sequence) * sizes.value_heads + share.head;
        theta = starts[own.of_chunk()] + turns[own.of_chunk()];
        later = twists[of_sequence * rotary.angles + threadIdx.x] -
                sum(load<4>(twist_parts + 4 * own.of_chunk()));
    }

    Pair c_sums[RANK] = {}, b_sums[RANK] = {};
    for (int t = share.tokens() - 1; t >= 0; --t) {
        const float rate = own.rate(t), step_size = *share.token(dt, t);
        const Turn turn(theta);
        theta -= own.step(t, rate);
        Pair of_c[RANK] = {}, of_b[RANK] = {};
        UNROLL for (int r = 0; r < RANK; ++r) {
            if (own.exists()) later += share.row(theta_grad, t, r)[threadIdx.x];
            if (!has_pair) continue;
            of_c[r] = turn.back(load<2>(share.row(query_grad, t, r) + 2 * threadIdx.x));
            of_b[r] = turn.back(load<2>(share.row(key_grad, t, r) + 2 * threadIdx.x));
        }
        UNROLL for (int r = 0; r < RANK; ++r) {
            if (!has_pair) continue;
            places.put(share.row(c_grad, t, r), of_c[r]);
            places.put(share.row(b_grad, t, r), of_b[r]);
            c_sums[r] = c_sums[r] + of_c[r], b_sums[r] = b_sums[r] + of_b[r];
        }
        const float slope = rotary.bounded ? PI - rate * rate / PI : 1.0f;
        if (own.exists()) share.token(angle_grad, t)[threadIdx.x] = later * step_size * slope;
        const float of_dt = warp_sum(later * rate);
        if (lane_index() == 0) share.token(dt_grad, t)[warp_index()] = of_dt;
    }

    float* sums = bias_grads + Index(blockIdx.x) * 2 * RANK * sizes.key_size;
    UNROLL for (int r = 0; r < RANK; ++r) {
        if (!has_pair) continue;
        places.put(sums + r * sizes.key_size, c_sums[r]);
        places.put(sums + (RANK + r) * sizes.key_size, b_sums[r]);
    }
}
