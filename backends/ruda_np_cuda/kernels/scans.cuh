// What the kernels of the gated delta rule and of Mamba-3 share.

#include "common.cuh"

// Value head j reads key head j / group.
struct Sizes {
    int value_heads, group, key_size, value_size;

    DEVICE int key_head(int value_head) const { return value_head / group; }

    // Where a [K, V] state starts in an array [N, value_heads, K, V].
    DEVICE Index state_offset(int n, int value_head) const {
        return (Index(n) * value_heads + value_head) * key_size * value_size;
    }
};

// ρ = (Σx² + ε)^−½ for queries and keys.
DEVICE float inverse_length(float sum_of_squares) { return rsqrtf(sum_of_squares + 1e-6f); }
