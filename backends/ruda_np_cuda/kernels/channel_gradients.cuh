// KDA's part of gated_delta_gradients.cu: back through the decays of channel_decays.cuh, for 16
// channels at a time. F and J are as there, with D = 1.
//
// ḡ_t adds up only the terms whose decay spans token t, so nothing has to cancel.

#include "channel_decays.cuh"

// In shared memory, for one slice of the channels.
struct ChannelSums {
    WholeStrips<SLICE> strips;
    float spanning[STRIPS][STRIPS][SLICE];  // [i][j]: what strip i adds to all ḡ of strip j
    float state_overlaps[SLICE];            // ⟨G, S⟩ of each channel
};

// What the warps show one another: queries and keys decayed from the start of their strip, and keys
// decayed to its end.
struct AtStripEdges {
    ChunkTile &queries, &arriving_keys, &leaving_keys;
};

// A warp's square of the gradients, on their way from the chunk's edges to each token.
struct ChannelGradients {
    ChannelSums& sums;
    Triangle &attention, &overlap;  // F and J
    const AtStripEdges& edges;
    int column;
    WideSquare q, k;
    StripDecays decays;
    int strip = strip_start(), own = warp_index();
    WideSquare query_grad, key_grad, log_decay_grad;

    // Gives the square of a. Called by the whole block, before `find`.
    DEVICE WideSquare share_decays() const {
        store(edges.queries, strip, (q * decays.from_start).rounded(), column);
        store(edges.arriving_keys, strip, (k * decays.from_start).rounded(), column);
        store(edges.leaving_keys, strip, (k * decays.to_end).rounded(), column);
        store_first_row(&sums.strips.decays[own][column], decays.whole);
        __syncthreads();
        return decays.from_start * sums.strips.across(0, own, column);
    }

    // From the gradients of a ⊙ Q, a ⊙ K and z ⊙ K. Called by the whole block.
    DEVICE void find(WideSquare reading, WideSquare probing, WideSquare writing) {
        from_earlier_strips(reading, probing);
        from_later_strips(writing);
        within_strip(reading * decays.from_start, probing * decays.from_start,
                     writing * decays.to_end);
        __syncthreads();

        WideSquare spanning =
            repeated_row(sums.state_overlaps + column) * sums.strips.across(0, STRIPS, column);
        UNROLL for (int other = 0; other < STRIPS; ++other) {
            if (other == own) continue;
            spanning = spanning + repeated_row(&sums.spanning[other][own][column]);
        }
        log_decay_grad = log_decay_grad + spanning;
    }

private:
    // Carries two gradients from the chunk's start to the strip's, and adds each strip on the way.
    DEVICE void from_earlier_strips(WideSquare& of_queries, WideSquare& of_keys) {
#pragma unroll 1
        for (int other = 0; other < own; ++other) {
            const WideSquare passed = sums.strips.at(other, column);
            of_queries = of_queries * passed, of_keys = of_keys * passed;
            const WideSquare terms = (of_queries * q + of_keys * k) * decays.from_start;
            const WideSquare rest = sums.strips.across(other + 1, own, column);
            store_first_row(&sums.spanning[own][other][column], column_sums(terms) * rest);

            const int row = STRIP * other;
            const Square earlier = edges.leaving_keys.transposed_square(row, column, ACROSS);
            add_square_product(of_queries, 0, attention.square(strip, row), earlier);
            add_square_product(of_keys, 0, overlap.square(strip, row), earlier);
        }
    }

    // The same from the chunk's end. The strip of the later token has counted a pair's span.
    DEVICE void from_later_strips(WideSquare& of_keys) {
        const WideSquare written = column_sums(of_keys * k * decays.to_end) *
                                   sums.strips.across(own + 1, STRIPS, column);
#pragma unroll 1
        for (int other = STRIPS - 1; other > own; --other) {
            store_first_row(&sums.spanning[own][other][column], written);
            of_keys = of_keys * sums.strips.at(other, column);

            const int row = STRIP * other;
            add_square_product(of_keys, 0, attention.transposed_square(row, strip),
                               edges.queries.transposed_square(row, column, ACROSS));
            add_square_product(of_keys, 0, overlap.transposed_square(row, strip),
                               edges.arriving_keys.transposed_square(row, column, ACROSS));
        }
    }

    // StripDecays' levels in reverse, with the gradients of the logarithms of its three products.
    DEVICE void within_strip(WideSquare of_queries, WideSquare arriving, WideSquare leaving) {
        WideSquare from_start_grad = of_queries * q + arriving * k, to_end_grad = leaving * k;
        WideSquare whole_grad, diagonal;
        diagonal.each([&](Position at, float& x) {
            x = widen(attention.item(strip + at.row, strip + at.row));
        });
        query_grad = of_queries + diagonal * k;
        key_grad = arriving + leaving + diagonal * q;

        UNROLL for (int level = LEVELS - 1; level >= 0; --level) {
            const WideSquare joined = whole_grad + by_block(level, from_start_grad, to_end_grad);
            whole_grad = whole_grad + of_siblings(level, joined);

            const WideSquare& factors = decays.to_edge[level];
            const Square of_q = across(transposed(rounded(q * factors)));
            const Square of_k = across(transposed(rounded(k * factors)));
            WideSquare dq, dk;
            const Square mask = pairs_at(level);
            add_square_product(dq, 0, masked(attention.square(strip, strip), mask), of_k);
            add_square_product(dk, 0, masked(overlap.square(strip, strip), mask), of_k);
            add_square_product(dk, 0, masked(overlap.transposed_square(strip, strip), mask), of_k);
            add_square_product(dk, 0, masked(attention.transposed_square(strip, strip), mask),
                               of_q);
            dq = dq * factors, dk = dk * factors;
            query_grad = query_grad + dq, key_grad = key_grad + dk;

            const WideSquare terms = dq * q + dk * k;
            from_start_grad = by_block(level, from_start_grad + terms, from_start_grad);
            to_end_grad = by_block(level, to_end_grad, to_end_grad + terms);
        }
        log_decay_grad = from_start_grad + whole_grad;
    }

    // All bits set for the pairs of a strip's tokens that meet at this level.
    static DEVICE Square pairs_at(int level) {
        Square mask;
        UNROLL for (int block = 0; block < 4; ++block) {
            const int i = lane_row() + 8 * (block % 2), j = lane_column() + 8 * (block / 2);
            mask.blocks[block] = 0xffffu * (meet(level, i, j) | meet(level, i, j + 1) << 16);
        }
        return mask;
    }

    static DEVICE Square masked(Square square, const Square& mask) {
        UNROLL for (int block = 0; block < 4; ++block) square.blocks[block] &= mask.blocks[block];
        return square;
    }

    // In every row.
    static DEVICE WideSquare column_sums(WideSquare square) {
        UNROLL for (int i = 0; i < 4; ++i) {
            float(&block)[4] = square.values[i / 2];
            block[i % 2] = block[i % 2 + 2] = sum_along_column(block[i % 2] + block[i % 2 + 2]);
        }
        return square;
    }
};
