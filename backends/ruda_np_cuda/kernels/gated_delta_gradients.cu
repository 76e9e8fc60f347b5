// Chunked backward, last stage: the gradients of Q, K, β and g, for all chunks at once. One block
// for each chunk and value head; a warp takes 16 tokens. G and E come from the backward scan.
//
//   Ā = ŌNᵀ      F = s·Ā ⊙ D      L̄ = strictly lower part of −ENᵀ      J = β(L̄ ⊙ D)
//   X = s·a·ŌSᵀ      Y = −a·ESᵀ      Z = z·NGᵀ
//   Q̄ = X + FK      K̄ = βY + Z + FᵀQ + (J + Jᵀ)K
//   β̄ = rowsum(E ⊙ V) + rowsum(Y ⊙ K) + rowsum(L̄ ⊙ D ⊙ KKᵀ)
//
// g_t is part of a_i for i ≥ t, of z_j for j < t, of D_ij for j < t ≤ i, and of a_C:
//
//   ḡ_t = Σ_{i≥t} rowsum(X ⊙ Q + βY ⊙ K)_i + Σ_{j<t} rowsum(Z ⊙ K)_j + Σ_{j<t≤i} Γ_ij + a_C⟨G, S⟩
//   Γ = strictly lower part of Ā ⊙ A + L̄ ⊙ L
//
// Written so, no term is added only to be cancelled, and ḡ keeps its digits under strong decay.

#include "gated_delta_chunks.cuh"

constexpr int WARPS = THREADS / WARP_SIZE;

struct Shared {
    // One slice of Ō [token, v], Nᵀ and Eᵀ [v, token], and two tiles that change roles.
    ChunkTile upstream, update, error_grad, first, second;
    ChunkTile attention_grad, overlap_grad;  // F and J
    Gates gates;
    LogDecays log_decays;
    float column_sums[2 * WARPS][CHUNK];  // of each part and strip of Γ
    float later[CHUNK], earlier[CHUNK];
};

// Sums along one token's row. Each lane has a part of them for its two tokens.
struct TokenSums {
    float beta_grad = 0.0f;
    float later = 0.0f;    // counts in ḡ_t for t up to this token
    float earlier = 0.0f;  // counts in ḡ_t for t after this token
};

DEVICE void store_column_sums(float* target, const Sums<CHUNK>& strip) {
    UNROLL for (int block = 0; block < CHUNK / 8; ++block) {
        UNROLL for (int i = 0; i < 2; ++i) {
            const float sum = sum_along_column(strip.values[block][i] + strip.values[block][i + 2]);
            if (lane_row() == 0) target[8 * block + lane_column() + i] = sum;
        }
    }
}

// This lane's part of Σ a ⊙ b over 16 rows.
DEVICE float strip_overlap(const ChunkTile& a, const ChunkTile& b, int row) {
    float sum = 0.0f;
#pragma unroll 1  // unrolled, its loads would crowd out the sums of the products around it
    for (int column = 0; column < SLICE; column += 16) {
        auto left = widen(Operand<16>{a.square(row, column)});
        auto right = widen(Operand<16>{b.square(row, column)});
        left.each_with(right, [&](Position, float x, float y) { sum += x * y; });
    }
    return sum;
}

struct Chunk {
    Shared& shared;
    Heads<const Half> query, key, value, upstream;
    const Half *updates, *error_grads, *states, *state_grads;
    Span span;
    int head;
    Sizes sizes;
    float query_scale;
    TokenSums sums[2] = {};
    float state_overlap = 0.0f;  // this thread's part of ⟨G, S⟩

    DEVICE Entry entry() const { return Entry(sizes, span.first_piece, head); }

    template <class Stored>
    DEVICE Window<Stored> own(Heads<Stored> array, int columns) const {
        return window(array, span, head, columns);
    }

    // Waits until the tiles are free, runs `start_copies`, and waits until they are filled.
    template <class Start>
    DEVICE void refill(Start start_copies) {
        __syncthreads();
        start_copies();
        finish_copies();
        __syncthreads();
    }

