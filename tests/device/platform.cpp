// Stands in for device/source/platform.cu, so that the kernels run on a CPU: with one thread to a block, or with
// a real thread for each of a block's, which a sanitizer can watch.
#include <algorithm>
#include <barrier>
#include <cstring>
#include <memory>
#include <thread>
#include <vector>

#define FN static inline
#define KERNEL extern "C" void
#define __popc __builtin_popcount
#define __ffs __builtin_ffs
using std::max, std::min;

static thread_local int THREAD, BLOCK;
static int THREADS, BLOCKS;
static unsigned char *shared_memory;
static std::barrier<> *whole_block, *first_warp;

FN void __syncthreads() { if (THREADS > 1) whole_block->arrive_and_wait(); }
FN void __syncwarp() { if (THREADS > 1) first_warp->arrive_and_wait(); }
template <class T> FN T peek(const T *at) { return __atomic_load_n(at, __ATOMIC_RELAXED); }
template <class T> FN void poke(T *at, T value) { __atomic_store_n(at, value, __ATOMIC_RELAXED); }
template <class T> FN T atomicAdd(T *at, T value) { return __atomic_fetch_add(at, value, __ATOMIC_RELAXED); }
FN void atomicOr(unsigned *at, unsigned value) { __atomic_fetch_or(at, value, __ATOMIC_RELAXED); }
FN void atomicMax(int *at, int value) {
    int seen = peek(at);
    while (seen < value && !__atomic_compare_exchange_n(at, &seen, value, true, __ATOMIC_RELAXED, __ATOMIC_RELAXED)) {}
}

FN void scan(unsigned long long &a, unsigned long long &b, unsigned long long &all_a, unsigned long long &all_b) {
    static unsigned long long given[1024][2];
    __syncthreads();
    given[THREAD][0] = a, given[THREAD][1] = b;
    __syncthreads();
    all_a = all_b = 0;
    for (int other = 0; other < THREADS; other++) {
        if (other == THREAD) a = all_a, b = all_b;
        all_a += given[other][0], all_b += given[other][1];
    }
}

typedef void (*Kernel)(unsigned char *, long long, unsigned char *, unsigned char *, unsigned char *);

// Blocks run one after another, the last first.
extern "C" void launch(Kernel kernel, int blocks, int threads, int shared_bytes, unsigned char *page, long long job_at,
                       unsigned char *first_out, unsigned char *second_out, unsigned char *scratch) {
    std::unique_ptr<unsigned char[]> shared(new unsigned char[shared_bytes]);
    std::memset(shared.get(), 0xA5, shared_bytes);
    std::barrier<> block(threads), warp(min(threads, 32));
    THREADS = threads, BLOCKS = blocks, shared_memory = shared.get(), whole_block = &block, first_warp = &warp;
    auto run = [&](int thread) {
        for (THREAD = thread, BLOCK = blocks - 1; BLOCK >= 0; BLOCK--, __syncthreads())
            kernel(page, job_at, first_out, second_out, scratch);
    };
    std::vector<std::jthread> others;
    for (int thread = 1; thread < threads; thread++) others.emplace_back(run, thread);
    run(0);
}
