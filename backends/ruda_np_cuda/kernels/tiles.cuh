// Small matrices on the tensor cores. The including kernel names the storage type `Half`.
//
// A Tile is in shared memory and belongs to the block. Sums (float32) and Operand (half precision)
// are strips of 16 rows in the registers of one warp.

#include "common.cuh"

constexpr int STRIP = 16;

// A lane's place in an 8×8 block: this row, this column and the next.
DEVICE int lane_row() { return lane_index() / 4; }
DEVICE int lane_column() { return 2 * (lane_index() % 4); }

// The first of this warp's rows, where warps take consecutive strips.
DEVICE int strip_start() { return STRIP * warp_index(); }

// ---- Strips ------------------------------------------------------------------------------------

// 16×16 halves, as four 8×8 blocks.
struct Square {
    unsigned blocks[4];
};

// Of a square's blocks. DOWN is top left, bottom left, top right, bottom right. A product's right
// operand goes ACROSS instead, which puts the two registers of each mma side by side.
enum Order { DOWN, ACROSS };

DEVICE Square across(const Square& down) {
    return {{down.blocks[0], down.blocks[2], down.blocks[1], down.blocks[3]}};
}

DEVICE Square transposed(Square square) {
    UNROLL for (int i = 0; i < 4; ++i) square.blocks[i] = transpose_block(square.blocks[i]);
    return across(square);
}

template <int COLUMNS>
struct Operand {
    Square squares[COLUMNS / 16];
};

// A lane has elements in two rows of a strip: `lane_row()`, on side 0, and 8 below, on side 1.
struct Position {
    int side, row, column;
};

template <int COLUMNS>
struct Sums {
    float values[COLUMNS / 8][4] = {};

    // Calls visit(position, value) for each of this lane's elements.
    template <class Visit>
    DEVICE void each(Visit visit) {
        each_with(*this, [&](Position at, float& value, float&) { visit(at, value); });
    }

    // Calls visit(position, value, other's value).
    template <class Visit>
    DEVICE void each_with(Sums& other, Visit visit) {
        UNROLL for (int block = 0; block < COLUMNS / 8; ++block) {
            UNROLL for (int i = 0; i < 4; ++i) {
                const int side = i / 2, column = 8 * block + lane_column() + i % 2;
                visit(Position{side, lane_row() + 8 * side, column}, values[block][i],
                      other.values[block][i]);
            }
        }
    }

    DEVICE void scale_columns(const float* factors) {
        each([&](Position at, float& value) { value *= factors[at.column]; });
    }

    DEVICE Operand<COLUMNS> rounded() const {
        Operand<COLUMNS> operand;
        UNROLL for (int block = 0; block < COLUMNS / 8; ++block) {
            UNROLL for (int side = 0; side < 2; ++side) {
                operand.squares[block / 2].blocks[2 * (block % 2) + side] =
                    round_pair<Half>(values[block][2 * side], values[block][2 * side + 1]);
            }
        }
        return operand;
    }
};

template <int COLUMNS>
DEVICE Sums<COLUMNS> widen(const Operand<COLUMNS>& operand) {
    Sums<COLUMNS> sums;
    UNROLL for (int block = 0; block < COLUMNS / 8; ++block) {
        UNROLL for (int i = 0; i < 4; ++i) {
            const unsigned pair = operand.squares[block / 2].blocks[2 * (block % 2) + i / 2];
            sums.values[block][i] = widen(Half{static_cast<unsigned short>(pair >> 16 * (i % 2))});
        }
    }
    return sums;
}

DEVICE Sums<16> widen(const Square& square) { return widen(Operand<16>{square}); }
DEVICE Square rounded(const Sums<16>& square) { return square.rounded().squares[0]; }

// The sum of what the four lanes that share a row have.
DEVICE float sum_along_row(float part) {
    part += exchange(part, 1);
    return part + exchange(part, 2);
}

DEVICE float max_along_row(float part) {
    part = fmaxf(part, exchange(part, 1));
    return fmaxf(part, exchange(part, 2));
}

// The sum of what the eight lanes that share a column have.
DEVICE float sum_along_column(float part) {
    UNROLL for (int mask = 4; mask < WARP_SIZE; mask *= 2) part += exchange(part, mask);
    return part;
}

