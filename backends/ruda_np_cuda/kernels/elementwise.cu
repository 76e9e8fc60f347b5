// Arithmetic, casts and copies in one pass, rounded once. The result may be one of the operands.
//
// Defined by the launcher: Result, First, Second and VECTOR.

#include "places.cuh"

enum Operation { ADD, SUBTRACT, MULTIPLY };

extern "C" __global__ void combine(
    Heads<const First> a, Heads<const Second> b, Extent extent, int operation, Heads<Result> out) {
    const Place at(extent);
    if (!at.exists) return;
    const auto apply = [&](float x, float y) {
        return operation == ADD ? x + y : operation == SUBTRACT ? x - y : x * y;
    };
    store(at.in(out), map(apply, at.read(a), at.read(b)));
}

// Only a shift of −0 leaves both zeros as they are.
extern "C" __global__ void affine(
    Heads<const First> x, Extent extent, float factor, float shift, Heads<Result> out) {
    const Place at(extent);
    if (!at.exists) return;
    store(at.in(out), (shift == 0.0f ? -0.0f : shift) + factor * at.read(x));
}

template <class From, class To>
DEVICE void transfer(const From* source, To* target) {
    store(target, load<VECTOR>(source));
}

// A copy keeps every bit, those of a NaN included.
template <class Stored>
DEVICE void transfer(const Stored* source, Stored* target) {
    *reinterpret_cast<Packed<Stored, VECTOR>*>(target) = load_stored<VECTOR>(source);
}

extern "C" __global__ void convert(Heads<const First> x, Extent extent, Heads<Result> out) {
    const Place at(extent);
    if (at.exists) transfer(at.in(x), at.in(out));
}
