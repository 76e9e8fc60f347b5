// Mamba-3 as the linear attention of chunks.cuh. A token has RANK consecutive rows, with the decay
// on the first. κ is the weight that a token lasts with, and β the one that it has at its own step.
//
// The entries of queries, keys and the state are in the order that makes each rotated pair
// neighbours, whatever the pairing of the inputs.
//
// Defined by the launcher: RANK, a power of two up to 8.

#include "scans.cuh"

// The chunk and head of a block.
struct Share {
    Span rows;
    int head;

    DEVICE Share(const Span* chunks, int heads)
        : rows(chunks[blockIdx.x / heads]), head(blockIdx.x % heads) {}

    DEVICE int tokens() const { return rows.length / RANK; }

    // In an array [B, H, L, …]
    template <class Stored>
    DEVICE Stored* token(Heads<Stored> array, int t) const {
        return array.at(rows.batch, head, rows.start / RANK + t);
    }

    // In an array [B, H, L·RANK, …]
    template <class Stored>
    DEVICE Stored* row(Heads<Stored> array, int t, int rank) const {
        return array.at(rows.batch, head, rows.start + t * RANK + rank);
    }
};

// Of row j for row i, which is of the same token or of a later one.
template <class Gates>
DEVICE float weight_of(const Gates& gates, int i, int j) {
    return i / RANK == j / RANK ? gates.beta[j] : gates.key_factor[j];
}
