// Chunked forward, first stage: all that does not depend on the state, for all chunks at once.
// One block for each chunk and value head; a warp takes 16 tokens. chunks.cuh names the terms.
//
// Defined by the launcher: Half, Beta, KEY_SLICES, and BY_CHANNEL, which is 1 for KDA.

#include "channel_scores.cuh"

constexpr int KEYS = KEY_SLICES * SLICE;

// A square as the sum of two in half precision, which has twice the digits. The terms of M cancel
// where keys repeat.
struct Precise {
    Square high, low;
};

DEVICE Precise split(Sums<16> sums) {
    const Square high = rounded(sums);
    auto kept = widen(high);
    sums.each_with(kept, [](Position, float& x, float part) { x -= part; });
    return {high, rounded(sums)};
}

// βP below the diagonal squares, and M on them.
struct System {
    Triangle high, low;

    DEVICE void put(int row, int column, const Precise& square) {
        high.put(row, column, square.high);
        low.put(row, column, square.low);
    }

    // sums += left·(the square with that corner)
    DEVICE void add_product(Sums<16>& sums, const Precise& left, int row, int column) const {
        const Square right = high.transposed_square(row, column, ACROSS);
        add_square_product(sums, 0, left.high, low.transposed_square(row, column, ACROSS));
        add_square_product(sums, 0, left.low, right);
        add_square_product(sums, 0, left.high, right);
    }
};

struct Shared {
    ChunkTile keys[KEY_SLICES];
    union {
        ChunkTile queries[KEY_SLICES];
        struct {
            System system;
            alignas(16) float diagonal[CHUNK][STRIP + 4];  // βP's squares on the diagonal
        } later;
    };
    Gates gates;
    WholeStrips<BY_CHANNEL ? KEYS : 1> strips;
};

// A warp's 16 queries or keys.
struct Strip {
    Operand<SLICE> slices[KEY_SLICES];

    DEVICE Strip(const ChunkTile (&tiles)[KEY_SLICES]) {
        UNROLL for (int i = 0; i < KEY_SLICES; ++i) slices[i] = tiles[i].strip(strip_start());
    }

    DEVICE const Square& square(int i) const { return slices[i / 4].squares[i % 4]; }

    // factors[token] = scale·ρ, or the scale alone.
    DEVICE void store_factors(float* factors, float scale, bool l2norm) const {
        Sums<16> overlaps;
        UNROLL for (int i = 0; i < 4 * KEY_SLICES; ++i) {
            add_square_product(overlaps, 0, square(i), across(square(i)));
        }
        overlaps.each([&](Position at, float x) {
            if (at.row != at.column) return;
            factors[strip_start() + at.row] = l2norm ? scale * inverse_length(x) : scale;
        });
    }
};

// A column of a diagonal square of M, by substitution: m_i = [i = column] − Σ_{j<i} βP_ij·m_j.
DEVICE void invert_column(const float (&diagonal)[CHUNK][STRIP + 4], int token, System& system) {
    const int corner = token / STRIP * STRIP, column = token % STRIP;
    float m[STRIP] = {};
    UNROLL for (int i = 0; i < STRIP; ++i) {
        float sum = i == column;
        UNROLL for (int first = 0; first < i; first += 4) {
            const Floats<4> factors = load<4>(&diagonal[corner + i][first]);
            UNROLL for (int j = 0; j < 4; ++j) {
                if (first + j < i) sum -= factors[j] * m[first + j];
            }
        }
        m[i] = sum;
        const Half high = round_to<Half>(sum);
        system.high.item(corner + i, token) = high;
        system.low.item(corner + i, token) = round_to<Half>(sum - widen(high));
    }
}

// This warp's strip of M, leftwards from the diagonal. In squares, with L = βP, M(I + L) = I gives
// M_ij = −(Σ_{j<k≤i} M_ik·L_kj)·M_jj.
DEVICE void invert_strip(const System& system, Triangle& inverse) {
    const int strip = strip_start();
    Precise found[STRIPS] = {
        {system.high.square(strip, strip), system.low.square(strip, strip)}};
    inverse.put(strip, strip, found[0].high);
    UNROLL for (int step = 1; step < STRIPS; ++step) {
        const int column = strip - STRIP * step;
        if (column < 0) break;
        Sums<16> sum, square;
        UNROLL for (int k = 0; k < step; ++k) {
            system.add_product(sum, found[k], strip - STRIP * k, column);
        }
        sum.each([](Position, float& x) { x = -x; });
        system.add_product(square, split(sum), column, column);
        found[step] = split(square);
        inverse.put(strip, column, found[step].high);
    }
}

