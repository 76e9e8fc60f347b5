// Chunked forward, first stage: all that does not depend on the state, for all chunks at once.
// One block for each chunk and value head.

#include "gated_delta_chunks.cuh"

struct Shared {
    ChunkTile queries, keys;
    alignas(16) float lower[CHUNK][CHUNK + 4];  // L
    LogDecays log_decays;
    float beta[CHUNK];
};

// A column of M = (I + L)⁻¹ by forward substitution: m_i = [i = column] − Σ_{j<i} L_ij·m_j.
// All threads read the same L_ij at once, which costs one access.
DEVICE void invert_column(const float (&lower)[CHUNK][CHUNK + 4], int column, ChunkTile& inverse) {
    float m[CHUNK] = {};
    UNROLL for (int i = 0; i < CHUNK; ++i) {
        float sum = i == column;
        UNROLL for (int first = 0; first < i; first += 4) {
            const Floats<4> factors = load<4>(&lower[i][first]);
            UNROLL for (int j = 0; j < 4; ++j) {
                if (first + j < i) sum -= factors[j] * m[first + j];
            }
        }
        m[i] = sum;
        inverse.items[i][column] = round_to<Half>(sum);
    }
}

extern "C" __global__ void __launch_bounds__(THREADS) gated_delta_prepare(
    Heads<const Half> query, Heads<const Half> key, Heads<const float> beta,
    Heads<const float> log_decay, const Span* chunks, Sizes sizes, float query_scale,
    Gates* gates, Half* inverses, Half* attentions) {
    auto& shared = static_shared<Shared>();
    const int head = blockIdx.x % sizes.value_heads, number = blockIdx.x / sizes.value_heads;
    const int token = threadIdx.x, strip = strip_start();
    const Span chunk = chunks[number];
    const Entry entry(sizes, number, head);

    // a, z and β
    shared.log_decays.accumulate(log_decay, chunk, head);
    if (token < CHUNK) {
        const bool present = token < chunk.length;
        shared.beta[token] = present ? *beta.at(chunk.batch, head, chunk.start + token) : 0.0f;
        gates[entry.index].from_start[token] = shared.log_decays.from_start(token);
        gates[entry.index].to_end[token] = shared.log_decays.between(CHUNK - 1, token);
        gates[entry.index].beta[token] = shared.beta[token];
    }

    // QKᵀ and KKᵀ
    const auto queries = window(query, chunk, sizes.key_head(head), sizes.key_size);
    const auto keys = window(key, chunk, sizes.key_head(head), sizes.key_size);
    Sums<CHUNK> attention, overlap;
    for (int column = 0; column < sizes.key_size; column += SLICE) {
        shared.queries.fetch<THREADS>(queries.from(0, column));
        shared.keys.fetch<THREADS>(keys.from(0, column));
        finish_copies();
        __syncthreads();
        add_product_with_transpose(attention, shared.queries.strip(strip), shared.keys);
        add_product_with_transpose(overlap, shared.keys.strip(strip), shared.keys);
        __syncthreads();
    }

    // A and L
    attention.each_with(overlap, [&](Position at, float& score, float key_score) {
        const int i = strip + at.row, j = at.column;
        const float decay = shared.log_decays.between(i, j);
        score = i >= j ? query_scale * score * decay : 0.0f;
        shared.lower[i][j] = i > j ? shared.beta[i] * key_score * decay : 0.0f;
    });
    store(entry.pairs(attentions).from(strip, 0), attention.rounded());
    __syncthreads();

    // M, in the tile that the queries no longer need
    ChunkTile& inverse = shared.queries;
    if (token < CHUNK) invert_column(shared.lower, token, inverse);
    __syncthreads();
    store(entry.pairs(inverses).from(strip, 0), inverse.strip(strip));
}
