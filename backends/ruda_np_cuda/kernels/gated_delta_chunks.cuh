// The chunked gated delta rule: its terms, and where its kernels leave them for one another.
//
// Within a chunk Q, K and V have one token a row, S is the incoming state, s the query scale, and
// a vector times a matrix scales its rows.
//
//   c_i = g_1 + … + g_i      a_i = exp(c_i)      z_i = exp(c_C − c_i)
//   D_ij = exp(c_i − c_j) for i ≥ j, else 0
//   L = strictly lower part of β(KKᵀ ⊙ D)      M = (I + L)⁻¹      A = s·QKᵀ ⊙ D
//   N = Mβ(V − a·KS)      O = s·a·QS + AN      S′ = a_C·S + Kᵀ(zN)
//
// Rows beyond the end of a sequence are zero, with β = g = 0.

#include "gated_delta.cuh"
#include "tiles.cuh"

constexpr int CHUNK = 64;
constexpr int SLICE = 64;  // keys and values are worked on in slices of this many columns
constexpr int THREADS = 128;  // a warp for each strip of a chunk or slice

using ChunkTile = Tile<CHUNK, CHUNK>;

struct alignas(16) Gates {
    float from_start[CHUNK];  // a
    float to_end[CHUNK];      // z
    float beta[CHUNK];

    DEVICE float across() const { return from_start[CHUNK - 1]; }  // a_C
};

// c, in double precision so that differences keep their digits after a very negative g.
struct LogDecays {
    double cumulative[CHUNK];
    float own[CHUNK];

    // Called by the whole block, and ends with a barrier.
    DEVICE void accumulate(Heads<const float> log_decay, Span chunk, int head) {
        const int token = threadIdx.x;
        if (token < CHUNK) {
            const bool present = token < chunk.length;
            const float g = present ? *log_decay.at(chunk.batch, head, chunk.start + token) : 0.0f;
            own[token] = g < -1e4f ? -1e4f : g;  // erases the state like −∞, but has no ∞ − ∞
        }
        __syncthreads();
        if (token < CHUNK) {
            double sum = 0.0;
            for (int earlier = 0; earlier <= token; ++earlier) sum += own[earlier];
            cumulative[token] = sum;
        }
        __syncthreads();
    }

    DEVICE float from_start(int i) const { return __expf(float(cumulative[i])); }

    // D_ij, for i ≥ j only: the rest may overflow.
    DEVICE float between(int i, int j) const {
        return __expf(float(cumulative[i] - cumulative[j]));
    }
};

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

    // M or A: [CHUNK, CHUNK]
    template <class Stored>
    DEVICE Blocked<Stored> pairs(Stored* array) const {
        return {array + index * CHUNK * CHUNK, CHUNK};
    }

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
