// Queries and keys on their way into and out of the scans. A warp takes one row.
//
// Defined by the launcher: Stored, and Term, the type of a gradient's terms.

#include "scans.cuh"
#include "rows.cuh"

// The row of an array [B, H, T, K] that this warp takes.
struct Place {
    int batch, token, head;

    DEVICE Place(int heads, int tokens) {
        const Index row = thread_in_grid() / WARP_SIZE;
        head = row % heads, token = row / heads % tokens, batch = row / heads / tokens;
    }
};

// y = ρx
extern "C" __global__ void keys_normalize(
    Heads<const Stored> x, int batches, int heads, int tokens, int size, Heads<Stored> y) {
    const Place at(heads, tokens);
    if (at.batch >= batches) return;
    const Team warp{lane_index(), WARP_SIZE, size};
    const Row row = warp.load_row(x.at(at.batch, at.head, at.token));
    const float rho = inverse_length(warp_sum(dot(row, row)));
    warp.store_row(y.at(at.batch, at.head, at.token), rho * row);
}

// ȳ is the sum of `count` consecutive heads of `terms`. x̄ = ρ(ȳ − (y·ȳ)y), or ȳ without l2norm.
extern "C" __global__ void keys_gather(
    Heads<const Stored> x, Heads<const Term> terms, int count, bool l2norm, int batches, int heads,
    int tokens, int size, Heads<Stored> grad) {
    const Place at(heads, tokens);
    if (at.batch >= batches) return;
    const Team warp{lane_index(), WARP_SIZE, size};
    Row total = {};
    for (int term = 0; term < count; ++term) {
        total = total + warp.load_row(terms.at(at.batch, at.head * count + term, at.token));
    }
    if (l2norm) {
        const Row row = warp.load_row(x.at(at.batch, at.head, at.token));
        const float rho = inverse_length(warp_sum(dot(row, row)));
        const Row unit = rho * row;
        total = rho * (total - warp_sum(dot(unit, total)) * unit);
    }
    warp.store_row(grad.at(at.batch, at.head, at.token), total);
}
