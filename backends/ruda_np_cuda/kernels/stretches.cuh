// How the optimizers' kernels walk flat arrays of any length and alignment: a block takes one
// stretch, and its threads take VECTOR neighbours at a time.

#include "common.cuh"

constexpr int THREADS = 256;
constexpr int STRETCH = 8192;

using Vector = Floats<VECTOR>;

// A thread's neighbours, which move at once. A write to a null array is passed over.
struct WholePlace {
    Index number;  // counted in vectors

    template <class Element>
    DEVICE Vector read(const Element* array) const {
        return load<VECTOR>(array + number * VECTOR);
    }

    // The compiler splits a store unless it indexes an array of vectors, or follows a load there.
    template <class Element>
    DEVICE void write(Element* array, const Vector& values) const {
        Packed<Element, VECTOR> packed;
        UNROLL for (int i = 0; i < VECTOR; ++i) packed.items[i] = round_to<Element>(values[i]);
        if (array) reinterpret_cast<Packed<Element, VECTOR>*>(array)[number] = packed;
    }
};

// The same, one by one. Those beyond `count` read as zeros.
struct RaggedPlace {
    Index first;
    int count;

    template <class Element>
    DEVICE Vector read(const Element* array) const {
        Vector values;
        UNROLL for (int i = 0; i < VECTOR; ++i) {
            values[i] = i < count ? widen(array[first + i]) : 0.0f;
        }
        return values;
    }

    template <class Element>
    DEVICE void write(Element* array, const Vector& values) const {
        UNROLL for (int i = 0; i < VECTOR; ++i) {
            if (array && i < count) array[first + i] = round_to<Element>(values[i]);
        }
    }
};

template <class... Elements>
DEVICE bool are_aligned(const Elements*... arrays) {
    return (... && (reinterpret_cast<Bits>(arrays) % alignof(Packed<Elements, VECTOR>) == 0));
}

struct Stretch {
    Index start;  // a multiple of VECTOR
    int length;

    // A thread gets the same elements in the same order, aligned or not, so no sum depends on it.
    template <class Visit>
    DEVICE void for_each_place(bool is_aligned, Visit visit) const {
        const int whole = is_aligned ? length / VECTOR : 0;
        int number = threadIdx.x;
        for (; number < whole; number += THREADS) visit(WholePlace{start / VECTOR + number});
        for (int offset = number * VECTOR; offset < length; offset += THREADS * VECTOR) {
            visit(RaggedPlace{start + offset, length - offset});
        }
    }
};

DEVICE Stretch stretch_of(Index size, Index number, int length = STRETCH) {
    return {number * length, int(min(size - number * length, Index(length)))};
}

// ---- Reductions in double precision, where no square of a float overflows or vanishes ----------

DEVICE double exchange_double(double value, int mask) {
    union {
        double whole;
        float halves[2];
    } bits{value};
    UNROLL for (int i = 0; i < 2; ++i) bits.halves[i] = exchange(bits.halves[i], mask);
    return bits.whole;
}

// Each Combine has shared memory of its own, so a kernel may reduce only once with it.
template <class Combine>
struct ByWarp {
    double values[THREADS / WARP_SIZE];
};

template <class Combine>
DEVICE double reduce_doubles(double value, Combine combine) {
    UNROLL for (int mask = WARP_SIZE / 2; mask > 0; mask /= 2) {
        value = combine(value, exchange_double(value, mask));
    }
    auto& by_warp = static_shared<ByWarp<Combine>>().values;
    if (lane_index() == 0) by_warp[warp_index()] = value;
    __syncthreads();
    value = by_warp[0];
    UNROLL for (int warp = 1; warp < THREADS / WARP_SIZE; ++warp) {
        value = combine(value, by_warp[warp]);
    }
    return value;
}

DEVICE double sum_doubles(double value) {
    return reduce_doubles(value, [](double a, double b) { return a + b; });
}

// Σ x² over the stretch, for every thread.
template <class Element>
DEVICE double sum_of_squares(const Element* array, Stretch stretch) {
    double total = 0.0;
    stretch.for_each_place(are_aligned(array), [&](auto place) {
        const Vector x = place.read(array);
        UNROLL for (int i = 0; i < VECTOR; ++i) total += double(x[i]) * x[i];
    });
    return sum_doubles(total);
}

// √Σ terms, for every thread.
DEVICE double root_of_sum(const double* terms, Index count) {
    double total = 0.0;
    for (Index i = threadIdx.x; i < count; i += THREADS) total += terms[i];
    return sqrt(sum_doubles(total));
}