    DEVICE void fetch_value_slice(int column) {
        shared.upstream.fetch<THREADS>(own(upstream, sizes.value_size).from(0, column));
        shared.update.fetch<THREADS>(entry().tokens(updates).from(column, 0));
        shared.error_grad.fetch<THREADS>(entry().tokens(error_grads).from(column, 0));
    }

    // `first` gets a slice of the queries, or of the keys, and `second` that of the keys.
    DEVICE void refill_beside_keys(Heads<const Half> array, int column) {
        const auto rows = window(array, span, sizes.key_head(head), sizes.key_size);
        const auto keys = window(key, span, sizes.key_head(head), sizes.key_size);
        refill([&] {
            shared.first.fetch<THREADS>(rows.from(0, column));
            shared.second.fetch<THREADS>(keys.from(0, column));
        });
    }

    // QKᵀ or KKᵀ
    DEVICE Sums<CHUNK> times_keys(Heads<const Half> array) {
        Sums<CHUNK> scores;
        for (int column = 0; column < sizes.key_size; column += SLICE) {
            refill_beside_keys(array, column);
            add_product_with_transpose(scores, shared.first.strip(strip_start()), shared.second);
        }
        return scores;
    }

    // Σ_{j<t≤i} Γ_ij = Σ_{i≥t} (rowsum(Γ) − colsum(Γ))_i, for one of Γ's two parts.
    DEVICE void add_to_gamma(Sums<CHUNK>& terms, int part) {
        terms.each([&](Position at, float term) { sums[at.side].later += term; });
        store_column_sums(shared.column_sums[part * WARPS + warp_index()], terms);
    }

    // F and J into shared memory, with all that they add to β̄ and ḡ.
    DEVICE void pair_gradients() {
        const int strip = strip_start();

        Sums<CHUNK> attention_grad, lower_grad;  // ŌNᵀ and ENᵀ at first
        for (int column = 0; column < sizes.value_size; column += SLICE) {
            refill([&] {
                fetch_value_slice(column);
                shared.first.fetch<THREADS>(own(value, sizes.value_size).from(0, column));
            });
            const auto errors = shared.error_grad.transposed_strip(strip);
            add_product(attention_grad, shared.upstream.strip(strip), shared.update);
            add_product(lower_grad, errors, shared.update);
            widen(errors).each([&](Position at, float e) {
                sums[at.side].beta_grad += e * shared.first(strip + at.row, at.column);
            });
        }

        // F, and Ā ⊙ A
        Sums<CHUNK> scores = times_keys(query);
        attention_grad.each_with(scores, [&](Position at, float& grad, float& term) {
            const int i = strip + at.row, j = at.column;
            grad = i >= j ? query_scale * grad * shared.log_decays.between(i, j) : 0.0f;
            term = i > j ? term * grad : 0.0f;
        });
        store(shared.attention_grad, strip, attention_grad.rounded());
        add_to_gamma(scores, 0);

        // J, and L̄ ⊙ L
        scores = times_keys(key);
        const int first_row = recomputed(strip);  // or F's masks would be kept until now
        lower_grad.each_with(scores, [&](Position at, float& grad, float& term) {
            const int i = first_row + at.row, j = at.column;
            grad = i > j ? -grad * shared.log_decays.between(i, j) : 0.0f;
            sums[at.side].beta_grad += grad * term;
            grad *= shared.gates.beta[i];
            term *= grad;
        });
        store(shared.overlap_grad, strip, lower_grad.rounded());
        add_to_gamma(scores, 1);
    }

