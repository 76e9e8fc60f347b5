// Chunked backward, last stage: the gradients of Q, K, β and g, for all chunks at once. G and E
// come from the backward scan. With W_ij = σ_i·κ_j·D_ij and U_ij = β_i·κ_i·κ_j·D_ij for i > j:
//
//   Ā = ŌNᵀ      F = Ā ⊙ W      L̄ = −ENᵀ      J = L̄ ⊙ U      Γ = Ā ⊙ A + L̄ ⊙ βP
//   X = σa·ŌSᵀ      Y = −κa·ESᵀ      Z = κz·NGᵀ
//   Q̄ = X + FK      K̄ = βY + Z + FᵀQ + (J + Jᵀ)K
//   β̄ = rowsum(E ⊙ V) + rowsum(Y ⊙ K) + rowsum(L̄ ⊙ P)
//   ā·a = rowsum(X ⊙ Q + βY ⊙ K)      z̄·z = rowsum(Z ⊙ K)
//
// Defined by the launcher: Half, Beta, KEY_SLICES, and BY_CHANNEL, which is 1 for KDA.

#include "channel_gradients.cuh"
#include "chunk_gradients.cuh"

// On a multiprocessor, to fill one another's waits for memory. KDA needs more registers.
constexpr int BLOCKS = BY_CHANNEL ? 2 : 3;

struct Shared {
    // One slice of Ō [token, v], Nᵀ and Eᵀ [v, token], and two tiles that change roles.
    ChunkTile upstream, update, error_grad, first, second;
    Triangle attention, overlap;  // A and P without D, and then F and J
    Gates gates;
    union {
        DecaySums decay_sums;
        ChannelSums channel_sums;
    };
};

// The strip's first square. The others move up, so that a loop needs no index into registers.
DEVICE WideSquare take_square(Sums<SLICE>& strip) {
    const WideSquare first = square_of(strip, 0);
    UNROLL for (int i = 0; i < SLICE / 2 - 8; ++i) {
        strip.values[i / 4][i % 4] = strip.values[2 + i / 4][i % 4];
    }
    return first;
}

struct Chunk {
    Shared& shared;
    Heads<const Half> query, key, value, upstream;
    const Half *updates, *error_grads, *states, *state_grads;
    Span span;
    int head, key_head;
    Sizes sizes;
    DecayTerms terms = {};
    float beta_grads[2] = {};  // this lane's parts, for its two tokens

    DEVICE Entry entry() const { return Entry(sizes, span.first_piece, head); }

    template <class Stored>
    DEVICE Window<Stored> own(Heads<Stored> array, int columns) const {
        return window(array, span, head, columns);
    }

    DEVICE Window<const Half> of_key_head(Heads<const Half> array) const {
        return window(array, span, key_head, sizes.key_size);
    }

    DEVICE void fetch_value_slice(int column) {
        shared.upstream.fetch<THREADS>(own(upstream, sizes.value_size).from(0, column));
        shared.update.fetch<THREADS>(entry().tokens(updates).from(column, 0));
        shared.error_grad.fetch<THREADS>(entry().tokens(error_grads).from(column, 0));
    }

