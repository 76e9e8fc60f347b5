// What Muon's iteration needs between its products: the first scaling, and copies for cuBLAS to
// add to. The first two kernels have a row of blocks for each matrix, of `size` elements.
//
// Defined by the launcher: Stored and VECTOR.

#include "stretches.cuh"

// Each block's part of its matrix's Σ x².
extern "C" __global__ void __launch_bounds__(THREADS) matrix_squares(
    const Stored* matrices, Index size, int length, double* terms) {
    const Stretch stretch = stretch_of(size, blockIdx.x, length);
    const double total = sum_of_squares(matrices + blockIdx.y * size, stretch);
    if (threadIdx.x == 0) terms[blockIdx.y * gridDim.x + blockIdx.x] = total;
}

// X ← X / max(‖X‖, ε), with the divisor rounded to Stored. `copies` gets the same.
extern "C" __global__ void __launch_bounds__(THREADS) normalize_matrices(
    Stored* matrices, Stored* copies, Index size, int length, const double* terms, double epsilon) {
    const double norm = root_of_sum(terms + blockIdx.y * gridDim.x, gridDim.x);
    const double floored = norm < epsilon ? epsilon : norm;
    // A power of two changes no rounding, and brings a norm beyond float32 into its range.
    const float unit = floored > 0x1p64 ? 0x1p-64f : 1.0f;
    const float divisor = widen(round_to<Stored>(float(floored * unit)));

    Stored *matrix = matrices + blockIdx.y * size, *copy = copies + blockIdx.y * size;
    stretch_of(size, blockIdx.x, length).for_each_place(are_aligned(matrix, copy), [&](auto place) {
        const Vector x = map([&](float x) { return unit * x / divisor; }, place.read(matrix));
        place.write(matrix, x);
        place.write(copy, x);
    });
}

// The first blocks copy the Gram matrices, and the others X.
extern "C" __global__ void __launch_bounds__(THREADS) copy_addends(
    const Stored* grams, Stored* factors, Index gram_size, const Stored* matrices, Stored* copies,
    Index size) {
    const Index beyond = blockIdx.x - (gram_size + STRETCH - 1) / STRETCH;
    const Stored* source = beyond < 0 ? grams : matrices;
    Stored* target = beyond < 0 ? factors : copies;
    const Stretch stretch =
        beyond < 0 ? stretch_of(gram_size, blockIdx.x) : stretch_of(size, beyond);
    stretch.for_each_place(are_aligned(source, target), [&](auto place) {
        place.write(target, place.read(source));
    });
}