    // One slice of the columns of Q̄ and K̄, with all that it adds to β̄ and ḡ.
    DEVICE void key_gradients(int key_column, Heads<Half> query_grad, Heads<Half> key_grad) {
        const int strip = recomputed(strip_start());

        Sums<SLICE> x, y, z;
        for (int column = 0; column < sizes.value_size; column += SLICE) {
            refill([&] {
                fetch_value_slice(column);
                shared.first.fetch<THREADS>(entry().state(states).from(column, key_column));
                shared.second.fetch<THREADS>(entry().state(state_grads).from(column, key_column));
            });
            add_product(x, shared.upstream.strip(strip), shared.first);
            add_product(y, shared.error_grad.transposed_strip(strip), shared.first);
            add_product(z, shared.update.transposed_strip(strip), shared.second);
            state_overlap += strip_overlap(shared.first, shared.second, strip);
        }

        refill_beside_keys(query, key_column);
        const ChunkTile &q = shared.first, &k = shared.second;

        z.each_with(y, [&](Position at, float& term, float reading) {
            const int i = strip + at.row;
            const float key = k(i, at.column);
            reading *= -shared.gates.from_start[i];
            term *= shared.gates.to_end[i];
            sums[at.side].beta_grad += reading * key;
            sums[at.side].later += shared.gates.beta[i] * reading * key;
            sums[at.side].earlier += term * key;
            term += shared.gates.beta[i] * reading;
        });
        add_product(z, shared.attention_grad.transposed_strip(strip), q);
        add_product(z, shared.overlap_grad.strip(strip), k);
        add_product(z, shared.overlap_grad.transposed_strip(strip), k);
        store(own(key_grad, sizes.key_size).from(strip, key_column), z.rounded());

        x.each([&](Position at, float& term) {
            const int i = strip + at.row;
            term *= query_scale * shared.gates.from_start[i];
            sums[at.side].later += term * q(i, at.column);
        });
        add_product(x, shared.attention_grad.strip(strip), k);
        store(own(query_grad, sizes.key_size).from(strip, key_column), x.rounded());
    }

    // β̄ and ḡ, as one column each.
    DEVICE void gate_gradients(Window<float> beta_grads, Window<float> log_decay_grads) {
        UNROLL for (int side = 0; side < 2; ++side) {
            const int i = strip_start() + lane_row() + 8 * side;
            const float beta_grad = sum_along_row(sums[side].beta_grad);
            const float earlier = sum_along_row(sums[side].earlier);
            float later = sum_along_row(sums[side].later);
            if (lane_column() > 0) continue;
            for (const auto& column_sums : shared.column_sums) later -= column_sums[i];
            shared.later[i] = later;
            shared.earlier[i] = earlier;
            if (beta_grads.has(i, 0)) *beta_grads.at(i, 0) = beta_grad;
        }
        float grad = shared.gates.across() * block_sum(state_overlap);  // has a barrier

        const int t = threadIdx.x;
        if (!log_decay_grads.has(t, 0)) return;
        for (int i = 0; i < CHUNK; ++i) grad += i < t ? shared.earlier[i] : shared.later[i];
        *log_decay_grads.at(t, 0) = grad;
    }
};

// query_grad and key_grad have one head for each value head.
extern "C" __global__ void __launch_bounds__(THREADS) gated_delta_gradients(
    Heads<const Half> query, Heads<const Half> key, Heads<const Half> value,
    Heads<const float> log_decay, Heads<const Half> output_grad, const Gates* gates,
    const Half* updates, const Half* error_grads, const Half* states,
    const Half* state_grads, const Span* chunks, Sizes sizes, float query_scale,
    Heads<Half> query_grad, Heads<Half> key_grad, Heads<float> beta_grad,
    Heads<float> log_decay_grad) {
    auto& shared = dynamic_shared<Shared>();
    const int head = blockIdx.x % sizes.value_heads;
    const Span span = chunks[blockIdx.x / sizes.value_heads];
    Chunk chunk{shared, query, key, value, output_grad, updates, error_grads, states, state_grads,
                span, head, sizes, query_scale};

    fetch_object(shared.gates, gates[chunk.entry().index]);
    shared.log_decays.accumulate(log_decay, span, head);
    chunk.pair_gradients();
    for (int column = 0; column < sizes.key_size; column += SLICE) {
        chunk.key_gradients(column, query_grad, key_grad);
    }
    chunk.gate_gradients(chunk.own(beta_grad, 1), chunk.own(log_decay_grad, 1));
}
