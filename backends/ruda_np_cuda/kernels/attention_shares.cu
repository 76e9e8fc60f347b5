// Sums dk or dv over the shares of each group of heads. A thread takes 8 neighbours.
//
// Defined by the launcher: Half.

#include "common.cuh"

// `parts` is [B, heads, shares, tokens, columns], and `count` the elements of the total.
extern "C" __global__ void attention_sum_shares(
    const Half* parts, Index count, int heads, int shares, int tokens, int columns,
    Heads<Half> total) {
    const Index first = 8 * thread_in_grid(), size = Index(tokens) * columns;
    if (first >= count) return;
    const Index flat = first / size, place = first % size;
    Floats<8> sum = {};
    for (Index i = flat * shares; i < (flat + 1) * shares; ++i) {
        sum = sum + load<8>(parts + i * size + place);
    }
    store(total.at(flat / heads, flat % heads, place / columns) + place % columns, sum);
}
