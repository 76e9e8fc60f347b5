// The masks of ruda_np.backend.portable.dropout, bit for bit: SplitMix64 (Steele, Lea and Flood,
// "Fast splittable pseudorandom number generators", 2014).

#include "common.cuh"

// From the counter of one position to that of the next.
constexpr Bits INCREMENT = 0x9E3779B97F4A7C15;

DEVICE Bits counter_at(Bits key, Bits position) { return key + (position + 1) * INCREMENT; }

// All of the generator but its last step.
DEVICE Bits scrambled(Bits counter) {
    const Bits bits = (counter ^ counter >> 30) * 0xBF58476D1CE4E5B9;
    return (bits ^ bits >> 27) * 0x94D049BB133111EB;
}

DEVICE Bits random_bits(Bits key, Bits position) {
    const Bits bits = scrambled(counter_at(key, position));
    return bits ^ bits >> 31;
}

// `gain` is 1/(1 − p).
struct Dropout {
    Bits seed, threshold, start;
    float gain;

    DEVICE Bits key() const { return random_bits(seed, 0); }

    // Whether x ^ x >> 31 ≥ threshold. The highest bit that differs decides, and all above it are
    // the threshold's, so what the last step shifts down to that bit is the same for every x.
    DEVICE bool keeps(Bits counter) const {
        return (scrambled(counter) ^ (threshold >> 31 ^ threshold >> 62)) >= threshold;
    }
};