// A and βP, from this warp's square of QKᵀ and of KKᵀ.
DEVICE void put_scores(Shared& shared, int column, Sums<16> attention, Sums<16> overlap,
                       Triangle* attentions, Triangle* overlaps) {
    const Gates& gate = shared.gates;
    const int strip = strip_start();
    attention.each_with(overlap, [&](Position at, float& score, float& key_score) {
        const int i = strip + at.row, j = column + at.column;
        score = score * gate.query_factor[i] * gate.key_factor[j];
        key_score = key_score * gate.key_factor[i] * gate.key_factor[j];
    });
    if (overlaps) {
        overlaps[2 * Index(blockIdx.x)].put(strip, column, attention);
        overlaps[2 * Index(blockIdx.x) + 1].put(strip, column, overlap);
    }

    attention.each_with(overlap, [&](Position at, float& score, float& key_score) {
        const int i = strip + at.row, j = column + at.column;
        const float decay = BY_CHANNEL ? 1.0f : gate.log_decays.mask(i, j);
        score = i >= j ? score * decay : 0.0f;
        key_score = i > j ? gate.beta[i] * key_score * decay : 0.0f;
    });
    attentions[blockIdx.x].put(strip, column, attention);
    if (column < strip) {
        shared.later.system.put(strip, column, split(overlap));
    } else {
        overlap.each([&](Position at, float x) {
            shared.later.diagonal[strip + at.row][at.column] = x;
        });
    }
}

// `overlaps`, unless null, gets two triangles a block: A and P without a head's D, which could take
// them out of float16's range. The last four are KDA's alone, with a head for each value head.
extern "C" __global__ void __launch_bounds__(THREADS) gated_delta_prepare(
    Heads<const Half> query, Heads<const Half> key, Heads<const Beta> beta,
    Heads<const float> log_decay, const Span* chunks, Sizes sizes, float query_scale, bool l2norm,
    Gates* gates, Triangle* inverses, Triangle* attentions, Triangle* overlaps,
    Heads<Half> reading, Heads<Half> probing, Heads<Half> writing, float* totals) {
    auto& shared = dynamic_shared<Shared>();
    Gates& gate = shared.gates;
    const int head = blockIdx.x % sizes.value_heads, token = threadIdx.x, strip = strip_start();
    const Span chunk = chunks[blockIdx.x / sizes.value_heads];
    const auto own = [&](auto array, int i) {
        return i < chunk.length ? widen(*array.at(chunk.batch, head, chunk.start + i)) : 0.0f;
    };

    fetch_slices(shared.queries, window(query, chunk, sizes.key_head(head), sizes.key_size));
    fetch_slices(shared.keys, window(key, chunk, sizes.key_head(head), sizes.key_size));
    if (warp_index() == 0) {
        gate.log_decays.accumulate([&](int i) { return BY_CHANNEL ? 0.0f : own(log_decay, i); });
    }
    if (token >= CHUNK) gate.beta[token - CHUNK] = own(beta, token - CHUNK);
    finish_copies();
    __syncthreads();

    const Strip queries(shared.queries), keys(shared.keys);
    queries.store_factors(gate.query_factor, query_scale, l2norm);
    keys.store_factors(gate.key_factor, 1.0f, l2norm);
    __syncthreads();

    if (token < CHUNK) gate.complete(token);
    if constexpr (BY_CHANNEL) {
        const auto rows = [&](auto array) { return window(array, chunk, head, sizes.key_size); };
        ChannelScores scores;
        scores.find(shared.queries, shared.keys, shared.strips,
                    {rows(log_decay), rows(reading), rows(probing), rows(writing),
                     totals + Index(blockIdx.x) * KEYS});
        UNROLL for (int back = 0; back < STRIPS; ++back) {
            if (back > warp_index()) break;
            put_scores(shared, strip - STRIP * back, scores.attention[back], scores.overlap[back],
                       attentions, overlaps);
        }
    } else {
        for (int column = 0; column <= strip; column += STRIP) {
            Sums<16> attention, overlap;
            UNROLL for (int i = 0; i < 4 * KEY_SLICES; ++i) {
                const Square earlier = shared.keys[i / 4].square(column, 16 * (i % 4), ACROSS);
                add_square_product(attention, 0, queries.square(i), earlier);
                add_square_product(overlap, 0, keys.square(i), earlier);
            }
            put_scores(shared, column, attention, overlap, attentions, overlaps);
        }
    }
    __syncthreads();

    gate.copy_to(gates[blockIdx.x]);
    if (token < CHUNK) invert_column(shared.later.diagonal, token, shared.later.system);
    __syncthreads();
    invert_strip(shared.later.system, inverses[blockIdx.x]);
}
