// Runs a grid on one core, with a fiber for each CUDA thread.
//
// Blocks run one after another. Within a block, each warp runs as far ahead as it can, so that a
// missing barrier gives wrong numbers. Shared memory starts as NaN.

#include "runtime.h"

#include <sys/mman.h>

#include <cstdlib>
#include <cstring>
#include <string>
#include <vector>

#include "fibers.h"

#ifdef __x86_64__
#include <xmmintrin.h>
#endif

Dim threadIdx, blockIdx, blockDim, gridDim;

namespace {

constexpr int WARP_SIZE = 32, MAX_THREADS = 1024, MAX_COPIES = 256;
constexpr std::size_t STACK_BYTES = 64 * 1024 + 320;  // uneven, so that stacks share no cache sets

// Where a thread last stopped: at a warp instruction, at a barrier, or at its end.
struct Stop {
    enum { START, WARP, BARRIER, END } kind;
    const char* what;
    int line;

    bool operator==(const Stop&) const = default;
    std::string name() const { return what + (line ? ":" + std::to_string(line) : ""); }
};

struct Thread {
    Fiber fiber;
    Stop stop;
    int meetings, barriers, copies_started, copies_finished;
    Copy copies[MAX_COPIES];
};

struct Allocation {
    const void* identity;
    void* memory;
};

Fiber scheduler;
Thread threads[MAX_THREADS];
Offer offers[MAX_THREADS / WARP_SIZE][2][WARP_SIZE];  // meetings use the two sets in turn

void (*kernel)(void**);
void** arguments;
std::size_t dynamic_bytes;
bool reversed;
long shared_allocation, launch_end;  // events, for the sanitizer
char* barrier_events;
Allocation allocations[8];
int allocation_count;

// Set by threads, which must not allocate: the sanitizer would take that for their own access.
struct {
    const char *message, *file;
    int line;
} fault;

std::string skipped_file;
int skipped_line;

Thread& current() { return threads[threadIdx.x]; }

// Hands over to the next lane of the warp, or to the scheduler after the last.
void stop_at(Stop stop) {
    Thread& thread = current();
    thread.stop = stop;
    if (fault.message || threadIdx.x % WARP_SIZE == WARP_SIZE - 1) {
        thread.fiber.switch_to(scheduler);
    } else {
        thread.fiber.switch_to(threads[++threadIdx.x].fiber);
    }
}

void fail(const char* message, const char* file = "", int line = 0) {
    fault = {message, file, line};
    stop_at({Stop::END, "a fault"});
}

void thread_main() {
    kernel(arguments);
    publish(&launch_end);
    stop_at({Stop::END, "the end of the kernel"});
}

std::string divergence(int first, int count, int step) {
    for (int i = 1; i < count; ++i) {
        const Stop &one = threads[first].stop, &other = threads[first + i * step].stop;
        if (one == other || (one.line && one.name() == other.name())) continue;
        return "some threads are at " + one.name() + " and others at " + other.name();
    }
    return "";
}

// Until all its lanes are at a barrier or at the end.
std::string run_warp(int warp) {
    const int first = warp * WARP_SIZE;
    do {
        threadIdx = {unsigned(first), 0, 0};
        scheduler.switch_to(threads[first].fiber);
        if (fault.message) return fault.message + (" " + Stop{{}, fault.file, fault.line}.name());
        if (auto error = divergence(first, WARP_SIZE, 1); !error.empty()) return error;
    } while (threads[first].stop.kind == Stop::WARP);
    return "";
}

std::string run_block() {
    const int warps = blockDim.x / WARP_SIZE;
    do {
        for (int i = 0; i < warps; ++i) {
            if (auto error = run_warp(reversed ? warps - 1 - i : i); !error.empty()) return error;
        }
        if (auto error = divergence(0, warps, WARP_SIZE); !error.empty()) return error;
    } while (threads[0].stop.kind == Stop::BARRIER);
    return "";
}

char* map_memory(std::size_t bytes) {
    return static_cast<char*>(
        mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0));
}

// The sanitizer must not see blocks meet in memory that only the emulator makes them share, so it
// gets fresh stacks, and shared memory that is not reused within the launch.
std::string run_block_on_new_threads(std::vector<void*>& garbage) {
    static char* const lasting_stacks = map_memory(MAX_THREADS * STACK_BYTES);
    char* stacks = seeking_races() ? map_memory(blockDim.x * STACK_BYTES) : lasting_stacks;
    for (unsigned i = 0; i < blockDim.x; ++i) {
        Thread& thread = threads[i];
        thread.meetings = thread.barriers = thread.copies_started = thread.copies_finished = 0;
        thread.fiber.context.prepare(stacks + i * STACK_BYTES, STACK_BYTES, thread_main);
        if (seeking_races()) thread.fiber.sanitizer_fiber = __tsan_create_fiber(0);
    }
    garbage.push_back(barrier_events = static_cast<char*>(std::malloc(16)));
    allocation_count = 0;

    const std::string error = run_block();

    for (int i = 0; i < allocation_count; ++i) garbage.push_back(allocations[i].memory);
    if (seeking_races()) {
        for (unsigned i = 0; i < blockDim.x; ++i) {
            __tsan_destroy_fiber(threads[i].fiber.sanitizer_fiber);
        }
        munmap(stacks, blockDim.x * STACK_BYTES);
    }
    return error;
}

