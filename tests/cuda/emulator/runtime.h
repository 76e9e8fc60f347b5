// What emulated kernels call. runtime.cpp has the scheduler; warps.cpp, the warp instructions.
#pragma once

struct Dim {
    unsigned x, y, z;
};

struct alignas(16) Piece {
    unsigned words[4];
};

struct Copy {
    void* target;
    const void* source;
};

enum Format { FLOAT16, BFLOAT16 };

// What a lane brings to a warp instruction.
union Offer {
    float floats[12];
    unsigned words[4];
    unsigned short halves[8];
};

extern "C" {
extern Dim threadIdx, blockIdx, blockDim, gridDim;

void emulator_barrier(const char* file, int line);
void* emulator_shared(const void* identity, unsigned long bytes);
void emulator_queue_copy(Copy copy);
Copy emulator_next_copy();

// Waits for the other lanes, which must be at the same instruction, and gives all 32 offers.
const Offer* emulator_meet(const char* instruction, const Offer& offer);

float emulator_widen(unsigned short bits, Format format);
unsigned emulator_round(float x, Format format);
float emulator_exchange(float value, int mask);
void emulator_load_blocks(unsigned* blocks, Piece row, bool transposed);
unsigned emulator_transpose(unsigned block);
void emulator_mma(float* c, const unsigned* a, unsigned b_left, unsigned b_right, Format format);
}
