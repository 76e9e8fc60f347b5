// Chunked Mamba-3, after the backward scan: the gradients of Q, K, the weights, the decays and the
// angles, for all chunks at once. With W the weights of mamba3_prepare.cu:
//
//   Ā = ŌVᵀ      F = Ā ⊙ W ⊙ D      X = a·ŌSᵀ      Y = z·VGᵀ      Q̄ = X + FK      K̄ = κY + FᵀQ
//   W̄ = Ā ⊙ QKᵀ ⊙ D, and rowsum(Y ⊙ K) more for κ      θ̄ = Q × Q̄ + K × K̄
//
// where u × v = u₀v₁ − u₁v₀ for each pair of entries. An angle's step needs the sum of θ̄ over all
// later tokens, most of which cancels, but not its rounding errors. Rotating a state with all later
// queries and keys changes no output. So beyond this chunk the sum is the twist S × G of the final
// state, less that of this chunk's outgoing one, which is a_C·S × G + colsum(K × κY).
//
// Defined by the launcher: Half.

#include "chunk_gradients.cuh"
#include "mamba3.cuh"

constexpr int PAIRS = SLICE / 8;  // that a lane has in one row of a slice

struct Shared {
    ChunkTile upstream, values, first, second;  // the last two change roles
    Triangle overlap;                           // QKᵀ, and then F
    Gates gates;
    DecaySums decay_sums;
    ColumnSums earlier_weights;  // W̄ of earlier tokens
    float gamma_grads[CHUNK], key_scale_grads[CHUNK];
};

// A lane's u × v for its pairs in 16 rows of a tile and in a strip.
struct Crosses {
    float of_side[2][PAIRS];

    DEVICE Crosses(const ChunkTile& tile, const Sums<SLICE>& v) {
        const Sums<SLICE> u = widen(tile.strip(strip_start()));
        UNROLL for (int pair = 0; pair < PAIRS; ++pair) {
            const float(&a)[4] = u.values[pair], (&b)[4] = v.values[pair];
            of_side[0][pair] = a[0] * b[1] - a[1] * b[0];
            of_side[1][pair] = a[2] * b[3] - a[3] * b[2];
        }
    }

    DEVICE void add_to(Floats<PAIRS>& sums, float factor) const {
        UNROLL for (int i = 0; i < PAIRS; ++i) sums[i] += factor * (of_side[0][i] + of_side[1][i]);
    }
};

struct Chunk {
    Shared& shared;
    Share share;
    Heads<const Half> query, key, value, upstream;
    const Half *states, *state_grads;
    Sizes sizes;
    DecayTerms terms = {};
    float gamma_grads[2] = {}, key_scale_grads[2] = {};  // this lane's parts, for its two rows

    template <class Stored>
    DEVICE Window<Stored> own(Heads<Stored> array, int columns) const {
        return window(array, share.rows, share.head, columns);
    }

    DEVICE void fetch_value_slice(int column) {
        shared.upstream.fetch<THREADS>(own(upstream, sizes.value_size).from(0, column));
        shared.values.fetch<THREADS>(own(value, sizes.value_size).from(0, column));
    }

    // F into shared memory, with W̄ and Γ.
    DEVICE void pair_gradients() {
        const int strip = strip_start();
        const Gates& gate = shared.gates;

        Sums<CHUNK> attention_grad;
        for (int column = 0; column < sizes.value_size; column += SLICE) {
            refill([&] { fetch_value_slice(column); });
            add_product_with_transpose(attention_grad, shared.upstream.strip(strip), shared.values);
        }

        UNROLL for (int column = 0; column < CHUNK; column += STRIP) {
            if (column > strip) break;
            auto f = square_of(attention_grad, column / 16);
            auto weight_grad = shared.overlap.get(strip, column);
            weight_grad.each_with(f, [&](Position at, float& term, float& grad) {
                const int i = strip + at.row, j = column + at.column;
                grad = i / RANK >= j / RANK ? grad * gate.log_decays.mask(i, j) : 0.0f;
                if (i / RANK == j / RANK) gamma_grads[at.side] += term * grad;
                term = i / RANK > j / RANK ? term * grad : 0.0f;
                grad *= weight_of(gate, i, j);
            });
            shared.overlap.put(strip, column, f);
            shared.earlier_weights.put(column, weight_grad);
            weight_grad.scale_columns(gate.key_factor + column);
            shared.decay_sums.add_gamma(terms, column, weight_grad);
        }
    }

