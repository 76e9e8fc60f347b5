// Carries the state, or its gradient, from stretch to stretch, in float32. One block for each
// stretch that opens a sequence, value head and 8 columns of the state; a thread takes a row.
//
// Defined by the launcher: KEYS, the padded key size, and CORRECTS as for chunk_scan.cu.

#include "chunk_stretches.cuh"

constexpr int COLUMNS = 8;
constexpr int EARLY = KEYS < 128 ? KEYS : 128;

// `carried` [stretches, H, KEYS, columns] has for each stretch the summary of the one before it,
// and gets its incoming state. `transitions` has T and Tᵀ, or without CORRECTS the one decay.
extern "C" __global__ void __launch_bounds__(KEYS, 1) chunk_fold(
    const Span* stretches, const Span* sequences, int heads, int direction,
    const float* transitions, float* carried) {
    // Steps use the two in turn, so that one barrier a step is enough.
    auto& states = static_shared<Packed<float, COLUMNS>[2][KEYS]>();
    const int head = blockIdx.x % heads, row = threadIdx.x;
    Stretch stretch(stretches, sequences, blockIdx.x / heads);
    if (!stretch.opens(direction) || stretch.closes(direction)) return;

    const auto entry = [&](int number) { return Index(number) * heads + head; };
    const auto own_row = [&](int number) {
        return carried + ((entry(number) * KEYS + row) * gridDim.y + blockIdx.y) * COLUMNS;
    };
    Floats<COLUMNS> state = load<COLUMNS>(own_row(stretch.number + direction));
    for (int number = stretch.number + direction;
         !Stretch(stretches, sequences, number).closes(direction); number += direction) {
        Floats<COLUMNS> next = load<COLUMNS>(own_row(number + direction));
        if constexpr (CORRECTS) {
            // Of the two, the one in which the factors of neighbouring rows are neighbours.
            const Index matrix = 2 * entry(number) + (direction == FORWARD);
            const float* source = transitions + matrix * KEYS * KEYS + row;
            Floats<EARLY> early;  // loaded before the barrier, and so all at once
            UNROLL for (int k = 0; k < EARLY; ++k) early[k] = source[k * KEYS];
            store(states[number % 2][row].items, state);
            __syncthreads();
            UNROLL for (int k = 0; k < KEYS; ++k) {
                const float factor = k < EARLY ? early[k] : source[k * KEYS];
                next = next + factor * load<COLUMNS>(states[number % 2][k].items);
            }
        } else {
            next = next + transitions[entry(number)] * state;
        }
        store(own_row(number + direction), state = next);
    }
}
