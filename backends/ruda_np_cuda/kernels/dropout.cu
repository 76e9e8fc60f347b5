// y = x·mask/(1 − p). A thread takes VECTOR neighbours.
//
// Defined by the launcher: Stored and VECTOR.

#include "dropout.cuh"

// Element (r, c) has the position dropout.start + r·pitch + c.
extern "C" __global__ void drop(
    Rows<const Stored> x, Index rows, Index width, Index pitch, Dropout dropout, Stored* y) {
    const Index first = thread_in_grid() * VECTOR, row = first / width, column = first % width;
    if (row >= rows) return;
    Floats<VECTOR> values = load<VECTOR>(x[row] + column);
    const Bits counter = counter_at(dropout.key(), dropout.start + Bits(row) * pitch + column);
    UNROLL for (int i = 0; i < VECTOR; ++i) {
        values[i] = dropout.keeps(counter + i * INCREMENT) ? values[i] * dropout.gain : 0.0f;
    }
    store(y + first, values);
}
