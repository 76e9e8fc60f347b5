// Flash attention on the tensor cores: y = softmax(scale·qkᵀ)·v over the keys that a query sees.
//
// A block owns 64 queries, or 64 keys, and streams past them the tiles that they are paired with.
// Backward forms the weights P again, once for dq and once for dk and dv, and so needs no atomics:
//
//   P = exp(scale·qkᵀ − lse)      level = rowsum(ȳ ⊙ y)      S̄ = P ⊙ (ȳvᵀ − level)
//   dq = scale·S̄k      dk = scale·S̄ᵀq      dv = Pᵀȳ
//
// Defined by the launcher: Half, SLICES (of 64 columns, enough for either head size) and STAGES.

#include "tiles.cuh"

constexpr int TILE = 64;
constexpr int THREADS = 128;
constexpr int SHARE = SLICES < 2 ? SLICES : 2;  // the slices of dk and dv that fit in registers

struct Shape {
    int heads, group, queries, keys, key_size, value_size;
};

// 64 tokens of one head.
struct Tokens {
    Tile<TILE, TILE> slices[SLICES];

    DEVICE void fetch(Window<const Half> source) {
        UNROLL for (int s = 0; s < SLICES; ++s) slices[s].fetch<THREADS>(source.from(0, s * TILE));
    }

    // This warp's 16 tokens times all of the other's.
    DEVICE Sums<TILE> dot(const Tokens& other) const {
        Sums<TILE> sums;
        UNROLL for (int s = 0; s < SLICES; ++s) {
            add_product_with_transpose(sums, slices[s].strip(strip_start()), other.slices[s]);
        }
        return sums;
    }
};

// Some slices of a result, for this warp's 16 tokens.
template <int COUNT>
struct Result {
    Sums<TILE> slices[COUNT];

    DEVICE void add(const Operand<TILE>& weights, const Tokens& tokens, int first_slice = 0) {
        UNROLL for (int s = 0; s < COUNT; ++s) {
            add_product(slices[s], weights, tokens.slices[first_slice + s]);
        }
    }

    // By one factor for each of the lane's two rows.
    DEVICE void scale(Floats<2> factors) {
        UNROLL for (int s = 0; s < COUNT; ++s) {
            slices[s].each([&](Position at, float& x) { x *= factors[at.side]; });
        }
    }

    DEVICE void store_in(Window<Half> target, int first_slice = 0) const {
        UNROLL for (int s = 0; s < COUNT; ++s) {
            store(target.from(strip_start(), (first_slice + s) * TILE), slices[s].rounded());
        }
    }
};

// A block's own tokens. Token i is paired with those from runs[2i] to runs[2i + 1] − 1 on the other
// side, and neither end ever falls.
struct Owner {
    int batch, head, start, length;
    int first[2], stop[2];  // of the lane's two rows
    int first_tile, tiles;

    // Later tiles come first: under a causal mask, late queries have the most work.
    DEVICE Owner(int heads, int length, const int* runs, bool reversed) : length(length) {
        const int count = (length + TILE - 1) / TILE, all_heads = gridDim.x / count;
        const int tile = blockIdx.x / all_heads;
        batch = blockIdx.x % all_heads / heads, head = blockIdx.x % heads;
        start = TILE * (reversed ? count - 1 - tile : tile);
        UNROLL for (int side = 0; side < 2; ++side) {
            const bool exists = row(side) < length;
            first[side] = exists ? runs[2 * row(side)] : 0;
            stop[side] = exists ? runs[2 * row(side) + 1] : 0;
        }
        const int last_stop = runs[2 * min(start + TILE, length) - 1];
        first_tile = runs[2 * start] / TILE;
        tiles = max(0, (last_stop + TILE - 1) / TILE - first_tile);
    }

    DEVICE int row(int side) const { return start + strip_start() + lane_row() + 8 * side; }
    DEVICE int other_start(int step) const { return (first_tile + step) * TILE; }
    DEVICE bool pairs(int side, int j) const { return first[side] <= j && j < stop[side]; }

    template <class Stored>
    DEVICE Window<Stored> window(Heads<Stored> array, int columns) const {
        return {array.at(batch, head, start), int(array.token_stride), length - start, columns};
    }

    DEVICE Window<const Half> other_window(Heads<const Half> array, int other_head, int step,
                                           int other_length, int columns) const {
        const int first_row = other_start(step);
        return {array.at(recomputed(batch), recomputed(other_head), first_row),
                recomputed(array.token_stride), other_length - first_row, columns};
    }
};

// Rounded, and never fused into the subtraction after it, which then cancels exactly at the peak.
DEVICE float scaled(float scale, float score) { return __fmul_rn(scale, score); }

DEVICE bool is_kept(Rows<const bool> key_mask, int batch, int key) {
    return !key_mask.data || key_mask[batch][key];
}