    // F and J into shared memory, with all that they add to β̄ and ḡ.
    DEVICE void pair_gradients() {
        const int strip = strip_start();
        const Gates& gate = shared.gates;

        Sums<CHUNK> attention_grad, lower_grad;  // Ā and −L̄
        for (int column = 0; column < sizes.value_size; column += SLICE) {
            refill([&] {
                fetch_value_slice(column);
                shared.first.fetch<THREADS>(own(value, sizes.value_size).from(0, column));
            });
            const auto errors = shared.error_grad.transposed_strip(strip);
            add_product(attention_grad, shared.upstream.strip(strip), shared.update);
            add_product(lower_grad, errors, shared.update);
            auto wide_errors = widen(errors);
            const auto add = [&](Position at, float v, float e) { beta_grads[at.side] += e * v; };
            each_item(shared.first, strip, add, wide_errors);
        }

        UNROLL for (int column = 0; column < CHUNK; column += STRIP) {
            if (column > strip) break;
            auto f = square_of(attention_grad, column / 16), j = square_of(lower_grad, column / 16);
            f.each_with(j, [&](Position at, float& of_score, float& of_overlap) {
                const int i = strip + at.row, k = column + at.column;
                const float decay = BY_CHANNEL ? 1.0f : gate.log_decays.mask(i, k);
                of_score = i >= k ? of_score * decay : 0.0f;
                of_overlap = i > k ? -of_overlap * decay : 0.0f;
            });

            auto gamma = shared.attention.get(strip, column);
            auto overlap = shared.overlap.get(strip, column);
            gamma.each_with(f, [&](Position at, float& term, float& grad) {
                const int i = strip + at.row, k = column + at.column;
                term = i > k ? term * grad : 0.0f;
                grad = grad * gate.query_factor[i] * gate.key_factor[k];
            });
            overlap.each_with(j, [&](Position at, float& term, float& grad) {
                const int i = strip + at.row, k = column + at.column;
                beta_grads[at.side] += term * grad;
                grad *= gate.beta[i];
                term *= grad;
                grad = grad * gate.key_factor[i] * gate.key_factor[k];
            });
            gamma.each_with(overlap, [](Position, float& term, float other) { term += other; });
            if (!BY_CHANNEL) shared.decay_sums.add_gamma(terms, column, gamma);
            shared.attention.put(strip, column, f);
            shared.overlap.put(strip, column, j);
        }
    }

    // A warp's strips of ŌSᵀ, ESᵀ and NGᵀ, for one slice of the channels. Calls with_states() for
    // each slice of Sᵀ in `first` and Gᵀ in `second`. Those two then get the queries and the keys.
    template <class Visit>
    DEVICE void state_products(int strip, int key_column, Sums<SLICE>& x, Sums<SLICE>& y,
                               Sums<SLICE>& z, Visit with_states) {
        for (int column = 0; column < sizes.value_size; column += SLICE) {
            refill([&] {
                fetch_value_slice(column);
                shared.first.fetch<THREADS>(entry().state(states).from(column, key_column));
                shared.second.fetch<THREADS>(entry().state(state_grads).from(column, key_column));
            });
#pragma unroll 2  // in full, its loads would crowd out the sums
            for (int v = 0; v < SLICE; v += 16) {
                const Square outputs = shared.upstream.square(strip, v);
                const Square errors = shared.error_grad.transposed_square(v, strip);
                UNROLL for (int n = 0; n < SLICE / 16; ++n) {
                    const Square state = shared.first.transposed_square(v, 16 * n, ACROSS);
                    add_square_product(x, n, outputs, state);
                    add_square_product(y, n, errors, state);
                }
                add_rows(z, shared.update.transposed_square(v, strip), shared.second, v);
            }
            with_states();
        }
        refill([&] {
            shared.first.fetch<THREADS>(of_key_head(query).from(0, key_column));
            shared.second.fetch<THREADS>(of_key_head(key).from(0, key_column));
        });
    }