    // One slice of the columns of Q̄, K̄ and θ̄, and this warp's part of the outgoing state's twist.
    DEVICE void key_gradients(int key_column, Heads<Half> query_grad, Heads<Half> key_grad,
                              Window<float> theta_grads, float* twist_parts) {
        const int strip = recomputed(strip_start());
        const Gates& gate = shared.gates;
        const Entry entry(sizes, share.rows.first_piece, share.head);

        Sums<SLICE> x, y;
        Floats<PAIRS> twist = {};
        for (int column = 0; column < sizes.value_size; column += SLICE) {
            refill([&] {
                // A single slice of values is still there.
                if (sizes.value_size > SLICE) fetch_value_slice(column);
                shared.first.fetch<THREADS>(entry.state(states).from(column, key_column));
                shared.second.fetch<THREADS>(entry.state(state_grads).from(column, key_column));
            });
            add_product(x, shared.upstream.strip(strip), shared.first);
            add_product(y, shared.values.strip(strip), shared.second);
            terms.state_overlap += strip_overlap(shared.first, shared.second, strip);
            Crosses(shared.first, widen(shared.second.strip(strip)))
                .add_to(twist, gate.log_decays.total());
        }

        const ChunkTile &q = shared.first, &k = shared.second;
        refill([&] {
            shared.first.fetch<THREADS>(own(query, sizes.key_size).from(0, key_column));
            shared.second.fetch<THREADS>(own(key, sizes.key_size).from(0, key_column));
        });

        const float remaining[2] = {gate.log_decays.remaining(strip + lane_row()),
                                    gate.log_decays.remaining(strip + lane_row() + 8)};
        const auto of_keys = [&](Position at, float key, float& term) {
            key_scale_grads[at.side] += remaining[at.side] * term * key;
            term *= gate.writing[strip + at.row];
            terms.earlier[at.side] += term * key;
        };
        each_item(k, strip, of_keys, y);
        Crosses(k, y).add_to(twist, 1.0f);
        add_upper_product(y, shared.overlap, q);
        store(own(key_grad, sizes.key_size).from(strip, key_column), y.rounded());
        const Crosses with_keys(k, y);

        const auto of_queries = [&](Position at, float query, float& term) {
            term *= gate.reading[strip + at.row];
            terms.later[at.side] += term * query;
        };
        each_item(q, strip, of_queries, x);
        add_lower_product(x, shared.overlap, k);
        store(own(query_grad, sizes.key_size).from(strip, key_column), x.rounded());
        const Crosses with_queries(q, x);

        UNROLL for (int pair = 0; pair < PAIRS; ++pair) {
            const int angle = (key_column + 8 * pair + lane_column()) / 2;
            const float part = sum_along_column(twist[pair]);
            if (angle >= theta_grads.columns) continue;
            if (lane_row() == 0) twist_parts[angle * STRIPS + warp_index()] = part;
            UNROLL for (int side = 0; side < 2; ++side) {
                const int i = strip + lane_row() + 8 * side;
                const float grad = with_keys.of_side[side][pair] + with_queries.of_side[side][pair];
                if (theta_grads.has(i, angle)) *theta_grads.at(i, angle) = grad;
            }
        }
    }

    DEVICE void gate_gradients(Heads<float> of_adt, Heads<float> of_gamma, Heads<float> of_scale) {
        UNROLL for (int side = 0; side < 2; ++side) {
            const int i = strip_start() + lane_row() + 8 * side;
            const float gamma = sum_along_row(gamma_grads[side]);
            const float scale = sum_along_row(key_scale_grads[side]) + shared.earlier_weights[i];
            if (lane_column() == 0) shared.gamma_grads[i] = gamma, shared.key_scale_grads[i] = scale;
        }
        const float adt = shared.decay_sums.gradient(terms, shared.gates);  // has a barrier

        const int i = threadIdx.x;
        if (i % RANK || i >= share.rows.length) return;
        float gamma = 0.0f, key_scale = 0.0f;
        UNROLL for (int r = 0; r < RANK; ++r) {
            gamma += shared.gamma_grads[i + r], key_scale += shared.key_scale_grads[i + r];
        }
        *share.token(of_adt, i / RANK) = adt;
        *share.token(of_gamma, i / RANK) = gamma;
        *share.token(of_scale, i / RANK) = key_scale;
    }
};

// theta_grad has a term for each row, and twist_parts [chunks, H, angles, 4] one for each warp.
extern "C" __global__ void __launch_bounds__(THREADS) mamba3_gradients(
    Heads<const Half> query, Heads<const Half> key, Heads<const Half> value,
    Heads<const Half> read_grad, const Gates* gates, const Triangle* overlaps, const Half* states,
    const Half* state_grads, const Span* chunks, Sizes sizes, int angles, Heads<Half> query_grad,
    Heads<Half> key_grad, Heads<float> theta_grad, float* twist_parts, Heads<float> adt_grad,
    Heads<float> gamma_grad, Heads<float> key_scale_grad) {
    auto& shared = dynamic_shared<Shared>();
    const Share share(chunks, sizes.value_heads);
    Chunk chunk{shared, share, query, key, value, read_grad, states, state_grads, sizes};

    fetch_whole(shared.gates, gates[blockIdx.x]);
    fetch_whole(shared.overlap, overlaps[blockIdx.x]);
    chunk.pair_gradients();
    for (int column = 0; column < sizes.key_size; column += SLICE) {
        chunk.key_gradients(column, query_grad, key_grad, chunk.own(theta_grad, angles),
                            twist_parts + Index(blockIdx.x) * angles * STRIPS);
    }
    chunk.gate_gradients(adt_grad, gamma_grad, key_scale_grad);
}