// ---- Tiles -------------------------------------------------------------------------------------

// The part of a matrix in global memory that exists. Rows start at multiples of 16 bytes, and the
// number of columns is a multiple of 8.
template <class Stored>
struct Window {
    Stored* data;
    int row_stride, rows, columns;

    DEVICE bool has(int row, int column) const { return row < rows && column < columns; }
    DEVICE Stored* at(int row, int column) const { return data + Index(row) * row_stride + column; }

    DEVICE Window from(int row, int column) const {
        return {at(row, column), recomputed(row_stride), rows - row, columns - column};
    }
};

// A matrix that one kernel leaves for another, as 8×8 blocks of 128 bytes in row order. A warp
// writes a block with one coalesced store, straight from its registers.
template <class Stored>
struct Blocked {
    Stored* data;
    int columns;

    DEVICE Stored* block(int row, int column) const { return data + row * columns + column * 8; }
    DEVICE Blocked from(int row, int column) const { return {block(row, column), columns}; }
};

template <int ROWS, int COLUMNS>
struct alignas(16) Tile {
    // The padding spreads the 8 rows of a block over all banks.
    Half items[ROWS][COLUMNS + 8];

    DEVICE float operator()(int row, int column) const { return widen(items[row][column]); }

    // All THREADS threads of the block start to fill the tile, with zeros beyond the window.
    // A thread's pieces lie one above another, so it works out one address and steps on from it.
    template <int THREADS>
    DEVICE void fetch(Window<const Half> source) {
        constexpr int PIECES = COLUMNS / 8, STEP = THREADS / PIECES;
        const int row = threadIdx.x / PIECES, column = 8 * (threadIdx.x % PIECES);
        const auto own = source.from(row, column);
        UNROLL for (int below = 0; below < ROWS; below += STEP) {
            start_copy(&items[row + below][column], own.at(below, 0), own.has(below, 0));
        }
    }

    template <int THREADS>
    DEVICE void fetch(Blocked<const Half> source) {
        constexpr int PIECES = COLUMNS / 8, STEP = THREADS / PIECES;
        const int block = threadIdx.x / 8, row_in_block = threadIdx.x % 8;
        const int row = 8 * (block / PIECES), column = 8 * (block % PIECES);
        const Half* own = source.block(row, column) + 8 * row_in_block;
        UNROLL for (int below = 0; below < ROWS; below += STEP) {
            Half* target = &items[row + row_in_block + below][column];
            start_copy(target, own + below * source.columns, true);
        }
    }

    // This lane's row among the blocks of the 16×16 square with that corner.
    DEVICE const Half* lane_address(int row, int column, Order order) const {
        const int second = lane_index() & 8, third = (lane_index() & 16) / 2;
        return &items[row + (order == DOWN ? second : third) + lane_index() % 8]
                     [column + (order == DOWN ? third : second)];
    }

    DEVICE Square square(int row, int column, Order order = DOWN) const {
        Square square;
        load_blocks(square.blocks, lane_address(row, column, order));
        return square;
    }

    // Its transpose, whose bottom left block comes from the top right.
    DEVICE Square transposed_square(int row, int column, Order order = DOWN) const {
        Square square;
        load_transposed_blocks(square.blocks, lane_address(row, column, Order(!order)));
        return square;
    }

    // 16 rows.
    DEVICE Operand<COLUMNS> strip(int row) const {
        Operand<COLUMNS> strip;
        UNROLL for (int i = 0; i < COLUMNS / 16; ++i) strip.squares[i] = square(row, 16 * i);
        return strip;
    }

    // 16 columns, as rows.
    DEVICE Operand<ROWS> transposed_strip(int column) const {
        Operand<ROWS> strip;
        UNROLL for (int i = 0; i < ROWS / 16; ++i) {
            strip.squares[i] = transposed_square(16 * i, column);
        }
        return strip;
    }
};

// The first threads of the block start to copy a small object.
template <class Object>
DEVICE void fetch_object(Object& target, const Object& source) {
    if (const int byte = 16 * threadIdx.x; byte < int(sizeof(Object))) {
        start_copy(reinterpret_cast<char*>(&target) + byte,
                   reinterpret_cast<const char*>(&source) + byte, true);
    }
}

