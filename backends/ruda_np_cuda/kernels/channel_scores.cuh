// KDA's part of gated_delta_prepare.cu: the decayed QKᵀ and KKᵀ, and the decayed queries and keys
// that the walks take. channel_decays.cuh says how the decays are split.

#include "channel_decays.cuh"

// A chunk's log decays, and where its results go. All but `totals` are [token, channel].
struct Channels {
    Window<const float> log_decays;
    Window<Half> reading, probing, writing;  // a ⊙ Q, a ⊙ K and z ⊙ K
    float* totals;                           // a_C
};

// This warp's strips of the two, by squares leftwards from the diagonal.
struct ChannelScores {
    WideSquare attention[STRIPS], overlap[STRIPS];

    // Called by the whole block. It overwrites the keys, and leaves the queries free.
    template <int SLICES, int CHANNELS>
    DEVICE void find(const ChunkTile (&queries)[SLICES], ChunkTile (&keys)[SLICES],
                     WholeStrips<CHANNELS>& strips, const Channels& channels) {
        const int strip = strip_start(), own = warp_index();
        WideSquare log_decays = load_square(channels.log_decays.from(strip, 0));
#pragma unroll 1
        for (int column = 0; column < CHANNELS; column += 16) {
            const StripDecays decays(log_decays);
            log_decays = load_square(channels.log_decays.from(strip, column + 16));
            ChunkTile& tile = keys[column / SLICE];
            const int place = column % SLICE;
            const Square query = queries[column / SLICE].square(strip, place);
            const Square key = tile.square(strip, place);
            add_within_strip(query, key, decays);

            const WideSquare leaving = widen(key) * decays.to_end;
            store(tile, strip, leaving.rounded(), place);
            store_first_row(&strips.decays[own][column], decays.whole);
            __syncthreads();

            WideSquare q = widen(query) * decays.from_start, k = widen(key) * decays.from_start;
            UNROLL for (int back = 1; back < STRIPS; ++back) {
                if (back > own) break;
                const Square earlier = tile.square(strip - STRIP * back, place, ACROSS);
                add_square_product(attention[back], 0, rounded(q), earlier);
                add_square_product(overlap[back], 0, rounded(k), earlier);
                const WideSquare passed = strips.at(own - back, column);
                q = q * passed, k = k * passed;
            }
            const WideSquare rest = strips.across(own + 1, STRIPS, column);
            store(channels.reading.from(strip, column), q.rounded());
            store(channels.probing.from(strip, column), k.rounded());
            store(channels.writing.from(strip, column), (leaving * rest).rounded());
            if (own == 0) store_first_row(channels.totals + column, decays.whole * rest);
        }
    }

private:
    // Above the diagonal it leaves numbers that mean nothing.
    DEVICE void add_within_strip(const Square& query, const Square& key,
                                 const StripDecays& decays) {
        add_where(attention[0], query, key, [](int i, int j) { return i == j; });
        UNROLL for (int level = 0; level < LEVELS; ++level) {
            const Square q = rounded(widen(query) * decays.to_edge[level]);
            const Square k = rounded(widen(key) * decays.to_edge[level]);
            const auto is_served = [&](int i, int j) { return meet(level, i, j); };
            add_where(attention[0], q, k, is_served);
            add_where(overlap[0], k, k, is_served);
        }
    }

    // sums += left·rightᵀ, at the rows and columns that are chosen.
    template <class Choice>
    static DEVICE void add_where(WideSquare& sums, const Square& left, const Square& right,
                                 Choice is_chosen) {
        WideSquare product;
        add_square_product(product, 0, left, across(right));
        sums.each_with(product, [&](Position at, float& sum, float term) {
            if (is_chosen(at.row, at.column)) sum += term;
        });
    }
};
