// Conversions, vector loads and reductions, for every kernel.

#include "hardware.cuh"

#define UNROLL _Pragma("unroll")

using Index = long long;
using Bits = unsigned long long;

constexpr int WARP_SIZE = 32;

DEVICE int lane_index() { return threadIdx.x % WARP_SIZE; }
DEVICE int warp_index() { return threadIdx.x / WARP_SIZE; }
DEVICE int warp_count() { return blockDim.x / WARP_SIZE; }
DEVICE Index thread_in_grid() { return Index(blockIdx.x) * blockDim.x + threadIdx.x; }

DEVICE float infinity() { return __uint_as_float(0x7f800000); }

// Unlike fmaxf, it passes NaN on.
DEVICE float maximum(float a, float b) { return a > b || a != a ? a : b; }

// ---- Storage types -----------------------------------------------------------------------------

DEVICE float widen(float x) { return x; }

template <class Stored>
DEVICE Stored round_to(float x) {
    return Stored{static_cast<unsigned short>(round_pair<Stored>(x, 0.0f))};
}

template <>
DEVICE float round_to<float>(float x) {
    return x;
}

// N neighbours, aligned so that one instruction moves up to 16 bytes of them.
template <class Stored, int N>
struct alignas(sizeof(Stored) * N < 16 ? sizeof(Stored) * N : 16) Packed {
    Stored items[N];
};

// N values in a thread's registers. Arithmetic on them is element by element.
template <int N>
struct Floats {
    float items[N];

    DEVICE float& operator[](int i) { return items[i]; }
    DEVICE float operator[](int i) const { return items[i]; }
};

template <class Function, int N, class... Others>
DEVICE Floats<N> map(Function function, Floats<N> x, const Others&... others) {
    UNROLL for (int i = 0; i < N; ++i) x[i] = function(x[i], others[i]...);
    return x;
}

#define DEFINE_OPERATOR(op)                                                \
    template <int N>                                                       \
    DEVICE Floats<N> operator op(const Floats<N>& a, const Floats<N>& b) { \
        return map([](float x, float y) { return x op y; }, a, b);         \
    }                                                                      \
    template <int N>                                                       \
    DEVICE Floats<N> operator op(float x, const Floats<N>& b) {            \
        return map([=](float y) { return x op y; }, b);                    \
    }

DEFINE_OPERATOR(+)
DEFINE_OPERATOR(-)
DEFINE_OPERATOR(*)

template <int N>
DEVICE float sum(const Floats<N>& x) {
    float total = 0.0f;
    UNROLL for (int i = 0; i < N; ++i) total += x[i];
    return total;
}

template <int N>
DEVICE float dot(const Floats<N>& a, const Floats<N>& b) {
    return sum(a * b);
}

DEVICE float sigmoid(float x) { return __fdividef(1.0f, 1.0f + expf(-x)); }
DEVICE float softplus(float x) { return maximum(x, 0.0f) + log1pf(expf(-fabsf(x))); }

template <int N>
DEVICE Floats<N> sigmoid(const Floats<N>& x) {
    return map([](float x) { return sigmoid(x); }, x);
}

template <int N>
DEVICE Floats<N> silu(const Floats<N>& x) {
    return x * sigmoid(x);
}

template <int N>
DEVICE Floats<N> silu_slope(const Floats<N>& x) {
    const Floats<N> gate = sigmoid(x);
    return gate * (1.0f + x * (1.0f - gate));
}

template <int N, class Stored>
DEVICE Floats<N> widen(const Packed<Stored, N>& packed) {
    Floats<N> values;
    UNROLL for (int i = 0; i < N; ++i) values[i] = widen(packed.items[i]);
    return values;
}

template <int N, class Stored>
DEVICE Packed<Stored, N> load_stored(const Stored* source) {
    return *reinterpret_cast<const Packed<Stored, N>*>(source);
}

template <int N, class Stored>
DEVICE Floats<N> load(const Stored* source) {
    return widen(load_stored<N>(source));
}

template <int N, class Stored>
DEVICE void store(Stored* target, const Floats<N>& values) {
    if constexpr (sizeof(Stored) == 2 && N == 4) {  // as a struct, they may be stored one by one
        const Bits high = round_pair<Stored>(values[2], values[3]);
        *reinterpret_cast<Bits*>(target) = round_pair<Stored>(values[0], values[1]) | high << 32;
    } else {
        Packed<Stored, N> packed;
        UNROLL for (int i = 0; i < N; ++i) packed.items[i] = round_to<Stored>(values[i]);
        *reinterpret_cast<Packed<Stored, N>*>(target) = packed;
    }
}

// An array [B, H, T, D] with any strides on its first three axes, counted in elements.
template <class Stored>
struct Heads {
    Stored* data;
    Index batch_stride, head_stride, token_stride;

    DEVICE Stored* at(int batch, int head, int token) const {
        return data + batch * batch_stride + head * head_stride + token * token_stride;
    }
};

// An array [R, C] with any stride between its rows, counted in elements.
template <class Stored>
struct Rows {
    Stored* data;
    Index row_stride;

    DEVICE Stored* operator[](Index row) const { return data + row * row_stride; }
};

// Consecutive tokens of one batch row: a sequence, or one of the pieces that it is cut into.
struct Span {
    int batch, start, length;
    int sequence, first_piece;  // each numbered through the whole batch
};

// ---- Reductions. Every thread gets the result, summed in a fixed order. ------------------------

struct Add {
    DEVICE float operator()(float a, float b) const { return a + b; }
};

struct Larger {
    DEVICE float operator()(float a, float b) const { return maximum(a, b); }
};

template <class Combine>
DEVICE float warp_reduce(float value, Combine combine) {
    UNROLL for (int mask = WARP_SIZE / 2; mask > 0; mask /= 2) {
        value = combine(value, exchange(value, mask));
    }
    return value;
}

template <class Combine>
DEVICE float block_reduce(float value, Combine combine) {
    value = warp_reduce(value, combine);
    if (warp_count() == 1) return value;

    auto& by_warp = static_shared<Floats<WARP_SIZE>>();
    if (lane_index() == 0) by_warp[warp_index()] = value;
    __syncthreads();
    value = by_warp[0];
    _Pragma("unroll 1") for (int warp = 1; warp < warp_count(); ++warp) {
        value = combine(value, by_warp[warp]);
    }
    __syncthreads();  // the next reduction overwrites by_warp
    return value;
}

DEVICE float warp_sum(float value) { return warp_reduce(value, Add{}); }
DEVICE float block_sum(float value) { return block_reduce(value, Add{}); }
DEVICE float block_max(float value) { return block_reduce(value, Larger{}); }