void release(std::vector<void*>& garbage) {
    for (void* memory : garbage) std::free(memory);
    garbage.clear();
}

// CuPy compiles with -ftz=true.
struct FlushDenormals {
#ifdef __x86_64__
    const unsigned saved = _mm_getcsr();
    FlushDenormals() { _mm_setcsr(saved | 0x8040); }
    ~FlushDenormals() { _mm_setcsr(saved); }
#endif
};

}  // namespace

void emulator_barrier(const char* file, int line) {
    if (line == skipped_line && skipped_file == file) return;
    char* event = barrier_events + 8 * (current().barriers++ % 2);
    publish(event);
    stop_at({Stop::BARRIER, file, line});
    observe(event);
}

const Offer* emulator_meet(const char* instruction, const Offer& offer) {
    Offer* set = offers[threadIdx.x / WARP_SIZE][current().meetings++ % 2];
    set[threadIdx.x % WARP_SIZE] = offer;
    stop_at({Stop::WARP, instruction});
    return set;
}

void* emulator_shared(const void* identity, unsigned long bytes) {
    for (int i = 0; i < allocation_count; ++i) {
        if (allocations[i].identity != identity) continue;
        observe(&shared_allocation);
        return allocations[i].memory;
    }
    if (!identity && bytes > dynamic_bytes) fail("too little dynamic shared memory was reserved");
    // As the scheduler, so that the sanitizer does not count it as this thread's write.
    if (seeking_races()) __tsan_switch_to_fiber(scheduler.sanitizer_fiber, 1);
    void* memory = std::malloc(bytes);
    publish(&shared_allocation);
    if (seeking_races()) __tsan_switch_to_fiber(current().fiber.sanitizer_fiber, 1);
    for (unsigned long i = 0; i < bytes; ++i) static_cast<volatile char*>(memory)[i] = -1;
    allocations[allocation_count++] = {identity, memory};
    return emulator_shared(identity, bytes);
}

void emulator_queue_copy(Copy copy) {
    Thread& thread = current();
    if (thread.copies_started - thread.copies_finished == MAX_COPIES) fail("too many open copies");
    thread.copies[thread.copies_started++ % MAX_COPIES] = copy;
}

Copy emulator_next_copy() {
    Thread& thread = current();
    if (thread.copies_finished == thread.copies_started) return {};
    return thread.copies[thread.copies_finished++ % MAX_COPIES];
}

extern "C" {

// g++ calls these for -fsanitize=alignment and -fsanitize=bounds, which are always on.
struct SourceLocation {
    const char* file;
    int line;
};

void __ubsan_handle_type_mismatch_v1(SourceLocation* at) {
    fail("misaligned access at", at->file, at->line);
}

void __ubsan_handle_out_of_bounds(SourceLocation* at) {
    fail("array index out of bounds at", at->file, at->line);
}

// From now on the barrier on that line does nothing. Line 0 restores it.
void emulator_skip_barrier(const char* file, int line) { skipped_file = file, skipped_line = line; }

// Gives what went wrong, or an empty string. `backwards` reverses the order of blocks and warps.
const char* emulator_launch(void (*entry)(void**), void** values, const Dim* grid, unsigned block,
                            std::size_t shared_bytes, bool backwards) {
    static std::string error;
    [[maybe_unused]] FlushDenormals flush;
    kernel = entry, arguments = values, dynamic_bytes = shared_bytes, reversed = backwards;
    gridDim = *grid, blockDim = {block, 1, 1}, fault = {}, error = "";
    if (seeking_races()) scheduler.sanitizer_fiber = __tsan_get_current_fiber();

    std::vector<void*> garbage;
    const unsigned count = gridDim.x * gridDim.y * gridDim.z;
    for (unsigned i = 0; i < count && error.empty(); ++i) {
        const unsigned n = reversed ? count - 1 - i : i;
        blockIdx = {n % gridDim.x, n / gridDim.x % gridDim.y, n / gridDim.x / gridDim.y};
        error = run_block_on_new_threads(garbage);
        if (!seeking_races()) release(garbage);
    }
    observe(&launch_end);
    release(garbage);
    return error.c_str();
}
}
