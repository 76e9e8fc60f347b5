// Half precision and the warp instructions, with the lane layouts of the PTX manual.
// There, a lane is in group lane / 4, and has the place lane % 4 in it.

#include <array>
#include <cstring>

#include "runtime.h"

namespace {

#ifdef __aarch64__
using NativeHalf = __fp16;
#else
using NativeHalf = _Float16;
#endif

const auto FLOAT16_VALUES = [] {
    std::array<float, 1 << 16> values;
    for (unsigned bits = 0; bits < values.size(); ++bits) {
        values[bits] = __builtin_bit_cast(NativeHalf, static_cast<unsigned short>(bits));
    }
    return values;
}();

float widen(unsigned bits, Format format) {
    if (format == FLOAT16) return FLOAT16_VALUES[bits & 0xffff];
    return __builtin_bit_cast(float, bits << 16);
}

int lane() { return threadIdx.x % 32; }
int group() { return lane() / 4; }
int place() { return lane() % 4; }

unsigned pair(unsigned short low, unsigned short high) { return low | unsigned(high) << 16; }

}  // namespace

float emulator_widen(unsigned short bits, Format format) { return widen(bits, format); }

unsigned emulator_round(float x, Format format) {
    if (format == FLOAT16) return __builtin_bit_cast(unsigned short, NativeHalf(x));
    const unsigned bits = __builtin_bit_cast(unsigned, x);
    return x != x ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

float emulator_exchange(float value, int mask) {
    return emulator_meet("shfl", {.floats = {value}})[lane() ^ mask].floats[0];
}

void emulator_load_blocks(unsigned* blocks, Piece row, bool transposed) {
    Offer offer;
    std::memcpy(offer.words, row.words, sizeof row);
    const Offer* rows = emulator_meet("ldmatrix", offer);
    for (int block = 0; block < 4; ++block, rows += 8) {
        blocks[block] = transposed ? pair(rows[2 * place()].halves[group()],
                                          rows[2 * place() + 1].halves[group()])
                                   : rows[group()].words[place()];
    }
}

unsigned emulator_transpose(unsigned block) {
    const Offer* lanes = emulator_meet("movmatrix", {.words = {block}});
    const auto element = [&](int row, int column) {
        return lanes[4 * row + column / 2].halves[column % 2];
    };
    return pair(element(2 * place(), group()), element(2 * place() + 1, group()));
}

// m16n8k16. With p = 2·place + i % 2, element i of a lane is at
//   A: row group + 8·(i / 2 % 2), column p + 8·(i / 4)
//   B: row p + 8·(i / 2), column group
//   C: row group + 8·(i / 2), column p
void emulator_mma(float* c, const unsigned* a, unsigned b_left, unsigned b_right, Format format) {
    const unsigned registers[6] = {a[0], a[1], a[2], a[3], b_left, b_right};
    Offer offer;
    for (int i = 0; i < 12; ++i) offer.floats[i] = widen(registers[i / 2] >> 16 * (i % 2), format);
    const Offer* lanes = emulator_meet("mma", offer);
    for (int i = 0; i < 4; ++i) {
        const int column = 2 * place() + i % 2;
        for (int holder = 0; holder < 4; ++holder) {
            const float* row = lanes[4 * group() + holder].floats + 2 * (i / 2);
            const float* b = lanes[4 * column + holder].floats + 8;
            c[i] += row[0] * b[0] + row[1] * b[1] + row[4] * b[2] + row[5] * b[3];
        }
    }
}