// What backward needs of 64 queries.
struct alignas(16) Statistics {
    float lse[TILE], level[TILE];
};

DEVICE Index statistics_index(Shape shape, int batch, int head, int start) {
    return (Index(batch) * shape.heads + head) * ((shape.queries + TILE - 1) / TILE) + start / TILE;
}

// ---- Blocks that own queries -------------------------------------------------------------------

struct KeyStage {
    Tokens keys, values;
};

// Calls work(scores, stage) for each tile of keys. Scores are scaled, and −∞ where a key is hidden.
template <class Work>
DEVICE void each_key_tile(const Owner& owner, const Tokens& queries, KeyStage (&stages)[STAGES],
                          Heads<const Half> k, Heads<const Half> v, Rows<const bool> key_mask,
                          Shape shape, float scale, Work work) {
    const int head = owner.head / shape.group;
    const auto fetch = [&](KeyStage& stage, int step) {
        stage.keys.fetch(owner.other_window(k, head, step, shape.keys, shape.key_size));
        stage.values.fetch(owner.other_window(v, head, step, shape.keys, shape.value_size));
    };
    pipeline(stages, owner.tiles, fetch, [&](const KeyStage& stage, int step) {
        Sums<TILE> scores = queries.dot(stage.keys);
        scores.each([&](Position at, float& score) {
            const bool paired = owner.pairs(at.side, owner.other_start(step) + at.column);
            score = paired ? scaled(scale, score) : -infinity();
        });
        if (key_mask.data) {
            scores.each([&](Position at, float& score) {
                const int key = min(owner.other_start(step) + at.column, shape.keys - 1);
                if (!is_kept(key_mask, owner.batch, key)) score = -infinity();
            });
        }
        work(scores, stage);
    });
}

struct ForwardShared {
    Tokens queries;
    KeyStage stages[STAGES];
};

// The softmax is formed online: sums are relative to the peak so far, and rescaled when it rises.
extern "C" __global__ void __launch_bounds__(THREADS) attention_forward(
    Heads<const Half> q, Heads<const Half> k, Heads<const Half> v, const int* runs,
    Rows<const bool> key_mask, Shape shape, float scale, Heads<Half> y, Heads<float> lse) {
    auto& shared = dynamic_shared<ForwardShared>();
    const Owner owner(shape.heads, shape.queries, runs, true);
    if (owner.tiles > 0) shared.queries.fetch(owner.window(q, shape.key_size));

    Result<SLICES> result;
    Floats<2> peaks = {-infinity(), -infinity()}, totals = {};
    const auto level_of = [](float peak) { return peak == -infinity() ? 0.0f : peak; };
    const auto absorb = [&](Sums<TILE>& scores, const KeyStage& stage) {
        const Floats<2> earlier = peaks;
        scores.each([&](Position at, float x) { peaks[at.side] = fmaxf(peaks[at.side], x); });
        peaks = map([](float peak) { return max_along_row(peak); }, peaks);
        const Floats<2> levels = map(level_of, peaks);
        const Floats<2> shrinks = map([](float gap) { return __expf(gap); }, earlier - levels);
        totals = shrinks * totals;
        scores.each([&](Position at, float& x) {
            x = __expf(x - levels[at.side]);
            totals[at.side] += x;
        });
        result.scale(shrinks);
        result.add(scores.rounded(), stage.values);
    };
    each_key_tile(owner, shared.queries, shared.stages, k, v, key_mask, shape, scale, absorb);

    // A query that sees no key gives zeros, and 0 for its lse.
    totals = map([](float part) { return sum_along_row(part); }, totals);
    totals = map([](float total) { return total == 0.0f ? 1.0f : total; }, totals);
    result.scale({1.0f / totals[0], 1.0f / totals[1]});
    result.store_in(owner.window(y, shape.value_size));
    UNROLL for (int side = 0; side < 2; ++side) {
        const int row = owner.row(side);
        if (lane_column() > 0 || row >= shape.queries) continue;
        *lse.at(owner.batch, owner.head, row) = level_of(peaks[side]) + logf(totals[side]);
    }
}

// rowsum(a ⊙ b) for the lane's two rows.
DEVICE Floats<2> row_dots(Window<const Half> a, Window<const Half> b) {
    Floats<2> sums = {};
    UNROLL for (int side = 0; side < 2; ++side) {
        const int row = strip_start() + lane_row() + 8 * side;
        for (int column = 4 * lane_column(); a.has(row, column); column += 32) {
            sums[side] += dot(load<8>(a.at(row, column)), load<8>(b.at(row, column)));
        }
        sums[side] = sum_along_row(sums[side]);
    }
    return sums;
}

struct QueryGradientShared {
    Tokens queries, upstream;
    KeyStage stages[STAGES];
};

