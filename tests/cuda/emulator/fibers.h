// Switching between stacks: by hand on x86-64, where that is twenty times faster than ucontext.
#pragma once

#include <cstddef>

#ifdef __x86_64__

extern "C" void emulator_swap_stacks(void** save, void* restore);
asm(R"(
    .pushsection .text
    .globl emulator_swap_stacks
    .hidden emulator_swap_stacks
emulator_swap_stacks:
    push %rbp; push %rbx; push %r12; push %r13; push %r14; push %r15
    mov %rsp, (%rdi)
    mov %rsi, %rsp
    pop %r15; pop %r14; pop %r13; pop %r12; pop %rbx; pop %rbp
    ret
    .popsection
)");

struct Context {
    void* top;

    void prepare(char* stack, std::size_t size, void (*entry)()) {
        void** frame = reinterpret_cast<void**>(stack + size) - 8;  // six registers, two addresses
        for (int i = 0; i < 8; ++i) frame[i] = i == 6 ? reinterpret_cast<void*>(entry) : nullptr;
        top = frame;
    }

    void swap(Context& next) { emulator_swap_stacks(&top, next.top); }
};

#else

#include <ucontext.h>

struct Context {
    ucontext_t saved;

    void prepare(char* stack, std::size_t size, void (*entry)()) {
        getcontext(&saved);
        saved.uc_stack = {.ss_sp = stack, .ss_size = size};
        makecontext(&saved, entry, 0);
    }

    void swap(Context& next) { swapcontext(&saved, &next.saved); }
};

#endif

// Present only when ThreadSanitizer is loaded.
extern "C" {
__attribute__((weak)) void* __tsan_get_current_fiber();
__attribute__((weak)) void* __tsan_create_fiber(unsigned flags);
__attribute__((weak)) void __tsan_destroy_fiber(void* fiber);
__attribute__((weak)) void __tsan_switch_to_fiber(void* fiber, unsigned flags);
__attribute__((weak)) void __tsan_acquire(void* address);
__attribute__((weak)) void __tsan_release(void* address);
}

inline bool seeking_races() { return __tsan_create_fiber; }

inline void publish(void* event) {
    if (seeking_races()) __tsan_release(event);
}

inline void observe(void* event) {
    if (seeking_races()) __tsan_acquire(event);
}

struct Fiber {
    Context context;
    void* sanitizer_fiber;

    // A switch orders nothing for the sanitizer: only `publish` and `observe` do.
    void switch_to(Fiber& next) {
        if (seeking_races()) __tsan_switch_to_fiber(next.sanitizer_fiber, 1);
        context.swap(next.context);
    }
};
