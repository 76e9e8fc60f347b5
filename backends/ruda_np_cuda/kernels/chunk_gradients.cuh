// What the last stages of chunked backward share. One block for each chunk and value head; a warp
// takes 16 tokens.
//
// g_t is part of a_i for i ≥ t, of z_j for j < t, of D_ij for j < t ≤ i, and of a_C. With Γ the
// strictly lower part of D̄ ⊙ D:
//
//   ḡ_t = Σ_{i≥t} ā_i·a_i + Σ_{j<t} z̄_j·z_j + Σ_{j<t≤i} Γ_ij + a_C⟨G, S⟩
//
// Written so, no term is added only to be cancelled, and ḡ keeps its digits under strong decay.

#include "chunks.cuh"

// Waits until the tiles are free, runs `start_copies`, and waits until they are filled.
template <class Start>
DEVICE void refill(Start start_copies) {
    __syncthreads();
    start_copies();
    finish_copies();
    __syncthreads();
}

// The square of a strip from column 16·place on.
DEVICE Sums<16> square_of(const Sums<CHUNK>& strip, int place) {
    Sums<16> square;
    UNROLL for (int i = 0; i < 8; ++i) {
        square.values[i / 4][i % 4] = strip.values[2 * place + i / 4][i % 4];
    }
    return square;
}

// Calls visit(position, item) for this lane's items of 16 rows of a tile, and with each its value
// in each of the `strips`.
template <class Visit, class... Strips>
DEVICE void each_item(const ChunkTile& tile, int row, Visit visit, Strips&... strips) {
    UNROLL for (int place = 0; place < SLICE / 16; ++place) {
        const auto items = widen(tile.square(row, 16 * place));
        UNROLL for (int i = 0; i < 8; ++i) {
            const int side = i / 2 % 2, column = 16 * place + 8 * (i / 4) + lane_column() + i % 2;
            visit(Position{side, lane_row() + 8 * side, column}, items.values[i / 4][i % 4],
                  strips.values[2 * place + i / 4][i % 4]...);
        }
    }
}

// This lane's part of Σ a ⊙ b over 16 rows.
DEVICE float strip_overlap(const ChunkTile& a, const ChunkTile& b, int row) {
    Sums<16> products;
    UNROLL for (int column = 0; column < SLICE; column += 16) {
        add_square_product(products, 0, a.square(row, column), b.square(row, column, ACROSS));
    }
    float trace = 0.0f;
    products.each([&](Position at, float x) { trace += at.row == at.column ? x : 0.0f; });
    return trace;
}

// sums += left·(16 rows of right)
DEVICE void add_rows(Sums<SLICE>& sums, const Square& left, const ChunkTile& right, int row) {
    UNROLL for (int n = 0; n < SLICE / 16; ++n) {
        add_square_product(sums, n, left, right.transposed_square(row, 16 * n, ACROSS));
    }
}

// This warp's strip of left·right, and of leftᵀ·right, is added to the sums.
DEVICE void add_lower_product(Sums<SLICE>& sums, const Triangle& left, const ChunkTile& right) {
    for (int j = 0; j <= strip_start(); j += STRIP) {
        add_rows(sums, left.square(strip_start(), j), right, j);
    }
}

DEVICE void add_upper_product(Sums<SLICE>& sums, const Triangle& left, const ChunkTile& right) {
    for (int i = strip_start(); i < CHUNK; i += STRIP) {
        add_rows(sums, left.transposed_square(i, strip_start()), right, i);
    }
}

// The sums down the columns of a lower triangular matrix, in a part for each strip.
struct ColumnSums {
    float parts[STRIPS][CHUNK];

    DEVICE void put(int column, const Sums<16>& square) {
        UNROLL for (int i = 0; i < 4; ++i) {
            const float(&block)[4] = square.values[i / 2];
            const float sum = sum_along_column(block[i % 2] + block[i % 2 + 2]);
            const int j = column + 8 * (i / 2) + lane_column() + i % 2;
            if (lane_row() == 0) parts[warp_index()][j] = sum;
        }
    }

    DEVICE float operator[](int column) const {
        float sum = 0.0f;
        for (int warp = column / STRIP; warp < STRIPS; ++warp) sum += parts[warp][column];
        return sum;
    }
};

// A lane's parts of the terms of ḡ, for its two tokens.
struct DecayTerms {
    float later[2] = {};    // counts in ḡ_t for t up to this token
    float earlier[2] = {};  // counts in ḡ_t for t after this token
    float state_overlap = 0.0f;
};

struct DecaySums {
    ColumnSums gamma;
    float later[CHUNK], earlier[CHUNK];

    // Σ_{j<t≤i} Γ_ij = Σ_{i≥t} (rowsum(Γ) − colsum(Γ))_i
    DEVICE void add_gamma(DecayTerms& terms, int column, Sums<16> square) {
        square.each([&](Position at, float term) { terms.later[at.side] += term; });
        gamma.put(column, square);
    }

    // ḡ_t for t = threadIdx.x. Called by the whole block, and has a barrier.
    DEVICE float gradient(const DecayTerms& terms, const Gates& gates) {
        UNROLL for (int side = 0; side < 2; ++side) {
            const int i = strip_start() + lane_row() + 8 * side;
            const float of_later = sum_along_row(terms.later[side]);
            const float of_earlier = sum_along_row(terms.earlier[side]);
            if (lane_column() == 0) later[i] = of_later - gamma[i], earlier[i] = of_earlier;
        }
        float grad = gates.log_decays.total() * block_sum(terms.state_overlap);
        const int t = threadIdx.x;
        if (t >= CHUNK) return 0.0f;
        for (int i = 0; i < CHUNK; ++i) grad += i < t ? earlier[i] : later[i];
        return grad;
    }
};
