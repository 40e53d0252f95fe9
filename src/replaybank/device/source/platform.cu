// All that the kernels need of the machine. The tests put a file of their own here, to run them on a CPU.
#define FN __device__ __forceinline__
#define KERNEL extern "C" __global__ void
#define THREAD ((int)threadIdx.x)
#define THREADS ((int)blockDim.x)
#define BLOCK ((int)blockIdx.x)
#define BLOCKS ((int)gridDim.x)

extern __shared__ __align__(16) unsigned char shared_memory[];

// For a value that another thread may write at any time.
template <class T> FN T peek(const T *at) { return *(const volatile T *)at; }
template <class T> FN void poke(T *at, T value) { *(volatile T *)at = value; }

// Replaces `a` and `b` by their sums over the block's earlier threads, and gives their sums over all its threads.
// It is also a barrier.
FN void scan(unsigned long long &a, unsigned long long &b, unsigned long long &all_a, unsigned long long &all_b) {
    __shared__ unsigned long long of_warp[32][2];
    const int lane = THREAD % 32, warp = THREAD / 32;
    unsigned long long to_a = a, to_b = b;
    for (int reach = 1; reach < 32; reach *= 2) {
        const unsigned long long more_a = __shfl_up_sync(~0u, to_a, reach), more_b = __shfl_up_sync(~0u, to_b, reach);
        if (lane >= reach) to_a += more_a, to_b += more_b;
    }
    __syncthreads();
    if (lane == 31) of_warp[warp][0] = to_a, of_warp[warp][1] = to_b;
    __syncthreads();
    a = to_a - a, b = to_b - b, all_a = all_b = 0;
    for (int other = 0; other < THREADS / 32; other++) {
        all_a += of_warp[other][0], all_b += of_warp[other][1];
        if (other < warp) a += of_warp[other][0], b += of_warp[other][1];
    }
}
