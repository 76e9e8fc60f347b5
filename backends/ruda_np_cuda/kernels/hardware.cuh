// Everything that only a GPU can do. The tests replace this one file, and run the rest on a CPU.
// It needs compute capability 8.0 and no header of the CUDA toolkit.

#define DEVICE __device__ __forceinline__

// x, hidden from the optimizer. It would otherwise work out the addresses that depend on x before a
// loop, and run out of registers to keep them in.
DEVICE int recomputed(int x) {
    asm volatile("" : "+r"(x));
    return x;
}

// ---- Half precision ----------------------------------------------------------------------------

struct Float16 {
    unsigned short bits;
};
struct BFloat16 {
    unsigned short bits;
};

DEVICE float widen(Float16 x) {
    float wide;
    asm("cvt.f32.f16 %0, %1;" : "=f"(wide) : "h"(x.bits));
    return wide;
}

DEVICE float widen(BFloat16 x) { return __uint_as_float(unsigned(x.bits) << 16); }

// Two neighbours, rounded to nearest even, in one register. The first takes the low half.
template <class Half>
DEVICE unsigned round_pair(float first, float second);

template <>
DEVICE unsigned round_pair<Float16>(float first, float second) {
    unsigned pair;
    asm("cvt.rn.f16x2.f32 %0, %2, %1;" : "=r"(pair) : "f"(first), "f"(second));
    return pair;
}

template <>
DEVICE unsigned round_pair<BFloat16>(float first, float second) {
    unsigned pair;
    asm("cvt.rn.bf16x2.f32 %0, %2, %1;" : "=r"(pair) : "f"(first), "f"(second));
    return pair;
}

// ---- Shared memory -----------------------------------------------------------------------------

// The block's one object of this type, of at most 48 KB.
template <class Layout>
DEVICE Layout& static_shared() {
    __shared__ Layout storage;
    return storage;
}

// The same for any size that the card allows. The launcher must reserve it.
template <class Layout>
DEVICE Layout& dynamic_shared() {
    extern __shared__ __align__(16) unsigned char reserved[];
    return *reinterpret_cast<Layout*>(reserved);
}

DEVICE unsigned shared_address(const void* pointer) {
    return unsigned(__cvta_generic_to_shared(pointer));
}

// Starts to copy 16 aligned bytes from global to shared memory; zeros if they are not `present`,
// and then the source is not read.
DEVICE void start_copy(void* target, const void* source, bool present) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;"
                 :
                 : "r"(shared_address(target)), "l"(source), "r"(present ? 16 : 0)
                 : "memory");
}

// Waits for this thread's copies. Other threads see them after the next barrier.
DEVICE void finish_copies() { asm volatile("cp.async.wait_all;" ::: "memory"); }

// ---- Warps. All 32 lanes make each call together. ----------------------------------------------

// The value of lane `this lane ^ mask`.
DEVICE float exchange(float value, int mask) { return __shfl_xor_sync(0xffffffff, value, mask); }

DEVICE bool in_any_lane(bool holds) { return __any_sync(0xffffffff, holds); }

// An 8×8 block of halves is one register a lane: lane 4r + p has row r, columns 2p and 2p + 1.

// Four blocks from shared memory. Lane 8b + r gives the address of row r of block b.
DEVICE void load_blocks(unsigned (&blocks)[4], const void* row) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(blocks[0]), "=r"(blocks[1]), "=r"(blocks[2]), "=r"(blocks[3])
                 : "r"(shared_address(row))
                 : "memory");
}

// The same, with each block transposed.
DEVICE void load_transposed_blocks(unsigned (&blocks)[4], const void* row) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(blocks[0]), "=r"(blocks[1]), "=r"(blocks[2]), "=r"(blocks[3])
                 : "r"(shared_address(row))
                 : "memory");
}

DEVICE unsigned transpose_block(unsigned block) {
    unsigned transposed;
    asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %1;" : "=r"(transposed) : "r"(block));
    return transposed;
}

// c [16×8] += a [16×16] · bᵀ, with b [8×16], on the tensor cores.
// a's blocks are top left, bottom left, top right, bottom right. c has a lane's two columns of the
// top block, then those of the bottom block.
template <class Half>
DEVICE void mma(float (&c)[4], const unsigned (&a)[4], unsigned b_left, unsigned b_right);

#define DEFINE_MMA(Half, name)                                                                     \
    template <>                                                                                    \
    DEVICE void mma<Half>(float(&c)[4], const unsigned(&a)[4], unsigned b_left,                    \
                          unsigned b_right) {                                                      \
        asm volatile("mma.sync.aligned.m16n8k16.row.col.f32." name "." name ".f32 "                \
                     "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"             \
                     : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])                              \
                     : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b_left), "r"(b_right));     \
    }

DEFINE_MMA(Float16, "f16")
DEFINE_MMA(BFloat16, "bf16")
