// A long sequence is cut into stretches, which blocks walk at the same time. A stretch maps its
// incoming state by S′ = TS + B, and the state's gradient by G = TᵀG′ + E. So a first walk finds
// the transition T and the summary B or E, a fold carries the state from stretch to stretch, and
// then each stretch is scanned from its true state. A sequence that is not cut is one stretch.

#include "scans.cuh"

constexpr int FORWARD = 1, BACKWARD = -1;

struct Stretch {
    int number;
    Span own, whole;

    DEVICE Stretch(const Span* stretches, const Span* sequences, int number)
        : number(number), own(stretches[number]), whole(sequences[own.sequence]) {}

    // Whether it is the first, or the last, of its sequence when going in that direction.
    DEVICE bool opens(int direction) const {
        return direction == FORWARD ? own.start == whole.start
                                    : own.start + own.length == whole.start + whole.length;
    }
    DEVICE bool closes(int direction) const { return opens(-direction); }
};