    // One slice of the columns of Q̄ and K̄, with all that it adds to β̄ and ḡ.
    DEVICE void key_gradients(int key_column, Heads<Half> query_grad, Heads<Half> key_grad) {
        const int strip = recomputed(strip_start());
        const Gates& gate = shared.gates;
        const ChunkTile &q = shared.first, &k = shared.second;
        Sums<SLICE> x, y, z;
        state_products(strip, key_column, x, y, z, [&] {
            terms.state_overlap += strip_overlap(shared.first, shared.second, strip);
        });

        const auto of_keys = [&](Position at, float key, float& term, float probed) {
            const int i = strip + at.row;
            probed *= -gate.probing[i];
            term *= gate.writing[i];
            beta_grads[at.side] += probed * key;
            terms.later[at.side] += gate.beta[i] * probed * key;
            terms.earlier[at.side] += term * key;
            term += gate.beta[i] * probed;
        };
        each_item(k, strip, of_keys, z, y);
        add_upper_product(z, shared.attention, q);
        add_upper_product(z, shared.overlap, k);
        add_lower_product(z, shared.overlap, k);
        store(own(key_grad, sizes.key_size).from(strip, key_column), z.rounded());

        const auto of_queries = [&](Position at, float query, float& term) {
            term *= gate.reading[strip + at.row];
            terms.later[at.side] += term * query;
        };
        each_item(q, strip, of_queries, x);
        add_lower_product(x, shared.attention, k);
        store(own(query_grad, sizes.key_size).from(strip, key_column), x.rounded());
    }

    // The same for KDA, where it gives that slice of ḡ whole.
    DEVICE void channel_gradients(int key_column, Heads<const float> log_decay,
                                  Heads<Half> query_grad, Heads<Half> key_grad,
                                  Heads<float> log_decay_grad) {
        const int strip = recomputed(strip_start());
        const Gates& gate = shared.gates;
        ChannelSums& sums = shared.channel_sums;

        WideSquare overlaps;  // of SGᵀ, whose diagonal is wanted
        Sums<SLICE> x, y, z;
        state_products(strip, key_column, x, y, z, [&] {
            UNROLL for (int v = 0; v < SLICE; v += 16) {
                add_square_product(overlaps, 0, shared.first.transposed_square(v, strip),
                                   shared.second.transposed_square(v, strip, ACROSS));
            }
        });
        overlaps.each([&](Position at, float overlap) {
            if (at.row == at.column) sums.state_overlaps[strip + at.row] = overlap;
        });

        const AtStripEdges edges{shared.upstream, shared.update, shared.error_grad};
        const auto by_token = [&](const float* gates) { return repeated_column(gates + strip); };
#pragma unroll 1
        for (int column = 0; column < SLICE; column += 16) {
            if (key_column + column >= sizes.key_size) break;
            const auto square = [&](auto array) {
                return own(array, sizes.key_size).from(strip, key_column + column);
            };
            ChannelGradients grads{sums, shared.attention, shared.overlap, edges, column,
                                   widen(shared.first.square(strip, column)),
                                   widen(shared.second.square(strip, column)),
                                   StripDecays(load_square(square(log_decay)))};
            const WideSquare cumulative = grads.share_decays();
            const auto probed = filled(-1.0f) * by_token(gate.probing) * take_square(y);
            (probed * cumulative * grads.k).each([&](Position at, float term) {
                beta_grads[at.side] += term;
            });
            grads.find(by_token(gate.reading) * take_square(x),
                       by_token(gate.beta) * probed,
                       by_token(gate.writing) * take_square(z));
            store(square(query_grad), grads.query_grad.rounded());
            store(square(key_grad), grads.key_grad.rounded());
            store_square(square(log_decay_grad), grads.log_decay_grad);
        }
    }

    // As one column.
    DEVICE void store_beta_gradient(Window<Beta> target) const {
        UNROLL for (int side = 0; side < 2; ++side) {
            const int i = strip_start() + lane_row() + 8 * side;
            const float grad = sum_along_row(beta_grads[side]);
            if (target.has(i, lane_column())) *target.at(i, 0) = round_to<Beta>(grad);
        }
    }

    // Likewise. Has a barrier.
    DEVICE void store_decay_gradient(Window<float> target) const {
        const float grad = shared.decay_sums.gradient(terms, shared.gates);
        if (target.has(threadIdx.x, 0)) *target.at(threadIdx.x, 0) = grad;
    }
};

// Eight neighbours of a row, which widen and round like a square's items.
struct alignas(16) Eight {
    Operand<16> halves;
};

