// Flash attention (Dao, "FlashAttention-2", 2023): y = softmax(scale·qkᵀ)·v over the keys that a
// query sees. With M the dropout mask over 1 − p, backward is
//
//   P = exp(scale·qkᵀ − lse)      level = rowsum(ȳ ⊙ y)      S̄ = P ⊙ (M ⊙ ȳvᵀ − level)
//   dq = scale·S̄k      dk = scale·S̄ᵀq      dv = (M ⊙ P)ᵀȳ
//
// This file says which tokens are paired, and what backward keeps of each query.

#include "dropout.cuh"

constexpr int TILE = 64;
constexpr float LOG2_E = 1.44269504f;

DEVICE int tile_count(int tokens) { return (tokens + TILE - 1) / TILE; }

// Without a table of runs, query i sees the keys from i + low to i + high − 1 that exist.
struct Shape {
    int heads, group, queries, keys, key_size, value_size, low, high;
};

struct Run {
    int first, stop;

    DEVICE int length() const { return stop - first; }
    DEVICE bool has(int i) const { return first <= i && i < stop; }
};

// For each token of one side, the tokens of the other that it is paired with. Neither end of a run
// ever falls. The table, if there is one, has the runs of the queries and then those of the keys.
struct Runs {
    const Run* table;
    int length, other_length, low, high;

    DEVICE Run operator[](int i) const {
        if (i >= length) return {0, 0};
        if (table) return table[i];
        return {min(max(i + low, 0), other_length), min(max(i + high, 0), other_length)};
    }

    // The tokens that are paired with any of these.
    DEVICE Run covering(int start, int count) const {
        if (start >= length) return {0, 0};
        return {(*this)[start].first, (*this)[min(start + count, length) - 1].stop};
    }

    // The same, in tiles. If a tile of queries counts a tile of keys, the keys count it too.
    DEVICE Run tiles(int start, int count) const {
        const Run run = covering(start, count);
        return run.first < other_length ? Run{run.first / TILE, tile_count(run.stop)} : Run{0, 0};
    }
};

DEVICE Runs runs_of_queries(Shape shape, const Run* table) {
    return {table, shape.queries, shape.keys, shape.low, shape.high};
}

DEVICE Runs runs_of_keys(Shape shape, const Run* table) {
    const Run* own = table ? table + shape.queries : nullptr;
    return {own, shape.keys, shape.queries, 1 - shape.high, 1 - shape.low};
}

DEVICE bool is_kept(Rows<const bool> key_mask, int batch, int key) {
    return !key_mask.data || key_mask[batch][key];
}

// The dropout counter of a query at key 0. Its stream begins at the first key that it sees.
DEVICE Bits first_counter(Dropout dropout, const Runs& runs, int batch, Bits head, int query) {
    const Bits token = dropout.start + Bits(batch) * runs.length + query;
    const Bits stream = random_bits(random_bits(dropout.key(), token), head);
    return counter_at(stream, -Bits(runs[query].first));
}

// ---- Weights -----------------------------------------------------------------------------------

// What is taken from a row's scaled scores, given the largest so far.
DEVICE float base_of(float peak) { return peak == -infinity() ? 0.0f : peak; }

// exp(scale·score − base) is one fused multiply-add and exp2. That misses 1 at the peak by the
// rounding error of the base, so a large base is first taken from the rounded product.
DEVICE bool is_large(float base) { return fabsf(base) > 256.0f; }
DEVICE float gap(float scale, float score, float base) { return __fmul_rn(scale, score) - base; }

// What backward needs of a tile of queries. `offset` is −lse·log₂e, or 0 if any lse is large.
struct alignas(16) Statistics {
    float lse[TILE], offset[TILE], level[TILE];
    Bits counter[TILE];
    int first_key_tile, stop_key_tile, has_large;
};

DEVICE Index query_tile_index(Shape shape, int batch, int head, int tile) {
    return (Index(batch) * shape.heads + head) * tile_count(shape.queries) + tile;
}
