// KDA's decay for each channel of the keys (Kimi Team, arXiv 2510.26692), on squares of 16 tokens
// and 16 channels. chunks.cuh names the terms.
//
// The decay from token j to token i acts inside q_i·k_j, so it is split between the two at an edge
// that lies between them. Neither factor then exceeds 1, and the scores across an edge are a plain
// product. Within a strip, level l has the edges between sibling blocks of 2^l tokens. Between
// strips, i decays from the start of its own, j to the end of its own, and the rest are whole.
//
// All factors are running products, so nothing is divided and no gate is too steep.

#include "chunks.cuh"

constexpr int LEVELS = 4;

using WideSquare = Sums<16>;

DEVICE WideSquare filled(float value) {
    WideSquare square;
    square.each([&](Position, float& x) { x = value; });
    return square;
}

// Element by element.
DEVICE WideSquare operator*(WideSquare a, WideSquare b) {
    a.each_with(b, [](Position, float& x, float y) { x *= y; });
    return a;
}

DEVICE WideSquare operator+(WideSquare a, WideSquare b) {
    a.each_with(b, [](Position, float& x, float y) { x += y; });
    return a;
}

// Zero beyond the window.
DEVICE WideSquare load_square(Window<const float> source) {
    const auto own = source.from(lane_row(), lane_column());
    WideSquare square;
    UNROLL for (int i = 0; i < 4; ++i) {
        const int row = 8 * (i % 2), column = 8 * (i / 2);
        const auto pair = own.has(row, column) ? load<2>(own.at(row, column)) : Floats<2>{};
        UNROLL for (int j = 0; j < 2; ++j) square.values[i / 2][2 * (i % 2) + j] = pair[j];
    }
    return square;
}

DEVICE void store_square(Window<float> target, const WideSquare& square) {
    const auto own = target.from(lane_row(), lane_column());
    UNROLL for (int i = 0; i < 4; ++i) {
        const int row = 8 * (i % 2), column = 8 * (i / 2);
        const float* pair = &square.values[i / 2][2 * (i % 2)];
        if (own.has(row, column)) store(own.at(row, column), Floats<2>{pair[0], pair[1]});
    }
}

// From and to 16 floats.
DEVICE WideSquare repeated_row(const float* row) {
    WideSquare square;
    square.each([&](Position at, float& x) { x = row[at.column]; });
    return square;
}

DEVICE WideSquare repeated_column(const float* column) {
    WideSquare square;
    square.each([&](Position at, float& x) { x = column[at.row]; });
    return square;
}

DEVICE void store_first_row(float* row, WideSquare square) {
    square.each([&](Position at, float x) {
        if (at.row == 0) row[at.column] = x;
    });
}

// ---- Within a strip ----------------------------------------------------------------------------

// Whether two tokens lie in sibling blocks.
DEVICE bool meet(int level, int i, int j) { return (i ^ j) >> level == 1; }

// The rows of `later` for the second of two sibling blocks, and those of `earlier` for the first.
DEVICE WideSquare by_block(int level, WideSquare later, WideSquare earlier) {
    later.each_with(earlier, [&](Position at, float& x, float other) {
        const bool is_later = level == LEVELS - 1 ? at.side : at.row >> level & 1;
        x = is_later ? x : other;
    });
    return later;
}

// With sibling blocks swapped.
DEVICE WideSquare of_siblings(int level, const WideSquare& square) {
    WideSquare swapped;
    UNROLL for (int i = 0; i < 8; ++i) {
        const float(&own)[4] = square.values[i / 4];
        swapped.values[i / 4][i % 4] =
            level == LEVELS - 1 ? own[i % 4 ^ 2] : exchange(own[i % 4], 4 << level);
    }
    return swapped;
}

// Each level doubles the blocks over which the last three run, from one token to the strip.
struct StripDecays {
    WideSquare to_edge[LEVELS];
    WideSquare from_start;             // over the block's tokens up to this one
    WideSquare to_end = filled(1.0f);  // over those after it
    WideSquare whole;

    DEVICE explicit StripDecays(WideSquare log_decays) : whole(log_decays) {
        whole.each([](Position, float& x) { x = __expf(x); });
        from_start = whole;
        UNROLL for (int level = 0; level < LEVELS; ++level) {
            const WideSquare other = of_siblings(level, whole);
            to_edge[level] = by_block(level, from_start, to_end);
            from_start = by_block(level, from_start * other, from_start);
            to_end = by_block(level, to_end, to_end * other);
            whole = whole * other;
        }
    }
};

// ---- Between strips ----------------------------------------------------------------------------

// In shared memory: each strip's whole decay.
template <int CHANNELS>
struct alignas(16) WholeStrips {
    float decays[STRIPS][CHANNELS];

    DEVICE WideSquare at(int strip, int column) const {
        return repeated_row(&decays[strip][column]);
    }

    // Over the strips from `first` to before `stop`.
    DEVICE WideSquare across(int first, int stop, int column) const {
        WideSquare product = filled(1.0f);
        UNROLL for (int strip = 0; strip < STRIPS; ++strip) {
            if (first <= strip && strip < stop) product = product * at(strip, column);
        }
        return product;
    }
};