// So far ρ was held constant. Its part of the gradient is x̄ −= ρ²(x·x̄)x, which needs whole rows.
// They are still in the cache. Four lanes take one.
DEVICE void add_length_gradient(Window<const Half> rows, Window<Half> grads) {
    constexpr int PIECES = KEY_SLICES * SLICE / 32;
#pragma unroll 1
    for (int i = recomputed(threadIdx.x) / 4; i < CHUNK; i += THREADS / 4) {
        const auto x = rows.from(i, 4 * lane_column());
        const auto grad = grads.from(i, 4 * lane_column());
        Eight xs[PIECES] = {}, partial[PIECES] = {};
        UNROLL for (int piece = 0; piece < PIECES; ++piece) {
            if (!x.has(0, 32 * piece)) continue;
            xs[piece] = *reinterpret_cast<const Eight*>(x.at(0, 32 * piece));
            partial[piece] = *reinterpret_cast<const Eight*>(grad.at(0, 32 * piece));
        }
        float length = 0.0f, along = 0.0f;
        UNROLL for (int piece = 0; piece < PIECES; ++piece) {
            auto own = widen(xs[piece].halves);
            widen(partial[piece].halves).each_with(own, [&](Position, float term, float item) {
                length += item * item, along += item * term;
            });
        }
        const float rho = inverse_length(sum_along_row(length));
        along = rho * rho * sum_along_row(along);
        UNROLL for (int piece = 0; piece < PIECES; ++piece) {
            auto own = widen(xs[piece].halves), whole = widen(partial[piece].halves);
            whole.each_with(own, [&](Position, float& term, float item) { term -= along * item; });
            if (!x.has(0, 32 * piece)) continue;
            *reinterpret_cast<Eight*>(grad.at(0, 32 * piece)) = {whole.rounded()};
        }
    }
}

// query_grad and key_grad have one head for each value head.
extern "C" __global__ void __launch_bounds__(THREADS, BLOCKS) gated_delta_gradients(
    Heads<const Half> query, Heads<const Half> key, Heads<const Half> value,
    Heads<const float> log_decay, Heads<const Half> output_grad, const Gates* gates,
    const Triangle* overlaps, const Half* updates, const Half* error_grads, const Half* states,
    const Half* state_grads, const Span* chunks, Sizes sizes, bool l2norm, Heads<Half> query_grad,
    Heads<Half> key_grad, Heads<Beta> beta_grad, Heads<float> log_decay_grad) {
    auto& shared = dynamic_shared<Shared>();
    const int head = blockIdx.x % sizes.value_heads;
    const Span span = chunks[blockIdx.x / sizes.value_heads];
    Chunk chunk{shared, query, key, value, output_grad, updates, error_grads, states, state_grads,
                span, head, sizes.key_head(head), sizes};

    fetch_whole(shared.gates, gates[blockIdx.x]);
    fetch_whole(shared.attention, overlaps[2 * Index(blockIdx.x)]);
    fetch_whole(shared.overlap, overlaps[2 * Index(blockIdx.x) + 1]);
    chunk.pair_gradients();
    for (int column = 0; column < sizes.key_size; column += SLICE) {
        if constexpr (BY_CHANNEL) {
            chunk.channel_gradients(column, log_decay, query_grad, key_grad, log_decay_grad);
        } else {
            chunk.key_gradients(column, query_grad, key_grad);
        }
    }
    chunk.store_beta_gradient(chunk.own(beta_grad, 1));
    if constexpr (BY_CHANNEL) {
        __syncthreads();  // other warps have stored the rows that follow
    } else {
        chunk.store_decay_gradient(chunk.own(log_decay_grad, 1));
    }
    if (l2norm) {
        add_length_gradient(chunk.of_key_head(query), chunk.own(query_grad, sizes.key_size));
        add_length_gradient(chunk.of_key_head(key), chunk.own(key_grad, sizes.key_size));
    }
}
