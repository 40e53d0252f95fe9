// Runs a kernel as a card would: it stops at the first access that is misaligned, or outside the card's memory.
// It follows the kernels' source. With -fsanitize=kernel-address, g++ reports each load and store to the hooks below.
#include <csetjmp>
#include <cstdint>

#define UNCHECKED __attribute__((no_sanitize("kernel-address")))

struct Span { uintptr_t begin, end; };

// The linker's bounds of the static variables, which here stand for `scan`'s own shared memory.
extern "C" __attribute__((visibility("hidden"))) char __bss_start[], _end[];

static const Span *allocations;  // sorted
static int allocation_count;
static Span block_memory, last_used;
static uintptr_t stack_top, bad_address;
static std::jmp_buf stopped;

UNCHECKED static bool holds(const Span &span, uintptr_t address, uintptr_t size) {
    return span.begin <= address && address + size <= span.end;
}

UNCHECKED static bool is_allocated(uintptr_t address, uintptr_t size) {
    int low = 0, high = allocation_count;
    while (high - low > 1) {
        const int middle = (low + high) / 2;
        (allocations[middle].begin <= address ? low : high) = middle;
    }
    if (allocation_count) last_used = allocations[low];
    return holds(last_used, address, size);
}

UNCHECKED static void check(uintptr_t address, uintptr_t size, uintptr_t alignment) {
    const Span stack = {(uintptr_t)__builtin_frame_address(0), stack_top};
    const Span statics = {(uintptr_t)__bss_start, (uintptr_t)_end};
    const bool is_inside = holds(block_memory, address, size) || holds(last_used, address, size) ||
                           holds(stack, address, size) || holds(statics, address, size) ||
                           is_allocated(address, size);
    if (is_inside && address % alignment == 0) return;
    bad_address = address;
    std::longjmp(stopped, 1);
}

#define HOOKS(size, alignment)                                                                            \
    extern "C" UNCHECKED void __asan_load##size##_noabort(uintptr_t at) { check(at, size, alignment); } \
    extern "C" UNCHECKED void __asan_store##size##_noabort(uintptr_t at) { check(at, size, alignment); }
HOOKS(1, 1) HOOKS(2, 2) HOOKS(4, 4) HOOKS(8, 8) HOOKS(16, 8)
extern "C" UNCHECKED void __asan_loadN_noabort(uintptr_t at, uintptr_t size) { check(at, size, 1); }
extern "C" UNCHECKED void __asan_storeN_noabort(uintptr_t at, uintptr_t size) { check(at, size, 1); }
extern "C" void __asan_handle_no_return() {}
extern "C" void __asan_before_dynamic_init(const char *) {}
extern "C" void __asan_after_dynamic_init() {}

// One thread does a block's work, and the last block runs first. Gives whether the kernel ran to its end.
extern "C" UNCHECKED bool run_checked(Kernel kernel, int blocks, unsigned char *shared, int shared_bytes,
                                      const Span *spans, int span_count, const uintptr_t *arguments,
                                      uintptr_t *stopped_at) {
    allocations = spans;
    allocation_count = span_count;
    block_memory = {(uintptr_t)shared, (uintptr_t)shared + shared_bytes};
    last_used = {};
    stack_top = (uintptr_t)__builtin_frame_address(0);
    THREAD = 0, THREADS = 1, BLOCKS = blocks, shared_memory = shared;
    if (setjmp(stopped)) {
        *stopped_at = bad_address;
        return false;
    }
    typedef unsigned char *Bytes;
    for (BLOCK = blocks - 1; BLOCK >= 0; BLOCK--)
        kernel((Bytes)arguments[0], arguments[1], (Bytes)arguments[2], (Bytes)arguments[3], (Bytes)arguments[4]);
    return true;
}
