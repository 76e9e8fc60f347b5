// Takes the place of the kernels' hardware.cuh, and gives g++ CUDA's built-in names.
// Accesses to memory stay in this file, where the sanitizers see them.

#include "runtime.h"

#define DEVICE inline
#define __global__
#define __launch_bounds__(...)
#define __syncthreads() emulator_barrier(__FILE__, __LINE__)

extern "C" float expf(float), expm1f(float), logf(float), log1pf(float), sqrtf(float);
extern "C" float fmaxf(float, float), fminf(float, float), fabsf(float), rintf(float);
extern "C" float exp2f(float), fmaf(float, float, float);
extern "C" float sinf(float), cosf(float), tanhf(float), erfcf(float);
extern "C" double sqrt(double), rint(double);

#define __expf expf
#define __sinf sinf
#define __cosf cosf
inline float __fdividef(float a, float b) { return a / b; }
inline float __fmul_rn(float a, float b) { return a * b; }
inline float rsqrtf(float x) { return 1.0f / sqrtf(x); }
inline unsigned __float_as_uint(float x) { return __builtin_bit_cast(unsigned, x); }
inline float __uint_as_float(unsigned bits) { return __builtin_bit_cast(float, bits); }
inline int min(int a, int b) { return a < b ? a : b; }
inline int max(int a, int b) { return a > b ? a : b; }
inline long long min(long long a, long long b) { return a < b ? a : b; }
inline long long max(long long a, long long b) { return a > b ? a : b; }

inline int recomputed(int x) { return x; }

struct Float16 {
    static constexpr Format format = FLOAT16;
    unsigned short bits;
};
struct BFloat16 {
    static constexpr Format format = BFLOAT16;
    unsigned short bits;
};

inline float widen(Float16 x) { return emulator_widen(x.bits, FLOAT16); }
inline float widen(BFloat16 x) { return emulator_widen(x.bits, BFLOAT16); }

template <class Half>
unsigned round_pair(float first, float second) {
    return emulator_round(first, Half::format) | emulator_round(second, Half::format) << 16;
}

template <class Layout>
Layout& static_shared() {
    static_assert(sizeof(Layout) <= 48 * 1024);
    static const char identity = 0;
    return *static_cast<Layout*>(emulator_shared(&identity, sizeof(Layout)));
}

template <class Layout>
Layout& dynamic_shared() {
    return *static_cast<Layout*>(emulator_shared(nullptr, sizeof(Layout)));
}

// The target holds NaN until the copy is waited for, and only then is the source read.
__attribute__((noinline)) inline void start_copy(void* target, const void* source, bool present) {
    [[maybe_unused]] const Piece& aligned = *static_cast<const Piece*>(source);  // even if absent
    *static_cast<Piece*>(target) = {{~0u, ~0u, ~0u, ~0u}};
    emulator_queue_copy({target, present ? source : nullptr});
}

inline void finish_copies() {
    for (Copy copy; (copy = emulator_next_copy()).target;) {
        const auto* source = static_cast<const Piece*>(copy.source);
        *static_cast<Piece*>(copy.target) = source ? *source : Piece{};
    }
}

inline float exchange(float value, int mask) { return emulator_exchange(value, mask); }

inline bool in_any_lane(bool holds) {
    const Offer* lanes = emulator_meet("vote", {.words = {holds}});
    for (int lane = 0; lane < 32; ++lane) holds |= lanes[lane].words[0];
    return holds;
}

inline void load_blocks(unsigned (&blocks)[4], const void* row) {
    emulator_load_blocks(blocks, *static_cast<const Piece*>(row), false);
}

inline void load_transposed_blocks(unsigned (&blocks)[4], const void* row) {
    emulator_load_blocks(blocks, *static_cast<const Piece*>(row), true);
}

inline unsigned transpose_block(unsigned block) { return emulator_transpose(block); }

template <class Half>
void mma(float (&c)[4], const unsigned (&a)[4], unsigned b_left, unsigned b_right) {
    emulator_mma(c, a, b_left, b_right, Half::format);
}

// ---- The entry point of a kernel ---------------------------------------------------------------

template <unsigned long... I>
struct Indices {};

// NumPy's letters, with P for a pointer.
template <class T> constexpr int kind_of = 'V';
template <class T> constexpr int kind_of<T*> = 'P';
template <> constexpr int kind_of<float> = 'f';
template <> constexpr int kind_of<double> = 'f';
template <> constexpr int kind_of<int> = 'i';
template <> constexpr int kind_of<long long> = 'i';
template <> constexpr int kind_of<bool> = 'b';

template <class... Parameters, unsigned long... I>
void call(void (*kernel)(Parameters...), void** arguments, Indices<I...>) {
    kernel(*static_cast<Parameters*>(arguments[I])...);
}

template <class... Parameters>
void call(void (*kernel)(Parameters...), void** arguments) {
    call(kernel, arguments, Indices<__integer_pack(sizeof...(Parameters))...>{});
}

// A letter for its kind and its size, for each parameter, and then a zero.
template <class... Parameters>
const int* describe(void (*)(Parameters...)) {
    static const int codes[] = {(kind_of<Parameters> << 16 | int(sizeof(Parameters)))..., 0};
    return codes;
}

#define EXPORT(kernel)                                                          \
    extern "C" void run_##kernel(void** arguments) { call(kernel, arguments); } \
    extern "C" const int* describe_##kernel() { return describe(kernel); }
