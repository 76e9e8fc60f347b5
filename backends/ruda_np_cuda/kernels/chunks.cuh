// Linear attention in chunks: its terms, and where its kernels leave them for one another.
//
// Within a chunk Q, K and V have one token a row, S is the incoming state, and a vector times a
// matrix scales its rows. σ and κ are factors on the queries and keys, such as inverse lengths.
//
//   c_i = g_1 + … + g_i      a_i = exp(c_i)      z_i = exp(c_C − c_i)
//   D_ij = exp(c_i − c_j) for i ≥ j, else 0      A = (σQ)(κK)ᵀ ⊙ D
//   O = σa·QS + AN      S′ = a_C·S + Kᵀ(κz·N)
//
// In Mamba (Dao and Gu, arXiv 2405.21060) N = V. The gated delta rule (Yang et al., arXiv
// 2412.06464) corrects the values by what the state already holds:
//
//   P = strictly lower part of (κK)(κK)ᵀ ⊙ D      M = (I + βP)⁻¹      N = Mβ(V − κa·KS)
//
// In KDA each channel of the keys has its own g. Then a and z scale Q and K element by element, a_C
// scales the rows of S, and D moves into the products: see channel_decays.cuh. The kernels take
// those as given, and find g = 0 in the Gates.
//
// Rows beyond the end of a sequence are zero, with β = g = 0.

#include "scans.cuh"
#include "tiles.cuh"

constexpr int CHUNK = 64;
constexpr int SLICE = 64;  // keys and values are worked on in slices of this many columns
constexpr int THREADS = 128;  // a warp for each strip of a chunk or slice
constexpr int STRIPS = CHUNK / STRIP;

using ChunkTile = Tile<CHUNK, CHUNK>;

// c, in two parts so that differences keep their digits after a very negative g. The coarse part
// is in sixteenths, whose sums are exact.
struct LogDecays {
    float coarse[CHUNK], fine[CHUNK];

    // Called by one warp. g(i) gives the log decay of row i.
    template <class LogDecay>
    DEVICE void accumulate(LogDecay g) {
        const int first = 2 * lane_index();
        // −10⁴ erases the state like −∞, but has no ∞ − ∞.
        const Floats<2> own = map([](float x) { return x < -1e4f ? -1e4f : x; },
                                  Floats<2>{g(first), g(first + 1)});
        const Floats<2> steps = map([](float x) { return rintf(16.0f * x) / 16.0f; }, own);
        store(coarse + first, running_sums(steps));
        store(fine + first, running_sums(own - steps));
    }

    DEVICE float cumulative(int i) const { return __expf(coarse[i] + fine[i]); }  // a_i
    DEVICE float remaining(int i) const { return mask(CHUNK - 1, i); }            // z_i
    DEVICE float total() const { return cumulative(CHUNK - 1); }                  // a_C

    // D_ij, for i ≥ j only: the rest may overflow.
    DEVICE float mask(int i, int j) const {
        return __expf((coarse[i] - coarse[j]) + (fine[i] - fine[j]));
    }

private:
    // Over the pairs of all lanes.
    static DEVICE Floats<2> running_sums(Floats<2> pair) {
        float before = 0.0f, total = sum(pair);
        UNROLL for (int mask = 1; mask < WARP_SIZE; mask *= 2) {
            const float other = exchange(total, mask);
            if (lane_index() & mask) before += other;
            total += other;
        }
        return {before + pair[0], before + sum(pair)};
    }
};

struct alignas(16) Gates {
    float reading[CHUNK];       // σa
    float probing[CHUNK];       // κa
    float writing[CHUNK];       // κz
    float query_factor[CHUNK];  // σ
    float key_factor[CHUNK];    // κ
    float beta[CHUNK];
    LogDecays log_decays;

    // The first three, from the rest.
    DEVICE void complete(int i) {
        reading[i] = query_factor[i] * log_decays.cumulative(i);
        probing[i] = key_factor[i] * log_decays.cumulative(i);
        writing[i] = key_factor[i] * log_decays.remaining(i);
    }

    // By the whole block.
    DEVICE void copy_to(Gates& target) const {
        static_assert(sizeof(Gates) == THREADS * sizeof(Floats<4>));
        const int first = 4 * threadIdx.x;
        store(reinterpret_cast<float*>(&target) + first,
              load<4>(reinterpret_cast<const float*>(this) + first));
    }
};

// A lower triangular [CHUNK, CHUNK] matrix, as the 8×8 blocks of its squares. The layout is the
// same in global and in shared memory, where its blocks need no padding.
struct alignas(16) Triangle {
    Half blocks[1 + 2 + 3 + 4][4][64];

