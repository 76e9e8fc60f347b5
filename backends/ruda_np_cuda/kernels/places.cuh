// Arrays of one shape under any strides, a vector of neighbours for each thread.
//
// Defined by the launcher: VECTOR.

#include "common.cuh"

using Vector = Floats<VECTOR>;

// The shape, with all the axes merged that can be: three strided ones, and then a row of vectors.
struct Extent {
    int count, second, third, vectors;
};

struct Place {
    bool exists;
    unsigned first = 0, second = 0, third = 0, vector = thread_in_grid();

    DEVICE Place(Extent extent) : exists(thread_in_grid() < extent.count) {
        if (extent.vectors == extent.count) return;  // most arrays are one row, and divide nothing
        third = vector / extent.vectors, vector %= extent.vectors;
        second = third / extent.third, third %= extent.third;
        first = second / extent.second, second %= extent.second;
    }

    template <class Element>
    DEVICE Element* in(Heads<Element> array) const {
        // Counted in elements, the address would lead the compiler to split the stores.
        using Unit = Packed<Element, VECTOR>;
        return (Element*)((Unit*)array.at(first, second, third) + vector);
    }

    template <class Element>
    DEVICE Vector read(Heads<const Element> array) const {
        return load<VECTOR>(in(array));
    }
};
