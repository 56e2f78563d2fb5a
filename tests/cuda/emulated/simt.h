/* simt.h: runs CUDA kernels on the CPU, so that a machine without a GPU can test them.
 *
 * A block's threads are fibers, and blocks run one after another. The order is as awkward as a GPU
 * may make it: a lane runs ahead until it has to wait, a copy lands only when it is awaited, and a
 * kernel that may start early does so at the first moment. Fresh memory is full of NaNs.
 *
 * This tells nothing about speed, caches, fences, registers, or what nvcc makes of the code. */
#pragma once
#include <functional>
#include <vector>

#include "cuda_runtime_api.h"

namespace simt {

constexpr int MAX_SHARED_BYTES = 227 * 1024;

struct Kernel {
    std::function<void()> body;
    dim3 grid, block;
    int shared_bytes;
    bool overlaps;
};

void run(const std::vector<Kernel> &kernels);

[[noreturn]] void fail(const char *why);

/* --- For the running thread --- */

struct Place {
    uint3 thread, block;
    dim3 block_size, grid_size;
    int lane, warp;
};

constinit inline thread_local Place place = {};

/* Lets other threads run for as long as the word has this value. */
void wait_while(const unsigned *word, unsigned value);

/* Each lane of a warp brings its operands. Once all 32 are there, `work` runs on them. */
void meet(void *operands, void (*work)(void **lanes));

template <class Operands, void (*WORK)(Operands **lanes)> void meet(Operands &mine) {
    meet(&mine, [](void **lanes) { WORK(reinterpret_cast<Operands **>(lanes)); });
}

/* For all of the block's threads that have not ended. */
void sync_threads();

void allow_next_kernel();
void await_previous_kernel();

/* Where the launch's own shared memory starts in the shared window. */
constexpr unsigned DYNAMIC_SHARED = 1024;

unsigned shared_address(const void *pointer);
/* Fails outside the block's memory, or if the address is no multiple of `alignment`. */
void *shared_pointer(unsigned address, unsigned bytes, unsigned alignment);

/* Without a source it gives zeros. */
void start_copy(unsigned to, const void *from, unsigned bytes);
void finish_copies();

} // namespace simt