    static DEVICE int place(int row, int column) {
        return row / 16 * (row / 16 + 1) / 2 + column / 16;
    }

    DEVICE Half& item(int i, int j) {
        return blocks[place(i, j)][i / 8 % 2 + j / 8 % 2 * 2][i % 8 * 8 + j % 8];
    }

    DEVICE void put(int row, int column, const Square& square) {
        UNROLL for (int i = 0; i < 4; ++i) {
            store_pair(&blocks[place(row, column)][i][2 * lane_index()], square.blocks[i]);
        }
    }

    DEVICE void put(int row, int column, const Sums<16>& square) {
        put(row, column, rounded(square));
    }

    // What this lane has put there.
    DEVICE Sums<16> get(int row, int column) const {
        Operand<16> own;
        UNROLL for (int i = 0; i < 4; ++i) {
            const Half* pair = &blocks[place(row, column)][i][2 * lane_index()];
            own.squares[0].blocks[i] = *reinterpret_cast<const unsigned*>(pair);
        }
        return widen(own);
    }

    // The rest is as a Tile's.
    DEVICE const Half* lane_address(int row, int column, Order order) const {
        const int block = lane_index() / 8, across = block / 2 + 2 * (block % 2);
        return &blocks[place(row, column)][order == DOWN ? block : across][8 * (lane_index() % 8)];
    }

    DEVICE Square square(int row, int column, Order order = DOWN) const {
        Square square;
        load_blocks(square.blocks, lane_address(row, column, order));
        return square;
    }

    DEVICE Square transposed_square(int row, int column, Order order = DOWN) const {
        Square square;
        load_transposed_blocks(square.blocks, lane_address(row, column, Order(!order)));
        return square;
    }
};

// sums += left·right
DEVICE void add_product(Sums<CHUNK>& sums, const Operand<CHUNK>& left, const Triangle& right) {
    UNROLL for (int k = 0; k < CHUNK / 16; ++k) {
        UNROLL for (int n = 0; n <= k; ++n) {
            const Square square = right.transposed_square(16 * k, 16 * n, ACROSS);
            add_square_product(sums, n, left.squares[k], square);
        }
    }
}

// sums += left·rightᵀ
DEVICE void add_product_with_transpose(Sums<CHUNK>& sums, const Operand<CHUNK>& left,
                                       const Triangle& right) {
    UNROLL for (int k = 0; k < CHUNK / 16; ++k) {
        UNROLL for (int n = k; n < CHUNK / 16; ++n) {
            add_square_product(sums, n, left.squares[k], right.square(16 * n, 16 * k, ACROSS));
        }
    }
}

// All threads of the block start to copy an object.
template <class Object>
DEVICE void fetch_whole(Object& target, const Object& source) {
    UNROLL for (int first = 0; first < int(sizeof(Object)); first += 16 * THREADS) {
        if (const int byte = first + 16 * threadIdx.x; byte < int(sizeof(Object))) {
            start_copy(reinterpret_cast<char*>(&target) + byte,
                       reinterpret_cast<const char*>(&source) + byte, true);
        }
    }
}

// The same for the slices of a chunk's queries or keys.
template <int SLICES>
DEVICE void fetch_slices(ChunkTile (&target)[SLICES], Window<const Half> source) {
    UNROLL for (int i = 0; i < SLICES; ++i) {
        target[i].template fetch<THREADS>(source.from(0, i * SLICE));
    }
}

// One head's tokens of a chunk.
template <class Stored>
DEVICE Window<Stored> window(Heads<Stored> array, Span chunk, int head, int columns) {
    Stored* first = array.at(recomputed(chunk.batch), recomputed(head), chunk.start);
    return {first, recomputed(array.token_stride), chunk.length, columns};
}

DEVICE int padded(int size) { return (size + SLICE - 1) / SLICE * SLICE; }

// Arrays passed between kernels have one entry for each chunk and value head.
struct Entry {
    Index index;
    int padded_keys, padded_values;

    DEVICE Entry(Sizes sizes, int chunk, int head)
        : index(Index(recomputed(chunk)) * sizes.value_heads + head),
          padded_keys(padded(sizes.key_size)),
          padded_values(padded(sizes.value_size)) {}

    // Nᵀ or Eᵀ: [V, CHUNK]
    template <class Stored>
    DEVICE Blocked<Stored> tokens(Stored* array) const {
        return {array + index * padded_values * CHUNK, CHUNK};
    }

    // Sᵀ or Gᵀ: [V, K]
    template <class Stored>
    DEVICE Blocked<Stored> state(Stored* array) const {
        return {array + index * padded_values * padded_keys, padded_keys};
    }
};