extern "C" __global__ void __launch_bounds__(THREADS) attention_query_gradient(
    Heads<const Half> grad, Heads<const Half> q, Heads<const Half> k, Heads<const Half> v,
    Heads<const Half> y, Heads<const float> lse, const int* runs, Rows<const bool> key_mask,
    Shape shape, float scale, Heads<Half> dq, Statistics* statistics) {
    auto& shared = dynamic_shared<QueryGradientShared>();
    const Owner owner(shape.heads, shape.queries, runs, true);
    const auto upstream = owner.window(grad, shape.value_size);
    if (owner.tiles > 0) {
        shared.queries.fetch(owner.window(q, shape.key_size));
        shared.upstream.fetch(upstream);
    }

    const Floats<2> levels = row_dots(upstream, owner.window(y, shape.value_size));
    Floats<2> lses = {};
    Statistics& kept = statistics[statistics_index(shape, owner.batch, owner.head, owner.start)];
    UNROLL for (int side = 0; side < 2; ++side) {
        const int row = owner.row(side);
        if (row < shape.queries) lses[side] = *lse.at(owner.batch, owner.head, row);
        if (lane_column() > 0) continue;
        kept.lse[row % TILE] = lses[side];
        kept.level[row % TILE] = levels[side];
    }

    Result<SLICES> result;
    const auto absorb = [&](Sums<TILE>& scores, const KeyStage& stage) {
        Sums<TILE> weight_grads = shared.upstream.dot(stage.values);
        scores.each_with(weight_grads, [&](Position at, float& x, float weight_grad) {
            x = __expf(x - lses[at.side]) * (weight_grad - levels[at.side]);
        });
        result.add(scores.rounded(), stage.keys);
    };
    each_key_tile(owner, shared.queries, shared.stages, k, v, key_mask, shape, scale, absorb);
    result.scale({scale, scale});
    result.store_in(owner.window(dq, shape.key_size));
}

// ---- Blocks that own keys, where all is transposed ---------------------------------------------

struct QueryStage {
    Tokens queries, upstream;
    Statistics statistics;
};

struct KeyGradientShared {
    Tokens keys, values;
    QueryStage stages[STAGES];
};

// Blocks along y are shares of the columns. `runs` has the queries that see each key.
extern "C" __global__ void __launch_bounds__(THREADS) attention_key_gradients(
    Heads<const Half> grad, Heads<const Half> q, Heads<const Half> k, Heads<const Half> v,
    const Statistics* statistics, const int* runs, Rows<const bool> key_mask, Shape shape,
    float scale, Heads<Half> dk, Heads<Half> dv) {
    auto& shared = dynamic_shared<KeyGradientShared>();
    Owner owner(shape.heads / shape.group, shape.keys, runs, false);
    UNROLL for (int side = 0; side < 2; ++side) {
        const int key = min(owner.row(side), shape.keys - 1);
        if (!is_kept(key_mask, owner.batch, key)) owner.stop[side] = 0;
    }
    if (owner.tiles > 0) {
        shared.keys.fetch(owner.window(k, shape.key_size));
        shared.values.fetch(owner.window(v, shape.value_size));
    }

    // Each tile of queries comes once for each head of the group.
    const auto fetch = [&](QueryStage& stage, int step) {
        const int head = owner.head * shape.group + step % shape.group, tile = step / shape.group;
        stage.queries.fetch(owner.other_window(q, head, tile, shape.queries, shape.key_size));
        stage.upstream.fetch(owner.other_window(grad, head, tile, shape.queries, shape.value_size));
        const Index index = statistics_index(shape, owner.batch, head, owner.other_start(tile));
        fetch_object(stage.statistics, statistics[index]);
    };

    const int first_slice = SHARE < SLICES ? blockIdx.y * SHARE : 0;
    Result<SHARE> key_grad, value_grad;
    const int steps = owner.tiles * shape.group;
    pipeline(shared.stages, steps, fetch, [&](const QueryStage& stage, int step) {
        const int first_query = owner.other_start(step / shape.group);
        Sums<TILE> weights = shared.keys.dot(stage.queries);
        weights.each([&](Position at, float& x) {
            const bool paired = owner.pairs(at.side, first_query + at.column);
            x = __expf(paired ? scaled(scale, x) - stage.statistics.lse[at.column] : -infinity());
        });
        value_grad.add(weights.rounded(), stage.upstream, first_slice);

        Sums<TILE> score_grads = shared.values.dot(stage.upstream);
        score_grads.each_with(weights, [&](Position at, float& x, float weight) {
            x = weight * (x - stage.statistics.level[at.column]);
        });
        key_grad.add(score_grads.rounded(), stage.queries, first_slice);
    });
    key_grad.scale({scale, scale});
    key_grad.store_in(owner.window(dk, shape.key_size), first_slice);
    value_grad.store_in(owner.window(dv, shape.value_size), first_slice);
}
