// A row that a team of threads keeps in registers.
//
// Defined by the launcher: ITEMS, which each thread keeps, and VECTOR, the neighbours among them
// that move together.

#include "common.cuh"

using Row = Floats<ITEMS>;

struct Team {
    int member, members, width;

    DEVICE int column(int item) const {
        return (item / VECTOR * members + member) * VECTOR + item % VECTOR;
    }

    // Zeros beyond the end of the row.
    template <class Element>
    DEVICE Row load_row(const Element* source) const {
        Row row = {};
        UNROLL for (int first = 0; first < ITEMS; first += VECTOR) {
            if (column(first) >= width) continue;
            const auto vector = load<VECTOR>(source + column(first));
            UNROLL for (int i = 0; i < VECTOR; ++i) row[first + i] = vector[i];
        }
        return row;
    }

    template <class Element>
    DEVICE void store_row(Element* target, const Row& row) const {
        UNROLL for (int first = 0; first < ITEMS; first += VECTOR) {
            Floats<VECTOR> vector;
            UNROLL for (int i = 0; i < VECTOR; ++i) vector[i] = row[first + i];
            if (column(first) < width) store(target + column(first), vector);
        }
    }

    // row − level, still with zeros beyond the end.
    DEVICE Row lowered(Row row, float level) const {
        UNROLL for (int i = 0; i < ITEMS; ++i) row[i] = column(i) < width ? row[i] - level : 0.0f;
        return row;
    }
};