// Calls work(stage, step) for each step, once all that fetch(stage, step) started has arrived.
// With two stages, the next step's copies run during the work.
template <class Stage, int COUNT, class Fetch, class Work>
DEVICE void pipeline(Stage (&stages)[COUNT], int steps, Fetch fetch, Work work) {
    if (steps > 0) fetch(stages[0], 0);
    for (int step = 0; step < steps; ++step) {
        const bool more = step + 1 < steps;
        finish_copies();
        __syncthreads();  // also: every warp has left the other stage
        if (COUNT == 2 && more) fetch(stages[(step + 1) % COUNT], step + 1);
        work(stages[step % COUNT], step);
        if (COUNT == 1 && more) {
            __syncthreads();
            fetch(stages[0], step + 1);
        }
    }
}

// ---- Products ----------------------------------------------------------------------------------

// The 16 columns of sums from 16·place on += left·rightᵀ
template <int N>
DEVICE void add_square_product(Sums<N>& sums, int place, const Square& left, const Square& right) {
    mma<Half>(sums.values[2 * place], left.blocks, right.blocks[0], right.blocks[1]);
    mma<Half>(sums.values[2 * place + 1], left.blocks, right.blocks[2], right.blocks[3]);
}

// sums += left·right
template <int K, int N>
DEVICE void add_product(Sums<N>& sums, const Operand<K>& left, const Tile<K, N>& right) {
    UNROLL for (int k = 0; k < K / 16; ++k) {
        UNROLL for (int n = 0; n < N / 16; ++n) {
            const Square square = right.transposed_square(16 * k, 16 * n, ACROSS);
            add_square_product(sums, n, left.squares[k], square);
        }
    }
}

// sums += left·rightᵀ
template <int K, int N>
DEVICE void add_product_with_transpose(Sums<N>& sums, const Operand<K>& left,
                                       const Tile<N, K>& right) {
    UNROLL for (int k = 0; k < K / 16; ++k) {
        UNROLL for (int n = 0; n < N / 16; ++n) {
            add_square_product(sums, n, left.squares[k], right.square(16 * n, 16 * k, ACROSS));
        }
    }
}

// ---- Stores ------------------------------------------------------------------------------------

// Calls visit(row, column, block) with the corner of each 8×8 block of the strip.
template <int COLUMNS, class Visit>
DEVICE void each_block(const Operand<COLUMNS>& strip, Visit visit) {
    UNROLL for (int i = 0; i < COLUMNS / 4; ++i) {
        visit(8 * (i % 2), 8 * (i / 2), strip.squares[i / 4].blocks[i % 4]);
    }
}

DEVICE void store_pair(Half* target, unsigned pair) { *reinterpret_cast<unsigned*>(target) = pair; }

template <int COLUMNS>
DEVICE void store(Window<Half> target, const Operand<COLUMNS>& strip) {
    const auto own = target.from(recomputed(lane_row()), recomputed(lane_column()));
    each_block(strip, [&](int row, int column, unsigned block) {
        if (own.has(row, column)) store_pair(own.at(row, column), block);
    });
}

template <int COLUMNS>
DEVICE void store_transposed(Window<Half> target, const Operand<COLUMNS>& strip) {
    const auto own = target.from(lane_row(), lane_column());
    each_block(strip, [&](int column, int row, unsigned block) {
        const unsigned transposed = transpose_block(block);
        if (own.has(row, column)) store_pair(own.at(row, column), transposed);
    });
}

template <int COLUMNS>
DEVICE void store(Blocked<Half> target, const Operand<COLUMNS>& strip) {
    const Blocked<Half> own{target.data + 2 * lane_index(), target.columns};
    each_block(strip, [&](int row, int column, unsigned block) {
        store_pair(own.block(row, column), block);
    });
}

template <int ROWS, int COLUMNS, int WIDTH>
DEVICE void store(Tile<ROWS, COLUMNS>& tile, int row, const Operand<WIDTH>& strip, int column = 0) {
    store(Window<Half>{&tile.items[row][column], COLUMNS + 8, STRIP, WIDTH}, strip);
}
